"""Follows a stream, on this worker's replica if it can and through another worker if not."""

from collections.abc import Iterator
from functools import partial

import trio
from msgspec.structs import replace

from broker.model.message import MessageFormat
from broker.queues.stream.batches import split_for_conversion
from broker.queues.stream.operations import Position
from broker.queues.stream.read_ahead import SMALL_BYTES, Trim
from broker.queues.stream.replicas import LocalStream, PageResponse, StreamReplicas
from broker.queues.stream.scan import PAGE_BYTES, Chunk, Cursor, Page
from raft.scheduler import Job

FIRST_PAGE_BYTES = SMALL_BYTES // 2


class Waker:
    """Lets a task wait for a reader's `on_ready`."""

    def __init__(self) -> None:
        self._waiting = trio.lowlevel.ParkingLot()

    async def wait(self) -> None:
        await self._waiting.park()

    def wake(self) -> None:
        self._waiting.unpark()


async def first_chunk(
    replicas: StreamReplicas, group: int, position: Position, end: int, wire_format: MessageFormat
) -> Chunk | None:
    """The first chunk from `position`, unless none is left before `end`.

    The caller sets a deadline.
    """
    ready = Waker()
    reader = StreamReader(replicas, group, position, wire_format, ready.wake)
    try:
        while not reader.head and reader.next_offset < end and not reader.fill():
            await ready.wait()
        return reader.head
    finally:
        reader.close()


class StreamReader:
    """Reads one stream page by page, in chunks that are quick to convert to `wire_format`.

    A slow reader never holds up the stream. The read-ahead pool may evict its page whenever its
    owner is not running. The reader then starts again with a small page, and doubles the size for
    each page that it finishes.
    """

    def __init__(
        self,
        replicas: StreamReplicas,
        group: int,
        position: Position,
        wire_format: MessageFormat,
        on_ready: Job,
        trim_owner: Trim = lambda _: 0,
    ) -> None:
        """`trim_owner` frees what the owner has built from chunks, when memory is short.

        It must call `move_to` if that drops messages which were not yet delivered.
        """
        self.head: Chunk | None = None  # The next chunk, if it has been read.
        self._replicas, self._group, self._wire_format = replicas, group, wire_format
        self._on_ready, self._trim_owner = on_ready, trim_owner
        self._cursor = Cursor(position.offset, position.not_before_ms)  # Of the next page.
        self._last_cursor = self._cursor  # From which the latest page was read.
        self._page: Page | None = None
        self._rest: Iterator[Chunk] = iter(())  # The page's chunks after `head`.
        self._next_page_bytes = FIRST_PAGE_BYTES
        self._page_bytes = self._owner_bytes = 0
        self._is_requesting = self._is_closed = self._is_charged = False
        # The local replica counts as lagging until it has applied `_current_index`, which is an
        # index that the stream reported after this incarnation of the replica began.
        self._incarnation = _incarnation_of(replicas.find(group))
        self._current_index = position.index

    @property
    def next_offset(self) -> int:
        return self.head.offsets[0] if self.head else self._cursor.offset

    def fill(self) -> bool:
        """Return whether there is a `head`. If not, `on_ready` is called when to ask again."""
        if self.head is None and (page := self._read_locally()):
            self._begin(page)
            if self.head is None:
                self._replicas.scheduler.next(self._on_ready)
        return self.head is not None

    def advance(self) -> None:
        """Go on to the page's next chunk."""
        self.head = next(self._rest, None)
        if self.head is None:
            self._page, self._page_bytes = None, 0

    def move_to(self, offset: int) -> None:
        """Drop the page, and read from that offset next."""
        self._cursor = replace(self._last_cursor, offset=offset)
        self._rest = iter(())
        self.advance()

    def close(self) -> None:
        self._is_closed = True
        self._replicas.stop_waiting(self._group, self._on_ready)
        self.move_to(self.next_offset)
        self.keep(0)

    # Memory

    def keep(self, owner_bytes: int) -> None:
        """Charge the page, and what the owner has made of it. Call this before other jobs run."""
        if self._page and not self._page_bytes:
            self._page_bytes = self._page.memory_bytes()
        self._owner_bytes, size_bytes = owner_bytes, owner_bytes + self._page_bytes
        if size_bytes or self._is_charged:
            self._is_charged = size_bytes > 0
            self._replicas.read_ahead.keep(self._trim, size_bytes)

    def _trim(self, max_bytes: int) -> int:
        if self.head:
            self.move_to(self.next_offset)
        self._next_page_bytes = FIRST_PAGE_BYTES
        self._owner_bytes = self._trim_owner(max_bytes)
        return self._owner_bytes

    # Reading

    def _begin(self, page: Page) -> None:
        self._last_cursor, self._cursor, self._page = self._cursor, page.cursor, page
        self._rest = split_for_conversion(page.chunks, self._wire_format)
        self._next_page_bytes = min(PAGE_BYTES, 2 * self._next_page_bytes)
        self.advance()

    def _read_locally(self) -> Page | None:
        replicas, group, cursor = self._replicas, self._group, self._cursor
        stream = replicas.find(group)
        if stream and stream.has_from(cursor.offset):
            if (page := replicas.read(stream, cursor, self._next_page_bytes)) is None:
                replicas.call_on_change(group, self._on_ready)
            return page
        if stream:
            replicas.call_on_append(stream, self._on_ready)
        if not (stream and self._is_current(stream)) and not self._is_requesting:
            self._is_requesting = True
            on_answer = partial(self._on_remote_page, cursor)
            page_bytes = self._next_page_bytes
            replicas.request_page(group, cursor, page_bytes, self._current_index, on_answer)
        return None

    def _is_current(self, stream: LocalStream) -> bool:
        if stream.replica.leadership:
            return True
        if self._replicas.is_receiving_snapshot(self._group):
            return False
        is_known = _incarnation_of(stream) == self._incarnation
        return is_known and stream.replica.state.index >= self._current_index

    def _on_remote_page(self, asked_from: Cursor, response: PageResponse) -> None:
        self._is_requesting = False
        if self._is_closed:
            return
        if response.page is not None:
            incarnation = _incarnation_of(self._replicas.find(self._group))
            if incarnation is None:
                self._current_index = max(self._current_index, response.index)
            if incarnation != self._incarnation:
                self._incarnation, self._current_index = incarnation, response.index
            # Otherwise the local replica has supplied the page first.
            if self._cursor == asked_from and not self.head:
                self._begin(response.page)
        self._on_ready()  # At once, so that the page is used before it can be taken back.
        self.keep(self._owner_bytes)


def _incarnation_of(stream: LocalStream | None) -> int | None:
    return stream.replica.log.incarnation if stream else None
