"""The client's connection, which has one session with one link."""

from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, closing, suppress
from typing import NoReturn, Protocol, TypeVar

import trio

from broker.bridges.amqp091.connection import CLOSE_TIMEOUT_S, HEARTBEAT_S
from broker.bridges.bridge import BridgeClient
from broker.bridges.dialer import connect_timeout_s
from broker.bridges.errors import RemoteError, background_tasks
from broker.bridges.input import InputWindow
from broker.bridges.uri import BrokerUri
from broker.model.errors import BrokerError
from broker.model.product import PRODUCT, VERSION
from broker.pacing import pace
from broker.protocols.amqp10 import performatives as p
from broker.protocols.amqp10.composite import Composite
from broker.protocols.amqp10.frames import (
    AMQP_HEADER,
    EMPTY_FRAME,
    SASL_HEADER,
    SMALLEST_FRAME_MAX,
    frame,
)
from broker.protocols.amqp10.handshake import VHOST_PREFIX
from broker.protocols.amqp10.scanner import Event, Frame, FrameScanner
from broker.protocols.amqp10.session_output import WINDOW_FRAMES
from broker.transport.input import READ_BYTES
from broker.transport.terms import AMQP_TERMS
from cluster.network import Socket, SocketWriter

SHORTEST_HEARTBEAT_S = 0.1
_MECHANISMS = {"anon": "ANONYMOUS", "external": "EXTERNAL", "plain": "PLAIN"}

Body = TypeVar("Body", bound=Composite)


class ClientLink(Protocol):
    """The end of a shovel that a connection carries."""

    @property
    def arriving_bytes(self) -> int:
        """The size so far of a message whose last frame is yet to come."""

    def handle(self, event: Event) -> None:
        """Take a transfer, a flow or a disposition. Raises BrokerError to end the connection."""

    def on_end(self, error: RemoteError) -> None: ...

    def leave(self) -> None:
        """Send what must precede its detach."""


@asynccontextmanager
async def connect(client: BridgeClient, uri: BrokerUri) -> AsyncIterator["LinkConnection"]:
    """Log in and begin a session, or raise RemoteError. A cancellation only drops the socket."""
    with closing(LinkConnection(client, uri, await client.dialer.dial(uri))) as connection:
        async with background_tasks() as connection.nursery:
            try:
                with trio.fail_after(timeout_s := connect_timeout_s(uri)):
                    await connection.open()
            except trio.TooSlowError:
                raise connection.failure(f"it has not answered within {timeout_s:g} s") from None
            try:
                yield connection
            finally:
                await connection.say_goodbye()


