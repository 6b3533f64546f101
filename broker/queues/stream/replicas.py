"""Reads pages of streams: from this worker's replicas, or from another worker's."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from random import Random
from typing import NamedTuple, TypeVar

import trio
from msgspec import Struct
from msgspec.structs import replace

from broker.model.queue_options import Dialect
from broker.pacing import paced
from broker.queues.stream import operations as op
from broker.queues.stream.machine import StreamMachine
from broker.queues.stream.read_ahead import ReadAheadPool
from broker.queues.stream.scan import PAGE_BYTES, Cursor, Page, read_page
from broker.timers import Timers
from cluster.interface import Peers, Procedure, RaftGroups
from raft.replica import Replica
from raft.scheduler import Job
from storage.entry import Entry
from storage.errors import ShortageError, StorageError

RECHECK_S = 1.0  # Removing a replica wakes no reader, so waiting readers check this often.
LONG_POLL_S = 3.0
REMOTE_READ_TIMEOUT_S = LONG_POLL_S + 10
RETRY_S = 0.1
RECENT_PAGES = 8  # Kept for a turn, so that readers whom one append has woken share the scan.
# Pages wait while a link's backlog is above this, so that they do not delay Raft's messages.
LINK_BACKLOG_BYTES = 2 << 20
LINK_BACKLOG_WAIT_S = 0.005
# For each node, how many pages are served in a turn once its link or the turn was full.
LATE_PAGES_PER_TURN = 8


class PageRequest(Struct, array_like=True):
    """Asks another node for a stream's next page. It answers once there is one."""

    group: int
    cursor: Cursor
    node: str  # The worker that asks.
    page_bytes: int = PAGE_BYTES  # Older releases ignore it.
    least_index: int = 0  # A replica that has applied less lags, so it must not wait for the page.


class PageResponse(Struct, array_like=True):
    """A page from another node, and how far that node's replica had applied its log."""

    page: Page | None  # None if the node has no replica, or cannot read it now.
    index: int = 0
    last_batch_offset: int = 0


class StartRequest(Struct):
    """Asks a replica where a consumer would start, while the stream has no leader."""

    group: int
    start: op.StartPoint


READ_PAGE = Procedure("stream-pull", PageRequest, PageResponse)
# These two stay within a node. The list is empty if its replica cannot tell.
READ_DIALECT = Procedure("stream-dialect", int, list[Dialect])
RESOLVE_START = Procedure("stream-start", StartRequest, list[op.Position])

In = TypeVar("In")
Out = TypeVar("Out")
OnAnswer = Callable[[PageResponse], None]


class LocalStream(NamedTuple):
    """A stream's replica in this worker, with its state machine."""

    replica: Replica
    machine: StreamMachine

    def has_from(self, offset: int) -> bool:
        return self.machine.state.index.next_offset > offset

    def entry(self, index: int) -> Entry:
        """Read a log entry.

        Unlike `log.entry`, this evicts nothing from the cache during a replay.
        """
        return self.replica.log.entries(index, 0)[0]


class _WaitingReaders(NamedTuple):
    """The readers that wait at the end of a local replica, and its state when they began."""

    condition: object
    callbacks: dict[Job, None]


