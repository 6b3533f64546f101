"""Lists and closes the clients of the whole cluster."""

import weakref
from collections.abc import Awaitable, Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import count, islice
from typing import NamedTuple

import trio
from msgspec import Struct
from structlog.typing import FilteringBoundLogger

from broker.core.clients import Client, ClientRegistry, Json
from broker.formats.tables import to_json
from broker.model.errors import ForcedCloseError, UnavailableError
from broker.pacing import pace, paced
from broker.queues.fifo.machine import QueueMachine
from cluster.interface import Peers, Procedure, RaftGroups
from raft.workers import node_of

TIMEOUT_S = 0.4
LATER_PAGE_TIMEOUT_S = 10  # The node has answered, so it is busy and not silent.
PAGE_ROWS = 100
OPEN_LISTS = 256  # Beyond this many unfinished lists, the least recently used is forgotten.
FORGET_AFTER_S = 120

TakeRows = Callable[[list[Json]], Awaitable[None]]


class ClientFilter(Struct):
    """Which clients a list or a request to close means. None stands for any."""

    vhosts: list[str] | None = None
    user: str | None = None
    connection: str | None = None
    queue: str | None = None

    def select(self, registry: ClientRegistry) -> list[Client]:
        vhosts = None if self.vhosts is None else set(self.vhosts)
        return [
            client
            for client in (registry if self.connection is None else registry.named(self.connection))
            if (session := client.session)
            and (vhosts is None or session.vhost in vhosts)
            and self.user in (None, session.user)
        ]


class _CloseRequest(Struct):
    """Asks a node to close some of its connections."""

    scope: ClientFilter
    reason: str


class _PageRequest(Struct):
    """Asks a node for the first page of a list, or with a cursor for the next."""

    subject: str  # The name of the call that returns the whole list.
    scope: ClientFilter
    cursor: int | None = None


class _Page(Struct):
    """Some rows of a list. Without a cursor, they are the last."""

    rows: list[Json]
    cursor: int | None = None
    is_forgotten: bool = False


class _OpenList(NamedTuple):
    """A list of this node's clients, of which some node has yet to ask for the rest."""

    next_request: _PageRequest
    rows: Iterator[Json | None]
    used_at: float


Subject = Procedure[ClientFilter, list[Json]]

# The first release knows only these four, which return a whole list at once.
CONNECTIONS = Procedure("list-connections", ClientFilter, list[Json])
CHANNELS = Procedure("list-channels", ClientFilter, list[Json])
CONSUMERS = Procedure("list-consumers", ClientFilter, list[Json])
PUBLISHERS = Procedure("list-stream-publishers", ClientFilter, list[Json])
SESSIONS = Procedure("list-sessions", ClientFilter, list[Json])  # Those of AMQP 1.0.
PAGE = Procedure("list-clients-page", _PageRequest, _Page)
ACTIVE_HOLDERS = Procedure("active-holders", list[int], list[tuple[int, str, int]])
CLOSE = Procedure("close-connections", _CloseRequest, int)

_DESCRIBERS: dict[str, Callable[[Client, str | None], Iterable[Json]]] = {
    CONNECTIONS.name: lambda client, _: [client.describe()],
    CHANNELS.name: lambda client, _: client.describe_channels(),
    SESSIONS.name: lambda client, _: client.describe_sessions(),
    CONSUMERS.name: lambda client, queue: client.describe_consumers(queue),
    PUBLISHERS.name: lambda client, queue: client.describe_publishers(queue),
}


