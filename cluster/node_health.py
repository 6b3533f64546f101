"""The condition of this node: its side of a partition, its disk, its clock and its alarms."""

from collections.abc import Callable
from typing import Any, NamedTuple

import trio

from cluster.alarms import FaultAlarms
from cluster.clock import WorkerClock
from cluster.disk_monitor import DiskMonitor
from cluster.metadata_view import MetadataView
from cluster.node_storage import WorkerStorage
from cluster.partition_monitor import PartitionMonitor, PartitionStatus
from cluster.registry import NON_VOTER, NodeRecord
from raft.multi_raft import MultiRaft
from raft.periods import SHORTEST_PERIOD_S, next_period, period_end
from storage.latency import LatencyHistogram

CHECK_EVERY_S = 0.25
IDLE_CHECK_EVERY_S = 1.0


class DiskUsage(NamedTuple):
    """How much room the data directory has, and how far its writes are behind."""

    free_bytes: int
    is_full: bool  # For new messages. Acks may still have room.
    unsynced_bytes: int


class NodeHealth:
    """Answers whether this node can serve clients, and what an operator should know of it."""

    def __init__(
        self,
        storage: WorkerStorage,
        raft: MultiRaft,
        metadata: MetadataView[Any],
        partitions: PartitionMonitor,
        disk: DiskMonitor,
        clock: WorkerClock,
        alarms: FaultAlarms,
    ) -> None:
        self.on_check: list[Callable[[], None]] = []  # Called after each periodic check.
        self.has_clients: Callable[[], bool] = lambda: False
        self.elections_won = 0  # Of groups with more than one voter.
        self._storage, self._metadata, self._partitions = storage, metadata, partitions
        self._raft, self._disk, self._clock, self._alarms = raft, disk, clock, alarms
        self._checked_ticket = 0  # How far the WAL had got at the last check.

    async def check_forever(self) -> None:
        """Check less often while the node has no client, no write and no fault."""
        pause_s = CHECK_EVERY_S
        while True:
            if self._is_idle():
                await self._wait_while_idle()
                # A fault may have gone unseen for longer than usual, so the next check makes up.
                pause_s = 2 * CHECK_EVERY_S - SHORTEST_PERIOD_S
            else:
                await trio.sleep(pause_s)
                pause_s = CHECK_EVERY_S
            await self._check()

    async def _wait_while_idle(self) -> None:
        due_at = period_end(IDLE_CHECK_EVERY_S) - SHORTEST_PERIOD_S / 2
        while True:
            await next_period(SHORTEST_PERIOD_S)
            if trio.current_time() > due_at or not self._is_idle():
                return

    def _is_idle(self) -> bool:
        store = self._storage.store
        is_writing = store.awaited_ticket or store.last_written_ticket != self._checked_ticket
        if is_writing or self.has_clients():
            return False
        return self._partitions.is_settled and self._clock.is_settled

    async def _check(self) -> None:
        self._checked_ticket = self._storage.store.last_written_ticket
        await self._partitions.check(CHECK_EVERY_S)
        self._disk.check(CHECK_EVERY_S)
        self._clock.review()
        for listener in self.on_check:
            listener()

    @property
    def own_record(self) -> NodeRecord | None:
        """This node's record in the registry, or None if that is of an earlier node id."""
        identity = self._storage.identity
        node = self._metadata.registry.nodes.get(identity.name)
        return node if node and node.node_id == identity.node_id else None

    # Partitions

    @property
    def is_cut_off(self) -> bool:
        """Whether it has been without a metadata leader for longer than an election takes."""
        return self._partitions.is_cut_off

    @property
    def is_paused(self) -> bool:
        """Whether it is cut off in the mode pause-minority."""
        return self._partitions.is_paused

    @property
    def may_confirm_by_name(self) -> bool:
        """Whether it is cut off in the mode autoheal, or is about to be."""
        return self._partitions.may_confirm_by_name

    @property
    def has_metadata_leader(self) -> bool:
        return self._partitions.has_leader

    @property
    def pause_count(self) -> int:
        return self._partitions.pauses

    def unreachable_nodes(self) -> list[str]:
        return self._partitions.unreachable()

    async def partition_statuses(self) -> dict[str, PartitionStatus]:
        """The status of every node that answers in time, this one included."""
        return await self._partitions.statuses()

    async def running_nodes(self) -> list[str]:
        """The members to which this node has a link, or any node that answers it."""
        statuses = (await self.partition_statuses()).values()
        return [
            name
            for name in self._metadata.registry.nodes
            if any(name not in status.unreachable_since_ms for status in statuses)
        ]

    # Faults

    def working_nodes(self) -> list[str]:
        """The reachable nodes whose disk answers."""
        return self._alarms.working_nodes()

    def is_working_voter(self, name: str) -> bool:
        """Whether commits may wait for that node."""
        node = self._metadata.registry.nodes.get(name)
        return node is not None and node.role != NON_VOTER and name in self.working_nodes()

    def fault_alarms(self, node: str) -> list[str]:
        return self._alarms.of(node)

    @property
    def clock_skew_ms(self) -> int:
        return self._clock.skew_ms

    @property
    def is_disk_hung(self) -> bool:
        return self._disk.is_hung

    def disk_usage(self) -> DiskUsage:
        store, spool = self._storage.store, self._storage.spool
        # A hung disk's backlog no longer grows, and waiting for it would be waiting for ever.
        unsynced_bytes = 0 if self._disk.is_hung else store.pending_bytes
        is_full = store.is_short_of_space or spool.is_full
        is_full |= self._raft.has_messages_waiting_for_space()
        return DiskUsage(store.free_bytes(), is_full, unsynced_bytes + spool.pending_bytes)

    @property
    def sync_latencies(self) -> LatencyHistogram:
        return self._storage.store.sync_latencies
