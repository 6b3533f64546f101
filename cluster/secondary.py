"""A secondary worker's part in the cluster: it runs replicas, and follows its primary."""

from collections import deque
from collections.abc import Awaitable, Callable

import trio

from cluster.clock import WorkerClock, monotonic_ms
from cluster.leases import AWAIT_MIRRORED
from cluster.links import Hello
from cluster.metadata import CatalogT
from cluster.network import Listener
from cluster.partition_monitor import PartitionMonitor
from cluster.worker import ClusterWorker
from cluster.workers import messages
from cluster.workers.messages import MetadataEntries, NodeState, Update, WorkerReport, WorkerUpdate
from cluster.workers.mirror import MetadataMirror
from cluster.workers.siblings import RestartNeeded
from raft.periods import next_period
from raft.replica import WallClock
from raft.turns import current_turn


class _PrimaryClock:
    """Tells the time that the primary has agreed with the other nodes."""

    is_settled, skew_ms = True, 0

    def __init__(self, wall_clock: WallClock) -> None:
        self.offset_ms: int | None = None
        self._wall_clock = wall_clock

    def now_ms(self) -> int:
        return self._wall_clock() if self.offset_ms is None else self.offset_ms + monotonic_ms()

    def review(self) -> None:
        """The primary does that."""


class _PrimaryPartitions(PartitionMonitor):
    """Holds the primary's view of partitions, so that all workers pause and resume together."""

    async def check(self, elapsed_s: float) -> None:
        """The primary does that."""


class SecondaryWorker(ClusterWorker[CatalogT]):
    """Takes the metadata, the lease, the time and the list of peers from the node's primary."""

    _partition_monitor_type = _PrimaryPartitions

    def _new_clock(self, wall_clock: WallClock) -> WorkerClock:
        self._primary_clock = _PrimaryClock(wall_clock)
        return self._primary_clock

    def _build_role(self) -> None:
        self._mirror = MetadataMirror(self._new_catalog(), self._advance_metadata)
        # It stays short: a worker that does not get to it is restarted after a few seconds.
        self._updates: deque[Update] = deque()
        self._follower = trio.lowlevel.ParkingLot()
        self._primary_has_started, self._serving = trio.Event(), trio.Event()
        self._registered = self.metadata.registration = trio.Event()
        self._reported_at = 0.0
        self.messenger.links.accepts_peer = self._worker_links.accepts
        self.messenger.listen(messages.UPDATE, self._on_update)
        self.messenger.serve(AWAIT_MIRRORED, self._await_mirrored)

    def stop_with(
        self,
        close_clients: Callable[[], Awaitable[None]],
        close_store: Callable[[], Awaitable[None]],
    ) -> None:
        """Say what to do when the primary asks for each step of a clean stop."""

        async def leave(_: bool) -> bool:
            await close_clients()
            await self.leave()
            return True

        async def close(_: bool) -> bool:
            await close_store()
            return True

        self.messenger.serve(messages.LEAVE, leave)
        self.messenger.serve(messages.CLOSE_STORE, close)

    def _hello(self) -> Hello:
        storage = self.storage
        cluster_id = 0  # Only primaries compare it. Their link vouches for this boot id.
        ids = storage.identity.node_id, storage.boot_id, cluster_id
        return Hello(self.own.name, *ids, worker_count=self.own.total)

    async def join(self, listener: Listener) -> None:
        """Start the worker's tasks. Returns once its node serves clients."""
        nursery = self._nursery
        await self._start_queues()
        self._start_tasks(listener)
        nursery.start_soon(self._follow_primary)
        nursery.start_soon(self._watch_primary)
        await self._serving.wait()
        self._start_monitors()

    def _on_update(self, _: str, wrapped: WorkerUpdate) -> None:
        self._primary_has_started.set()
        self._updates.append(wrapped.update)
        self._follower.unpark()
        if isinstance(wrapped.update, NodeState):
            storage = self.storage
            report = WorkerReport(storage.synced_ticket, storage.directory.promised_bytes())
            self.messenger.tell(self.name, messages.REPORT, report)
            self._reported_at = trio.current_time()

    async def _follow_primary(self) -> None:
        turn = current_turn()
        while True:
            if not self._updates:
                await self._follower.park()
            elif turn.is_over():
                await turn.wait()
            update = self._updates.popleft()
            if isinstance(update, NodeState):
                self._adopt(update)
            elif isinstance(update, MetadataEntries):
                self._mirror.apply(update)
            else:
                await self._mirror.restore(update)

    def _adopt(self, state: NodeState) -> None:
        self._worker_links.follow(state.peers)
        self._primary_clock.offset_ms = state.clock_offset_ms
        self._partitions.state = state.partition
        self.storage.directory.leave_free(state.promised_bytes)
        if state.has_caught_up and not self._has_caught_up:
            self._has_caught_up = True
            self._follow_registry(everything=True)
            self._registered.set()
        if state.has_joined and not self.metadata.has_joined:
            self._begin_serving()
            self._serving.set()
        self.metadata.lease.extend(state.lease_expires_at)
        if state.times_abandoned > self.metadata.times_abandoned:
            self.metadata.note_abandoned()

    async def _await_mirrored(self, index: int) -> bool:
        await self.metadata.wait_applied(index)
        return True

    async def _watch_primary(self) -> None:
        """Raises RestartNeeded. A stall of this process counts as one period."""
        await self._primary_has_started.wait()  # Restoring its replicas may take any time.
        links, period_s, silent_s = self.messenger.links, messages.EXCHANGE_S, 0.0
        while silent_s < messages.RESTART_AFTER_S + self._options.silence_s:
            since = trio.current_time()
            await next_period(period_s)
            if self._reported_at < since:  # The primary's state may be behind a large message.
                links.send_heartbeat(self.name)
            silent_s = 0 if links.heard_at(self.name) > since else silent_s + period_s
            if silent_s > period_s + self._options.silence_s:
                self._worker_links.follow({})  # The other nodes have given up on this one.
        raise RestartNeeded("worker 0 does not answer")
