"""What every login backend offers, and the one whose users are in the catalog."""

import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from broker.auth.credentials import (
    Credentials,
    LoginError,
    Origin,
    PasswordCredentials,
    Principal,
)
from broker.auth.monitor import ServerMonitor
from broker.auth.options import INTERNAL
from broker.auth.passwords import PasswordChecker
from broker.catalog.catalog import Catalog
from broker.catalog.records import UserRecord

MAX_NAME_CHARACTERS = 255


class Backend(ABC):
    """Checks logins, and gives users their tags and rights. A refusal is a LoginError."""

    monitors: Sequence[ServerMonitor] = ()  # One for each server that it asks.

    @abstractmethod
    async def log_in(self, credentials: Credentials, origin: Origin) -> Principal:
        """The user, with the tags and rights that this backend gives."""

    @abstractmethod
    async def authorize(self, user: Principal, credentials: Credentials) -> Principal:
        """Give this backend's rights to a user whose login another backend has checked."""

    def claimed_user(self, credentials: PasswordCredentials) -> str | None:
        """Whom the credentials stand for, unchecked, if that is not simply their name."""
        return None


def with_rights(user: Principal, source: Principal) -> Principal:
    """As in RabbitMQ, the user has the tags of both backends."""
    tags = tuple(dict.fromkeys(user.tags + source.tags))
    return user._replace(tags=tags, rights=source.rights, rights_backend=source.rights_backend)


def directory_name(name: str) -> str:
    """An LDAP directory ignores case and extra spaces, so such variants name the same user."""
    return " ".join(unicodedata.normalize("NFKC", name[:MAX_NAME_CHARACTERS]).casefold().split())


def require_usable(credentials: Credentials) -> tuple[str, bytes | None]:
    """The name to send to another server, and the password unless a certificate has named it.

    Servers take an empty password for an anonymous login, or for one that needs no check.
    """
    name = credentials.name or ""
    if not (0 < len(name) <= MAX_NAME_CHARACTERS and name.isprintable()):
        raise LoginError("the user name is empty, too long, or has control characters")
    if not isinstance(credentials, PasswordCredentials):
        return name, None
    if not credentials.password:
        raise LoginError("the password is empty")
    return name, credentials.password


class InternalBackend(Backend):
    """Logs in the users of the catalog."""

    def __init__(self, catalog: Callable[[], Catalog], passwords: PasswordChecker) -> None:
        self._catalog, self._passwords = catalog, passwords

    def knows(self, name: str) -> bool:
        return name in self._catalog().users

    async def log_in(self, credentials: Credentials, origin: Origin) -> Principal:
        user = self._catalog().users.get(credentials.name or "")
        if isinstance(credentials, PasswordCredentials):
            user = await self._user_with_password(*credentials)
        if user is None:
            raise LoginError("the certificate names no existing user")
        return Principal(user.name, user.tags, origin=origin)

    async def authorize(self, user: Principal, credentials: Credentials) -> Principal:
        if (record := self._catalog().users.get(user.name)) is None:
            raise LoginError(
                "the login is valid, but no internal user of that name gives it rights"
            )
        return with_rights(user, Principal(record.name, record.tags, rights_backend=INTERNAL))

    async def _user_with_password(self, name: str, password: bytes) -> UserRecord:
        user = self._catalog().users.get(name)
        if user is None or not await self._passwords.is_password_of(user, password):
            raise LoginError("invalid credentials")
        current = self._catalog().users.get(name)
        if current is None or current.password_hash != user.password_hash:
            raise LoginError("the user was changed while its password was checked")
        return current
