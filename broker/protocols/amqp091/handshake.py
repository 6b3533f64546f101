"""Opens a connection, from the protocol header to connection.open-ok."""

from collections import deque
from collections.abc import Awaitable, Callable
from typing import TypeVar

from broker.auth.credentials import (
    AnonymousCredentials,
    Credentials,
    Principal,
)
from broker.auth.logins import LoginError
from broker.core.broker import Broker
from broker.core.counters import AMQP
from broker.core.guard import Guard
from broker.core.session import Session
from broker.pacing import pace
from broker.protocols.amqp091 import methods as m
from broker.protocols.amqp091.errors import AmqpError, ReplyCode
from broker.protocols.amqp091.events import BadInput, Event, MethodFrame
from broker.protocols.amqp091.frames import PROTOCOL_HEADER
from broker.protocols.amqp091.methods.shovel import SHOVEL_CAPABILITY
from broker.protocols.amqp091.scanner import FrameScanner
from broker.transport.client_info import ClientInfo
from broker.transport.output import SocketOutput
from broker.transport.sasl import credentials_of, offered_mechanisms

FRAME_MIN = 4096
MOST_CHANNELS = 65_535
AMQP_0_9_HEADER = b"AMQP\x01\x01\x00\x09"  # Some old clients send it, and then speak 0-9-1.

CAPABILITIES = (
    "authentication_failure_close",
    "basic.nack",
    "connection.blocked",
    "consumer_cancel_notify",
    "consumer_priorities",
    "direct_reply_to",
    "exchange_exchange_bindings",
    "per_consumer_qos",
    "publisher_confirms",
    SHOVEL_CAPABILITY,
)

M = TypeVar("M", bound=m.Method)


class Handshake:
    """Greets an AMQP client, logs it in, agrees on limits and opens its session."""

    def __init__(
        self,
        broker: Broker,
        client: ClientInfo,
        output: SocketOutput,
        scanner: FrameScanner,
        receive: Callable[[], Awaitable[bytes]],
    ) -> None:
        self.channel_max = 0
        self.cause = 0, 0  # The class and method that a refusal names.
        self._events: deque[Event] = deque()
        self._broker, self._client, self._output, self._scanner = broker, client, output, scanner
        self._socket, self._receive_some = client.socket, receive

    async def run(self, guard: Guard) -> Session:
        """Raises BrokerError to refuse the client, and ConnectionError if it has gone."""
        await self._greet()
        principal = await self._log_in(self._credentials(await self._expect(m.ConnectionStartOk)))
        terms = self._client.terms
        self._send(m.ConnectionTune(terms.channel_max, terms.frame_max, terms.heartbeat_s))
        self._tune(await self._expect(m.ConnectionTuneOk))
        vhost = (await self._expect(m.ConnectionOpen)).virtual_host
        self.cause = m.ConnectionOpen.CLASS_ID, m.ConnectionOpen.METHOD_ID
        session = await self._broker.open(principal, vhost, guard)
        self._send(m.ConnectionOpenOk())
        return session

    def take_early_events(self) -> list[Event]:
        """Remove and return the events that were read but not yet handled."""
        events = list(self._events)
        self._events.clear()
        return events

    def _send(self, method: m.Method) -> None:
        self._output.write(m.method_frame(0, method))

    async def _receive(self) -> bytes:
        if data := await self._receive_some():
            return data
        raise ConnectionError("the client hung up during the handshake")

    async def _expect(self, expected: type[M]) -> M:
        scanner = self._scanner
        while not self._events:
            if scanner.has_unscanned:
                await pace()
            self._events += scanner.feed(b"" if scanner.has_unscanned else await self._receive())
        event = self._events.popleft()
        if isinstance(event, BadInput):
            raise event.error
        method = event.method if isinstance(event, MethodFrame) and not event.channel else None
        if isinstance(method, m.ConnectionClose):
            self._send(m.ConnectionCloseOk())
            raise ConnectionError("the client closed during the handshake")
        if not isinstance(method, expected):
            raise AmqpError(ReplyCode.COMMAND_INVALID, f"expected '{expected.NAME}'")
        return method

    async def _greet(self) -> None:
        data = self._client.header
        while len(data) < len(PROTOCOL_HEADER):
            data += await self._receive()
        if not data.startswith((PROTOCOL_HEADER, AMQP_0_9_HEADER)):
            self._output.write(PROTOCOL_HEADER)
            raise ConnectionError("the client does not speak AMQP 0-9-1")
        self._events += self._scanner.feed(data[len(PROTOCOL_HEADER) :])
        properties = {
            **self._broker.server_properties(),
            "capabilities": dict.fromkeys(CAPABILITIES, True),
        }
        mechanisms = " ".join(offered_mechanisms(self._client, self._broker))
        self._send(m.ConnectionStart(0, 9, properties, mechanisms))

    async def _log_in(self, credentials: Credentials | AnonymousCredentials) -> Principal:
        client, host = self._client, self._client.ends.client.host
        try:
            return client.principal or await self._broker.authenticate(credentials, host, AMQP)
        except LoginError as error:
            if not client.supports("authentication_failure_close"):
                raise ConnectionError("login refused") from error
            raise AmqpError(
                ReplyCode.ACCESS_REFUSED,
                f"Login was refused using authentication mechanism {client.mechanism}. "
                "For details see the broker logfile.",
            ) from error

    def _credentials(self, start_ok: m.ConnectionStartOk) -> Credentials | AnonymousCredentials:
        """Also notes what the client says of itself."""
        self._client.keep_properties(start_ok.client_properties)
        self._client.mechanism = start_ok.mechanism
        if start_ok.mechanism not in self._client.terms.mechanisms:
            detail = f"unknown authentication mechanism '{start_ok.mechanism}'"
            raise AmqpError(ReplyCode.COMMAND_INVALID, detail)
        return credentials_of(self._client, start_ok.mechanism, start_ok.response)

    def _tune(self, tune_ok: m.ConnectionTuneOk) -> None:
        terms = self._client.terms
        largest, most_channels = terms.frame_max, terms.channel_max or MOST_CHANNELS
        frame_max, channel_max = tune_ok.frame_max or largest, tune_ok.channel_max or most_channels
        if not FRAME_MIN <= frame_max <= largest:
            detail = f"negotiated frame_max = {frame_max} is outside {FRAME_MIN} to {largest}"
            raise AmqpError(ReplyCode.NOT_ALLOWED, detail)
        if channel_max > most_channels:
            detail = f"negotiated channel_max = {channel_max} is higher than {most_channels}"
            raise AmqpError(ReplyCode.NOT_ALLOWED, detail)
        self._client.frame_max = self._scanner.frame_max = frame_max
        self._client.heartbeat_s, self.channel_max = tune_ok.heartbeat, channel_max
