"""What a diagnosis finds. Any part of the broker may report to one."""

from collections import Counter
from collections.abc import Awaitable, Callable
from enum import StrEnum

from msgspec import Struct

MOST_OF_A_KIND = 20


class Severity(StrEnum):
    """Says whether something is wrong now, or may go wrong."""

    PROBLEM = "problem"
    RISK = "risk"


class Finding(Struct):
    """Says in whole sentences what is wrong or at risk, why, and what to do about it."""

    kind: str  # Programs rely on it. docs/diagnosis.md lists all kinds.
    severity: Severity
    what: str
    why: str
    advice: str
    vhost: str | None = None
    queue: str | None = None
    node: str | None = None
    connection: str | None = None
    consumer_tag: str | None = None

    def __post_init__(self) -> None:
        # The sentences may quote bytes from a client or a server that are not UTF-8.
        self.what, self.why, self.advice = (
            text.encode(errors="replace").decode() for text in (self.what, self.why, self.advice)
        )


class Scope(Struct):
    """Says what a diagnosis covers, by the question and the caller's rights. None means all."""

    vhosts: set[str] | None = None
    queue: str | None = None
    nodes: set[str] | None = None

    def covers_queue(self, vhost: str, queue: str | None) -> bool:
        return (self.vhosts is None or vhost in self.vhosts) and self.queue in (None, queue)

    def covers(self, finding: Finding) -> bool:
        if finding.vhost is not None:
            return self.covers_queue(finding.vhost, finding.queue)
        return self.nodes is None or finding.node in self.nodes


class Report:
    """Collects the findings within a scope, each once.

    It keeps only the first few of each kind and counts the rest, unless the scope is one queue.
    """

    def __init__(self, scope: Scope) -> None:
        self.scope = scope
        self.omitted: Counter[str] = Counter()  # By kind.
        self._by_kind: dict[str, dict[tuple[str | None, ...], Finding]] = {}

    def add(self, finding: Finding) -> None:
        if self.scope.covers(finding):
            self.add_for_everyone(finding)

    def add_for_everyone(self, finding: Finding) -> None:
        """Add a finding that affects every queue, whatever the scope."""
        kept = self._by_kind.setdefault(finding.kind, {})
        key = finding.what, finding.vhost, finding.queue, finding.node, finding.connection
        if key in kept or len(kept) < MOST_OF_A_KIND or self.scope.queue is not None:
            kept.setdefault(key, finding)
        else:
            self.omitted[finding.kind] += 1

    def findings(self) -> list[Finding]:
        """Problems come first. Otherwise the kinds are in the order in which they were found."""
        found = [finding for kept in self._by_kind.values() for finding in kept.values()]
        return sorted(found, key=lambda finding: finding.severity is not Severity.PROBLEM)


Check = Callable[[Report], Awaitable[None]]