class LinkConnection:
    """Exchanges frames with another broker, and keeps the windows of its session."""

    nursery: trio.Nursery

    def __init__(self, client: BridgeClient, uri: BrokerUri, socket: Socket) -> None:
        self.uri, self.name, self.limits = uri, client.name, client.limits
        self.error: RemoteError | None = None
        self.frame_max = AMQP_TERMS.frame_max
        self.next_incoming_id = self.next_outgoing_id = self.remote_incoming_window = 0
        self.changed = trio.lowlevel.ParkingLot()  # Everything that waits on it parks here.
        self.writer, self.window = SocketWriter(socket), InputWindow(client.limits.share)
        self._socket, self._scanner = socket, FrameScanner(self.frame_max)
        self._heartbeat_s = int(uri.query.get("heartbeat", HEARTBEAT_S))
        self._link: ClientLink | None = None

    def failure(self, cause: str) -> RemoteError:
        return RemoteError(f"{self.uri}: {cause[:500]}".encode(errors="replace").decode())

    def require_open(self) -> None:
        if self.error:
            raise RemoteError(self.error.detail)

    async def until(self, condition: Callable[[], object]) -> None:
        """Raises RemoteError if the connection ends first."""
        while not condition():
            self.require_open()
            await self.changed.park()

    async def watch(self) -> NoReturn:
        while True:
            await self.until(lambda: False)

    def send(self, body: Composite) -> None:
        self.writer.send(frame(0, body))

    def send_flow(self, delivery_count: int, credit: int) -> None:
        flow = p.Flow(
            next_incoming_id=self.next_incoming_id & p.MAX_UINT,
            incoming_window=WINDOW_FRAMES,
            next_outgoing_id=self.next_outgoing_id & p.MAX_UINT,
            outgoing_window=WINDOW_FRAMES,
            handle=0,
            delivery_count=delivery_count & p.MAX_UINT,
            link_credit=credit,
        )
        self.send(flow)

    # Opening

    async def open(self) -> None:
        uri = self.uri
        self.nursery.start_soon(self.writer.run)
        await self._exchange_headers(SASL_HEADER)
        await self._expect(p.SaslMechanisms)
        self.send(_login(uri))
        if (await self._expect(p.SaslOutcome)).code != p.SASL_OK:
            raise self.failure("it has refused the login")
        await self._exchange_headers(AMQP_HEADER)
        host = uri.host if uri.vhost == "/" else VHOST_PREFIX + uri.vhost
        terms = p.Open(self.name, uri.query.get("hostname", host), self.frame_max, 0)
        terms.idle_time_out = self._heartbeat_s * 1000 or None
        terms.properties = {"product": PRODUCT, "version": VERSION, "connection_name": self.name}
        self.send(terms)
        remote = await self._expect(p.Open)
        self.frame_max = max(SMALLEST_FRAME_MAX, min(self.frame_max, remote.max_frame_size))
        if remote.idle_time_out:
            self.nursery.start_soon(self._send_heartbeats, remote.idle_time_out / 2000)
        windows = {"incoming_window": WINDOW_FRAMES, "outgoing_window": WINDOW_FRAMES}
        self.send(p.Begin(next_outgoing_id=0, **windows))
        begin = await self._expect(p.Begin)
        self.next_incoming_id = begin.next_outgoing_id
        self.remote_incoming_window = begin.incoming_window

    async def attach(self, attach: p.Attach, link: ClientLink) -> p.Attach:
        """Return the broker's answer. The link gets its first event after that."""
        self.send(attach)
        answer = await self._expect(p.Attach)
        if (answer.target if attach.role == p.SENDER else answer.source) is None:
            await self._expect(p.Open)  # A detach with the cause comes instead, and raises.
        self._link = link
        self.nursery.start_soon(self._read, link)
        return answer

    async def _exchange_headers(self, header: bytes) -> None:
        self.writer.send(header)
        while (answer := self._scanner.take_header()) is None:
            await self._receive()
        if answer != header:
            raise self.failure("it does not speak AMQP 1.0 with SASL")

    async def _expect(self, expected: type[Body]) -> Body:
        while True:
            body = event.body if isinstance(event := await self._next_event(), Frame) else event
            if isinstance(body, expected):
                return body
            if not isinstance(body, p.Flow | None):
                raise self.failure(f"it has not sent {expected.NAME}")

    # Reading

    async def _receive(self) -> None:
        arriving_bytes = self._link.arriving_bytes if self._link else 0
        await self.window.wait_for_room(self._scanner.needed_bytes + arriving_bytes)
        with trio.move_on_after(2 * self._heartbeat_s or float("inf")):
            if not (data := await self._socket.receive(READ_BYTES)):
                raise self.failure("it has closed the connection")
            self._scanner.feed(data)
            return
        raise self.failure(f"it has been silent for {2 * self._heartbeat_s} s")

    async def _next_event(self) -> Event:
        """Raises RemoteError at the end of the link, the session or the connection."""
        await pace()
        while (event := self._scan()) is None:
            await self._receive()
        match body := event.body if isinstance(event, Frame) else None:
            case p.Detach(error=error) | p.End(error=error) | p.Close(error=error):
                cause = f"{error.condition}: {error.description}" if error else None
                raise self.failure(cause or f"it has sent {body.NAME}")
            case p.Flow():
                unseen = p.serial_difference(self.next_outgoing_id, body.next_incoming_id or 0)
                self.remote_incoming_window = body.incoming_window - max(0, unseen)
        return event

    def _scan(self) -> Event | None:
        try:
            return self._scanner.next_event()
        except BrokerError as error:
            raise self.failure(f"its frames are refused: {error.detail}") from None

    async def _read(self, link: ClientLink) -> None:
        try:
            while True:
                link.handle(await self._next_event())
                self.changed.unpark_all()
        except RemoteError as error:
            self._end(error)
        except BrokerError as error:
            self._end(self.failure(f"its message is refused: {error.detail}"))

    async def _send_heartbeats(self, period_s: float) -> None:
        while True:
            await trio.sleep(max(period_s, SHORTEST_HEARTBEAT_S))
            if not self.writer.backlog_bytes:
                self.writer.send(EMPTY_FRAME)

    # Closing

    async def say_goodbye(self) -> None:
        """The answer to a detach shows that the broker has taken all that came before it."""
        with trio.move_on_after(CLOSE_TIMEOUT_S), suppress(RemoteError):
            if self._link and not self.error:
                self._link.leave()
                self.send(p.Detach(0, closed=True))
                await self.until(lambda: self.error)
            self.send(p.Close())
            await self.writer.drain()

    def _end(self, error: RemoteError) -> None:
        if self.error is None:
            self.error = error
            if self._link:
                self._link.on_end(error)
            self.changed.unpark_all()

    def close(self) -> None:
        self._end(self.failure("the connection is closed"))
        self._socket.close()
        self.window.close()


def _login(uri: BrokerUri) -> p.SaslInit:
    """As in RabbitMQ, a URI without a user logs in anonymously."""
    chosen = uri.query.get("sasl", uri.query.get("auth_mechanism", "plain" if uri.user else "anon"))
    if (mechanism := _MECHANISMS.get(chosen.lower(), "PLAIN")) != "PLAIN":
        return p.SaslInit(mechanism, b"")
    return p.SaslInit(mechanism, f"\0{uri.user or ''}\0{uri.password or ''}".encode())
