"""Who may log in."""

from ipaddress import ip_address

from broker.catalog.catalog import Catalog
from broker.catalog.records import UserRecord
from broker.passwords import is_password_of

LOOPBACK_USER = "guest"


class LoginError(Exception):
    """The text is for the log. The client learns only that it was refused."""


def authenticate(catalog: Catalog, name: str, password: bytes, client_host: str) -> UserRecord:
    user = catalog.users.get(name)
    if user is None or not is_password_of(user, password):
        raise LoginError("invalid credentials")
    if name == LOOPBACK_USER and not _is_loopback(client_host):
        raise LoginError(f"{LOOPBACK_USER} may connect only from this machine")
    return user


def _is_loopback(host: str) -> bool:
    try:
        address = ip_address(host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback
