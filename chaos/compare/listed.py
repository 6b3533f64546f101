"""Reads the differences that docs/migrating.md admits. The manual is their only list."""

import re
from fnmatch import fnmatchcase
from itertools import takewhile
from typing import NamedTuple

from chaos.clusters.processes import CHECKOUT
from chaos.compare.cases import Difference

PAGE = CHECKOUT / "docs" / "migrating.md"


class ListError(Exception):
    """The list of differences is missing or malformed."""


class Row(NamedTuple):
    """Admits a difference in any of its aspects, for any of its requests.

    Both are shell patterns. An aspect may also name Leveret's value, as in `status=400`, or
    RabbitMQ's, as in `status!=500`.
    """

    requests: tuple[str, ...]
    aspects: tuple[str, ...]

    def patterns_for(self, found: Difference) -> set[str]:
        """The patterns by which it admits the difference, or none."""
        aspect = found.aspect
        spellings = aspect, f"{aspect}={found.leveret}", f"{aspect}!={found.rabbitmq}"
        requests = {each for each in self.requests if fnmatchcase(found.request, each)}
        aspects = {each for each in self.aspects if any(fnmatchcase(s, each) for s in spellings)}
        return requests | aspects if requests and aspects else set()


def read_rows(page: str, heading: str) -> list[Row]:
    """The table under the heading: requests and aspects in backticks, and then the reason."""
    _, found, rest = page.partition(f"# {heading}\n")
    if not found:
        raise ListError(f"{PAGE.name} has no heading '{heading}'")
    section = takewhile(lambda line: not line.startswith("#"), rest.splitlines())
    return [_row(line) for line in [line for line in section if line.startswith("|")][2:]]


def _row(line: str) -> Row:
    cells = line.strip("|").split("|")
    patterns = [tuple(re.findall("`([^`]+)`", cell)) for cell in cells[:2]]
    if len(cells) != 3 or not all(patterns) or not cells[2].strip():
        raise ListError(f"this row of {PAGE.name} needs requests, aspects and a reason: {line}")
    return Row(*patterns)
