"""Says what a change of policy, or of a queue's own arguments, would do. It changes nothing."""

from collections.abc import AsyncIterator, Iterator, Mapping
from typing import Any

from msgspec import Struct

from broker.catalog.policies import AppliedPolicies, VHostPolicies
from broker.catalog.policy_keys import APPLY_TO, EXCHANGE, Definition, can_follow
from broker.catalog.records import ExchangeRecord, PolicyRecord, QueueRecord, alternate_of
from broker.catalog.view import CatalogView
from broker.formats.tables import Table, canonical, decode_table
from broker.model.queue_options import (
    ARGUMENTS,
    FEDERATION_KEYS,
    OPTIONS,
    EffectiveOptions,
    why_without_effect,
)
from broker.pacing import paced
from broker.queues.limit_previews import LimitPreviews, LimitQuery

ROWS_PER_BATCH = 250
EXCHANGE_KEYS = ("alternate-exchange", *FEDERATION_KEYS)
LIMIT_KEYS = ("message-ttl", "max-length", "max-length-bytes", "overflow", "max-age")

Subject = QueueRecord | ExchangeRecord


class OptionChange(Struct):
    """One option whose value in force would change. None stands for no value."""

    key: str
    old: Any
    new: Any


class IgnoredKey(Struct):
    """A policy's key, or an argument, that would not take effect on one queue or exchange."""

    key: str
    reason: str


class Effect(Struct):
    """What a change would do to one queue or exchange."""

    name: str
    kind: str  # A queue's type, or "exchange".
    old_policy: str | None
    new_policy: str | None
    changes: list[OptionChange]
    ignored_keys: list[IgnoredKey] = []
    messages_dropped: int | None = 0  # None if the queue's leader did not answer.

    @property
    def changes_limits(self) -> bool:
        return any(change.key in LIMIT_KEYS for change in self.changes)


class PolicyPreview:
    """Compares the options that are in force with those that a change would bring."""

    def __init__(self, catalog: CatalogView, limits: LimitPreviews) -> None:
        self._catalog, self._limits = catalog, limits

    async def of_policy(
        self, policy: PolicyRecord, is_deleted: bool = False
    ) -> AsyncIterator[Effect]:
        """Yield the effect on everything that the policy names or would change, by name."""
        vhost = self._catalog.now.vhost(policy.vhost)
        before = VHostPolicies(vhost.policies, None)
        policies = {**vhost.policies, (key := (policy.is_operator, policy.name)): policy}
        if is_deleted:
            del policies[key]
        after = VHostPolicies(policies, before)
        subjects: list[Subject] = [vhost.queues[name] for name in sorted(vhost.queues)]
        subjects += [vhost.exchanges[name].record for name in sorted(vhost.exchanges) if name]
        for start in range(0, len(subjects), ROWS_PER_BATCH):
            found = [
                (subject, effect)
                async for subject in paced(subjects[start : start + ROWS_PER_BATCH])
                if (effect := _effect_of(policy, subject, before, after))
            ]
            await self._count_dropped(
                [
                    (subject, after.resolve(effect.kind, effect.name).definition, effect)
                    for subject, effect in found
                    if isinstance(subject, QueueRecord) and effect.changes_limits
                ]
            )
            for _, effect in found:
                yield effect

    async def of_alteration(
        self, record: QueueRecord, altered: QueueRecord, requested: Table
    ) -> Effect:
        """A queue of another type may follow another policy."""
        before, after = map(self._catalog.policies_of, (record, altered))
        changes = _changes(_options(record, before), _options(altered, after))
        effect = Effect(record.name, altered.type, before.policy, after.policy, changes)
        effect.ignored_keys = [*_ignored_arguments(record, altered, requested, after)]
        if effect.changes_limits:
            await self._count_dropped([(altered, after.definition, effect)])
        return effect

    async def _count_dropped(self, queues: list[tuple[QueueRecord, Definition, Effect]]) -> None:
        queries = [LimitQuery(queue, canonical(dict(policy))) for queue, policy, _ in queues]
        counts = await self._limits.count_dropped(queries)
        for queue, _, effect in queues:
            effect.messages_dropped = counts.get(queue.group)


