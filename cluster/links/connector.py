"""Turns sockets into authenticated connections, and logs each cause of refusal once."""

from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial

import trio
from structlog.typing import FilteringBoundLogger

from cluster.links import handshake
from cluster.links.connection import Connection
from cluster.links.credentials import Credentials
from cluster.links.errors import PeerError
from cluster.links.handshake import Greeting, Hello
from cluster.network import Address, Network, Socket

MAX_PENDING_HANDSHAKES = 256
SILENT_REDIAL_S = 1.0
# A connection for a secondary worker begins with this plus its number. TLS begins with 0x16.
WORKER_PREFIX = 0x80
_CONNECT_TIMEOUT_S = 10.0
_HANDSHAKE_TIMEOUT_FACTOR = 5
_LINGER_S = 1.0
_MAX_REMEMBERED_REFUSALS = 1024


class LinkConnector:
    """Dials peers, and runs the TLS and greeting handshake on new connections."""

    def __init__(
        self,
        network: Network,
        credentials: Credentials,
        hello: Callable[[], Hello],
        log: FilteringBoundLogger,
        silence_s: float,
    ) -> None:
        self.port = 0  # Where this node listens.
        self._network = network
        self._credentials = credentials
        self._hello = hello
        self._log = log
        self._silence_s = max(silence_s, SILENT_REDIAL_S)
        self._handshake_s = _HANDSHAKE_TIMEOUT_FACTOR * self._silence_s
        self._pending: dict[Connection, None] = {}  # Oldest first, like the refusals.
        self._logged_refusals: dict[tuple[str, str], None] = {}

    async def connect(self, address: Address, worker_number: int = 0) -> Socket:
        """Connect, with a new attempt each second. Earlier ones go on, since DNS can be slow."""
        sockets: list[Socket] = []
        failure = ConnectionError(f"{address} does not answer")

        async def attempt() -> None:
            nonlocal failure
            try:
                sockets.append(await self._network.connect(address))
            except OSError as error:
                failure = ConnectionError(f"cannot connect to {address}: {error}")
            nursery.cancel_scope.cancel()

        try:
            with trio.move_on_after(_CONNECT_TIMEOUT_S):
                async with trio.open_nursery() as nursery:
                    while True:
                        nursery.start_soon(attempt)
                        await trio.sleep(SILENT_REDIAL_S)
            if not sockets:
                raise failure
            if worker_number:
                with suppress(OSError):  # The handshake fails then too.
                    sockets[-1].try_send(bytes([WORKER_PREFIX + worker_number]))
            return sockets.pop()
        finally:
            for spare in sockets:
                spare.close()

    @contextmanager
    def wrap(
        self, socket: Socket, nursery: trio.Nursery, *, is_dialler: bool
    ) -> Iterator[Connection]:
        connection = Connection(socket, self._credentials, is_dialler=is_dialler)
        try:
            nursery.start_soon(connection.run_writer)
            yield connection
        finally:
            connection.close()

    async def greet(self, connection: Connection, name: str | None, *, is_bulk: bool) -> Greeting:
        """Shake hands as the dialler of `name`, or of anyone. Raises ConnectionError."""
        ours = partial(self._greeting, name, is_bulk)
        exchange = partial(handshake.greet, connection, ours, self._silence_s)
        return await self._shake_hands(connection, exchange, name)

    async def answer(self, connection: Connection) -> Greeting:
        """Shake hands as the acceptor. Raises ConnectionError."""
        if len(self._pending) >= MAX_PENDING_HANDSHAKES:
            # Turning the newest away would let idle connections lock the real peers out.
            oldest = next(iter(self._pending))
            del self._pending[oldest]
            oldest.close("too many handshakes are pending")
        self._pending[connection] = None
        try:
            exchange = partial(handshake.answer, connection, self._greeting, self._handshake_s)
            return await self._shake_hands(connection, exchange, None)
        finally:
            self._pending.pop(connection, None)

    def forget_refusals(self, name: str) -> None:
        """Let the causes of this peer's earlier refusals be logged again, after a success."""
        self._logged_refusals = {key: None for key in self._logged_refusals if key[0] != name}

    def _greeting(self, expected_name: str | None = None, is_bulk: bool = False) -> Greeting:
        versions = handshake.OLDEST_VERSION, handshake.NEWEST_VERSION
        return Greeting(self._hello(), self.port, *versions, expected_name, is_bulk)

    async def _shake_hands(
        self, connection: Connection, exchange: Callable[[], Awaitable[Greeting]], name: str | None
    ) -> Greeting:
        try:
            with trio.fail_after(self._handshake_s):
                return await exchange()
        except trio.TooSlowError:
            raise ConnectionError("the handshake took too long") from None
        except PeerError as error:
            address = connection.remote_address
            self._log_refusal(name or error.peer or address.host, address, str(error))
            connection.flush()  # A TLS alert tells the other side why.
            if name is None:
                with trio.move_on_after(_LINGER_S):
                    await connection.linger()
            raise

    def _log_refusal(self, peer: str, address: Address, cause: str) -> None:
        if (peer, cause) in self._logged_refusals:
            return
        if len(self._logged_refusals) >= _MAX_REMEMBERED_REFUSALS:
            del self._logged_refusals[next(iter(self._logged_refusals))]
        self._logged_refusals[peer, cause] = None
        self._log.warning("link refused", peer=peer, address=str(address), cause=cause)
