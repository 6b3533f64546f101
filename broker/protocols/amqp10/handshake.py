"""Opens a connection, from the protocol header through SASL to `open`."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

from broker.auth.credentials import LoginError, Principal
from broker.core.broker import Broker
from broker.core.counters import AMQP10
from broker.core.guard import Guard
from broker.core.session import Session
from broker.formats.amqp10 import decode
from broker.formats.amqp10_mapping import table_of
from broker.model.errors import BrokerError
from broker.model.product import PRODUCT
from broker.pacing import pace
from broker.protocols.amqp10 import performatives as p
from broker.protocols.amqp10.composite import Composite
from broker.protocols.amqp10.errors import Condition, ConditionError
from broker.protocols.amqp10.frames import AMQP_HEADER, SASL_HEADER, SMALLEST_FRAME_MAX, frame
from broker.protocols.amqp10.scanner import Frame, FrameScanner
from broker.transport.client_info import ClientInfo
from broker.transport.output import SocketOutput
from broker.transport.sasl import credentials_of, offered_mechanisms

VHOST_PREFIX = "vhost:"
SHORTEST_IDLE_TIME_OUT_MS = 1000
CAPABILITIES = ("LINK_PAIR_V1_0", "ANONYMOUS-RELAY")

Body = TypeVar("Body", bound=Composite)


class Handshake:
    """Logs an AMQP 1.0 client in, agrees on limits and opens its session of the core."""

    def __init__(
        self,
        broker: Broker,
        client: ClientInfo,
        output: SocketOutput,
        scanner: FrameScanner,
        receive: Callable[[], Awaitable[bytes]],
    ) -> None:
        self.remote = p.Open("")  # The client's terms, without its properties.
        self.has_opened = False  # Whether our `open` has been sent.
        self._broker, self._client, self._output, self._scanner = broker, client, output, scanner
        self._receive_some = receive

    @property
    def channel_max(self) -> int:
        return min(self.remote.channel_max, self._client.terms.most_sessions - 1)

    async def run(self, guard: Guard, default_vhost: str) -> Session:
        """Raises BrokerError to close with an error, and ConnectionError to close without one."""
        self._output.write(SASL_HEADER)
        if self._client.header != SASL_HEADER:
            raise ConnectionError("the client does not use SASL")
        principal = await self._log_in()
        while (header := self._scanner.take_header()) is None:
            await self._receive()
        self._output.write(AMQP_HEADER)
        if header != AMQP_HEADER:
            raise ConnectionError("the client does not speak AMQP 1.0 after SASL")
        try:
            self._note_terms(await self._expect(p.Open))
            hostname = self.remote.hostname or ""
            is_named = hostname.startswith(VHOST_PREFIX)
            vhost = hostname.removeprefix(VHOST_PREFIX) if is_named else default_vhost
            return await self._broker.open(principal, vhost, guard)
        finally:  # Even a refusal must follow an `open`.
            self.has_opened = True
            self._output.write(frame(0, self._own_terms()))

    async def _receive(self) -> None:
        if not (data := await self._receive_some()):
            raise ConnectionError("the client hung up during the handshake")
        self._scanner.feed(data)

    async def _expect(self, expected: type[Body]) -> Body:
        while (event := self._scanner.next_event()) in (None, Frame(0, None)):
            await (pace() if event else self._receive())
        if not (isinstance(event, Frame) and isinstance(event.body, expected)):
            raise ConditionError(Condition.ILLEGAL_STATE, f"expected {expected.NAME}")
        return event.body

    async def _log_in(self) -> Principal:
        client, offered = self._client, offered_mechanisms(self._client, self._broker)
        self._output.write(frame(0, p.SaslMechanisms(tuple(offered) or ("",))))
        try:
            chosen = await self._expect(p.SaslInit)
            if chosen.mechanism not in offered:
                raise LoginError(f"the mechanism {chosen.mechanism:.40} was not offered")
            client.mechanism, response = str(chosen.mechanism), chosen.initial_response
            if response is None and chosen.mechanism == "PLAIN":
                self._output.write(frame(0, p.SaslChallenge(b"")))
                response = (await self._expect(p.SaslResponse)).response
            credentials = credentials_of(client, chosen.mechanism, response or b"")
            principal = await self._broker.authenticate(
                credentials, client.ends.client.host, AMQP10
            )
        except (LoginError, BrokerError) as error:
            self._output.write(frame(0, p.SaslOutcome(p.SASL_REFUSED)))
            raise ConnectionError(f"login refused: {error}") from error
        self._output.write(frame(0, p.SaslOutcome(p.SASL_OK)))
        return principal

    def _note_terms(self, remote: p.Open) -> None:
        client, idle_ms = self._client, remote.idle_time_out or 0
        client.keep_properties(table_of({k: decode(v) for k, v in remote.properties.items()}))
        if remote.max_frame_size < SMALLEST_FRAME_MAX:
            detail = f"max-frame-size must be at least {SMALLEST_FRAME_MAX}"
            raise ConditionError(Condition.FRAME_SIZE_TOO_SMALL, detail)
        if 0 < idle_ms < SHORTEST_IDLE_TIME_OUT_MS:
            detail = f"idle-time-out must be at least {SHORTEST_IDLE_TIME_OUT_MS} ms"
            raise ConditionError(Condition.NOT_ALLOWED, detail)
        names = remote.container_id[:255], remote.hostname and remote.hostname[:1024]
        self.remote = p.Open(*names, remote.max_frame_size, remote.channel_max, idle_ms)
        client.frame_max, client.heartbeat_s = self._scanner.frame_max, client.terms.heartbeat_s

    def _own_terms(self) -> p.Open:
        properties = self._broker.server_properties() | {"node": self._broker.node}
        if properties["product"] == PRODUCT:  # RabbitMQ's own clients refuse any other product.
            properties["product"] = "RabbitMQ"
        return p.Open(
            container_id=properties["cluster_name"],
            max_frame_size=self._scanner.frame_max,
            channel_max=self.channel_max,
            # As in RabbitMQ, a client is asked for a frame every half heartbeat.
            idle_time_out=self._client.terms.heartbeat_s * 500 or None,
            offered_capabilities=CAPABILITIES,
            properties=properties,
        )
