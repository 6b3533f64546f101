"""The clients that are connected to this node."""

from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any, Protocol, TypeVar

import trio

from broker.catalog.view import CatalogView
from broker.core.session import Session
from broker.model.errors import BrokerError, ForcedCloseError
from raft.scheduler import BatchScheduler

# Closing is limited by count and not by time, because each connection does most of the work later,
# in its own task.
CLOSED_PER_TURN = 20
STREAM_PROTOCOL = "stream"  # As a connection's description names it.

K = TypeVar("K")
Json = dict[str, Any]
Login = tuple[object, ...]  # All that decides whether a connection has lost its access.


class Client(Protocol):
    """A connection of any protocol. It describes itself in the shapes of the management API."""

    name: str
    session: Session | None  # None until the connection is open.

    def close_with(self, error: BrokerError) -> None:
        """Close the connection, and tell the client why."""

    def describe(self) -> Json: ...
    def describe_channels(self) -> Iterable[Json]: ...
    def describe_sessions(self) -> Iterable[Json]: ...
    def describe_consumers(self, queue: str | None) -> Iterable[Json]: ...
    def describe_publishers(self, queue: str | None) -> Iterable[Json]: ...


class ClientRegistry:
    """Knows this node's connections, and closes those that lose their user or virtual host."""

    def __init__(self, catalog: CatalogView, scheduler: BatchScheduler) -> None:
        self._catalog, self._scheduler = catalog, scheduler
        self._clients: dict[Client, Login | None] = {}
        self._by_name: dict[str, dict[Client, None]] = {}
        # Clients whose login has not been checked yet are kept under None.
        self._by_login: dict[Login | None, dict[Client, None]] = {}
        self._to_close: dict[Client, BrokerError] = {}
        self._emptied = trio.lowlevel.ParkingLot()
        self._access_version = -1
        catalog.on_change.append(self._close_revoked)

    def __iter__(self) -> Iterator[Client]:
        return iter(self._clients)

    def __len__(self) -> int:
        return len(self._clients)

    def named(self, name: str) -> Iterable[Client]:
        return self._by_name.get(name, ())

    def add(self, client: Client) -> None:
        self._by_name.setdefault(client.name, {})[client] = None
        self._file(client, None)

    def remove(self, client: Client) -> None:
        _discard(self._by_name, client.name, client)
        _discard(self._by_login, self._clients.pop(client), client)
        self._to_close.pop(client, None)
        if not self._clients:
            self._emptied.unpark_all()

    def close(self, clients: Iterable[Client], error: BrokerError) -> None:
        """Close a few at once, and the others in the following turns."""
        is_under_way = bool(self._to_close)
        for client in clients:
            self._to_close.setdefault(client, error)
        if not is_under_way:
            self._close_some()

    async def close_all(self, reason: str) -> None:
        """Returns once they have ended. The caller sets a deadline."""
        self.close(self, ForcedCloseError(reason))
        if self._clients:
            await self._emptied.park()

    def _close_some(self) -> None:
        for client in list(islice(self._to_close, CLOSED_PER_TURN)):
            client.close_with(self._to_close.pop(client))
        if self._to_close:
            self._scheduler.next(self._close_some)

    def _file(self, client: Client, login: Login | None) -> None:
        self._clients[client] = login
        self._by_login.setdefault(login, {})[client] = None

    def _close_revoked(self) -> None:
        """Checks each user and vhost once, however many connections they have."""
        if (version := self._catalog.now.access_version) == self._access_version:
            return
        self._access_version = version
        for client in self._by_login.pop(None, ()):
            session = client.session
            self._file(client, _login_of(session) if session else None)
        for login, clients in self._by_login.items():
            session = next(iter(clients)).session
            if login and session and (error := session.access.revocation()):
                for client in clients:
                    self._to_close.setdefault(client, error)
        self._close_some()


def _login_of(session: Session) -> Login:
    principal = session.access.principal
    backends = principal.login_backend, principal.rights_backend, principal.is_operator
    return session.user, session.vhost, *backends


def _discard(index: dict[K, dict[Client, None]], key: K, client: Client) -> None:
    del index[key][client]
    if not index[key]:
        del index[key]
