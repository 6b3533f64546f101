"""The credentials with which a client logs in, and its identity afterwards."""

import binascii
from base64 import b64decode
from collections.abc import Mapping
from types import MappingProxyType
from typing import NamedTuple

from broker.auth.options import INTERNAL
from broker.auth.rights import Rights
from broker.model.actor import Actor

NO_DETAILS: Mapping[str, str] = MappingProxyType({})


class PasswordCredentials(NamedTuple):
    """A user's name and password."""

    name: str
    password: bytes

    @classmethod
    def from_sasl_plain(cls, response: bytes) -> "PasswordCredentials":
        name, _, password = response.partition(b"\0")[2].partition(b"\0")
        return cls(name.decode(errors="replace"), password)

    @classmethod
    def from_http_header(cls, authorization: bytes) -> "PasswordCredentials | None":
        """None unless it is of the Basic or the Bearer kind. A token names its user itself."""
        scheme, _, encoded = authorization.partition(b" ")
        if scheme.lower() == b"bearer":
            return cls("", encoded)
        try:
            name, colon, password = b64decode(encoded).partition(b":")
        except binascii.Error:
            return None
        is_basic = scheme.lower() == b"basic" and colon
        return cls(name.decode(errors="replace"), password) if is_basic else None


class CertificateCredentials(NamedTuple):
    """The user's name in a client certificate that TLS has verified, or None without one."""

    name: str | None


class AnonymousCredentials(NamedTuple):
    """Stands for the user that the setting `anonymous_login_user` names."""


Credentials = PasswordCredentials | CertificateCredentials


class Origin(NamedTuple):
    """Where a login comes from, and what its protocol says beside the credentials."""

    host: str = ""
    protocol: str = ""
    details: Mapping[str, str] = NO_DETAILS  # For MQTT, `vhost` and `client_id`.


class Principal(NamedTuple):
    """A user who has logged in, with the tags that they had then."""

    name: str
    tags: tuple[str, ...]
    rights: Rights | None = None  # None stands for the user's permissions in the catalog.
    login_backend: str = INTERNAL
    rights_backend: str = INTERNAL
    origin: Origin = Origin()
    has_token: bool = False  # Then the client can renew the login with another token.
    expires_at_ms: int | None = None
    is_operator: bool = False  # Then it has every right, and is in no list of users.

    @property
    def actor(self) -> Actor:
        return Actor(self.name, self.origin.host, self.origin.protocol)


# Whoever can open the control socket.
LOCAL_OPERATOR = Principal(
    "rmq-cli", ("administrator",), origin=Origin(protocol="control socket"), is_operator=True
)


class LoginError(Exception):
    """A login was refused. The text is only for the log: the client is not told the cause."""

    user = ""  # Who was refused, in a form that may be logged.


class BackendError(LoginError):
    """A login backend could not answer, so what it was asked is refused."""
