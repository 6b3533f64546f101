"""Reads pages of streams: from this node's replicas, or from another node's."""

from collections.abc import Callable
from contextlib import suppress
from functools import partial
from random import Random
from typing import NamedTuple

import trio
from msgspec import Struct

from broker.queues.stream.machine import StreamMachine
from broker.queues.stream.scan import Cursor, Page, read_page
from broker.timers import Timers
from cluster.interface import Peers, Procedure, RaftGroups
from raft.replica import Replica
from storage.entry import Entry
from storage.errors import ShortageError, StorageError

RECHECK_S = 1.0  # Removing a replica wakes no reader, so waiting readers check this often.
LONG_POLL_S = 3.0
REMOTE_READ_TIMEOUT_S = LONG_POLL_S + 10
RETRY_S = 0.1
# Pages wait while a link's backlog is above this, so that they do not delay Raft's messages.
LINK_BACKLOG_BYTES = 2 << 20
LINK_BACKLOG_WAIT_S = 0.005


class PageRequest(Struct, array_like=True):
    """Asks another node for a stream's next page. It answers once there is one."""

    group: int
    cursor: Cursor
    node: str


class PageResponse(Struct, array_like=True):
    """A page from another node, and how far that node's replica had applied its log."""

    page: Page | None  # None if the node has no replica, or cannot read it now.
    index: int = 0


READ_PAGE = Procedure("stream-pull", PageRequest, PageResponse)


class LocalStream(NamedTuple):
    """A stream's replica on this node, with its state machine."""

    replica: Replica
    machine: StreamMachine

    def has_from(self, offset: int) -> bool:
        return self.machine.state.index.next_offset > offset

    def entry(self, index: int) -> Entry:
        """Read a log entry.

        Unlike `log.entry`, this evicts nothing from the cache during a replay.
        """
        return self.replica.log.entries(index, 0)[0]


class StreamReplicas:
    """Reads pages from the local replicas for any node, and fetches pages from other nodes."""

    def __init__(
        self,
        groups: RaftGroups,
        peers: Peers,
        timers: Timers,
        nursery: trio.Nursery,
        random: Random,
    ) -> None:
        self.node, self.scheduler = peers.name, groups.scheduler
        self._groups, self._peers, self._timers = groups, peers, timers
        self._nursery, self._random = nursery, random
        self._waiting: dict[int, dict[Callable[[], None], None]] = {}
        peers.serve(READ_PAGE, self._serve_page)

    # Local replicas

    def find(self, group: int) -> LocalStream | None:
        """Return the local replica, or None if it is unusable. Do not keep it across an await."""
        replica = self._groups.local_replicas.get(group)
        if replica and isinstance(replica.machine, StreamMachine) and not replica.is_falling_behind:
            return LocalStream(replica, replica.machine)
        return None

    def is_receiving_snapshot(self, group: int) -> bool:
        return self._groups.is_receiving_snapshot(group)

    def read(self, stream: LocalStream, cursor: Cursor) -> Page | None:
        """Read a page, or return None while the node has no file descriptor to spare.

        A replica that cannot be read is stopped, so that others take over, and gives an empty page.
        """
        try:
            return read_page(stream.machine.state, stream.entry, cursor)
        except ShortageError:
            return None
        except StorageError as error:
            self._groups.fail(stream.replica, error)
            return Page([], cursor)

    def call_on_change(self, group: int, callback: Callable[[], None]) -> None:
        """Call once, when the replica may have moved on, and at the latest after RECHECK_S."""
        if group not in self._waiting:
            self._waiting[group] = {}
            self._timers.call_within((self, group), RECHECK_S, partial(self.wake_readers, group))
        self._waiting[group][callback] = None

    def wake_readers(self, group: int) -> None:
        for callback in self._waiting.pop(group, ()):
            self.scheduler.soon(callback)

    async def changed(self, group: int) -> None:
        event = trio.Event()
        self.call_on_change(group, event.set)
        await event.wait()

    # Other nodes

    def request_page(
        self, group: int, cursor: Cursor, on_answer: Callable[[PageResponse], None]
    ) -> None:
        """`on_answer` is called once. If no node has a page, that is after a short pause."""
        self._nursery.start_soon(self._request, PageRequest(group, cursor, self.node), on_answer)

    async def _request(
        self, request: PageRequest, on_answer: Callable[[PageResponse], None]
    ) -> None:
        response = PageResponse(None)
        if source := self._source_of(request.group):
            with suppress(ConnectionError), trio.move_on_after(REMOTE_READ_TIMEOUT_S):
                response = await self._peers.call(source, READ_PAGE, request)
        if response.page is None:
            await trio.sleep(RETRY_S)
        on_answer(response)

    def _source_of(self, group: int) -> str | None:
        """Choose the leader or, without one, any replica. Each serves only committed messages."""
        if leader := self._groups.leader_of(group):
            return leader
        record, reachable = self._groups.record_of(group), self._peers.reachable()
        nodes = [n for n in record.nodes if n in reachable and n != self.node] if record else []
        return self._random.choice(nodes) if nodes else None

    async def _serve_page(self, request: PageRequest) -> PageResponse:
        group, offset = request.group, request.cursor.offset
        with trio.move_on_after(LONG_POLL_S):
            while (stream := self.find(group)) and not stream.has_from(offset):
                await self.changed(group)
        while self._peers.backlog_bytes(request.node) > LINK_BACKLOG_BYTES:
            await trio.sleep(LINK_BACKLOG_WAIT_S)
        if stream := self.find(group):
            return PageResponse(self.read(stream, request.cursor), stream.replica.state.index)
        return PageResponse(None)
