"""Which policy applies to what. Each node works this out for itself, and remembers it."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import NamedTuple

from broker.catalog.catalog import Catalog
from broker.catalog.patterns import Pattern
from broker.catalog.policy_keys import APPLY_TO, EXCHANGE, Definition, can_follow, merge
from broker.catalog.records import ExchangeRecord, PolicyRecord, QueueRecord
from broker.catalog.vhost import VHost
from broker.formats.tables import decode_table

SPARE_CACHED_NAMES = 100  # Per vhost, beyond twice the names that it has.


class AppliedPolicies(NamedTuple):
    """Names the policies that a queue or exchange follows, and holds their merged keys."""

    policy: str | None
    operator_policy: str | None
    definition: Definition


NOTHING_APPLIED = AppliedPolicies(None, None, {})


class _Policy:
    """Compiles a policy's pattern and decodes its definition, each at its first use."""

    def __init__(self, record: PolicyRecord) -> None:
        self.record = record

    @cached_property
    def pattern(self) -> Pattern:
        return Pattern(self.record.pattern)

    @cached_property
    def definition(self) -> Definition:
        return decode_table(self.record.definition)

    def suits(self, kind: str) -> bool:
        return kind in APPLY_TO[self.record.apply_to] and can_follow(kind, self.definition)


class VHostPolicies:
    """Ranks one version of a vhost's policies, and remembers which apply to each name."""

    def __init__(
        self, records: Mapping[tuple[bool, str], PolicyRecord], former: "VHostPolicies | None"
    ) -> None:
        self.records = dict(records)
        self.skipped: dict[PolicyRecord, str] = {}  # Each with a name on which it timed out.
        self.applied: dict[tuple[str, str], AppliedPolicies] = {}  # By kind and name.
        self._merged: dict[tuple[_Policy | None, _Policy | None], AppliedPolicies] = {}
        known = {p.record: p for each in former._ranked.values() for p in each} if former else {}
        self._ranked: dict[bool, list[_Policy]] = {False: [], True: []}  # By is_operator.
        for record in sorted(self.records.values(), key=lambda r: (-r.priority, r.name)):
            self._ranked[record.is_operator].append(known.get(record) or _Policy(record))

    def resolve(self, kind: str, name: str) -> AppliedPolicies:
        user, operator = (
            next((p for p in self.matching(name, is_operator) if p.suits(kind)), None)
            for is_operator in (False, True)
        )
        if not name or not (user or operator):  # The default exchange takes no policy.
            return NOTHING_APPLIED
        if (user, operator) not in self._merged:
            self._merged[user, operator] = AppliedPolicies(
                user.record.name if user else None,
                operator.record.name if operator else None,
                merge(user.definition if user else {}, operator.definition if operator else {}),
            )
        return self._merged[user, operator]

    def matching(self, name: str, is_operator: bool) -> Iterator[_Policy]:
        for policy in self._ranked[is_operator]:
            if matches := policy.pattern.search(name):
                yield policy
            elif matches is None:
                self.skipped[policy.record] = name


class PolicyMatcher:
    """Finds the policies of a queue or exchange.

    It caches the answer until the policies of that vhost change.
    """

    def __init__(self) -> None:
        self._version = -1
        self._by_vhost: dict[str, VHostPolicies] = {}
        # The entries of `_by_vhost` that are known to be current at `_version`.
        self._checked: dict[str, VHostPolicies] = {}

    def applied_to(self, catalog: Catalog, record: QueueRecord | ExchangeRecord) -> AppliedPolicies:
        vhost = catalog.vhosts.get(record.vhost)
        if vhost is None or not vhost.policies:
            return NOTHING_APPLIED
        policies = self._policies_of(catalog, vhost)
        key = record.type if isinstance(record, QueueRecord) else EXCHANGE, record.name
        if (applied := policies.applied.get(key)) is None:
            names = len(vhost.queues) + len(vhost.exchanges)
            if len(policies.applied) >= 2 * names + SPARE_CACHED_NAMES:
                policies.applied.clear()
            applied = policies.applied[key] = policies.resolve(*key)
        return applied

    def default_queue_type(self, catalog: Catalog, vhost_name: str, name: str) -> str:
        """The first policy that would apply to the queue decides, or leaves it to the vhost."""
        vhost = catalog.vhost(vhost_name)
        default = vhost.record.default_queue_type
        for policy in self._policies_of(catalog, vhost).matching(name, is_operator=False):
            kind: str = policy.definition.get("queue-type", default)
            if policy.suits(kind):
                return kind
        return default

    def name_too_slow_for(self, policy: PolicyRecord) -> str | None:
        policies = self._by_vhost.get(policy.vhost)
        return policies.skipped.get(policy) if policies else None

    def _policies_of(self, catalog: Catalog, vhost: VHost) -> VHostPolicies:
        if catalog.policy_version != self._version:
            self._version, self._checked = catalog.policy_version, {}
            if len(self._by_vhost) > 2 * len(catalog.vhosts):  # Most are of deleted vhosts.
                self._by_vhost = {}
        if (policies := self._checked.get(vhost.name)) is None:
            policies = self._by_vhost.get(vhost.name)
            if policies is None or policies.records != vhost.policies:
                policies = VHostPolicies(vhost.policies, policies)
            self._checked[vhost.name] = self._by_vhost[vhost.name] = policies
        return policies
