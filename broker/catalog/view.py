"""This node's copy of the catalog: reading it, catching up with it and changing it."""

from collections.abc import Callable
from functools import lru_cache
from typing import TypeVar

import trio
from msgspec import msgpack

from broker.catalog.audit_log import Event
from broker.catalog.catalog import Catalog
from broker.catalog.changes import Attributed, Batch, Change, Command, RecordEvents
from broker.catalog.defaults import CatalogLimits, VHostDefaults
from broker.catalog.patterns import Pattern
from broker.catalog.policies import AppliedPolicies, PolicyMatcher
from broker.catalog.policy_keys import Definition
from broker.catalog.records import ExchangeRecord, PolicyRecord, QueueRecord
from broker.catalog.results import CatalogResult
from broker.catalog.versions import SECOND_VERSION, require_supported
from broker.formats.tables import to_json
from broker.model.actor import CLUSTER, Actor, current_actor
from broker.model.errors import BrokerError, NotFoundError, UnavailableError
from cluster.interface import ChangeCatalog, MetadataView, NodeHealth

CATCH_UP_TIMEOUT_S = 5
CHANGE_TIMEOUT_S = 15
RECORD_TIMEOUT_S = 2
MAX_UNANSWERED = 10_000  # With more changes waiting for a majority, further actions go unrecorded.
CACHED_PATTERNS = 4096

T = TypeVar("T")


class CatalogView:
    """Reads this node's copy of the catalog, brings it up to date, and submits changes to it."""

    def __init__(
        self,
        metadata: MetadataView[Catalog],
        health: NodeHealth,
        vhost_defaults: VHostDefaults,
        limits: CatalogLimits,
    ) -> None:
        self.vhost_defaults, self._limits = vhost_defaults, limits
        self.on_change = metadata.on_change  # Listeners, called after any change of the metadata.
        self.on_recorded: list[Callable[[Event, Actor], None]] = []
        self._metadata, self._health = metadata, health
        self._policies = PolicyMatcher()
        self.pattern = lru_cache(CACHED_PATTERNS)(Pattern)
        self._waits: dict[trio.CancelScope, None] = {}  # Waits to cancel when the node is cut off.
        health.on_check.append(self._end_waits_if_cut_off)

    @property
    def now(self) -> Catalog:
        """The current catalog. Do not keep it across an await."""
        return self._metadata.catalog

    @property
    def applied_index(self) -> int:
        return self._metadata.applied_index

    @property
    def machine_version(self) -> int:
        return self._metadata.registry.state.version

    @property
    def has_joined(self) -> bool:
        """False while this node is starting, and its copy is too old to serve clients from."""
        return self._metadata.has_joined

    def policies_of(self, record: QueueRecord | ExchangeRecord) -> AppliedPolicies:
        return self._policies.applied_to(self.now, record)

    def definition_for(self, record: QueueRecord | ExchangeRecord) -> Definition:
        """Return the policy's definition, capped by the operator policy. Arguments are ignored."""
        return self._policies.applied_to(self.now, record).definition

    def name_too_slow_for(self, policy: PolicyRecord) -> str | None:
        """A name that the policy was not applied to, because its pattern timed out."""
        return self._policies.name_too_slow_for(policy)

    def default_queue_type(self, vhost: str, name: str) -> str:
        return self._policies.default_queue_type(self.now, vhost, name)

    async def catch_up(self) -> bool:
        """Catch up with the metadata leader. Returns False if it cannot be reached in time."""
        with trio.move_on_after(CATCH_UP_TIMEOUT_S):
            await self._metadata.catch_up()
            return True
        return False

    @property
    def is_current(self) -> bool:
        """Whether this copy is known to have every change that was confirmed to any client."""
        return self._metadata.lease.is_held

    @property
    def is_cut_off(self) -> bool:
        return self._health.is_cut_off and not self._health.has_metadata_leader

    @property
    def may_confirm_by_name(self) -> bool:
        """Whether a publish that names its queue is confirmed even though the view may be old."""
        return self._health.may_confirm_by_name

    @property
    def confirms_by_name_at_once(self) -> bool:
        """Whether such a publish need not even try to catch up, as there is no leader to ask."""
        return self.may_confirm_by_name and not self._health.has_metadata_leader

    async def catch_up_unless_cut_off(self) -> bool:
        if self.is_cut_off:
            return False
        with trio.CancelScope() as wait:
            self._waits[wait] = None
            try:
                return await self.catch_up()
            finally:
                del self._waits[wait]
        return False

    def _end_waits_if_cut_off(self) -> None:
        for wait in self._waits if self.is_cut_off else ():
            wait.cancel()

    async def refresh(self) -> bool:
        """Make the view current, unless the majority is out of reach. Returns whether it is."""
        return self.is_current or await self.catch_up_unless_cut_off()

    async def wait_for_other_nodes(self) -> None:
        """Wait until the other nodes have applied recent changes.

        Call it before answering a declare or bind that another client has only just made.
        """
        if not self.is_cut_off:
            await self._metadata.wait_for_catalog_changes()

    async def find(self, look: Callable[[Catalog], T]) -> T:
        """Return what `look` finds. If it raises NotFoundError, catch up and try once more."""
        try:
            return look(self.now)
        except NotFoundError:
            await self.require_current()
        return look(self.now)

    async def require_current(self) -> None:
        if not await self.catch_up():
            raise _no_majority("a lookup")

    async def change(self, change: Change) -> bool:
        """Make a change, and wait until reachable nodes have it. Returns whether it had effect."""
        require_supported(change, self.machine_version)
        self._limits.require_room(self.now, change)
        with trio.move_on_after(CHANGE_TIMEOUT_S):
            answer = await self._metadata.change(self._attributed(change), _steps_in(change))
            result = msgpack.decode(answer, type=CatalogResult)
            result.raise_if_refused()
            return result.changed
        raise _no_majority("a change, which may still take effect,")

    def submit(self, change: Change) -> None:
        """Make a change without waiting for it."""
        self._metadata.submit(self._attributed(change), _steps_in(change))

    def _attributed(self, change: Change) -> ChangeCatalog:
        actor = current_actor.get()
        is_named = actor != CLUSTER and self.has_audit_log
        return wrap(Attributed(actor, change) if is_named else change)

    # The audit log

    @property
    def has_audit_log(self) -> bool:
        return self.machine_version >= SECOND_VERSION

    async def record(self, key: str, /, **details: object) -> None:
        """Record an operator's action that is no change of the catalog, such as a forced one."""
        await self.record_event(Event(key, to_json(details)))

    async def record_event(self, event: Event) -> None:
        """Record what the current actor has done. Without a majority, it is recorded later."""
        actor = current_actor.get()
        for listener in self.on_recorded:
            listener(event, actor)
        if self.has_audit_log and self._metadata.unanswered < MAX_UNANSWERED:
            with trio.move_on_after(0 if self.is_cut_off else RECORD_TIMEOUT_S):
                await self.commit_events(RecordEvents([(actor, event)]))

    async def commit_events(self, events: RecordEvents) -> None:
        """Wait until this node has them, however long that takes. Cancelling withdraws none."""
        if self.has_audit_log:
            result = await self._metadata.commit(wrap(events), len(events.events))
            await self._metadata.wait_applied(result.index)


def wrap(command: Command) -> ChangeCatalog:
    return ChangeCatalog(msgpack.encode(command))


def _steps_in(change: Change) -> int:
    return len(change.changes) if isinstance(change, Batch) else 1


def _no_majority(what: str) -> BrokerError:
    detail = f"{what} timed out: this node cannot reach a majority of the cluster"
    return UnavailableError(detail)
