"""Connects a bridge to its own node in memory, so that a local end is a client like any other."""

from collections import deque
from collections.abc import Callable, Sequence
from errno import EPIPE
from itertools import count

import trio

from broker.auth.credentials import LoginError, Origin, PasswordCredentials, Principal
from broker.bridges.dialer import Dialer
from broker.bridges.errors import RemoteError
from broker.bridges.uri import BrokerUri
from broker.catalog.view import CatalogView
from broker.core.broker import Broker
from cluster.network import Address, Socket

BUFFER_BYTES = 256 << 10
_ORIGIN = Origin("127.0.0.1", "bridge")
# For a URI without a user. Whoever defined the bridge had access to the URI's vhost.
BRIDGE_USER = Principal("rmq-bridge", (), origin=_ORIGIN, is_operator=True)


class NodeDialer:
    """Connects to this node if a URI has no host, and otherwise over the network."""

    def __init__(
        self,
        node: str,
        remote: Dialer,
        broker: Broker,
        catalog: CatalogView,
        serve: Callable[[Socket, Principal], str | None],
    ) -> None:
        """`serve` takes the node's end of a connection, or returns why it does not."""
        self._node, self._remote, self._serve = node, remote, serve
        self._broker, self._catalog = broker, catalog
        self._numbers = count(1)

    async def dial(self, uri: BrokerUri) -> Socket:
        if uri.host:
            return await self._remote.dial(uri)
        principal = await self._log_in(uri)
        own, served = memory_sockets(Address(self._node, next(self._numbers)), Address("local", 0))
        if refusal := self._serve(served, principal):
            raise RemoteError(f"cannot connect to {uri}: {refusal}")
        return own

    async def _log_in(self, uri: BrokerUri) -> Principal:
        if uri.user is None:
            return BRIDGE_USER
        if uri.password is None:
            user = await self._catalog.find(lambda now: now.user(uri.user or ""))
            return Principal(user.name, user.tags, origin=_ORIGIN)
        try:
            credentials = PasswordCredentials(uri.user, uri.password.encode())
            return await self._broker.authenticate(credentials, *_ORIGIN)
        except LoginError:
            raise RemoteError(f"{uri}: the login was refused; the log has the cause") from None


class _Pipe:
    """Carries the bytes of one direction."""

    def __init__(self) -> None:
        self.pieces: deque[memoryview] = deque()
        self.size_bytes = 0
        self.is_closed = False
        self.changed = trio.lowlevel.ParkingLot()


def memory_sockets(one: Address, other: Address) -> tuple[Socket, Socket]:
    there, back = _Pipe(), _Pipe()
    return _MemorySocket(one, other, back, there), _MemorySocket(other, one, there, back)


class _MemorySocket:
    """One end of a connection within a process. What was sent before a close can still be read."""

    def __init__(self, local: Address, remote: Address, incoming: _Pipe, outgoing: _Pipe) -> None:
        self.local_address, self.remote_address = local, remote
        self._incoming, self._outgoing = incoming, outgoing

    async def receive(self, max_bytes: int) -> bytes:
        await self.wait_readable()
        return self.try_receive(max_bytes) or b""

    async def wait_readable(self) -> None:
        pipe = self._incoming
        if pipe.pieces or pipe.is_closed:
            await trio.lowlevel.checkpoint()
        while not (pipe.pieces or pipe.is_closed):
            await pipe.changed.park()

    async def serve_reads(self, on_readable: Callable[[], bool]) -> None:
        await self.wait_readable()
        while on_readable():
            await self.wait_readable()

    def try_receive(self, max_bytes: int) -> bytes | None:
        pipe, taken = self._incoming, []
        if not pipe.pieces:
            return b"" if pipe.is_closed else None
        while pipe.pieces and max_bytes:
            if len(piece := pipe.pieces.popleft()) > max_bytes:
                pipe.pieces.appendleft(piece[max_bytes:])
                piece = piece[:max_bytes]
            taken.append(piece)
            max_bytes -= len(piece)
            pipe.size_bytes -= len(piece)
        pipe.changed.unpark_all()
        return b"".join(taken)

    def try_send(self, data: bytes | memoryview) -> int:
        pipe = self._outgoing
        if pipe.is_closed:
            raise OSError(EPIPE, "the other end has closed")
        if piece := memoryview(data)[: BUFFER_BYTES - pipe.size_bytes]:
            pipe.pieces.append(piece)
            pipe.size_bytes += len(piece)
            pipe.changed.unpark_all()
        return len(piece)

    def try_send_parts(self, parts: Sequence[bytes | memoryview]) -> int:
        return self.try_send(b"".join(parts))

    async def wait_writable(self) -> None:
        pipe = self._outgoing
        await trio.lowlevel.checkpoint()
        while pipe.size_bytes > BUFFER_BYTES // 2 and not pipe.is_closed:
            await pipe.changed.park()

    def limit_unsent(self, size_bytes: int) -> None:
        """Do nothing, since no kernel holds its bytes."""

    def close(self) -> None:
        self._incoming.pieces.clear()
        for pipe in self._incoming, self._outgoing:
            pipe.is_closed = True
            pipe.changed.unpark_all()
