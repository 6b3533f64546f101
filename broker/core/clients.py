"""The clients that are connected to this node, and lists of those of the whole cluster."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, Protocol

import trio
from msgspec import Struct
from structlog.typing import FilteringBoundLogger

from broker.catalog.view import CatalogView
from broker.core.session import Session
from broker.formats.tables import to_json
from broker.model.errors import BrokerError, ForcedCloseError
from broker.pacing import paced
from broker.queues.fifo.machine import QueueMachine
from cluster.interface import Peers, Procedure, RaftGroups

TIMEOUT_S = 0.4
STREAM_PROTOCOL = "stream"  # As a connection's description names it.

Json = dict[str, Any]


class Client(Protocol):
    """A connection of any protocol. It describes itself in the shapes of the management API."""

    name: str
    session: Session | None  # None until the connection is open.

    def close_with(self, error: BrokerError) -> None:
        """Close the connection, and tell the client why."""

    def describe(self) -> Json: ...
    def describe_channels(self) -> Iterable[Json]: ...
    def describe_consumers(self, queue: str | None) -> Iterable[Json]: ...
    def describe_publishers(self, queue: str | None) -> Iterable[Json]: ...


class ClientRegistry:
    """Knows this node's connections, and closes those that lose their user or virtual host."""

    def __init__(self, catalog: CatalogView) -> None:
        self._catalog = catalog
        self._clients: dict[Client, None] = {}
        self._emptied = trio.lowlevel.ParkingLot()
        self._access_version = -1
        catalog.on_change.append(self._close_revoked)

    def __iter__(self) -> Iterator[Client]:
        return iter(self._clients)

    def __len__(self) -> int:
        return len(self._clients)

    def add(self, client: Client) -> None:
        self._clients[client] = None

    def remove(self, client: Client) -> None:
        del self._clients[client]
        if not self._clients:
            self._emptied.unpark_all()

    async def close_all(self, reason: str) -> None:
        """Returns once they have ended. The caller sets a deadline."""
        for client in self:
            client.close_with(ForcedCloseError(reason))
        if self._clients:
            await self._emptied.park()

    def _close_revoked(self) -> None:
        if (version := self._catalog.now.access_version) != self._access_version:
            self._access_version = version
            for client in self:
                if client.session and (error := client.session.access.revocation()):
                    client.close_with(error)


class ClientFilter(Struct):
    """Which clients a list or a request to close means. None stands for any."""

    vhosts: list[str] | None = None
    user: str | None = None
    connection: str | None = None
    queue: str | None = None

    def includes(self, client: Client) -> bool:
        session = client.session
        return (
            session is not None
            and (self.vhosts is None or session.vhost in self.vhosts)
            and self.user in (None, session.user)
            and self.connection in (None, client.name)
        )


class _CloseRequest(Struct):
    """Asks a node to close some of its connections."""

    scope: ClientFilter
    reason: str


CONNECTIONS = Procedure("list-connections", ClientFilter, list[Json])
CHANNELS = Procedure("list-channels", ClientFilter, list[Json])
CONSUMERS = Procedure("list-consumers", ClientFilter, list[Json])
PUBLISHERS = Procedure("list-stream-publishers", ClientFilter, list[Json])
ACTIVE_HOLDERS = Procedure("active-holders", list[int], list[tuple[int, str, int]])
CLOSE = Procedure("close-connections", _CloseRequest, int)


class ClusterClients:
    """Lists and closes the connections of all nodes, and answers such requests for this one."""

    def __init__(
        self, peers: Peers, groups: RaftGroups, clients: ClientRegistry, log: FilteringBoundLogger
    ) -> None:
        self._peers, self._groups, self._clients, self._log = peers, groups, clients, log
        peers.serve(CONNECTIONS, lambda f: self._describe(f, lambda c: [c.describe()]))
        peers.serve(CHANNELS, lambda f: self._describe(f, lambda c: c.describe_channels()))
        peers.serve(CONSUMERS, lambda f: self._describe(f, lambda c: c.describe_consumers(f.queue)))
        peers.serve(
            PUBLISHERS, lambda f: self._describe(f, lambda c: c.describe_publishers(f.queue))
        )
        peers.serve(ACTIVE_HOLDERS, self._active_holders)
        peers.serve(CLOSE, self._close)

    async def connections(self, wanted: ClientFilter) -> list[Json]:
        return await self._gather(CONNECTIONS, wanted)

    async def channels(self, wanted: ClientFilter) -> list[Json]:
        return await self._gather(CHANNELS, wanted)

    async def publishers(self, wanted: ClientFilter) -> list[Json]:
        return await self._gather(PUBLISHERS, wanted)

    async def consumers(self, wanted: ClientFilter) -> list[Json]:
        """Only a queue's leader knows which of its single active consumers is the one."""
        consumers = await self._gather(CONSUMERS, wanted)
        candidates = [(each, holder) for each in consumers if (holder := each.pop("holder"))]
        if groups := sorted({holder[0] for _, holder in candidates}):
            answers = await self._peers.call_all(ACTIVE_HOLDERS, groups, TIMEOUT_S)
            active = {holder for answer in answers.values() for holder in answer}
            for consumer, holder in candidates:
                consumer["active"] = tuple(holder) in active
                consumer["activity_status"] = "single_active" if consumer["active"] else "waiting"
        return consumers

    async def close(self, wanted: ClientFilter, reason: str) -> int:
        """Returns how many connections were closed."""
        answers = await self._peers.call_all(CLOSE, _CloseRequest(wanted, reason), TIMEOUT_S)
        return sum(answers.values())

    async def _gather(
        self, procedure: Procedure[ClientFilter, list[Json]], wanted: ClientFilter
    ) -> list[Json]:
        answers = await self._peers.call_all(procedure, wanted, TIMEOUT_S)
        return [item for node in sorted(answers) for item in answers[node]]

    # Answering for this node

    async def _describe(
        self, wanted: ClientFilter, describe: Callable[[Client], Iterable[Json]]
    ) -> list[Json]:
        def items() -> Iterator[Json]:
            for client in list(filter(wanted.includes, self._clients)):
                try:
                    yield from map(to_json, describe(client))
                except Exception:  # A fault in a front end must not end the node.
                    self._log.exception("a connection cannot be described", connection=client.name)

        return [item async for item in paced(items())]

    async def _active_holders(self, groups: list[int]) -> list[tuple[int, str, int]]:
        replicas = [self._groups.local_replicas.get(group) for group in groups]
        return [
            (replica.id, *replica.machine.holders.active)
            for replica in replicas
            if replica and replica.is_established and isinstance(replica.machine, QueueMachine)
            if replica.machine.holders.active
        ]

    async def _close(self, request: _CloseRequest) -> int:
        clients = list(filter(request.scope.includes, self._clients))
        for client in clients:
            client.close_with(ForcedCloseError(request.reason))
        return len(clients)
