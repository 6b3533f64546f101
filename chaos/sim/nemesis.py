"""Strikes a simulated cluster with overlapping faults, and knows which errors they explain."""

from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path

import trio

from chaos.sim.auditor import Auditor
from chaos.sim.cluster import SimulatedCluster
from chaos.sim.health import group_records, missing_copies
from chaos.sim.node import SimulatedNode
from chaos.sim.timeline import ERROR_LEVELS, Line

# Around the batch, the election, the silence timeout and the grace period of consumers.
_DURATIONS_S = (0.005, 0.1, 0.5, 1.5, 2.5, 4.5)
_GAPS_S = (0.01, 0.2, 0.8, 2.0)
_SUPERVISE_S = 0.1

Fault = Callable[["Nemesis"], Awaitable[None]]


class Nemesis:
    def __init__(self, cluster: SimulatedCluster, auditor: Auditor) -> None:
        self.cluster, self.auditor, self.random = cluster, auditor, cluster.random
        self.delay_s = self.random.choice((0.0002, 0.002, 0.01))  # These two hold between faults.
        self.sync_latency_s = self.random.choice((0.0002, 0.002, 0.01))
        self.loses_disks = False  # If so, no group may be shrunk below three voters.
        self.rotten_files: list[Path] = []  # On the suspect.
        self.rotten_entries: list[tuple[int, int, int]] = []  # Its group, incarnation and index.
        self._suspect: SimulatedNode | None = None  # Has lost data, or may yet find that it has.
        self._excuses: dict[str, list[str]] = {}

    async def run(self, faults: Mapping[str, Fault], count: int, at_once: bool = False) -> None:
        """Returns once all are over. Nodes may still be down."""
        self.cluster.network.default_delay = self.delay_s, self.delay_s
        for node in self.cluster.nodes:
            node.disk.sync_latency_s = self.sync_latency_s
        async with trio.open_nursery() as supervision:
            supervision.start_soon(self.supervise)
            async with trio.open_nursery() as strikes:
                for name in self.random.choices(list(faults), k=count if faults else 0):
                    if not at_once:
                        await self._bide_time()
                    strikes.start_soon(faults[name], self, name=name)
            await self.linger()
            supervision.cancel_scope.cancel()
        self.cluster.heal()
        for node in self.cluster.nodes:
            node.disk.crash_after(None)
            node.disk.fail_sync_after(None)

    async def _bide_time(self) -> None:
        """Traffic is thin, so a fault at any old moment would seldom find an entry in flight."""
        await trio.sleep(self.random.uniform(0, self.random.choice(_GAPS_S)))
        with trio.move_on_after(0.3):
            await self.auditor.next_proposal()
            await self.within_a_commit()

    async def within_a_commit(self) -> None:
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

    async def linger(self) -> None:
        await trio.sleep(self.duration_s())

    def victim(self) -> SimulatedNode:
        """Half of the time, the leader of some group."""
        records = group_records(self.cluster)
        if records and self.random.random() < 0.5:
            leader = self.cluster.leader_of(self.random.choice(records).id)
            if leader:
                return leader
        return self.random.choice(self.cluster.nodes)

    def expendable(self) -> SimulatedNode | None:
        """A node whose data every group can do without. It then counts as lost until refilled."""
        if self._suspect and self._has_recovered(self._suspect):
            self._suspect, self.rotten_files, self.rotten_entries = None, [], []
        node = self._suspect or self.victim()
        records = [record for record in group_records(self.cluster) if record.durable]
        if not records or any(r.voters < 3 and r.is_held_by(node.name) for r in records):
            return None
        self._suspect = node
        return node

    def _has_recovered(self, node: SimulatedNode) -> bool:
        if not node.is_ready or node.disk.is_down or any(map(node.disk.exists, self.rotten_files)):
            return False
        logs = node.broker.services.cluster.holdings.store.logs
        for group, incarnation, index in self.rotten_entries:
            if (
                (log := logs.get(group))
                and log.incarnation == incarnation
                and index in log.needed()
            ):
                return False
        return not any(missing_copies(self.cluster))

    def excuse(self, node: SimulatedNode, *texts: str) -> None:
        """From now on, `node` may log errors that contain any of these."""
        self._excuses.setdefault(node.name, []).extend(texts)

    def explains(self, node_name: str, error: str) -> bool:
        return any(text in error for text in self._excuses.get(node_name, ()))

    def unexplained_errors(self) -> list[Line]:
        errors = [line for line in self.cluster.timeline.lines if line.level in ERROR_LEVELS]
        return [line for line in errors if not self.explains(line.node, str(line))]
