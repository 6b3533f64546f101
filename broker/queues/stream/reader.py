"""Follows a stream, on this node's replica if it can and through another node if not."""

from functools import partial

import trio

from broker.queues.stream.operations import Position
from broker.queues.stream.replicas import LocalStream, PageResponse, StreamReplicas
from broker.queues.stream.scan import Chunk, Cursor, Page
from raft.scheduler import Job


async def read_until(
    replicas: StreamReplicas, group: int, position: Position, end: int
) -> list[Chunk]:
    """Read one page from `position`, or nothing if none is left before `end`.

    The caller sets a deadline.
    """
    ready = trio.lowlevel.ParkingLot()

    def wake() -> None:
        ready.unpark()

    reader = StreamReader(replicas, group, position, wake)
    while reader.cursor.offset < end:
        if chunks := reader.read():
            return chunks
        await ready.park()
    return []


class StreamReader:
    """Reads one stream page by page. It buffers at most one page, and never slows the stream."""

    def __init__(
        self, replicas: StreamReplicas, group: int, position: Position, on_ready: Job
    ) -> None:
        self.cursor = Cursor(position.offset, position.not_before_ms)
        self._replicas, self._group, self._on_ready = replicas, group, on_ready
        self._remote_page: Page | None = None
        self._is_requesting = False
        # The local replica counts as lagging until it has applied `_current_index`, which is an
        # index that the stream reported after this incarnation of the replica began.
        self._incarnation = _incarnation_of(replicas.find(group))
        self._current_index = position.index

    def read(self) -> list[Chunk]:
        """The next messages. If there are none, `on_ready` is called when to ask again."""
        page, self._remote_page = self._remote_page, None
        if page is None:
            page = self._read_locally()
        if page is None:
            return []
        self.cursor = page.cursor
        if not page.chunks:
            self._replicas.scheduler.next(self._on_ready)
        return page.chunks

    def _read_locally(self) -> Page | None:
        stream = self._replicas.find(self._group)
        if stream and stream.has_from(self.cursor.offset):
            if (page := self._replicas.read(stream, self.cursor)) is None:
                self._replicas.call_on_change(self._group, self._on_ready)
            return page
        if stream:
            self._replicas.call_on_change(self._group, self._on_ready)
        if not (stream and self._is_current(stream)) and not self._is_requesting:
            self._is_requesting = True
            on_answer = partial(self._on_remote_page, self.cursor)
            self._replicas.request_page(self._group, self.cursor, on_answer)
        return None

    def _is_current(self, stream: LocalStream) -> bool:
        if stream.replica.leadership:
            return True
        if self._replicas.is_receiving_snapshot(self._group):
            return False
        is_known = _incarnation_of(stream) == self._incarnation
        return is_known and stream.replica.state.index >= self._current_index

    def _on_remote_page(self, asked_from: Cursor, response: PageResponse) -> None:
        if response.page is not None:
            incarnation = _incarnation_of(self._replicas.find(self._group))
            if incarnation != self._incarnation:
                self._incarnation, self._current_index = incarnation, response.index
            if self.cursor == asked_from:  # Or else this node's replica was faster.
                self._remote_page = response.page
        self._is_requesting = False
        self._on_ready()


def _incarnation_of(stream: LocalStream | None) -> int | None:
    return stream.replica.log.incarnation if stream else None
