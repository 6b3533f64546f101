"""The commands before a connection is open: properties, login, tuning and the virtual host."""

from broker.auth.credentials import (
    Principal,
)
from broker.auth.logins import LoginError
from broker.core.broker import Broker
from broker.core.counters import STREAM
from broker.core.guard import Guard
from broker.core.session import Session
from broker.model.errors import BrokerError
from broker.protocols.stream import commands as c
from broker.protocols.stream import wire
from broker.protocols.stream.wire import (
    CommandKey,
    RefusalError,
    ResponseCode,
    malformed,
)
from broker.transport.client_info import ClientInfo
from broker.transport.output import SocketOutput
from broker.transport.sasl import credentials_of, offered_mechanisms
from cluster.network import Address

EARLY_FRAME_MAX = 64 << 10
FRAME_MIN = 1024


class Handshake:
    """Greets a stream client, logs it in and opens its session. A refusal ends the connection."""

    def __init__(
        self, broker: Broker, client: ClientInfo, output: SocketOutput, guard: Guard
    ) -> None:
        self._broker, self._client, self._output, self._guard = broker, client, output, guard
        self._principal: Principal | None = None

    async def handle(self, command: c.Command, advertised: Address) -> Session | None:
        """Returns the session once the client has opened a virtual host."""
        client, principal, terms = self._client, self._principal, self._client.terms
        match command:
            case c.PeerProperties() if not principal:
                client.keep_properties(command.properties)
                self._answer(command, wire.table(self._broker.server_properties()))
            case c.SaslHandshake() if not principal:
                self._answer(command, wire.texts(self._mechanisms()))
            case c.SaslAuthenticate() if not principal:
                self._principal, client.mechanism = await self._log_in(command), command.mechanism
                self._answer(command)
                limits = terms.frame_max.to_bytes(4), terms.heartbeat_s.to_bytes(4)
                self._output.write(wire.frame(CommandKey.TUNE, *limits))
            case c.Tune() if principal and not client.frame_max:
                wanted = command.frame_max or terms.frame_max
                client.frame_max = max(FRAME_MIN, min(wanted, terms.frame_max))
                client.heartbeat_s = command.heartbeat_s
            case c.Open() if principal:
                return await self._open(command, principal, advertised)
            case _:
                raise malformed(f"{type(command).__name__} is out of place in the handshake")
        return None

    async def log_in_again(self, request: c.SaslAuthenticate, session: Session) -> None:
        """Check a renewed login, which clients send when their secret has changed."""
        if request.mechanism != self._client.mechanism:
            raise RefusalError(ResponseCode.SASL_CANNOT_CHANGE_MECHANISM)
        if (principal := await self._log_in(request)).name != session.user:
            raise RefusalError(ResponseCode.SASL_CANNOT_CHANGE_USERNAME)
        try:
            await self._broker.replace_login(session, principal)
        except BrokerError as error:
            raise RefusalError(ResponseCode.AUTHENTICATION_FAILURE, error.detail) from error
        self._answer(request)

    def _answer(self, request: c.Request, content: bytes = b"") -> None:
        self._output.write(
            wire.response(request.KEY, request.correlation, ResponseCode.OK, content)
        )

    def _mechanisms(self) -> list[str]:
        offered = offered_mechanisms(self._client, self._broker)
        return [each for each in offered if each != "AMQPLAIN"]

    async def _log_in(self, request: c.SaslAuthenticate) -> Principal:
        if request.mechanism not in self._mechanisms():
            raise RefusalError(ResponseCode.SASL_MECHANISM_NOT_SUPPORTED)
        credentials = credentials_of(self._client, request.mechanism, request.data)
        try:
            return await self._broker.authenticate(
                credentials, self._client.ends.client.host, STREAM
            )
        except LoginError as error:
            raise RefusalError(ResponseCode.AUTHENTICATION_FAILURE) from error

    async def _open(self, request: c.Open, principal: Principal, advertised: Address) -> Session:
        try:
            session = await self._broker.open(principal, request.vhost, self._guard)
        except BrokerError as error:
            raise RefusalError(ResponseCode.VHOST_ACCESS_FAILURE, error.detail) from error
        self._client.frame_max = self._client.frame_max or self._client.terms.frame_max
        where = {"advertised_host": advertised.host, "advertised_port": str(advertised.port)}
        self._answer(request, wire.table(where))
        return session
