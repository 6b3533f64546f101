"""Lets a starting node take over a peer's history, so that a rolling restart loses none of it."""

from collections.abc import Hashable, Iterator, Sequence
from typing import TypeVar

from msgspec import Struct

from broker.catalog.catalog import Catalog
from broker.history.series import SeriesTable
from broker.history.tables import HistoryStart, HistoryTables
from broker.pacing import pace, paced
from cluster.interface import MetadataView, Peers, Procedure

TIMEOUT_S = 2
SERIES_PER_CALL = 50

K = TypeVar("K", bound=Hashable)


class _Wanted(Struct):
    """Names the series to send."""

    queues: list[int] = []
    vhosts: list[str] = []
    nodes: list[str] = []


class _Copy(Struct):
    """The rows of those of the wanted series that the peer has."""

    start: HistoryStart | None  # None while the peer is starting too.
    queues: dict[int, list[int]]
    vhosts: dict[str, list[int]]
    nodes: dict[str, list[int]]
    node_figures: list[str]


COPY_HISTORY = Procedure("copy-history", _Wanted, _Copy)


class HistoryCopier:
    """Copies the longest history among the peers, and serves such copies."""

    def __init__(
        self, tables: HistoryTables, peers: Peers, metadata: MetadataView[Catalog]
    ) -> None:
        self._tables, self._peers, self._metadata = tables, peers, metadata
        self._is_complete = False
        peers.serve(COPY_HISTORY, self._answer)

    async def copy(self, now_s: int) -> None:
        """If the peer stops answering, the series that were not copied begin now."""
        others = [node for node in self._peers.reachable() if node != self._peers.node]
        offers = await self._peers.call_all(COPY_HISTORY, _Wanted(), TIMEOUT_S, others)
        starts = [(each.start, node) for node, each in offers.items() if each.start]
        if starts:
            start, peer = min(starts)
            if await self._copy_from(peer, now_s):
                self._tables.start = start
        self._is_complete = True

    async def _copy_from(self, peer: str, now_s: int) -> bool:
        for wanted in self._requests():
            answers = await self._peers.call_all(COPY_HISTORY, wanted, TIMEOUT_S, [peer])
            if peer not in answers:
                return False
            await pace()
            self._adopt(answers[peer])
            await self._tables.queues.keep_within_budget(now_s)  # The peer may have more memory.
        return True

    def _requests(self) -> Iterator[_Wanted]:
        yield from (_Wanted(nodes=part) for part in _parts(list(self._metadata.registry.nodes)))
        yield from (_Wanted(queues=part) for part in _parts(list(self._metadata.catalog.queues)))
        yield from (_Wanted(vhosts=part) for part in _parts(list(self._metadata.catalog.vhosts)))

    def _adopt(self, copy: _Copy) -> None:
        tables = self._tables
        for group, rows in copy.queues.items():
            if queue := self._metadata.catalog.queues.get(group):
                tables.adopt_queue(group, queue.vhost, rows)
        for vhost, rows in copy.vhosts.items():
            tables.adopt_vhost(vhost, rows)
        if copy.node_figures == list(tables.nodes.figures):  # Another release may have others.
            for node, rows in copy.nodes.items():
                tables.nodes.replace(node, rows)

    async def _answer(self, wanted: _Wanted) -> _Copy:
        tables = self._tables
        return _Copy(
            tables.start if self._is_complete else None,
            await _rows_of(tables.queues, wanted.queues),
            await _rows_of(tables.vhosts, wanted.vhosts),
            await _rows_of(tables.nodes, wanted.nodes),
            list(tables.nodes.figures),
        )


def _parts(keys: list[K]) -> Iterator[list[K]]:
    return (keys[at : at + SERIES_PER_CALL] for at in range(0, len(keys), SERIES_PER_CALL))


async def _rows_of(table: SeriesTable[K], keys: Sequence[K]) -> dict[K, list[int]]:
    return {key: rows async for key in paced(keys) if (rows := table.rows(key))}