class StreamReplicas:
    """Reads pages from the local replicas for any worker, and fetches pages from others."""

    def __init__(
        self,
        groups: RaftGroups,
        peers: Peers,
        timers: Timers,
        nursery: trio.Nursery,
        random: Random,
        read_ahead: ReadAheadPool,
    ) -> None:
        self.node, self.scheduler, self.read_ahead = peers.node, groups.scheduler, read_ahead
        self._groups, self._peers, self._timers = groups, peers, timers
        self._nursery, self._random = nursery, random
        self._waiting: dict[int, dict[Job, None]] = {}
        self._at_end: dict[int, _WaitingReaders] = {}
        self._recent_pages: dict[tuple[int, int, Cursor, int], Page] = {}
        self._requests: dict[tuple[int, int, int], list[OnAnswer]] = {}
        self._late_pages = defaultdict[str, trio.Semaphore](
            lambda: trio.Semaphore(LATE_PAGES_PER_TURN)
        )
        self._last_batch_offsets: dict[int, int] = {}  # As other workers have last reported them.
        groups.on_deleted.append(self._forget)
        peers.serve(READ_PAGE, self._serve_page)
        peers.serve(READ_DIALECT, self._serve_dialect)
        peers.serve(RESOLVE_START, self._serve_start)

    # Local replicas

    def find(self, group: int) -> LocalStream | None:
        """Return the local replica, or None if it is unusable. Do not keep it across an await."""
        replica = self._groups.local_replicas.get(group)
        if replica and isinstance(replica.machine, StreamMachine) and not replica.is_falling_behind:
            return LocalStream(replica, replica.machine)
        return None

    def is_receiving_snapshot(self, group: int) -> bool:
        return self._groups.is_receiving_snapshot(group)

    def read(self, stream: LocalStream, cursor: Cursor, page_bytes: int) -> Page | None:
        """Read a page, or return None while the node has no file descriptor to spare.

        A replica that cannot be read is stopped, so that others take over, and gives an empty page.
        """
        key = stream.replica.id, stream.replica.state.index, cursor, page_bytes
        if page := self._recent_pages.get(key):
            return page
        try:
            page = read_page(stream.machine.state, stream.entry, cursor, page_bytes)
        except ShortageError:
            return None
        except StorageError as error:
            self._groups.fail(stream.replica, error)
            return Page([], cursor)
        if len(self._recent_pages) >= RECENT_PAGES:
            self._recent_pages.clear()
        self._recent_pages[key] = page
        self.scheduler.next(self._recent_pages.clear)
        return page

    def call_on_change(self, group: int, callback: Job) -> None:
        """Call once, when the replica may have moved on, and at the latest after RECHECK_S."""
        if group not in self._waiting:
            self._waiting[group] = {}
            self._check_later(group)
        self._waiting[group][callback] = None

    def call_on_append(self, stream: LocalStream, callback: Job) -> None:
        """Call once, when the replica has more messages or may no longer be the one to read."""
        group = stream.replica.id
        if group not in self._at_end:
            self._at_end[group] = _WaitingReaders(self._condition_of(stream), {})
            self._check_later(group)
        self._at_end[group].callbacks[callback] = None

    def stop_waiting(self, group: int, callback: Job) -> None:
        if readers := self._at_end.get(group):
            readers.callbacks.pop(callback, None)
            if not readers.callbacks:
                del self._at_end[group]

    def _condition_of(self, stream: LocalStream) -> object:
        replica, next_offset = stream.replica, stream.machine.state.index.next_offset
        is_receiving = self.is_receiving_snapshot(replica.id)
        return next_offset, replica.log.incarnation, replica.leadership is None, is_receiving

    def wake_readers(self, group: int) -> None:
        for callback in self._waiting.pop(group, ()):
            self.scheduler.soon(callback)
        if readers := self._at_end.get(group):
            stream = self.find(group)
            if stream is None or self._condition_of(stream) != readers.condition:
                for callback in self._at_end.pop(group).callbacks:
                    self.scheduler.soon(callback)

    def _check_later(self, group: int) -> None:
        self._timers.call_within((self, group), RECHECK_S, partial(self._check, group))

    def _check(self, group: int) -> None:
        self.wake_readers(group)
        if group in self._at_end:
            self._check_later(group)

    async def changed(self, group: int) -> None:
        event = trio.Event()
        self.call_on_change(group, event.set)
        await event.wait()

    # This node's replica, whichever worker has it

    async def dialect_on_this_node(self, group: int) -> Dialect | None:
        return await self._ask_on_this_node(group, READ_DIALECT, group)

    async def start_on_this_node(self, group: int, start: op.StartPoint) -> op.Position | None:
        """Resolve a start point. Returns None if a leader's answer could differ."""
        return await self._ask_on_this_node(group, RESOLVE_START, StartRequest(group, start))

    async def _ask_on_this_node(
        self, group: int, procedure: Procedure[In, list[Out]], request: In
    ) -> Out | None:
        if worker := self._groups.worker_on_this_node(group):
            with suppress(ConnectionError):
                return next(iter(await self._peers.call(worker, procedure, request)), None)
        return None

    async def _serve_dialect(self, group: int) -> list[Dialect]:
        stream = self.find(group)
        if stream and stream.machine.state.metadata_index:
            return [stream.machine.state.rules.dialect]
        return []

    async def _serve_start(self, request: StartRequest) -> list[op.Position]:
        if stream := self.find(request.group):
            start = request.start
            is_held = start.origin is op.StartKind.OFFSET and stream.has_from(start.number - 1)
            if is_held or start.origin is op.StartKind.FIRST:
                return [stream.machine.resolve(start, stream.replica.now_ms())]
        return []

    # Pages from other workers

    def last_batch_offset(self, group: int) -> int:
        """The newest batch's offset, by the local replica or the last page from another."""
        if local := self.find(group):
            return local.machine.state.index.last_batch_offset
        return self._last_batch_offsets.get(group, 0)

    def _forget(self, group: int) -> None:
        self._last_batch_offsets.pop(group, None)

    def request_page(
        self, group: int, cursor: Cursor, page_bytes: int, current_index: int, on_answer: OnAnswer
    ) -> None:
        """`on_answer` is called once. If no node has a page, that is after a short pause.

        Readers at the same offset share one request. The stream has reached `current_index`.
        """
        key = group, cursor.offset, cursor.not_before_ms
        if key not in self._requests:
            self._requests[key] = []
            request = PageRequest(group, cursor, self._peers.name, page_bytes, current_index)
            self._nursery.start_soon(self._request, request, key)
        self._requests[key].append(on_answer)

    async def _request(self, request: PageRequest, key: tuple[int, int, int]) -> None:
        response = await self._call(request)
        if response.page and self._groups.record_of(request.group):
            self._last_batch_offsets[request.group] = response.last_batch_offset
        first, *others = self._requests.pop(key)
        first(response)
        if not others:
            return

        def drop_page(_max_bytes: int) -> int:
            response.page = None  # The remaining readers ask again.
            return 0

        size_bytes = response.page.memory_bytes() if response.page else 0
        self.read_ahead.keep(drop_page, size_bytes)
        async for on_answer in paced(others):
            self.read_ahead.keep(drop_page, 0)
            on_answer(response)
            self.read_ahead.keep(drop_page, size_bytes if response.page else 0)
        self.read_ahead.keep(drop_page, 0)

    async def _call(self, request: PageRequest) -> PageResponse:
        """Ask this node's own replica first, which spares the network and the leader."""
        response, nearest = PageResponse(None), self._groups.worker_on_this_node(request.group)
        if nearest in self._peers.siblings:
            response = await self._ask(nearest, request)
        if response.page is None:
            response = await self._ask(
                self._source_of(request.group), replace(request, least_index=0)
            )
        if response.page is None:
            await trio.sleep(RETRY_S)
        return response

    async def _ask(self, worker: str | None, request: PageRequest) -> PageResponse:
        if worker:
            with suppress(ConnectionError), trio.move_on_after(REMOTE_READ_TIMEOUT_S):
                return await self._peers.call(worker, READ_PAGE, request)
        return PageResponse(None)

    def _source_of(self, group: int) -> str | None:
        """Choose the leader or, without one, any replica. Each serves only committed messages."""
        if leader := self._groups.leading_worker(group):
            return leader
        workers = self._groups.replica_workers(group)
        return self._random.choice(workers) if workers else None

    async def _serve_page(self, request: PageRequest) -> PageResponse:
        group, offset = request.group, request.cursor.offset
        with trio.move_on_after(LONG_POLL_S):
            while (stream := self.find(group)) and not stream.has_from(offset):
                if request.least_index and self._lags(stream, request.least_index):
                    return PageResponse(None)
                await self.changed(group)
        if self._is_link_full(request.node) or self.scheduler.turn.is_over():
            async with self._late_pages[request.node]:
                while self._is_link_full(request.node):
                    await trio.sleep(LINK_BACKLOG_WAIT_S)
        if stream := self.find(group):
            page = self.read(stream, request.cursor, min(request.page_bytes, PAGE_BYTES))
            last_batch_offset = stream.machine.state.index.last_batch_offset
            return PageResponse(page, stream.replica.state.index, last_batch_offset)
        return PageResponse(None)

    def _lags(self, stream: LocalStream, index: int) -> bool:
        return stream.replica.state.index < index or self.is_receiving_snapshot(stream.replica.id)

    def _is_link_full(self, node: str) -> bool:
        return self._peers.backlog_bytes(node) > LINK_BACKLOG_BYTES
