"""Injects overlapping faults into a simulated cluster, and knows which errors they explain."""

from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Mapping
from contextlib import asynccontextmanager
from pathlib import Path

import trio

from chaos.sim.cluster import SimulatedCluster
from chaos.sim.health import group_records, missing_copies
from chaos.sim.invariants import RaftInvariantChecker
from chaos.sim.node import SimulatedNode
from chaos.sim.timeline import ERROR_LEVELS, TimelineEntry
from storage.files import SEGMENT, SNAPSHOT

# These straddle the lengths of a batch, an election, the silence timeout and a consumer's grace.
_DURATIONS_S = (0.005, 0.1, 0.5, 1.5, 2.5, 4.5)
_GAPS_S = (0.01, 0.2, 0.8, 2.0)
_SUPERVISE_S = 0.1
_RECOVERY_S = 20

Fault = Callable[["Nemesis"], Awaitable[None]]


class Nemesis:
    """Schedules faults, restarts nodes, and keeps the loss of data within what is survivable."""

    def __init__(self, cluster: SimulatedCluster, invariants: RaftInvariantChecker) -> None:
        self.cluster, self.invariants, self.random = cluster, invariants, cluster.random
        self.delay_s = self.random.choice((0.0002, 0.002, 0.01))  # Both apply between faults.
        self.sync_latency_s = self.random.choice((0.0002, 0.002, 0.01))
        self.loses_disks = False  # If so, no group may be shrunk below three voters.
        self.damaged_files: list[Path] = []  # On the damaged node.
        self.damaged_entries: list[tuple[int, int, int]] = []  # Its group, incarnation and index.
        self.violations: list[str] = []  # What faults that check the cluster's response found.
        self._damaged_node: SimulatedNode | None = None  # Has lost data, perhaps unknowingly.
        self._is_reserved = False  # No fault may lose data, except the one that set this.
        self._allowed_errors: dict[str, list[str]] = {}
        self._active_faults = 0  # Faults that have begun, and neither ended nor asked to be alone.
        self._exclusive = trio.StrictFIFOLock()

    async def run(
        self,
        faults: Mapping[str, Fault],
        count: int,
        at_once: bool = False,
        only_once: Collection[str] = (),
    ) -> None:
        """Inject up to `count` faults, and return once all have ended. Nodes may still be down."""
        names = self.random.choices(list(faults), k=count if faults else 0)
        names = [n for at, n in enumerate(names) if n not in only_once or n not in names[:at]]
        self.cluster.network.default_delay = self.delay_s, self.delay_s
        for node in self.cluster.nodes:
            node.disk.sync_latency_s = self.sync_latency_s
        async with trio.open_nursery() as supervision:
            supervision.start_soon(self.supervise)
            async with trio.open_nursery() as running_faults:
                for name in names:
                    if not at_once:
                        await self._wait_for_entry_in_flight()
                    while self._exclusive.locked():
                        await trio.sleep(_SUPERVISE_S)
                    self._active_faults += 1
                    running_faults.start_soon(self._inject, faults[name], name=name)
            await self.sleep_fault_duration()
            supervision.cancel_scope.cancel()
        self._clear_faults()

    async def _inject(self, fault: Fault) -> None:
        await fault(self)
        self._active_faults -= 1

    def _clear_faults(self) -> None:
        self.cluster.heal()
        for node in self.cluster.nodes:
            node.disk.crash_after(None)
            node.disk.fail_sync_after(None)

    @asynccontextmanager
    async def alone(self) -> AsyncIterator[bool]:
        """Wait for the other faults to end, and start no more until the block is left.

        Yields whether the cluster has fully recovered. Only then can a fault demand progress.
        """
        self._active_faults -= 1
        async with self._exclusive:
            while self._active_faults:
                await trio.sleep(_SUPERVISE_S)
            self._clear_faults()
            with trio.move_on_after(_RECOVERY_S):
                while not self._is_serving():
                    await trio.sleep(0.25)
            try:
                yield self._is_serving() and not self._has_damaged_node()
            finally:
                self._active_faults += 1

    def _is_serving(self) -> bool:
        nodes = [node for node in self.cluster.nodes if not node.stays_off]
        return all(
            node.is_ready and not node.disk.is_down and self._is_linked(node, len(nodes) - 1)
            for node in nodes
        ) and not any(missing_copies(self.cluster))

    @staticmethod
    def _is_linked(node: SimulatedNode, peers: int) -> bool:
        member = node.parts.cluster
        return len(member.messenger.peers) >= peers and not member.health.is_cut_off

    async def _wait_for_entry_in_flight(self) -> None:
        """Traffic is light, so a fault at a random moment would seldom interrupt a commit."""
        await trio.sleep(self.random.uniform(0, self.random.choice(_GAPS_S)))
        with trio.move_on_after(0.3):
            await self.invariants.next_proposal()
            await self.sleep_part_of_a_commit()

    async def sleep_part_of_a_commit(self) -> None:
        await trio.sleep(self.random.uniform(0, 3 * self.delay_s + 2 * self.sync_latency_s))

    async def supervise(self, promptly: bool = False) -> None:
        """Start the nodes that are down, each after a while."""
        due_at_s: dict[SimulatedNode, float] = {}
        while True:
            for node in self.cluster.nodes:
                if node.is_running or node.stays_off:
                    due_at_s.pop(node, None)
                elif node not in due_at_s and not promptly:
                    due_at_s[node] = trio.current_time() + self.duration_s() - _SUPERVISE_S
                elif promptly or trio.current_time() >= due_at_s[node]:
                    node.start()
            await trio.sleep(_SUPERVISE_S)

    def duration_s(self) -> float:
        return self.random.choice(_DURATIONS_S) * self.random.uniform(0.5, 1)

    async def sleep_fault_duration(self) -> None:
        await trio.sleep(self.duration_s())

    def victim(self) -> SimulatedNode:
        """Choose a node for a fault. Half of the time it is the leader of some group."""
        records = group_records(self.cluster)
        if records and self.random.random() < 0.5:
            leader = self.cluster.leader_of(self.random.choice(records).id)
            if leader:
                return leader
        # A machine that has been removed for good cannot show what a fault expects of it.
        return self.random.choice([node for node in self.cluster.nodes if not node.stays_off])

    def pick_data_loss_victim(self) -> SimulatedNode | None:
        """Choose a node whose data every group can afford to lose, if there is one.

        It is the only node that may lose data until it has been refilled.
        """
        if self._is_reserved:
            return None
        node = (
            self._damaged_node if self._damaged_node and self._has_damaged_node() else self.victim()
        )
        records = [record for record in group_records(self.cluster) if record.durable]
        if not records or any(r.voters < 3 and r.is_held_by(node.name) for r in records):
            return None
        self._damaged_node = node
        return node

    def reserve(self, node: SimulatedNode) -> None:
        """No other fault may lose data until `end_reservation`, nor until `node` is refilled."""
        self._damaged_node, self._is_reserved = node, True

    def end_reservation(self) -> None:
        self._is_reserved = False

    def _has_damaged_node(self) -> bool:
        if self._damaged_node and not self._is_reserved and self._has_recovered(self._damaged_node):
            self._damaged_node, self.damaged_files, self.damaged_entries = None, [], []
        return self._damaged_node is not None

    def pick_first_data_loss_victim(self) -> SimulatedNode | None:
        """As `pick_data_loss_victim`, but return None while any node still lacks data."""
        return None if self._has_damaged_node() else self.pick_data_loss_victim()

    def _has_recovered(self, node: SimulatedNode) -> bool:
        if not node.is_ready or node.disk.is_down or self._has_damaged_file(node):
            return False
        stores = [worker.cluster.storage.store for worker in node.workers]
        logs = {group: log for store in stores for group, log in store.logs.items()}
        for group, incarnation, index in self.damaged_entries:
            if (
                (log := logs.get(group))
                and log.incarnation == incarnation
                and index in log.needed()
            ):
                return False
        return not any(missing_copies(self.cluster))

    def _has_damaged_file(self, node: SimulatedNode) -> bool:
        """A segment or snapshot keeps its name when it moves to another worker's store."""
        names = [path.name for path in self.damaged_files if path.suffix in (SEGMENT, SNAPSHOT)]
        has_moved = names and any(path.name in names for path in node.stored_files())
        return bool(has_moved) or any(map(node.disk.exists, self.damaged_files))

    def allow_errors(self, node: SimulatedNode, *texts: str) -> None:
        """From now on, `node` may log errors that contain any of these."""
        self._allowed_errors.setdefault(node.label, []).extend(texts)

    def allowed_errors(self, node_name: str) -> list[str]:
        return self._allowed_errors.get(node_name, [])

    def explains(self, node_name: str, error: str) -> bool:
        return any(text in error for text in self.allowed_errors(node_name))

    def unexplained_errors(self) -> list[TimelineEntry]:
        peer, lines = self.cluster.peer, self.cluster.timeline.lines
        foreign = [node.label for node in peer.machines] if peer else []  # It has its own nemesis.
        errors = [line for line in lines if line.level in ERROR_LEVELS and line.node not in foreign]
        return [line for line in errors if not self.explains(line.node, str(line))]
