"""The commands before a connection is open: properties, login, tuning and the virtual host."""

from broker.amqp.errors import AmqpError
from broker.auth import LoginError, plain_credentials
from broker.broker import PRODUCT, RABBITMQ_VERSION
from broker.session.link import ClientLink
from broker.stream_protocol import commands as c
from broker.stream_protocol import wire
from broker.stream_protocol.wire import FRAME_MAX, Code, Key, RefusalError, malformed
from broker.tls.sockets import certified_user
from cluster.network import Address

EARLY_FRAME_MAX = 64 << 10
FRAME_MIN = 1024
HEARTBEAT_S = 60


class Opening:
    """A refusal from here ends the connection."""

    def __init__(self, link: ClientLink) -> None:
        self.heartbeat_s = 0
        self._link, self._catalog = link, link.broker.services.catalog

    async def handle(self, command: c.Command, advertised: Address) -> None:
        link = self._link
        match command:
            case c.PeerProperties() if not link.user:
                link.client_properties = dict(command.properties)
                # Clients choose features by the version, so it is RabbitMQ's.
                own = {"product": PRODUCT, "version": RABBITMQ_VERSION, "platform": "Python"}
                self._grant(command, wire.table(own))
            case c.SaslHandshake() if not link.user:
                self._grant(command, wire.texts(self._mechanisms()))
            case c.SaslAuthenticate() if not link.user:
                link.user, link.mechanism = await self._log_in(command), command.mechanism
                self._grant(command)
                link.write(wire.frame(Key.TUNE, FRAME_MAX.to_bytes(4), HEARTBEAT_S.to_bytes(4)))
            case c.Tune() if link.user and not link.frame_max:
                link.frame_max = max(FRAME_MIN, min(command.frame_max or FRAME_MAX, FRAME_MAX))
                self.heartbeat_s = command.heartbeat_s
            case c.Open() if link.user:
                await self._open(command.vhost)
                where = {
                    "advertised_host": advertised.host,
                    "advertised_port": str(advertised.port),
                }
                self._grant(command, wire.table(where))
            case _:
                raise malformed(f"{type(command).__name__} is out of place in the handshake")

    async def log_in_again(self, request: c.SaslAuthenticate) -> None:
        """Clients do this when their secret has changed."""
        if request.mechanism != self._link.mechanism:
            raise RefusalError(Code.SASL_CANNOT_CHANGE_MECHANISM)
        if await self._log_in(request) != self._link.user:
            raise RefusalError(Code.SASL_CANNOT_CHANGE_USERNAME)

    def _grant(self, request: c.Request, content: bytes = b"") -> None:
        self._link.write(wire.response(request.KEY, request.correlation, Code.OK, content))

    def _mechanisms(self) -> list[str]:
        return ["PLAIN", "EXTERNAL"] if certified_user(self._link.socket) else ["PLAIN"]

    async def _log_in(self, request: c.SaslAuthenticate) -> str:
        link, logins = self._link, self._catalog.logins
        if request.mechanism not in self._mechanisms():
            raise RefusalError(Code.SASL_MECHANISM_NOT_SUPPORTED)
        host, name = link.socket.remote_address.host, certified_user(link.socket)
        try:
            if request.mechanism == "EXTERNAL":
                return logins.check_certified(name, host).name
            name, password = plain_credentials(request.data)
            return (await logins.check(name, password, host)).name
        except LoginError as error:
            log = link.broker.services.log
            log.warning("login refused", connection=link.name, user=name, cause=str(error))
            raise RefusalError(Code.AUTHENTICATION_FAILURE) from error

    async def _open(self, vhost: str) -> None:
        try:
            await self._link.open(vhost, channels=())
        except AmqpError as error:
            raise RefusalError(Code.VHOST_ACCESS_FAILURE, error.detail) from error
        self._link.frame_max = self._link.frame_max or FRAME_MAX
