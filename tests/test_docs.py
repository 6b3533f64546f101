"""The manual names only files that exist."""

import re

import pytest

from tests.paths import DOCS, ROOT

PAGES = [*sorted(DOCS.glob("*.md")), ROOT / "README.md", ROOT / "CONTRIBUTING.md"]
PAGES.append(ROOT / "examples/README.md")
SOURCE_PATH = re.compile(r"`((?:\w+/)+\w+\.py|(?:broker|cluster|raft|chaos|tests)/(?:\w+/)*)`")


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_source_file_and_link_in_a_page_exists(page):
    text = page.read_text()
    paths = SOURCE_PATH.findall(text)
    missing = [p for p in paths if not ((ROOT / p).exists() or (ROOT / "tests" / p).exists())]
    links = re.findall(r"\]\((?!http)([^)#]+)", text)
    assert missing + [link for link in links if not (page.parent / link).exists()] == []
