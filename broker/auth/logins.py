"""Who may log in."""

from collections.abc import Callable
from ipaddress import ip_address

import trio
from structlog.typing import FilteringBoundLogger

from broker.auth.credentials import CertificateCredentials, Credentials, Principal
from broker.auth.passwords import is_password_of
from broker.catalog.catalog import Catalog
from broker.catalog.records import UserRecord

LOOPBACK_USER = "guest"

FIRST_DELAY_S = 0.05
MAX_DELAY_S = 2.0
MAX_WAIT_S = 6.0  # An attempt that would have to wait longer is refused unchecked.
FORGET_AFTER_S = 60.0
TRACKED_CLIENTS = 10_000
MAX_NAME_CHARACTERS = 255  # Of a name that is logged or remembered before it is known to exist.


class LoginError(Exception):
    """The text is for the log. The client learns only that it was refused."""


class _FailedLogins:
    """The delay that one host has earned by wrong passwords for one user."""

    def __init__(self) -> None:
        self.delay_s = FIRST_DELAY_S
        self.next_turn = 0.0


class Authenticator:
    """Checks passwords, and slows down whoever keeps getting one wrong.

    After a failure, attempts for that user from that host take turns. They wait before the check,
    so neither guessing in parallel nor hanging up early learns anything sooner.
    """

    def __init__(self, catalog: Callable[[], Catalog], log: FilteringBoundLogger) -> None:
        self.failures = 0
        self._catalog, self._log = catalog, log
        self._suspects: dict[tuple[str, str], _FailedLogins] = {}

    async def authenticate(self, credentials: Credentials, client_host: str) -> Principal:
        """Raises LoginError, and logs its cause."""
        try:
            if isinstance(credentials, CertificateCredentials):
                user = self._check_certificate(credentials.name, client_host)
            else:
                user = await self._check_password(*credentials, client_host)
        except LoginError as error:
            name = credentials.name and credentials.name[:MAX_NAME_CHARACTERS]
            self._log.warning("login refused", client=client_host, user=name, cause=str(error))
            raise
        return Principal(user.name, user.tags)

    async def _check_password(self, name: str, password: bytes, client_host: str) -> UserRecord:
        key = client_host, name[:MAX_NAME_CHARACTERS]
        await self._take_turn(key)
        try:
            user = user_with_password(self._catalog(), name, password, client_host)
        except LoginError:
            self._note_failure(key)
            await trio.sleep(FIRST_DELAY_S)
            raise
        self._suspects.pop(key, None)
        return user

    def _check_certificate(self, name: str | None, client_host: str) -> UserRecord:
        """TLS has verified the certificate, so there is nothing to guess and no need to delay."""
        try:
            if name is None:
                raise LoginError("the client showed no certificate that names a user")
            if (user := self._catalog().users.get(name)) is None:
                raise LoginError("the certificate names no existing user")
            return _from_allowed_host(user, client_host)
        except LoginError:
            self.failures += 1
            raise

    async def _take_turn(self, key: tuple[str, str]) -> None:
        suspect, now = self._suspects.get(key), trio.current_time()
        if suspect is None:
            return
        if now > suspect.next_turn + FORGET_AFTER_S:
            del self._suspects[key]
            return
        turn = max(now, suspect.next_turn)
        if turn > now + MAX_WAIT_S:
            raise LoginError("too many failed logins")
        suspect.next_turn = turn + suspect.delay_s
        await trio.sleep_until(turn)

    def _note_failure(self, key: tuple[str, str]) -> None:
        self.failures += 1
        suspect = self._suspects.pop(key) if key in self._suspects else _FailedLogins()
        self._suspects[key] = suspect  # The oldest come first.
        suspect.delay_s = min(2 * suspect.delay_s, MAX_DELAY_S)
        suspect.next_turn = max(suspect.next_turn, trio.current_time() + suspect.delay_s)
        if len(self._suspects) > TRACKED_CLIENTS:
            del self._suspects[next(iter(self._suspects))]


def user_with_password(
    catalog: Catalog, name: str, password: bytes, client_host: str
) -> UserRecord:
    user = catalog.users.get(name)
    if user is None or not is_password_of(user, password):
        raise LoginError("invalid credentials")
    return _from_allowed_host(user, client_host)


def _from_allowed_host(user: UserRecord, client_host: str) -> UserRecord:
    if user.name == LOOPBACK_USER and not is_loopback(client_host):
        raise LoginError(f"{LOOPBACK_USER} may connect only from this machine")
    return user


def is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