class ClusterClients:
    """Lists and closes the connections of all nodes, and answers such requests for this one."""

    def __init__(
        self, peers: Peers, groups: RaftGroups, clients: ClientRegistry, log: FilteringBoundLogger
    ) -> None:
        self._peers, self._groups, self._clients, self._log = peers, groups, clients, log
        self._open_lists: dict[int, _OpenList] = {}  # By cursor, in the order of their last use.
        self._cursors = count(1)
        for subject in (CONNECTIONS, CHANNELS, CONSUMERS, PUBLISHERS, SESSIONS):
            peers.serve(subject, partial(self._whole_list, subject.name))
        peers.serve(PAGE, self._page)
        peers.serve(ACTIVE_HOLDERS, self._active_holders)
        peers.serve(CLOSE, self._close)

    async def list_in_pages(self, subject: Subject, wanted: ClientFilter, take: TakeRows) -> None:
        """Pass each page to `take` before asking for the next. A silent node is left out."""
        await pace()
        request = _PageRequest(subject.name, wanted)
        pages = await self._first_pages(subject, request)
        for worker in sorted(pages):
            page = pages.pop(worker)
            while True:
                if subject is CONSUMERS:
                    await self._mark_active(page.rows)
                await take(page.rows)
                if page.cursor is None:
                    break
                page = await self._next_page(
                    worker, _PageRequest(subject.name, wanted, page.cursor)
                )

    async def close(self, wanted: ClientFilter, reason: str) -> int:
        """Returns how many connections are being closed."""
        answers = await self._peers.call_all(CLOSE, _CloseRequest(wanted, reason), TIMEOUT_S)
        return sum(answers.values())

    async def _first_pages(self, subject: Subject, request: _PageRequest) -> dict[str, _Page]:
        pages = {self._peers.name: await self._page(request)}

        async def ask(worker: str) -> None:
            with suppress(ConnectionError):
                try:
                    pages[worker] = await self._peers.call(worker, PAGE, request)
                except ConnectionError:  # It may run the first release.
                    pages[worker] = _Page(await self._peers.call(worker, subject, request.scope))

        with trio.move_on_after(TIMEOUT_S):
            async with trio.open_nursery() as nursery:
                for worker in self._peers.workers():
                    if worker != self._peers.name:
                        nursery.start_soon(ask, worker)
        return pages

    async def _next_page(self, worker: str, request: _PageRequest) -> _Page:
        await pace()
        with trio.move_on_after(LATER_PAGE_TIMEOUT_S), suppress(ConnectionError):
            if not (page := await self._peers.call(worker, PAGE, request)).is_forgotten:
                return page
        raise UnavailableError(f"node '{node_of(worker)}' did not finish its list of clients")

    async def _mark_active(self, consumers: list[Json]) -> None:
        """Only a queue's leader knows which of its single active consumers is the one."""
        candidates = [(each, holder) for each in consumers if (holder := each.pop("holder"))]
        if groups := sorted({holder[0] for _, holder in candidates}):
            answers = await self._peers.call_all(ACTIVE_HOLDERS, groups, TIMEOUT_S)
            active = {holder for answer in answers.values() for holder in answer}
            for consumer, holder in candidates:
                consumer["active"] = tuple(holder) in active
                consumer["activity_status"] = "single_active" if consumer["active"] else "waiting"

    # Answering for this worker

    def _rows(self, subject: str, wanted: ClientFilter) -> Iterator[Json | None]:
        """Yield the rows, and None after each client.

        The None lets the caller pause even while it passes many clients that have no rows.
        """
        # A list that nobody finishes must not keep closed connections in memory.
        for reference in [weakref.ref(client) for client in wanted.select(self._clients)]:
            if (client := reference()) is None:
                continue
            try:
                if client.session:  # It may have ended since the list began.
                    rows = _DESCRIBERS[subject](client, wanted.queue)
                    yield from map(to_json, map(self._with_worker, rows))
            except Exception:  # A fault in a front end must not end the node.
                self._log.exception("a connection cannot be described", connection=client.name)
            yield None

    def _with_worker(self, row: Json) -> Json:
        """A queue knows a consumer by its worker, of which front ends know nothing."""
        if holder := row.get("holder"):
            row["holder"] = holder[0], self._peers.name, holder[1]
        return row

    async def _whole_list(self, subject: str, wanted: ClientFilter) -> list[Json]:
        return [row async for row in paced(self._rows(subject, wanted)) if row]

    async def _page(self, request: _PageRequest) -> _Page:
        if request.cursor is None:
            rows = self._rows(request.subject, request.scope)
        else:
            open_list = self._open_lists.get(request.cursor)
            # The cursor may be from before a restart, and now belong to another caller.
            if open_list is None or open_list.next_request != request:
                return _Page([], is_forgotten=True)
            rows = self._open_lists.pop(request.cursor).rows
        steps = list(islice(rows, PAGE_ROWS))
        cursor = self._keep_open(request, rows) if len(steps) == PAGE_ROWS else None
        return _Page([row for row in steps if row], cursor)

    def _keep_open(self, request: _PageRequest, rows: Iterator[Json | None]) -> int:
        now, lists = trio.current_time(), self._open_lists
        for cursor, oldest in list(lists.items()):
            if len(lists) < OPEN_LISTS and now - oldest.used_at < FORGET_AFTER_S:
                break
            del lists[cursor]
        cursor = next(self._cursors)
        lists[cursor] = _OpenList(_PageRequest(request.subject, request.scope, cursor), rows, now)
        return cursor

    async def _active_holders(self, groups: list[int]) -> list[tuple[int, str, int]]:
        replicas = [self._groups.local_replicas.get(group) for group in groups]
        return [
            (replica.id, *replica.machine.holders.active)
            for replica in replicas
            if replica and replica.is_established and isinstance(replica.machine, QueueMachine)
            if replica.machine.holders.active
        ]

    async def _close(self, request: _CloseRequest) -> int:
        clients = request.scope.select(self._clients)
        self._clients.close(clients, ForcedCloseError(request.reason))
        return len(clients)
