"""Checks the credentials of clients that log in."""

from collections.abc import Callable, Container, Iterator
from contextlib import contextmanager
from ipaddress import ip_address

import trio
from structlog.typing import FilteringBoundLogger

from broker.auth.credentials import (
    CertificateCredentials,
    Credentials,
    LoginError,
    Origin,
    Principal,
)
from broker.auth.passwords import PasswordChecker
from broker.catalog.catalog import Catalog
from broker.catalog.records import UserRecord
from broker.pacing import pace

__all__ = ["Authenticator", "LoginError", "is_loopback"]

FIRST_DELAY_S = 0.05
MAX_DELAY_S = 2.0
MAX_WAIT_S = 6.0  # An attempt that would have to wait longer is refused unchecked.
FORGET_AFTER_S = 60.0
TRACKED_CLIENTS = 10_000
MAX_NAME_CHARACTERS = 255  # A longer user name is truncated before it is logged or tracked.


class _FailedLogins:
    """Tracks the delay imposed on one host after wrong passwords for one user."""

    def __init__(self) -> None:
        self.delay_s = FIRST_DELAY_S
        self.next_attempt_s = 0.0


class Authenticator:
    """Checks passwords and certificates, and throttles repeated failures.

    After a failure, attempts for that user from that host are spaced out. They wait before the
    check, so neither guessing in parallel nor disconnecting early reveals the result sooner.
    """

    def __init__(
        self,
        catalog: Callable[[], Catalog],
        passwords: PasswordChecker,
        loopback_users: Container[str],
        log: FilteringBoundLogger,
    ) -> None:
        self.failures, self.loopback_users = 0, loopback_users
        self._catalog, self._passwords, self._log = catalog, passwords, log
        self._failed_logins: dict[tuple[str, str], _FailedLogins] = {}
        self._checks_under_way: dict[tuple[str, str], trio.Event] = {}

    async def authenticate(self, credentials: Credentials, origin: Origin) -> Principal:
        """Raises LoginError, and logs its cause."""
        client_host = origin.host
        await pace()  # Each check is cheap, but thousands may be due in one turn.
        try:
            if isinstance(credentials, CertificateCredentials):
                user = self._check_certificate(credentials.name, client_host)
            else:
                user = await self._check_password(*credentials, client_host)
        except LoginError as error:
            name = credentials.name and credentials.name[:MAX_NAME_CHARACTERS]
            self._log.warning("login refused", client=client_host, user=name, cause=str(error))
            raise
        return Principal(user.name, user.tags, origin=origin)

    async def _check_password(self, name: str, password: bytes, client_host: str) -> UserRecord:
        key = client_host, name[:MAX_NAME_CHARACTERS]
        # A bcrypt check takes time. Guesses that arrive meanwhile must not escape its delay.
        while key in self._checks_under_way:
            await self._checks_under_way[key].wait()
            await pace()
        await self._wait_for_next_attempt(key)
        try:
            with self._checking(key):
                user = await self._user_with_password(name, password)
                self._from_allowed_host(user, client_host)
        except LoginError:
            self._note_failure(key)
            await trio.sleep(FIRST_DELAY_S)
            raise
        self._failed_logins.pop(key, None)
        return user

    @contextmanager
    def _checking(self, key: tuple[str, str]) -> Iterator[None]:
        done = self._checks_under_way.setdefault(key, trio.Event())
        try:
            yield
        finally:
            if self._checks_under_way.get(key) is done:
                del self._checks_under_way[key]
            done.set()

    async def _user_with_password(self, name: str, password: bytes) -> UserRecord:
        user = self._catalog().users.get(name)
        if user is None or not await self._passwords.is_password_of(user, password):
            raise LoginError("invalid credentials")
        current = self._catalog().users.get(name)
        if current is None or current.password_hash != user.password_hash:
            raise LoginError("the user was changed while its password was checked")
        return current

    def _check_certificate(self, name: str | None, client_host: str) -> UserRecord:
        """TLS has verified the certificate, so there is nothing to guess and no need to delay."""
        try:
            if name is None:
                raise LoginError("the client showed no certificate that names a user")
            if (user := self._catalog().users.get(name)) is None:
                raise LoginError("the certificate names no existing user")
            return self._from_allowed_host(user, client_host)
        except LoginError:
            self.failures += 1
            raise

    def _from_allowed_host(self, user: UserRecord, client_host: str) -> UserRecord:
        if user.name in self.loopback_users and not is_loopback(client_host):
            raise LoginError(f"{user.name} may connect only from this machine; see loopback_users")
        return user

    async def _wait_for_next_attempt(self, key: tuple[str, str]) -> None:
        failed, now = self._failed_logins.get(key), trio.current_time()
        if failed is None:
            return
        if now > failed.next_attempt_s + FORGET_AFTER_S:
            del self._failed_logins[key]
            return
        attempt_s = max(now, failed.next_attempt_s)
        if attempt_s > now + MAX_WAIT_S:
            raise LoginError("too many failed logins")
        failed.next_attempt_s = attempt_s + failed.delay_s
        await trio.sleep_until(attempt_s)
        await pace()

    def _note_failure(self, key: tuple[str, str]) -> None:
        self.failures += 1
        failed = self._failed_logins.pop(key) if key in self._failed_logins else _FailedLogins()
        self._failed_logins[key] = failed  # Reinserting keeps the dict in order of age.
        failed.delay_s = min(2 * failed.delay_s, MAX_DELAY_S)
        failed.next_attempt_s = max(failed.next_attempt_s, trio.current_time() + failed.delay_s)
        if len(self._failed_logins) > TRACKED_CLIENTS:
            del self._failed_logins[next(iter(self._failed_logins))]


def is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
