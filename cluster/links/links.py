"""A worker's links to all its peers: who dials, which connection counts, and who is alive."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from contextlib import ExitStack, asynccontextmanager, closing, suppress
from functools import partial
from itertools import count
from math import inf

import trio
from structlog.typing import FilteringBoundLogger

from cluster.links.bulk import BulkStream
from cluster.links.connection import Connection
from cluster.links.connector import LinkConnector
from cluster.links.credentials import Credentials
from cluster.links.errors import MalformedMessage
from cluster.links.framing import Payload
from cluster.links.handshake import Greeting, Hello
from cluster.links.session import LinkHandler, LinkSession
from cluster.network import Address, Listener, Network, Socket
from raft.periods import period_end
from raft.workers import node_of, number_of

_FIRST_REDIAL_S = 0.05
_SLOWEST_REDIAL_S = 0.25
_FINAL_READ_S = 0.001
CALL_TIMEOUT_S = 10
HEARTBEATS_PER_SILENCE = 3
# An idle peer that stalls was last heard up to one heartbeat earlier. With this allowance, it may
# still stall for four fifths of the silence timeout.
SILENCE_ALLOWANCE = 1.14


class Links:
    """Keeps one link to each peer: dials, accepts, and detects failures.

    Between `on_up` and `on_down`, a peer's messages arrive whole, in order and without gaps.
    """

    def __init__(
        self,
        network: Network,
        credentials: Credentials,
        hello: Callable[[], Hello],
        handler: LinkHandler,
        log: FilteringBoundLogger,
        silence_s: float = 1.0,
    ) -> None:
        # Called after every handshake, even on a connection that is not a link.
        self.on_greeted: Callable[[Hello], None] = lambda hello: None
        self.accepts_peer: Callable[[Hello], bool] = lambda hello: True
        self.answer_call: Callable[[bytes], Awaitable[bytes]] | None = None
        self._connector = LinkConnector(network, credentials, hello, log, silence_s)
        self._hello = hello
        self._handler = handler
        self._log = log
        self._heartbeat_s = silence_s / HEARTBEATS_PER_SILENCE
        self._limit_s = silence_s * SILENCE_ALLOWANCE
        self._node_addresses: Mapping[str, Address] = {}
        self._worker_addresses: Mapping[str, Address] = {}
        self._addresses: dict[str, Address] = {}  # Both together.
        self._diallers: set[str] = set()
        self._sessions: dict[str, LinkSession] = {}
        self._monitored: dict[str, LinkSession] = {}  # Those between two primaries.
        self._serials = count()  # Numbers connections in the order in which they were made.
        self._newest_serials: dict[str, int] = {}
        self._nursery: trio.Nursery | None = None

    async def run(self, listener: Listener) -> None:
        """Serve until cancelled, which closes the listener and all links without `on_down`."""
        self._connector.port = listener.local_address.port
        with closing(listener):
            async with trio.open_nursery() as nursery:
                self._nursery = nursery
                try:
                    self._start_diallers()
                    nursery.start_soon(self._detect_failures)
                    while True:
                        socket = await listener.accept()
                        nursery.start_soon(self._serve, socket, next(self._serials), nursery)
                finally:
                    self._nursery = None

    def set_addresses(self, addresses: Mapping[str, Address]) -> None:
        """Say where peers are to be dialled from now on. Links that are up stay up."""
        self._node_addresses = dict(addresses)
        self._start_diallers()

    def set_worker_addresses(self, addresses: Mapping[str, Address]) -> None:
        """The same, for the links that have a secondary worker at either end."""
        self._worker_addresses = addresses
        self._start_diallers()

    def address_of(self, name: str) -> Address:
        """Where a linked peer can be dialled."""
        session = self._sessions[name]
        return session.dialled_address or self._addresses.get(name, session.listening_address)

    async def hold_local_link(self, socket: Socket, hello: Hello) -> None:
        """Serve the link with another worker of this node. Returns when that worker has ended."""
        connection = Connection(socket, None, is_dialler=self._hello().name < hello.name)
        async with trio.open_nursery() as nursery:
            with closing(connection):
                nursery.start_soon(connection.run_writer)
                connection.flush()
                await self._hold_link(connection, Greeting(hello, 0, 0, 0), next(self._serials))

    def send(self, name: str, *parts: Payload) -> None:
        """Write one message at once, or drop it if there is no link. Its parts must not change.

        A message over MAX_PAYLOAD_BYTES, or a backlog over MAX_BACKLOG_BYTES, resets the link.
        """
        session = self._sessions.get(name)
        if session is not None:
            session.send(*parts)

    def backlog_bytes(self, name: str) -> int:
        session = self._sessions.get(name)
        return 0 if session is None else session.connection.backlog_bytes

    def heard_at(self, name: str) -> float:
        """When the last bytes came over this link, or when the peer's excused silence ends."""
        session = self._sessions.get(name)
        return 0.0 if session is None else session.heard_at

    def excuse_silence(self, name: str, for_s: float) -> None:
        """Count the peer as heard for that long from now, in place of any earlier excuse."""
        if session := self._sessions.get(name):
            session.excused_until = trio.current_time() + for_s

    def send_heartbeat(self, name: str) -> None:
        if session := self._sessions.get(name):
            session.connection.send_heartbeat()

    def disconnect(self, name: str) -> None:
        """Deliver nothing more from this link. `on_down` follows shortly, and then a redial."""
        session = self._sessions.get(name)
        if session is not None:
            session.close("this node disconnected")

    @asynccontextmanager
    async def open_bulk(self, name: str) -> AsyncIterator[BulkStream]:
        """Open a stream to a linked peer, or raise ConnectionError.

        Leaving the block normally waits until the peer has read what was sent.
        """
        session = self._sessions.get(name)
        if session is None:
            raise ConnectionError(f"there is no link with {name!r}")
        # The given address may be outdated, and behind a NAT the listening address is wrong.
        # So after a failure, the next stream tries the other one.
        listening = session.listening_address
        address = listening if session.tries_listening_address else self.address_of(name)
        with ExitStack() as stack:
            try:
                socket = await self._connector.connect(address, number_of(name))
                if (nursery := self._nursery) is None:
                    socket.close()
                    raise ConnectionError("this node is stopping")
                wrapping = self._connector.wrap(socket, nursery, is_dialler=True)
                connection = stack.enter_context(wrapping)
                greeting = await self._connector.greet(connection, name, is_bulk=True)
            except ConnectionError:
                session.tries_listening_address = address != listening
                raise
            with session.bulk_stream(connection, greeting.hello) as stream:
                nursery.start_soon(stream.run_reader)
                yield stream
                await stream.finish()

    async def call_address(self, address: Address, request: bytes) -> bytes:
        """Ask whichever node is at `address`, without a link. Raises ConnectionError."""
        with trio.move_on_after(CALL_TIMEOUT_S):
            socket = await self._connector.connect(address)
            if (nursery := self._nursery) is None:
                socket.close()
                raise ConnectionError("this node is stopping")
            with self._connector.wrap(socket, nursery, is_dialler=True) as connection:
                self.on_greeted(
                    (await self._connector.greet(connection, None, is_bulk=False)).hello
                )
                connection.send(request)
                return await _next_message(connection)
        raise ConnectionError(f"{address} does not answer")

    async def _serve_call(self, connection: Connection) -> None:
        if self.answer_call:
            with trio.move_on_after(CALL_TIMEOUT_S), suppress(ConnectionError, MalformedMessage):
                connection.send(await self.answer_call(await _next_message(connection)))
                await connection.linger()

    def _start_diallers(self) -> None:
        self._addresses = {**self._node_addresses, **self._worker_addresses}
        if self._nursery is None:
            return
        own_node = self._hello().worker.node
        for name in sorted(self._addresses):
            if own_node < node_of(name) and name not in self._diallers:
                self._diallers.add(name)
                self._nursery.start_soon(self._keep_dialling, name, self._nursery)

    async def _keep_dialling(self, name: str, nursery: trio.Nursery) -> None:
        pause_s = _FIRST_REDIAL_S
        while name in self._addresses:
            next_attempt = trio.current_time() + pause_s
            # A link that the other end refuses at once must not be made twenty times a second.
            if await self._dial(name, nursery) and trio.current_time() > next_attempt:
                pause_s = _FIRST_REDIAL_S
                next_attempt = trio.current_time() + pause_s
            pause_s = min(2 * pause_s, _SLOWEST_REDIAL_S)
            await trio.sleep_until(next_attempt)
        self._diallers.remove(name)

    async def _dial(self, name: str, nursery: trio.Nursery) -> bool:
        """Hold a link for as long as it lasts, and say whether there was one."""
        with ExitStack() as stack:
            try:
                address = self._addresses[name]
                socket = await self._connector.connect(address, number_of(name))
                serial = next(self._serials)
                wrapping = self._connector.wrap(socket, nursery, is_dialler=True)
                connection = stack.enter_context(wrapping)
                greeting = await self._connector.greet(connection, name, is_bulk=False)
            except ConnectionError:
                return False
            self.on_greeted(greeting.hello)
            if not self.accepts_peer(greeting.hello):
                return False
            await self._hold_link(connection, greeting, serial, address)
            return True

    async def _serve(self, socket: Socket, serial: int, nursery: trio.Nursery) -> None:
        with self._connector.wrap(socket, nursery, is_dialler=False) as connection:
            try:
                greeting = await self._connector.answer(connection)
            except ConnectionError:
                return
            self.on_greeted(greeting.hello)
            if greeting.expected_name is None:
                await self._serve_call(connection)
            elif not greeting.is_bulk:
                if self.accepts_peer(greeting.hello):
                    await self._hold_link(connection, greeting, serial)
            elif (session := self._sessions.get(greeting.hello.name)) is not None:
                with (
                    suppress(ConnectionError),
                    session.bulk_stream(connection, greeting.hello) as stream,
                ):
                    nursery.start_soon(stream.run_reader)
                    await self._serve_bulk(greeting.hello.name, stream)

    async def _serve_bulk(self, name: str, stream: BulkStream) -> None:
        try:
            await self._handler.serve_bulk(name, stream)
        except MalformedMessage as error:
            self._log.warning("bulk stream reset", peer=name, cause=str(error))
        else:
            await stream.finish()

    async def _hold_link(
        self,
        connection: Connection,
        greeting: Greeting,
        serial: int,
        dialled: Address | None = None,
    ) -> None:
        name = greeting.hello.name
        old = self._sessions.get(name)
        # The linked process keeps its name. If it is dead, its link soon times out.
        if old and old.hello.boot_id != greeting.hello.boot_id and not old.connection.close_reason:
            return
        # A peer dials one connection at a time, so it has abandoned all before its newest.
        if serial < self._newest_serials.get(name, serial):
            return
        self._newest_serials[name] = serial
        if old is not None:
            old.close("the peer made a new link")
            self._report_down(old)
        self._end_earlier_boot(greeting.hello)
        session = self._sessions[name] = LinkSession(connection, greeting, dialled)
        # Liveness is tracked between nodes. TCP alone watches the further links of their workers.
        if number_of(name) == number_of(self._hello().name) == 0:
            self._monitored[name] = session
        connection.on_drained = partial(self._handler.on_drained, name)
        self._connector.forget_refusals(name)
        (self._log.info if name in self._monitored else self._log.debug)("link up", peer=name)
        try:
            self._handler.on_up(greeting.hello)
            await session.deliver(self._handler)
        finally:
            session.close(connection.close_reason or "this node is stopping")
        if self._sessions.get(name) is session:
            self._report_down(session)

    def _end_earlier_boot(self, hello: Hello) -> None:
        """The node's groups may be on other workers now, so its old links must go down first."""
        for session in list(self._sessions.values()):
            old = session.hello
            if node_of(old.name) == node_of(hello.name) and old.boot_id != hello.boot_id:
                session.close("the peer has restarted")
                self._report_down(session)

    def _report_down(self, session: LinkSession) -> None:
        name = session.hello.name
        del self._sessions[name]
        usual = self._log.info if self._monitored.pop(name, None) else self._log.debug
        report = self._log.warning if session.is_faulty else usual
        report("link down", peer=name, cause=session.connection.close_reason)
        self._handler.on_down(name)

    async def _detect_failures(self) -> None:
        """Send heartbeats and time out silent links. A stall of this node is not counted."""
        sessions = self._monitored.values()
        while True:
            oldest_at = min((session.heard_at for session in sessions), default=inf)
            heartbeat_at, expiry_at = period_end(self._heartbeat_s), oldest_at + self._limit_s
            await trio.sleep_until(due_at := min(heartbeat_at, expiry_at))
            if is_expiry := expiry_at <= heartbeat_at:
                await trio.sleep(_FINAL_READ_S)  # What came during a stall is read first.
            for session in sessions:
                session.tick(oldest_at if is_expiry else -inf, trio.current_time() - due_at)


async def _next_message(connection: Connection) -> bytes:
    while not connection.inbox:
        await connection.read()
    return bytes(connection.inbox.popleft())
