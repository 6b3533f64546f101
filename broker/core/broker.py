"""Where every client begins, in any protocol: logging in, and opening a session."""

from collections.abc import Callable
from random import Random

from broker.auth.access import AccessControl, OperatorAccess
from broker.auth.credentials import Credentials, Principal
from broker.auth.logins import Authenticator, LoginError
from broker.catalog.records import ConnectionId
from broker.catalog.view import CatalogView
from broker.core.connection_limits import ConnectionLimits
from broker.core.counters import HTTP, LoginCounts
from broker.core.guard import Guard, unguarded
from broker.core.ignored_input import IgnoredInputLog
from broker.core.session import Session
from broker.model.errors import BrokerError, NotAllowedError

NewSession = Callable[[AccessControl, ConnectionId, Guard], Session]


class Broker:
    """Authenticates clients, and gives each a session if its rights and the limits allow."""

    def __init__(
        self,
        node: str,
        authenticator: Authenticator,
        catalog: CatalogView,
        limits: ConnectionLimits,
        new_session: NewSession,
        ignored: IgnoredInputLog,
        random: Random,
        server_properties: Callable[[], dict[str, str]],
        logins: dict[str, LoginCounts],
    ) -> None:
        self._logins = logins
        self.server_properties, self.ignored = server_properties, ignored
        self._node, self._authenticator, self._catalog = node, authenticator, catalog
        self._limits, self._new_session, self._random = limits, new_session, random

    async def authenticate(
        self, credentials: Credentials, client_host: str, protocol: str = HTTP
    ) -> Principal:
        """Raises LoginError, whose cause is in the log and is not for the client."""
        counts = self._logins.setdefault(protocol, LoginCounts())
        try:
            principal = await self._authenticator.authenticate(credentials, client_host)
        except LoginError:
            counts.failed += 1
            raise
        counts.succeeded += 1
        return principal

    def is_loopback_user(self, name: str) -> bool:
        return name in self._authenticator.loopback_users

    async def open(self, principal: Principal, vhost: str, guard: Guard) -> Session:
        """A session for a connection. `Session.close` must follow. Raises NotAllowedError."""
        try:
            await self._catalog.find(lambda now: now.vhost(vhost))
        except BrokerError as error:
            raise NotAllowedError(f"vhost {vhost} not found") from error
        access, connection = AccessControl(self._catalog, principal.name, vhost), self._new_id()
        access.require_vhost()
        try:
            await self._limits.admit(connection, vhost, principal.name)
            access.require_vhost()  # It may have been revoked while other nodes were counting.
        except BaseException:
            self._limits.release(connection)
            raise
        return self._new_session(access, connection, guard)

    def open_for_request(self, principal: Principal, vhost: str) -> Session:
        """A session for one request. It has the same rights, but counts as no connection."""
        rights = OperatorAccess if principal.is_operator else AccessControl
        access = rights(self._catalog, principal.name, vhost)
        return self._new_session(access, self._new_id(), unguarded)

    def _new_id(self) -> ConnectionId:
        return ConnectionId(self._node, self._random.getrandbits(63))
