"""Where every client begins, in any protocol: logging in, and opening a session."""

from collections.abc import Callable, Mapping
from random import Random

from broker.auth.access import AccessControl
from broker.auth.credentials import (
    NO_DETAILS,
    AnonymousCredentials,
    Credentials,
    LoginError,
    Origin,
    PasswordCredentials,
    Principal,
)
from broker.auth.logins import Authenticator
from broker.catalog.records import ConnectionId
from broker.catalog.view import CatalogView
from broker.core.connection_limits import ConnectionLimits
from broker.core.counters import HTTP, LoginCounts
from broker.core.event_exchange import EventExchange
from broker.core.failed_logins import LOGIN_FAILURE, FailedLoginReporter, shown_name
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
        anonymous_login: PasswordCredentials | None,
        failed_logins: FailedLoginReporter,
        events: EventExchange,
    ) -> None:
        self._events = events
        self._anonymous_login, self.allows_anonymous = anonymous_login, bool(anonymous_login)
        self._logins, self._failed_logins = logins, failed_logins
        self.server_properties, self.ignored = server_properties, ignored
        self.node, self._authenticator, self._catalog = node, authenticator, catalog
        self._limits, self._new_session, self._random = limits, new_session, random

    async def authenticate(
        self,
        credentials: Credentials | AnonymousCredentials,
        client_host: str,
        protocol: str = HTTP,
        details: Mapping[str, str] = NO_DETAILS,
    ) -> Principal:
        """Raises LoginError, whose cause is in the log and is not for the client.

        The user is the principal's name, which with a token is not the name in the credentials.
        `details` is what else the protocol knows by now, such as MQTT's `vhost` and `client_id`.
        """
        origin = Origin(client_host, protocol, details)
        counts = self._logins.setdefault(protocol, LoginCounts())
        try:
            if isinstance(credentials, AnonymousCredentials):
                credentials = self._require_anonymous_login()
            is_for_api = protocol == HTTP
            principal = await self._authenticator.authenticate(credentials, origin, is_for_api)
        except LoginError as error:
            counts.failed += 1
            self._failed_logins.note(error.user, client_host, protocol)
            self._publish_login(LOGIN_FAILURE, error.user, origin, error="the login was refused")
            raise
        counts.succeeded += 1
        if protocol != HTTP:  # There, each request logs in.
            self._publish_login("user.authentication.success", principal.name, origin)
        return principal

    def _publish_login(self, key: str, name: str, origin: Origin, **details: str) -> None:
        if self._events.is_bound:
            client = {"peer_host": origin.host, "protocol": origin.protocol}
            details |= {"connection_type": "network", "node": self.node}
            self._events.publish(key, {"name": shown_name(name), **client, **details})

    def _require_anonymous_login(self) -> PasswordCredentials:
        if self._anonymous_login is None:
            raise LoginError("anonymous_login_user is none")
        return self._anonymous_login

    async def renew(self, session: Session, token: bytes) -> None:
        """Replace a connection's token. Raises NotAllowedError, and the connection must then end.

        As in RabbitMQ, it does nothing for a client that did not log in with a token.
        """
        if not (former := session.access.principal).has_token:
            return
        try:
            credentials = PasswordCredentials(former.name, token)
            principal = await self.authenticate(credentials, *former.origin)
        except LoginError:
            raise NotAllowedError("New secret was refused by one of the backends") from None
        await self.replace_login(session, principal)

    async def replace_login(self, session: Session, principal: Principal) -> None:
        """For a client that has logged in again. It raises as `renew` does."""
        former = session.access.principal
        if (principal.name, principal.login_backend) != (former.name, former.login_backend):
            raise NotAllowedError("New secret was refused: it belongs to another user")
        try:
            await session.replace_login(principal)
        except BrokerError as error:
            raise NotAllowedError(f"New secret was refused: {error.detail}") from None

    def is_loopback_user(self, name: str) -> bool:
        return name in self._authenticator.loopback_users

    async def open(self, principal: Principal, vhost: str, guard: Guard) -> Session:
        """A session for a connection. `Session.close` must follow. Raises NotAllowedError."""
        try:
            await self._catalog.find(lambda now: now.vhost(vhost))
        except BrokerError as error:
            raise NotAllowedError(f"vhost {vhost} not found") from error
        access, connection = AccessControl(self._catalog, principal, vhost), self._new_id()
        await access.check_vhost()
        try:
            await self._limits.admit(connection, vhost, principal.name)
            await access.check_vhost()  # It may have been revoked while other nodes were counting.
            if revocation := access.revocation():
                raise NotAllowedError(revocation.detail)
        except BaseException:
            self._limits.release(connection)
            raise
        session = self._new_session(access, connection, guard)
        session.login_timer.start()
        return session

    def open_for_request(self, principal: Principal, vhost: str) -> Session:
        """A session for one request. It has the same rights, but counts as no connection."""
        access = AccessControl(self._catalog, principal, vhost)
        return self._new_session(access, self._new_id(), unguarded)

    def _new_id(self) -> ConnectionId:
        return ConnectionId(self.node, self._random.getrandbits(63))
