"""One connection of the client: logging in, reading, heartbeats and closing."""

from collections import deque
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, closing, suppress
from itertools import count
from typing import Protocol, TypeVar

import trio

from broker.bridges.amqp091.channel import ClientChannel
from broker.bridges.amqp091.wire import ServerFrameScanner
from broker.bridges.dialer import connect_timeout_s
from broker.bridges.errors import RemoteError, background_tasks
from broker.bridges.input import InputLimits, InputWindow
from broker.bridges.uri import BrokerUri
from broker.formats.tables import Table, encode_table
from broker.model.errors import BrokerError
from broker.model.product import VERSION
from broker.pacing import pace
from broker.protocols.amqp091 import methods as m
from broker.protocols.amqp091.events import BadInput, Event, MethodFrame, PublishFrames
from broker.protocols.amqp091.frames import HEARTBEAT_FRAME, PROTOCOL_HEADER
from broker.protocols.amqp091.handshake import FRAME_MIN
from broker.transport.input import READ_BYTES
from broker.transport.terms import AMQP_TERMS
from cluster.network import Socket, SocketWriter

HEARTBEAT_S = 10
SILENT_PERIODS = 4  # Of half a heartbeat each.
CLOSE_TIMEOUT_S = 2

_CAPABILITIES = (
    "authentication_failure_close",
    "basic.nack",
    "connection.blocked",
    "consumer_cancel_notify",
    "exchange_exchange_bindings",
    "publisher_confirms",
)

M = TypeVar("M", bound=m.Method)


class Dials(Protocol):
    """Opens a socket to the broker that a URI names."""

    async def dial(self, uri: BrokerUri) -> Socket: ...


@asynccontextmanager
async def connect(
    uri: BrokerUri, dialer: Dials, name: str, limits: InputLimits | None = None
) -> AsyncIterator["ClientConnection"]:
    """Connect and log in, or raise RemoteError. `name` is what the broker's operators see.

    Leaving the block closes the connection in order. A cancellation only drops the socket.
    """
    socket = await dialer.dial(uri)
    with closing(ClientConnection(uri, socket, limits or InputLimits())) as connection:
        async with background_tasks() as nursery:
            await connection.open(name, nursery)
            try:
                yield connection
            except BrokerError:
                await connection.say_goodbye()
                raise
            await connection.say_goodbye()


