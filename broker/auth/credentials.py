"""The credentials with which a client logs in, and its identity afterwards."""

from typing import NamedTuple


class PasswordCredentials(NamedTuple):
    """A user's name and password."""

    name: str
    password: bytes

    @classmethod
    def from_sasl_plain(cls, response: bytes) -> "PasswordCredentials":
        name, _, password = response.partition(b"\0")[2].partition(b"\0")
        return cls(name.decode(errors="replace"), password)


class CertificateCredentials(NamedTuple):
    """The user's name in a client certificate that TLS has verified, or None without one."""

    name: str | None


Credentials = PasswordCredentials | CertificateCredentials


class Principal(NamedTuple):
    """A user who has logged in, with the tags that they had then."""

    name: str
    tags: tuple[str, ...]
    is_operator: bool = False


# Whoever can open the control socket. It is in no list of users, and has every right.
LOCAL_OPERATOR = Principal("rmq-cli", ("administrator",), is_operator=True)
