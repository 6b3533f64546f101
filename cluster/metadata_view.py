"""This node's copy of the metadata: reading it, catching up with it and changing it."""

from collections.abc import Callable
from math import inf
from typing import Generic

import trio

from cluster import metadata
from cluster.alarms import FaultAlarms
from cluster.applied_reports import AppliedReports
from cluster.leases import AWAIT_APPLIED, AWAIT_MIRRORED, ChangeBarrier, RoutingLease
from cluster.messenger import PeerMessenger
from cluster.metadata import CatalogT, MetadataMachine
from cluster.registry import METADATA_GROUP, RefusedError, Registry
from raft.client import REQUEST_BYTES

# An entry is applied without a pause, so it holds a limited number of steps. A step is one change,
# such as a bind.
STEPS_PER_ENTRY = 100


class MetadataView(Generic[CatalogT]):
    """Offers the newest metadata that this node has applied, and submits changes to it.

    The view never goes back in time, even while the node's replica is being rebuilt.
    """

    def __init__(self, catalog: CatalogT, messenger: PeerMessenger, alarms: FaultAlarms) -> None:
        self.applied_index = 0
        self.has_joined = False  # Whether clients may be served from it, even if cut off.
        self.on_change: list[Callable[[], None]] = []
        self.on_group_changed: list[Callable[[int], None]] = []
        self.on_group_deleted: list[Callable[[int], None]] = []
        # The cluster gave up on this node, and deleted the queues that end with it.
        self.on_abandoned: list[Callable[[], None]] = []
        self.times_abandoned = 0
        # A secondary's changes wait for this. Registering deletes the node's non-durable queues,
        # and only the primary's own requests are sure to follow it.
        self.registration: trio.Event | None = None
        self.lease = RoutingLease(self.catch_up)
        self._machine = MetadataMachine(catalog)
        self._messenger, self._leader_router = messenger, messenger.raft.leader_router
        self._client = self._leader_router.client(METADATA_GROUP, metadata.CODEC)
        self._client.on_notice = lambda _: self.note_abandoned()
        self._reports = AppliedReports(messenger)
        self._barrier = ChangeBarrier(
            messenger, self._reports, lambda: self.registry, self.wait_applied, alarms.working_nodes
        )
        self._applied = trio.lowlevel.ParkingLot()
        self._promised_index = 0
        self._catalog_changes_seen = 0
        self._last_catalog_change = 0, trio.current_time()  # Its index, and when it was applied.
        messenger.serve(AWAIT_APPLIED, self._promise_applied)

    # Reading

    @property
    def catalog(self) -> CatalogT:
        return self._machine.catalog

    @property
    def registry(self) -> Registry:
        return self._machine.registry

    async def catch_up(self) -> None:
        """Wait until the view has every change made before this call. Callers set a deadline."""
        await self.wait_applied(await self._leader_router.read_index(METADATA_GROUP))

    async def wait_applied(self, index: int) -> None:
        while self.applied_index < index:
            await self._applied.park()

    # Changing

    async def change(self, operation: metadata.Operation, steps: int = 1) -> bytes:
        """Return once every reachable node has applied it. Cancelling does not withdraw it.

        A change of the catalog also waits for the routing leases of the other nodes to run out.
        Raises RefusedError if the registry refuses it.
        """
        if self.registration is not None and not self.registration.is_set():
            await self.registration.wait()
        result = await self.commit(operation, steps)
        if isinstance(operation, metadata.ChangeCatalog):
            await self._barrier.wait_as_author(result.index)
        else:
            await self._barrier.reach_nodes(result.index)
        return result.result

    def submit(self, operation: metadata.Operation, steps: int = 1) -> None:
        """Make a change without waiting for it."""
        self._client.submit(operation, size_bytes=_weight_bytes(operation, steps))

    @property
    def unanswered(self) -> int:
        """How many of this worker's operations are not known to be committed yet."""
        return self._client.unanswered

    async def wait_for_catalog_changes(self) -> None:
        """Wait as the callers of `change` do, for the changes that this node has applied."""
        await self._barrier.wait(*self._last_catalog_change)

    async def commit(self, operation: metadata.Operation, steps: int = 1) -> metadata.ChangeResult:
        """Return once it is committed, whoever has applied it. Raises RefusedError."""
        size_bytes = _weight_bytes(operation, steps)
        result: metadata.ChangeResult = await self._client.call(operation, size_bytes)
        if result.refusal:
            raise RefusedError(result.refusal)
        return result

    # For the node's own start, and its replica

    async def catch_up_after_start(self, registered_at: int) -> None:
        """Apply the node's own registration, and each index that it promised while starting."""
        await self.wait_applied(registered_at)
        while self.applied_index < self._promised_index:
            await self.wait_applied(self._promised_index)

    def advance(self, machine: MetadataMachine[CatalogT], index: int) -> None:
        if machine is not self._machine or machine.catalog_changes != self._catalog_changes_seen:
            self._catalog_changes_seen = machine.catalog_changes
            self._last_catalog_change = index, trio.current_time()
        self._machine, self.applied_index = machine, index
        self._leader_router.use_version(machine.registry.state.version)
        authors, machine.catalog_authors = machine.catalog_authors, {}
        if self.has_joined:
            self._reports.send(index, authors)
            for listener in self.on_change:
                listener()
        self._applied.unpark_all()

    async def _promise_applied(self, index: int) -> bool:
        """Confirm `index` once all workers of this node have applied it.

        A starting node confirms at once, so that it delays no change. It catches up before it
        serves.
        """
        self._promised_index = max(self._promised_index, index)
        if self.has_joined:
            await self.wait_applied(index)
            if siblings := self._messenger.siblings:
                await self._messenger.call_all(AWAIT_MIRRORED, index, inf, siblings)
        return True

    def note_abandoned(self) -> None:
        self.times_abandoned += 1
        for listener in self.on_abandoned:
            listener()


def _weight_bytes(operation: metadata.Operation, steps: int) -> int:
    """The size that an operation counts as when requests are batched.

    It is inflated so that a request fills up at STEPS_PER_ENTRY steps, before it would be slow to
    apply.
    """
    size_bytes = len(operation.change) if isinstance(operation, metadata.ChangeCatalog) else 0
    return max(size_bytes, steps * REQUEST_BYTES // STEPS_PER_ENTRY)
