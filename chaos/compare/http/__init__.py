"""The requests to the HTTP API."""

from collections.abc import Iterator

from chaos.compare.cases import Case, Suite
from chaos.compare.http import access, drawn, reads, traffic, world, writes


def _fixed() -> Iterator[Case]:
    yield world.build
    for number, story in enumerate([*reads.stories(), *access.stories(), *writes.stories()]):
        yield world.case_of(story, number)
    yield world.remove
    yield traffic.case
    yield traffic.exclusive_queue


SUITE = Suite("HTTP answers", _fixed, drawn.case)
