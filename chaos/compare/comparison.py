"""Runs a suite, and holds what it finds against the list of differences."""

from collections import defaultdict
from collections.abc import Iterator
from random import Random

from chaos.compare.cases import Case, Difference, Suite, Target, run_case
from chaos.compare.listed import Row

SHOWN_CHARACTERS = 300


class Comparison:
    """Counts the requests of one suite, and sorts their differences into listed and unlisted."""

    def __init__(self, rows: list[Row], leveret: Target, rabbitmq: Target) -> None:
        self.requests = 0
        # Both are by request and aspect.
        self.listed: dict[tuple[str, str], list[Difference]] = defaultdict(list)
        self.unlisted: dict[tuple[str, str], list[Difference]] = defaultdict(list)
        self._unused = {row: {*row.requests, *row.aspects} for row in rows}
        self._targets = leveret, rabbitmq

    def run(self, suite: Suite, seed: int, requests: int) -> None:
        for case in suite.fixed():
            self.run_case(case)
        random = Random(seed)
        while self.requests < requests:
            self.run_case(suite.drawn(random))

    def run_case(self, case: Case) -> None:
        for differences in run_case(case, *self._targets):
            self.requests += 1
            for found in differences:
                kept = self.listed if self._is_admitted(found) else self.unlisted
                kept[found.request, found.aspect].append(found)

    def _is_admitted(self, found: Difference) -> bool:
        used = {row: row.patterns_for(found) for row in self._unused}
        for row, patterns in used.items():
            self._unused[row] -= patterns
        return any(used.values())

    @property
    def outdated(self) -> list[str]:
        """The list's patterns that no difference has matched."""
        return [pattern for unused in self._unused.values() for pattern in sorted(unused)]

    @property
    def has_passed(self) -> bool:
        return not self.unlisted and not self.outdated

    def report(self, with_listed: bool) -> Iterator[str]:
        if with_listed:
            yield from (_describe("listed", each) for _, each in sorted(self.listed.items()))
        yield from (_describe("UNLISTED", each) for _, each in sorted(self.unlisted.items()))
        yield from (
            f"OUTDATED `{each}` is listed, but no answer differs so" for each in self.outdated
        )
        yield (
            f"{self.requests} requests; kinds of difference: "
            f"{len(self.listed)} listed, {len(self.unlisted)} unlisted."
        )


def _describe(verdict: str, alike: list[Difference]) -> str:
    first = alike[0]
    example = {"sent": first.sent, "Leveret": first.leveret, "RabbitMQ": first.rabbitmq}
    lines = (f"    {name + ':':10}{text[:SHOWN_CHARACTERS]!r}" for name, text in example.items())
    return "\n".join([f"{verdict} `{first.request}` in `{first.aspect}` ({len(alike)}x)", *lines])
