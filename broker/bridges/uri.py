"""AMQP URIs, as RabbitMQ's shovels and federation links take them."""

from dataclasses import dataclass, field
from urllib.parse import quote, unquote, urlsplit

from broker.formats.primitives import SHORT_STRING_MAX_BYTES
from broker.model.errors import InvalidRequestError
from broker.model.option_values import Values, one_of
from cluster.network import Address

PORTS = {"amqp": 5672, "amqps": 5671}


def _number(most: int) -> Values:
    return Values(
        "text",
        f"a number up to {most}",
        lambda text: text.isascii() and text.isdigit() and len(text) < 20 and int(text) <= most,
    )


_TEXT = Values("text", "text", bool)
# `amqp10` ends use `hostname` and `sasl`. The last two rows tune Erlang's client, and do nothing.
_QUERY_KEYS = {
    "heartbeat": _number(65_535),
    "connection_timeout": _number(3_600_000),
    "auth_mechanism": one_of("plain", "amqplain", "external", "PLAIN", "AMQPLAIN", "EXTERNAL"),
    "verify": one_of("verify_peer", "verify_none"),
    **dict.fromkeys(("cacertfile", "certfile", "keyfile", "password"), _TEXT),
    **dict.fromkeys(("server_name_indication", "hostname"), _TEXT),
    "sasl": one_of("plain", "anon", "external"),
    **dict.fromkeys(("channel_max", "frame_max", "depth", "versions"), _TEXT),
    **dict.fromkeys(("fail_if_no_peer_cert", "customize_hostname_check"), _TEXT),
}


@dataclass(frozen=True)
class BrokerUri:
    """Where a broker is, and how to log in there. Neither `str` nor `repr` shows a secret."""

    scheme: str
    host: str | None  # None means this cluster.
    port: int | None
    vhost: str
    user: str | None = field(repr=False)
    password: str | None = field(repr=False)
    query: dict[str, str] = field(repr=False)

    @property
    def address(self) -> Address:
        return Address(self.host or "", self.port or PORTS[self.scheme])

    def __str__(self) -> str:
        host = f"[{self.host}]" if ":" in (self.host or "") else self.host or ""
        port = f":{self.port}" if self.port else ""
        path = "" if self.vhost == "/" else f"/{quote(self.vhost, safe='')}"
        return f"{self.scheme}://{host}{port}{path}"


def local_uri(vhost: str) -> BrokerUri:
    return BrokerUri("amqp", None, None, vhost, None, None, {})


def parse_uri(text: str, default_vhost: str = "/") -> BrokerUri:
    """Raises InvalidRequestError, which quotes no part of the text: any could be the password."""
    try:
        parts = urlsplit(text.strip())
        port = parts.port
    except ValueError:
        raise _invalid(f"its host or port cannot be read; {_ESCAPING}") from None
    if parts.scheme not in PORTS or "://" not in text:
        raise _invalid("it must begin with amqp:// or amqps://")
    if parts.fragment or "@" in parts.path or "/" in parts.path[1:]:
        raise _invalid(f"{_ESCAPING}, and in the vhost")
    if port is not None and not (port and parts.hostname):
        raise _invalid("a port needs a host, and cannot be 0")
    vhost = unquote(parts.path[1:]) or default_vhost
    if len(vhost.encode()) > SHORT_STRING_MAX_BYTES:
        raise _invalid(f"its vhost is longer than {SHORT_STRING_MAX_BYTES} bytes")
    user, password = (part and unquote(part) for part in (parts.username, parts.password))
    query = _parse_query(parts.query)
    return BrokerUri(parts.scheme, parts.hostname, port, vhost, user or None, password, query)


def _parse_query(text: str) -> dict[str, str]:
    pairs = [each.partition("=") for each in text.split("&") if each]
    query = {key: unquote(value) for key, _, value in pairs}  # A plus sign is not a space here.
    for key, value in query.items():
        if key not in _QUERY_KEYS:
            raise _invalid(f"its query has a key that is none of {', '.join(_QUERY_KEYS)}")
        if not _QUERY_KEYS[key].accepts(value):
            raise _invalid(f"its {key} must be {_QUERY_KEYS[key].expected}")
    return query


_ESCAPING = "percent-encode each of @ / ? # [ ] in the user and the password"


def _invalid(problem: str) -> InvalidRequestError:
    return InvalidRequestError(f"the URI is not valid: {problem}")
