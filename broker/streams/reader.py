"""Follows a stream, on this node's replica if it can and through another node if not."""

from contextlib import suppress

import trio

from broker.streams.operations import Position
from broker.streams.replicas import LONG_POLL_S, PULL, Pull, Pulled, Replica, Replicas
from broker.streams.scan import Chunk, Cursor, Page
from raft.turn import Job

RETRY_S = 0.1
PULL_TIMEOUT_S = LONG_POLL_S + 10


async def read_until(replicas: Replicas, group: int, position: Position, end: int) -> list[Chunk]:
    """One page from `position`, or none if nothing is left before `end`. Callers set a deadline."""
    ready = trio.lowlevel.ParkingLot()

    def wake() -> None:
        ready.unpark()

    reader = Reader(replicas, group, position, wake)
    while reader.cursor.offset < end:
        if chunks := reader.read():
            return chunks
        await ready.park()
    return []


class Reader:
    """Knows no client protocol. It holds at most one page, and the stream never waits for it."""

    def __init__(self, replicas: Replicas, group: int, position: Position, on_ready: Job) -> None:
        self.cursor = Cursor(position.offset, position.not_before_ms)
        self._replicas, self._group, self._on_ready = replicas, group, on_ready
        self._cluster = replicas.services.cluster
        self._pulled: Page | None = None
        self._is_pulling = False
        # A replica lags until it reaches an index that the stream had after that replica began.
        self._incarnation = self._incarnation_of(replicas.find(group))
        self._current_index = position.index

    def read(self) -> list[Chunk]:
        """The next messages. If there are none, `on_ready` is called when to ask again."""
        page, self._pulled = self._pulled, None
        if page is None:
            page = self._read_locally()
        if page is None:
            return []
        self.cursor = page.cursor
        if not page.chunks:
            self._cluster.host.turn.next(self._on_ready)
        return page.chunks

    def _read_locally(self) -> Page | None:
        replica = self._replicas.find(self._group)
        if replica and replica.has_from(self.cursor.offset):
            return self._replicas.read(replica, self.cursor)
        if replica:
            self._replicas.call_on_change(self._group, self._on_ready)
        if not (replica and self._is_current(replica)) and not self._is_pulling:
            self._is_pulling = True
            self._replicas.services.nursery.start_soon(self._pull)
        return None

    def _is_current(self, replica: Replica) -> bool:
        group = replica.group
        if group.office:
            return True
        if group.id in self._cluster.host.shipping.receiving:
            return False
        is_known = self._incarnation_of(replica) == self._incarnation
        return is_known and group.state.index >= self._current_index

    @staticmethod
    def _incarnation_of(replica: Replica | None) -> int | None:
        return replica.group.log.incarnation if replica else None

    async def _pull(self) -> None:
        pull, pulled = Pull(self._group, self.cursor, self._cluster.name), Pulled(None)
        if source := self._source():
            with suppress(ConnectionError), trio.move_on_after(PULL_TIMEOUT_S):
                pulled = await self._cluster.messenger.call(source, PULL, pull)
        if pulled.page is None:
            await trio.sleep(RETRY_S)
        else:
            incarnation = self._incarnation_of(self._replicas.find(self._group))
            if incarnation != self._incarnation:
                self._incarnation, self._current_index = incarnation, pulled.index
            if self.cursor == pull.cursor:  # Or else this node's replica was faster.
                self._pulled = pulled.page
        self._is_pulling = False
        self._on_ready()

    def _source(self) -> str | None:
        """The leader, or without one any replica: none gives more than is committed."""
        cluster = self._cluster
        if leader := cluster.leader_of(self._group):
            return leader
        record = cluster.metadata.registry.groups.get(self._group)
        peers = [node for node in record.nodes if node in cluster.messenger.peers] if record else []
        return self._replicas.services.random.choice(peers) if peers else None
