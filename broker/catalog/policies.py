"""Which policy applies to what. Each node works this out for itself, and remembers it."""

from collections.abc import Iterator
from typing import NamedTuple

from broker.catalog.catalog import Catalog
from broker.catalog.patterns import Pattern
from broker.catalog.policy_keys import APPLY_TO, EXCHANGE, Definition, can_follow, merge
from broker.catalog.records import ExchangeRecord, PolicyRecord, QueueRecord
from broker.formats.tables import decode_table

CACHED_NAMES = 200_000


class AppliedPolicies(NamedTuple):
    """Names the policies that a queue or exchange follows, and holds their merged keys."""

    policy: str | None
    operator_policy: str | None
    definition: Definition


NOTHING_APPLIED = AppliedPolicies(None, None, {})


class _Compiled(NamedTuple):
    """Holds a policy with its pattern compiled and its definition decoded."""

    record: PolicyRecord
    pattern: Pattern
    definition: Definition


class PolicyMatcher:
    """Finds the policies of a queue or exchange, and caches them until a policy changes."""

    def __init__(self) -> None:
        self.skipped: dict[PolicyRecord, str] = {}  # Each with a name on which it timed out.
        self._version = -1
        self._compiled: dict[PolicyRecord, _Compiled] = {}
        self._ranked: dict[tuple[str, bool], list[_Compiled]] = {}
        self._applied: dict[tuple[str, str, str], AppliedPolicies] = {}

    def applied_to(self, catalog: Catalog, record: QueueRecord | ExchangeRecord) -> AppliedPolicies:
        self._refresh(catalog)
        kind = record.type if isinstance(record, QueueRecord) else EXCHANGE
        key = record.vhost, kind, record.name
        if (applied := self._applied.get(key)) is None:
            if len(self._applied) >= CACHED_NAMES:
                self._applied.clear()
            applied = self._applied[key] = self._resolve(*key)
        return applied

    def default_queue_type(self, catalog: Catalog, vhost: str, name: str) -> str:
        """The first policy that would apply to the queue decides, or leaves it to the vhost."""
        self._refresh(catalog)
        default = catalog.vhost(vhost).record.default_queue_type
        for policy in self._matching(vhost, name, is_operator=False):
            kind: str = policy.definition.get("queue-type", default)
            if _suits(policy, kind):
                return kind
        return default

    def _refresh(self, catalog: Catalog) -> None:
        if catalog.policy_version == self._version:
            return
        self._version = catalog.policy_version
        records = [
            policy for vhost in catalog.vhosts.values() for policy in vhost.policies.values()
        ]
        self._compiled = {r: self._compiled.get(r) or _compile(r) for r in records}
        self._ranked, self._applied, self.skipped = {}, {}, {}
        for record in sorted(records, key=lambda record: (-record.priority, record.name)):
            ranked = self._ranked.setdefault((record.vhost, record.is_operator), [])
            ranked.append(self._compiled[record])

    def _resolve(self, vhost: str, kind: str, name: str) -> AppliedPolicies:
        user, operator = (
            next((p for p in self._matching(vhost, name, is_operator) if _suits(p, kind)), None)
            for is_operator in (False, True)
        )
        if not name or not (user or operator):  # The default exchange takes no policy.
            return NOTHING_APPLIED
        return AppliedPolicies(
            user.record.name if user else None,
            operator.record.name if operator else None,
            merge(user.definition if user else {}, operator.definition if operator else {}),
        )

    def _matching(self, vhost: str, name: str, is_operator: bool) -> Iterator[_Compiled]:
        for policy in self._ranked.get((vhost, is_operator), ()):
            if matches := policy.pattern.search(name):
                yield policy
            elif matches is None:
                self.skipped[policy.record] = name


def _compile(record: PolicyRecord) -> _Compiled:
    return _Compiled(record, Pattern(record.pattern), decode_table(record.definition))


def _suits(policy: _Compiled, kind: str) -> bool:
    return kind in APPLY_TO[policy.record.apply_to] and can_follow(kind, policy.definition)
