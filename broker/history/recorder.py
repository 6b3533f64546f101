"""Receives the changes of all queues and nodes, and writes them into this node's history."""

import trio

from broker.catalog.catalog import Catalog
from broker.history.copying import HistoryCopier
from broker.history.sampler import CHANGES, Changes
from broker.history.series import STEP_S
from broker.history.tables import HistoryStart, HistoryTables
from broker.pacing import paced
from cluster.interface import MetadataView, Peers
from raft.periods import SHORTEST_PERIOD_S, next_period
from raft.replica import WallClock


class HistoryRecorder:
    """Records what every worker reports, so that this node can answer for the whole cluster."""

    def __init__(
        self, tables: HistoryTables, peers: Peers, metadata: MetadataView[Catalog], clock: WallClock
    ) -> None:
        self._tables, self._metadata, self._clock = tables, metadata, clock
        self._copier = HistoryCopier(tables, peers, metadata)
        # These two hold only the newest report of each, until it is recorded.
        self._queues: dict[int, tuple[str, list[int]]] = {}
        self._nodes: dict[str, dict[str, int]] = {}
        self._has_news = trio.Event()
        peers.listen(CHANGES, self.receive)
        metadata.on_group_changed.append(self._on_group_changed)
        metadata.on_group_deleted.append(self._on_group_deleted)

    def receive(self, sender: str, changes: Changes) -> None:
        self._queues |= changes.queues
        if changes.node:
            self._nodes[sender] = changes.node
        self._has_news.set()

    def _on_group_deleted(self, group: int) -> None:
        if not self._metadata.registry.is_origin(group):
            self._tables.remove_queue(group)
            self._has_news.set()

    def _on_group_changed(self, group: int) -> None:
        """A queue that is forced online goes on in a new group."""
        if (record := self._metadata.registry.groups.get(group)) and record.origin:
            self._tables.move_queue(record.origin, group)

    def _nearest_step_s(self) -> int:
        """Samples are taken at each step, and arrive a little later."""
        return round(self._clock() / 1000 / STEP_S) * STEP_S

    async def run(self) -> None:
        metadata, tables = self._metadata, self._tables
        while not metadata.has_joined:
            await next_period(SHORTEST_PERIOD_S)
        next_step_s = (self._clock() // 1000 // STEP_S + 1) * STEP_S
        # A cluster without queues is taken to have had no messages before.
        time_s = next_step_s if metadata.catalog.queues else 0
        tables.start = HistoryStart(time_s, metadata.registry.state.next_group)
        await self._copier.copy(self._nearest_step_s())
        checked_index = 0
        while True:
            await self._has_news.wait()
            self._has_news = trio.Event()
            await self._record(self._nearest_step_s())
            if checked_index != metadata.applied_index:
                checked_index = metadata.applied_index
                await tables.forget_deleted(metadata.catalog, metadata.registry)

    async def _record(self, time_s: int) -> None:
        queues, nodes, self._queues, self._nodes = self._queues, self._nodes, {}, {}
        for node, report in nodes.items():
            self._tables.record_node(node, time_s, report)
        async for group, (vhost, values) in paced(queues.items()):
            if not self._metadata.registry.is_deleted(group):
                self._tables.record_queue(group, vhost, time_s, values)
        await self._tables.finish_round(time_s)