class ClientConnection:
    """Exchanges frames with a broker, whose input it trusts no more than a node does a client's."""

    def __init__(self, uri: BrokerUri, socket: Socket, limits: InputLimits) -> None:
        self.uri = uri
        self.server_properties: Table = {}
        self.blocked_reason: str | None = None
        self.frame_max = AMQP_TERMS.frame_max
        self._socket, self._writer, self._limits = socket, SocketWriter(socket), limits
        self._window = InputWindow(limits.share)
        self.retain = self._window.retain
        self._scanner = ServerFrameScanner(self.frame_max, 0)  # No content before the login.
        self._scanner.method_max_bytes = limits.method_bytes
        self._events: deque[Event] = deque()
        self._channels: dict[int, ClientChannel] = {}
        self._spare_channel: ClientChannel | None = None
        self._calling = trio.StrictFIFOLock()
        self._error: RemoteError | None = None
        self._ended = trio.Event()
        self._has_heard = False
        self._heartbeat_s = 0

    def failure(self, cause: str, code: int = 0) -> RemoteError:
        """The broker's own text may hold any bytes, and goes into logs and JSON."""
        return RemoteError(f"{self.uri}: {cause}".encode(errors="replace").decode(), code)

    @property
    def is_open(self) -> bool:
        return self._error is None

    @property
    def cluster_name(self) -> str | None:
        name = self.server_properties.get("cluster_name")
        return name if isinstance(name, str) else None

    def supports(self, capability: str) -> bool:
        capabilities = self.server_properties.get("capabilities")
        return isinstance(capabilities, dict) and capabilities.get(capability) is True

    async def channel(self) -> ClientChannel:
        if self._error:
            raise RemoteError(self._error.detail, self._error.code)
        number = next(each for each in count(1) if each not in self._channels)
        channel = self._channels[number] = ClientChannel(number, self)
        await channel.call(m.ChannelOpen(), m.ChannelOpenOk)
        return channel

    async def call(self, request: m.Method, reply_type: type[M]) -> M:
        """Make a request on a channel that is kept for them, and that a refusal only replaces."""
        async with self._calling:
            if self._spare_channel is None or self._spare_channel.error:
                self._spare_channel = await self.channel()
            return await self._spare_channel.call(request, reply_type)

    def forget_channel(self, number: int) -> None:
        del self._channels[number]

    def write(self, frames: bytes) -> None:
        self._writer.send(frames)

    async def drain(self) -> None:
        """Wait until the socket has taken all that was written, or has failed."""
        await self._writer.drain()

    def _send(self, method: m.Method) -> None:
        self.write(m.method_frame(0, method))

    # Opening

    async def open(self, name: str, nursery: trio.Nursery) -> None:
        nursery.start_soon(self._writer.run)
        with trio.move_on_after(timeout_s := connect_timeout_s(self.uri)) as waiting:
            await self._shake_hands(name)
        if waiting.cancelled_caught:
            raise self.failure(f"it has not let the client in within {timeout_s:g} s")
        self._scanner.message_max_bytes = self._limits.message_bytes
        self._scanner.size_limit_origin = self._limits.size_limit_origin
        nursery.start_soon(self._read)
        if self._heartbeat_s:
            nursery.start_soon(self._send_and_expect_heartbeats)

    async def _shake_hands(self, name: str) -> None:
        self.write(PROTOCOL_HEADER)
        self.server_properties = (await self._expect(m.ConnectionStart)).server_properties
        properties = {
            "product": "Leveret",
            "version": VERSION,
            "connection_name": name,
            "capabilities": dict.fromkeys(_CAPABILITIES, True),
        }
        self._send(m.ConnectionStartOk(properties, *_login(self.uri)))
        tune = await self._expect(m.ConnectionTune)
        self.frame_max = min(tune.frame_max or self.frame_max, self.frame_max)
        if self.frame_max < FRAME_MIN:
            raise self.failure(f"its frame_max of {tune.frame_max} is below {FRAME_MIN}")
        self._heartbeat_s = int(
            self.uri.query.get("heartbeat", HEARTBEAT_S if self.uri.host else 0)
        )
        self._send(m.ConnectionTuneOk(tune.channel_max, self.frame_max, self._heartbeat_s))
        self._send(m.ConnectionOpen(self.uri.vhost))
        await self._expect(m.ConnectionOpenOk)

    async def _expect(self, expected: type[M]) -> M:
        while not self._events:
            await self._receive()
        event = self._events.popleft()
        method = event.method if isinstance(event, MethodFrame) and not event.channel else None
        if isinstance(method, m.ConnectionClose):
            raise self._on_close(method)
        if not isinstance(method, expected):
            raise self.failure(f"it does not speak AMQP 0-9-1: {expected.NAME} did not come")
        return method

    # Reading

    async def _receive(self) -> None:
        """Scan some more input. Raises RemoteError at its end."""
        await pace()
        await self._window.wait_for_room(self._scanner.needed_bytes)
        if self._scanner.has_unscanned:
            self._events += self._scanner.feed(b"")
            return
        if not (data := await self._socket.receive(READ_BYTES)):
            raise self.failure("it has closed the connection")
        self._has_heard = True
        self._events += self._scanner.feed(data)

    async def _read(self) -> None:
        try:
            while True:
                while self._events:
                    self._handle(self._events.popleft())
                await self._receive()
        except RemoteError as error:
            self._end(error)

    def _handle(self, event: Event) -> None:
        if isinstance(event, BadInput):
            raise self.failure(f"its frames are refused: {event.error.detail}")
        if isinstance(event, PublishFrames):
            raise self.failure("it has sent basic.publish to a client")
        if channel := self._channels.get(event.channel):
            try:
                channel.handle(event)
            except RemoteError as error:
                raise self.failure(error.detail) from None
            return
        match event.method if isinstance(event, MethodFrame) else None:
            case m.ConnectionClose() as close:
                raise self._on_close(close)
            case m.ConnectionCloseOk():
                raise self.failure("the connection is closed")
            case m.ConnectionBlocked(reason):
                self.blocked_reason = reason or "blocked"
            case m.ConnectionUnblocked():
                self.blocked_reason = None
            case m.ChannelCloseOk():
                pass  # Both sides closed the channel at once.
            case _:
                raise self.failure(f"it has sent an unexpected frame on channel {event.channel}")

    def _on_close(self, close: m.ConnectionClose) -> RemoteError:
        self._send(m.ConnectionCloseOk())
        return self.failure(close.reply_text, close.reply_code)

    async def _send_and_expect_heartbeats(self) -> None:
        silent_periods = 0
        while silent_periods < SILENT_PERIODS:
            await trio.sleep(self._heartbeat_s / 2)
            if not self._writer.backlog_bytes:
                self.write(HEARTBEAT_FRAME)
            is_alive, self._has_heard = self._has_heard or self._window.is_paused, False
            silent_periods = 0 if is_alive else silent_periods + 1
        self._end(self.failure(f"it has been silent for {2 * self._heartbeat_s} s"))

    # Closing

    async def say_goodbye(self) -> None:
        """Let the broker take what was sent, such as the last acknowledgements."""
        with trio.move_on_after(CLOSE_TIMEOUT_S), suppress(RemoteError):
            for channel in list(self._channels.values()):
                await channel.close()
            self._send(m.ConnectionClose())
            await self._ended.wait()

    def _end(self, error: RemoteError) -> None:
        if self._error is None:
            self._error = error
            for channel in self._channels.values():
                channel.end(error)
            self._ended.set()
            self._socket.close()

    def close(self) -> None:
        self._end(self.failure("the connection is closed"))
        self._scanner.close()
        self._window.close()


def _login(uri: BrokerUri) -> tuple[str, bytes]:
    """The SASL mechanism and its response."""
    user, password = uri.user or "guest", "guest" if uri.password is None else uri.password
    match mechanism := uri.query.get("auth_mechanism", "plain").upper():
        case "EXTERNAL":
            return mechanism, b""
        case "AMQPLAIN":
            return mechanism, encode_table({"LOGIN": user, "PASSWORD": password})
    return mechanism, f"\0{user}\0{password}".encode()
