"""From the protocol header to connection.open-ok."""

from collections import deque
from collections.abc import Sized
from typing import NamedTuple, TypeVar

from broker.amqp import methods as m
from broker.amqp.errors import AmqpError, Reply
from broker.amqp.events import Command, Event, Fault
from broker.amqp.fields import decode_table
from broker.amqp.frames import PROTOCOL_HEADER
from broker.amqp.scanner import Scanner
from broker.auth import LoginError, plain_credentials
from broker.broker import PRODUCT, VERSION
from broker.session.link import ClientLink
from broker.tls.sockets import certified_user
from cluster.network import Socket

FRAME_MAX = 131_072
FRAME_MIN = 4096
CHANNEL_MAX = 2047
HEARTBEAT_S = 60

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
)

M = TypeVar("M", bound=m.Method)


class Tuning(NamedTuple):
    channel_max: int
    heartbeat_s: int


class Handshake:
    """Raises AmqpError to refuse the client, and ConnectionError if it has gone."""

    def __init__(self, socket: Socket, link: ClientLink, scanner: Scanner) -> None:
        self.early_events: deque[Event] = deque()  # What came in behind connection.open.
        self._socket, self._link, self._scanner = socket, link, scanner

    async def run(self, channels: Sized) -> Tuning:
        await self._greet()
        await self._log_in(await self._expect(m.ConnectionStartOk))
        self._link.send(0, m.ConnectionTune(CHANNEL_MAX, FRAME_MAX, HEARTBEAT_S))
        tuning = self._tune(await self._expect(m.ConnectionTuneOk))
        await self._link.open((await self._expect(m.ConnectionOpen)).virtual_host, channels)
        self._link.send(0, m.ConnectionOpenOk())
        return tuning

    async def _receive(self) -> bytes:
        if data := await self._socket.receive(FRAME_MAX):
            self._link.received_bytes += len(data)
            return data
        raise ConnectionError("the client hung up during the handshake")

    async def _expect(self, expected: type[M]) -> M:
        while not self.early_events:
            self.early_events += self._scanner.feed(await self._receive())
        event = self.early_events.popleft()
        if isinstance(event, Fault):
            raise event.error
        method = event.method if isinstance(event, Command) and not event.channel else None
        if isinstance(method, m.ConnectionClose):
            self._link.send(0, m.ConnectionCloseOk())
            raise ConnectionError("the client closed during the handshake")
        if not isinstance(method, expected):
            raise AmqpError(Reply.COMMAND_INVALID, f"expected '{expected.NAME}'")
        return method

    async def _greet(self) -> None:
        data = b""
        while len(data) < len(PROTOCOL_HEADER):
            data += await self._receive()
        if not data.startswith(PROTOCOL_HEADER):
            self._link.write(PROTOCOL_HEADER)
            raise ConnectionError("the client does not speak AMQP 0-9-1")
        self.early_events += self._scanner.feed(data[len(PROTOCOL_HEADER) :])
        properties = {
            "product": PRODUCT,
            "version": VERSION,
            "platform": "Python",
            "capabilities": dict.fromkeys(CAPABILITIES, True),
        }
        mechanisms = "PLAIN AMQPLAIN" + (" EXTERNAL" if certified_user(self._socket) else "")
        self._link.send(0, m.ConnectionStart(0, 9, properties, mechanisms))

    async def _log_in(self, start_ok: m.ConnectionStartOk) -> None:
        link = self._link
        link.client_properties, link.mechanism = start_ok.client_properties, start_ok.mechanism
        logins, host = link.broker.services.catalog.logins, self._socket.remote_address.host
        try:
            if start_ok.mechanism == "EXTERNAL":
                name = certified_user(self._socket)
                link.user = logins.check_certified(name, host).name
            else:
                name, password = _credentials(start_ok)
                link.user = (await logins.check(name, password, host)).name
        except LoginError as error:
            link.broker.services.log.warning(
                "login refused", connection=link.name, user=name, cause=str(error)
            )
            if not link.supports("authentication_failure_close"):
                raise ConnectionError("login refused") from error
            raise AmqpError(
                Reply.ACCESS_REFUSED,
                f"Login was refused using authentication mechanism {start_ok.mechanism}. "
                "The broker's log has the cause.",
            ) from error

    def _tune(self, tune_ok: m.ConnectionTuneOk) -> Tuning:
        frame_max, channel_max = tune_ok.frame_max or FRAME_MAX, tune_ok.channel_max or CHANNEL_MAX
        if not FRAME_MIN <= frame_max <= FRAME_MAX:
            detail = f"negotiated frame_max = {frame_max} is outside {FRAME_MIN} to {FRAME_MAX}"
            raise AmqpError(Reply.NOT_ALLOWED, detail)
        if channel_max > CHANNEL_MAX:
            detail = f"negotiated channel_max = {channel_max} is higher than {CHANNEL_MAX}"
            raise AmqpError(Reply.NOT_ALLOWED, detail)
        self._link.frame_max = self._scanner.frame_max = frame_max
        return Tuning(channel_max, tune_ok.heartbeat)


def _credentials(start_ok: m.ConnectionStartOk) -> tuple[str, bytes]:
    if start_ok.mechanism == "PLAIN":
        return plain_credentials(start_ok.response)
    if start_ok.mechanism == "AMQPLAIN":
        table = decode_table(start_ok.response)
        secret = str(table.get("PASSWORD", "")).encode(errors="surrogateescape")
        return str(table.get("LOGIN", "")), secret
    detail = f"unknown authentication mechanism '{start_ok.mechanism}'"
    raise AmqpError(Reply.COMMAND_INVALID, detail)
