"""The manual names only files and headings that exist."""

import re
from collections import Counter

import pytest

from tests.paths import DOCS, ROOT

PAGES = [*sorted(DOCS.glob("*.md")), *sorted(ROOT.glob("*.md")), ROOT / "examples/README.md"]
SOURCE_PATH = re.compile(r"`((?:\w+/)+\w+\.py|(?:broker|cluster|raft|chaos|tests)/(?:\w+/)*)`")
CODE_BLOCK = re.compile(r"^ *```.*?^ *```", re.MULTILINE | re.DOTALL)

for_each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))


def anchors_of(text):
    """The anchors that GitHub gives to a page's headings. A repeated one gets a number."""
    seen = Counter()
    for heading in re.findall(r"^#+ (.*)", CODE_BLOCK.sub("", text), re.MULTILINE):
        words = re.sub(r"\]\([^)]*\)", "", heading)
        anchor = re.sub(r"[^\w -]", "", words).lower().replace(" ", "-")
        yield f"{anchor}-{seen[anchor]}" if seen[anchor] else anchor
        seen[anchor] += 1


def links_to_missing_headings(page):
    links = re.findall(r"\]\((?!http)([^)#]*)#([^)]*)\)", page.read_text())
    return [
        f"{file}#{anchor}"
        for file, anchor in links
        if anchor not in anchors_of((page.parent / (file or page.name)).read_text())
    ]


@for_each_page
def test_every_source_file_and_link_in_a_page_exists(page):
    text = page.read_text()
    paths = SOURCE_PATH.findall(text)
    missing = [p for p in paths if not ((ROOT / p).exists() or (ROOT / "tests" / p).exists())]
    links = re.findall(r"\]\((?!http)([^)#]+)", text)
    assert missing + [link for link in links if not (page.parent / link).exists()] == []


@for_each_page
def test_every_link_to_a_heading_finds_it(page):
    assert links_to_missing_headings(page) == []


def test_a_link_to_a_missing_heading_is_found(tmp_path):
    (tmp_path / "a.md").write_text("# RabbitMQ's `ctl` 4.3\n## Up\n## Up\n```sh\n# Comment\n```\n")
    page = tmp_path / "b.md"
    good = "[x](a.md#rabbitmqs-ctl-43) [x](a.md#up-1) [x](#here)"
    page.write_text(f"# Here\n{good} [x](a.md#comment) [x](a.md#here) [x](#up)")
    assert links_to_missing_headings(page) == ["a.md#comment", "a.md#here", "#up"]


def test_the_index_lists_every_page():
    listed = set(re.findall(r"\]\(([\w-]+\.md)\)", (DOCS / "README.md").read_text()))
    assert listed | {"README.md"} == {page.name for page in DOCS.glob("*.md")}