def _effect_of(
    policy: PolicyRecord, subject: Subject, before: VHostPolicies, after: VHostPolicies
) -> Effect | None:
    kind = subject.type if isinstance(subject, QueueRecord) else EXCHANGE
    old, new = before.resolve(kind, subject.name), after.resolve(kind, subject.name)
    matching = after.matching(subject.name, policy.is_operator)
    is_named = kind in APPLY_TO[policy.apply_to] and any(p.record == policy for p in matching)
    if old == new and not is_named:
        return None
    old_name, new_name = (p.operator_policy if policy.is_operator else p.policy for p in (old, new))
    changes = _changes(_options(subject, old), _options(subject, new))
    effect = Effect(subject.name, kind, old_name, new_name, changes)
    if new_name == policy.name:
        effect.ignored_keys = [*_overridden_keys(policy, subject, new)]
    elif is_named:
        effect.ignored_keys = [*_keys_passed_over(policy, kind, new_name)]
    return effect


def _options(subject: Subject, policies: AppliedPolicies) -> Mapping[str, Any]:
    """The value in force of each option that acts on it."""
    arguments, definition = decode_table(subject.arguments), policies.definition
    if isinstance(subject, ExchangeRecord):
        own = alternate_of(arguments)
        values = {key: definition.get(key) for key in EXCHANGE_KEYS}
        return values if own is None else values | {"alternate-exchange": own}
    options = EffectiveOptions(subject.type, arguments, definition)
    acting = [
        name
        for name, option in OPTIONS.items()
        if subject.type in (*option.argument, *option.policy)
        if subject.type not in option.ignored_by
    ]
    if subject.type == "classic" and definition.get("ha-mode") != "exactly":
        acting.remove("non-voters")
    return {name: options[name] for name in acting} | {"queue-type": subject.type}


def _changes(old: Mapping[str, Any], new: Mapping[str, Any]) -> list[OptionChange]:
    keys = [key for key in OPTIONS if old.get(key) != new.get(key)]
    return [OptionChange(key, old.get(key), new.get(key)) for key in keys]


def _ignored_arguments(
    record: QueueRecord, altered: QueueRecord, requested: Table, applied: AppliedPolicies
) -> Iterator[IgnoredKey]:
    """Those that were asked for, and after a change of type also those that it has."""
    before, after = decode_table(record.arguments), decode_table(altered.arguments)
    in_force = _options(altered, applied)
    for key in requested:
        if key not in before and key not in after:
            yield IgnoredKey(key, "the queue has no such argument to remove")
    for key, value in after.items():
        if key not in requested and (key not in ARGUMENTS or altered.type == record.type):
            continue
        if reason := why_without_effect(altered.type, key, value):
            yield IgnoredKey(key, reason)
        elif (name := ARGUMENTS[key].name) not in in_force:
            yield IgnoredKey(key, f"it has no effect on the type {altered.type}")
        elif in_force[name] != value:
            yield IgnoredKey(key, "the value in a policy wins")


def _keys_passed_over(policy: PolicyRecord, kind: str, winner: str | None) -> Iterator[IgnoredKey]:
    """Say why a queue or exchange that the policy names would not follow it."""
    definition = decode_table(policy.definition)
    if can_follow(kind, definition):
        reason = f"the policy '{winner}' outranks this one"
    else:
        keys = ", ".join(key for key in definition if kind not in OPTIONS[key].policy)
        reason = f"the type {kind} cannot follow {keys}, and so passes over the whole policy"
    return (IgnoredKey(key, reason) for key in definition)


def _overridden_keys(
    policy: PolicyRecord, subject: Subject, applied: AppliedPolicies
) -> Iterator[IgnoredKey]:
    in_force = _options(subject, applied)
    for key, value in decode_table(policy.definition).items():
        if key not in in_force:
            kind = f"the type {subject.type}" if isinstance(subject, QueueRecord) else "exchanges"
            yield IgnoredKey(key, f"it has no effect on {kind}")
        elif key.startswith("ha-") and isinstance(subject, QueueRecord):
            if not subject.survives_restart:
                yield IgnoredKey(key, "only a durable queue that is not exclusive gets replicas")
        elif in_force[key] != value:
            yield IgnoredKey(key, _why_overridden(key, value, policy, applied))


def _why_overridden(key: str, value: Any, policy: PolicyRecord, applied: AppliedPolicies) -> str:
    if key in ("queue-type", "queue-leader-locator"):
        return "it counts only when a queue is declared"
    if applied.definition[key] == value:
        return "its own argument wins"
    if policy.is_operator:
        return f"the policy '{applied.policy}' wins"
    return f"the operator policy '{applied.operator_policy}' wins"
