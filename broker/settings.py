"""A node's settings, each declared once: its flag, variable and TOML key follow from `Settings`."""

import difflib
import ipaddress
import math
import re
import socket
import tomllib
import unicodedata
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec

from broker.errors import FatalError
from broker.textfiles import read_text
from cluster.network import Address
from cluster.partitions import AUTO, MODES
from cluster.registry import NON_VOTER, VOTER
from raft.pacing import COPY_BYTES_PER_S

MIB = 1024 * 1024
VARIABLE_PREFIX = "LEVERET_"
LOG_LEVELS = ("debug", "info", "warning", "error")
ROLES = (VOTER, NON_VOTER)
WILDCARDS = ("0.0.0.0", "::")
DIALECTS = ("rabbitmq", "lavinmq")
CLIENT_CERTS = ("optional", REQUIRED := "required")
LOGIN_SOURCES = ("distinguished-name", COMMON_NAME := "common-name")
# Each port's setting, and the API's name for what is spoken there.
PLAIN_PORTS = {"amqp_port": "amqp", "stream_port": "stream", "http_port": "http"}
TLS_PORTS = {"amqps_port": "amqp/ssl", "stream_tls_port": "stream/ssl", "https_port": "https"}
PORTS = PLAIN_PORTS | TLS_PORTS | {"cluster_port": "clustering"}
_UNIT_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", 1)
    for suffix, base in (("", 1000), ("b", 1000), ("i", 1024), ("ib", 1024))
}


def _text(value: object) -> str:
    if not isinstance(value, str):
        raise ValueError("expected text in quotes")
    return value


def _filled(value: object) -> str:
    if not (text := _text(value)).strip():
        raise ValueError("it must not be empty")
    return text


def _name(value: object) -> str:
    text = unicodedata.normalize("NFC", _text(value).strip())
    if not re.fullmatch(r"\w[\w.@-]{0,254}", text):
        raise ValueError("a name has 1 to 255 letters, digits and the characters . _ - @")
    return text


def _zone(value: object) -> str:
    return _name(value) if value != "" else ""


def _host(value: object) -> str:
    host = _text(value).strip().removeprefix("[").removesuffix("]")
    if _ip_address(host) is None and not re.fullmatch(r"[\w.-]+", host):
        raise ValueError("expected an address or a host name, without a port")
    return host


def _path(value: object) -> Path:
    return Path(_filled(value)).expanduser()


def _port(value: object) -> int:
    if not re.fullmatch(r"[0-9]{1,5}", text := str(value).strip()) or not 0 < int(text) < 65536:
        raise ValueError("a port is a number from 1 to 65535")
    return int(text)


def parse_size(value: object) -> int:
    match = re.fullmatch(r"([0-9]{1,18}(?:\.[0-9]+)?)\s*([a-z]*)", str(value).strip().lower())
    if match is None or match[2] not in _UNIT_BYTES:
        raise ValueError("expected a size such as 1048576, 500MB or 2GiB")
    if "." in match[1] and _UNIT_BYTES[match[2]] == 1:
        raise ValueError("a fraction needs a unit, as in 0.5GiB")
    return round(float(match[1]) * _UNIT_BYTES[match[2]])


def _message_bytes(value: object) -> int:
    if not 0 < (size_bytes := parse_size(value)) <= 128 * MIB:
        raise ValueError("it must be between 1 byte and 128MiB")
    return size_bytes


def _seconds(value: object) -> float:
    match = re.fullmatch(r"([0-9]*\.?[0-9]+)\s*(ms|s|)", str(value).strip().lower())
    if match is None or not 0 < float(match[1]) < math.inf:
        raise ValueError("expected a time above zero, such as 1.5 (seconds) or 800ms")
    return float(match[1]) / (1000 if match[2] == "ms" else 1)


def _seconds_or_off(value: object) -> float:
    if value is False or str(value).strip().lower() == "off":
        return math.inf
    return _seconds(value)


def _rate(value: object) -> int:
    if (size_bytes := parse_size(value)) < MIB:
        raise ValueError("it must be at least 1MiB")
    return size_bytes


def _address(value: object) -> Address:
    return Address.parse(_text(value).strip())


def _one_of(choices: tuple[str, ...]) -> Callable[[object], str]:
    def parse(value: object) -> str:
        if (choice := _text(value).strip().lower().replace("_", "-")) not in choices:
            raise ValueError(f"expected one of {', '.join(choices)}")
        return choice

    return parse


def _peers(value: object) -> dict[str, Address]:
    """From "n1=HOST:PORT,...", or in TOML also from a list of such entries or a table."""
    if isinstance(value, dict):
        value = [f"{name}={address}" for name, address in value.items()]
    entries = value if isinstance(value, list) else _text(value).split(",")
    peers: dict[str, Address] = {}
    for entry in filter(None, (_text(entry).strip() for entry in entries)):
        name, equals, place = (part.strip() for part in entry.partition("="))
        if not equals:
            raise ValueError(f"{entry!r} should read NAME=HOST:PORT")
        if (name := _name(name)) in peers:
            raise ValueError(f"{name} is listed twice")
        if (address := Address.parse(place)) in peers.values():
            raise ValueError(f"two nodes have the address {place}")
        peers[name] = address
    return peers


class Option(NamedTuple):
    """How one setting is read and explained."""

    parse: Callable[[object], Any]
    metavar: str
    help: str
    secret: bool = False  # Never shown, and never a flag: any user can list a process's flags.


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """What a node is started with. `peers` is never empty: by default it holds the node itself."""

    name: Annotated[str, Option(_name, "NAME", "This node's name. Default: the host's name.")] = (
        msgspec.field(default_factory=socket.gethostname)
    )
    data_dir: Annotated[
        Path, Option(_path, "DIR", "Where the node keeps its data; created if missing.")
    ] = Path("leveret-data")
    bind: Annotated[str, Option(_host, "ADDRESS", "The address of every listener.")] = "127.0.0.1"
    amqp_port: Annotated[int, Option(_port, "PORT", "For AMQP clients.")] = 5672
    stream_port: Annotated[int, Option(_port, "PORT", "For stream clients.")] = 5552
    http_port: Annotated[int, Option(_port, "PORT", "For the management API.")] = 15672
    cluster_port: Annotated[int, Option(_port, "PORT", "For the other nodes.")] = 25672
    peers: Annotated[
        dict[str, Address],
        Option(_peers, "NAME=HOST:PORT,...", "The founding nodes, this one included."),
    ] = {}
    zone: Annotated[str, Option(_zone, "ZONE", "This node's availability zone.")] = ""
    join: Annotated[
        Address | None, Option(_address, "HOST:PORT", "Enter a running cluster through this node.")
    ] = None
    advertise: Annotated[
        str, Option(_host, "HOST", "Where other nodes reach this one. Default: as bound.")
    ] = ""
    role: Annotated[
        str, Option(_one_of(ROLES), "|".join(ROLES), "A non-voter votes only to replace a voter.")
    ] = VOTER
    partition_handling: Annotated[
        str, Option(_one_of(MODES), "|".join(MODES), "What a node does without a majority.")
    ] = AUTO
    promote_after: Annotated[
        float, Option(_seconds_or_off, "SECONDS|off", "When an absent voter loses its vote.")
    ] = 30.0
    copy_rate: Annotated[
        int, Option(_rate, "SIZE", "How much this node sends to new replicas each second.")
    ] = COPY_BYTES_PER_S
    cluster_secret: Annotated[
        str, Option(_filled, "SECRET", "Shared by all nodes, to trust each other.", secret=True)
    ] = ""
    secret_file: Annotated[
        Path | None, Option(_path, "FILE", "Read LEVERET_CLUSTER_SECRET from this file.")
    ] = None
    cluster_ca: Annotated[
        Path | None, Option(_path, "FILE", "Instead of a secret: the nodes' CA, as PEM.")
    ] = None
    cluster_cert: Annotated[
        Path | None, Option(_path, "FILE", "This node's certificate from that CA.")
    ] = None
    cluster_key: Annotated[Path | None, Option(_path, "FILE", "That certificate's key.")] = None
    tls_cert: Annotated[
        Path | None, Option(_path, "FILE", "Serve clients TLS with this certificate chain, as PEM.")
    ] = None
    tls_key: Annotated[Path | None, Option(_path, "FILE", "That certificate's key.")] = None
    tls_ca: Annotated[
        Path | None, Option(_path, "FILE", "Accept client certificates from these CAs.")
    ] = None
    tls_client_certs: Annotated[
        str, Option(_one_of(CLIENT_CERTS), "|".join(CLIENT_CERTS), "Whether clients need one.")
    ] = "optional"
    tls_login_from: Annotated[
        str,
        Option(_one_of(LOGIN_SOURCES), "|".join(LOGIN_SOURCES), "What in one names the user."),
    ] = "distinguished-name"
    amqps_port: Annotated[int, Option(_port, "PORT", "For AMQP clients, with TLS.")] = 5671
    stream_tls_port: Annotated[int, Option(_port, "PORT", "For stream clients, with TLS.")] = 5551
    https_port: Annotated[int, Option(_port, "PORT", "For the management API, with TLS.")] = 15671
    plain_bind: Annotated[
        str, Option(_host, "ADDRESS", "The address of the ports without TLS. Default: as bound.")
    ] = ""
    default_user: Annotated[str, Option(_filled, "USER", "A new cluster's administrator.")] = (
        "guest"
    )
    default_pass: Annotated[
        str, Option(_filled, "PASSWORD", "That administrator's password.", secret=True)
    ] = "guest"
    max_message_bytes: Annotated[
        int, Option(_message_bytes, "SIZE", "The largest message body that is accepted.")
    ] = 128 * MIB
    silence_timeout_s: Annotated[
        float, Option(_seconds, "SECONDS", "How long a silent node counts as running.")
    ] = 1.0
    disk_free_limit_bytes: Annotated[
        int, Option(parse_size, "SIZE", "Block publishers when less disk than this is free.")
    ] = 256 * MIB
    memory_limit_bytes: Annotated[
        int,
        Option(parse_size, "SIZE", "Block publishers above this. 0: 60% of machine or cgroup."),
    ] = 0
    consumer_timeout_s: Annotated[
        float, Option(_seconds, "SECONDS", "How long a consumer may keep a delivery unsettled.")
    ] = 1800.0
    stream_advertised_host: Annotated[
        str, Option(_host, "HOST", "Where stream clients reach this node. Default: as peers do.")
    ] = ""
    stream_advertised_port: Annotated[
        int, Option(_port, "PORT", "And at which port. Default: the one that it listens on.")
    ] = 0
    stream_advertised_tls_port: Annotated[
        int, Option(_port, "PORT", "The same, for stream clients with TLS.")
    ] = 0
    stream_dialect: Annotated[
        str, Option(_one_of(DIALECTS), "|".join(DIALECTS), "Whose habits new streams follow.")
    ] = "rabbitmq"
    log_level: Annotated[
        str, Option(_one_of(LOG_LEVELS), "|".join(LOG_LEVELS), "The least that is logged.")
    ] = "info"

    def __post_init__(self) -> None:
        if not self.peers:
            bound = socket.gethostname() if self.bind in WILDCARDS else self.bind
            alone = {self.name: Address(self.advertise or bound, self.cluster_port)}
            msgspec.structs.force_setattr(self, "peers", alone)

    @property
    def address(self) -> Address:
        """Where the other nodes reach this one."""
        listed = self.peers[self.name]
        return Address(self.advertise or listed.host, listed.port)

    @property
    def listeners(self) -> dict[str, Address]:
        """Where this node listens, by the port's setting."""
        hosts = dict.fromkeys(PLAIN_PORTS, self.plain_bind)
        return {
            key: Address(hosts.get(key) or self.bind, getattr(self, key))
            for key in PORTS
            if self.tls_cert or key not in TLS_PORTS
        }

    def stream_address(self, is_secure: bool) -> Address | None:
        """Where stream clients are sent to find this node."""
        if is_secure and not self.tls_cert:
            return None
        bound = "" if is_secure or self.plain_bind in WILDCARDS else self.plain_bind
        host = self.stream_advertised_host or bound or self.address.host
        if is_secure:
            return Address(host, self.stream_advertised_tls_port or self.stream_tls_port)
        return Address(host, self.stream_advertised_port or self.stream_port)

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        return [(key, getattr(self, key)) for key, option in OPTIONS.items() if not option.secret]

    def __repr__(self) -> str:
        return f"Settings({', '.join(f'{key}={value!r}' for key, value in self.__rich_repr__())})"


OPTIONS: Mapping[str, Option] = {
    key: annotation.__metadata__[0] for key, annotation in Settings.__annotations__.items()
}


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


def variable_of(key: str) -> str:
    return VARIABLE_PREFIX + key.upper()


def load(
    flags: Mapping[str, str], environment: Mapping[str, str], config: Path | None = None
) -> Settings:
    """Combine the sources: a flag beats a variable, which beats the file. Raises FatalError."""
    values: dict[str, Any] = {}
    for source in (_from_file(config), _from_variables(environment), _from_flags(flags)):
        given = dict(source)
        if "cluster_secret" in given and "secret_file" in given:
            raise FatalError("give either the cluster secret or a secret file, not both")
        if "cluster_secret" in given:
            values.pop("secret_file", None)
        values |= given
    if "secret_file" in values:
        values["cluster_secret"] = _read_secret(values["secret_file"])
    settings = Settings(**values)
    _check_addresses(settings)
    _check_trust(settings)
    _check_tls(settings)
    return settings


def _from_flags(flags: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    for key, value in flags.items():
        yield key, _parse(key, value, flag_of(key))


def _from_variables(environment: Mapping[str, str]) -> Iterator[tuple[str, Any]]:
    for variable, value in environment.items():
        if not variable.startswith(VARIABLE_PREFIX) or not value:
            continue
        key = variable.removeprefix(VARIABLE_PREFIX).lower()
        if key in OPTIONS:
            yield key, _parse(key, value, variable)
        # Only near misses are errors: Kubernetes sets LEVERET_PORT and more for a Service.
        elif close := difflib.get_close_matches(key, OPTIONS, n=1, cutoff=0.85):
            raise FatalError(f"{variable} is no setting; did you mean {variable_of(close[0])}?")


def _from_file(path: Path | None) -> Iterator[tuple[str, Any]]:
    if path is None:
        return
    try:
        table = tomllib.loads(read_text(path))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise FatalError(f"{path} is not valid TOML: {error}") from error
    seen: set[str] = set()
    for written, value in table.items():
        key = written.replace("-", "_")
        if key not in OPTIONS:
            raise FatalError(f"{path}: {written!r} is no setting; {_advice(key, value)}")
        if key in seen:
            raise FatalError(f"{path}: {key} is set twice")
        seen.add(key)
        parsed = _parse(key, value, f"{path}: {written}")
        yield key, path.parent / parsed if isinstance(parsed, Path) else parsed


def _advice(key: str, value: object) -> str:
    if close := difflib.get_close_matches(key.lower(), OPTIONS, n=1):
        return f"did you mean {close[0]}?"
    if isinstance(value, dict):
        return "settings go at the top of the file, outside any [section]"
    return "`leveret serve --help` lists them"


def _parse(key: str, value: object, origin: str) -> Any:
    option = OPTIONS[key]
    try:
        return option.parse(value)
    except ValueError as error:
        shown = "" if option.secret else f" {value!r}"
        raise FatalError(f"{origin}{shown} is not valid: {error}") from error


def _read_secret(path: Path) -> str:
    if not (secret := read_text(path).strip()):
        raise FatalError(f"the secret file {path} is empty")
    return secret


def _ip_address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def _check_addresses(settings: Settings) -> None:
    if settings.name not in settings.peers:
        raise FatalError(
            f"this node's name, {settings.name}, is not in --peers "
            f"({', '.join(settings.peers)}); set --name to one of them"
        )
    if settings.join and len(settings.peers) > 1:
        raise FatalError("--peers founds a cluster and --join enters one; give only one of them")
    if settings.advertise in WILDCARDS:
        raise FatalError(f"other nodes cannot dial {settings.advertise}; change --advertise")
    listeners: dict[int, str] = {}
    for key, (_, port) in settings.listeners.items():
        if (other := listeners.setdefault(port, key)) != key:
            raise FatalError(f"{flag_of(other)} and {flag_of(key)} are both {port}")
    bound, own = _ip_address(settings.bind), _ip_address(settings.address.host)
    if bound and own and bound.is_loopback and not own.is_loopback:
        raise FatalError(
            f"{'--advertise' if settings.advertise else '--peers'} puts this node at {own}, "
            f"but it listens only on {bound}; "
            "set --bind to an address that the others can reach"
        )


def _check_tls(settings: Settings) -> None:
    missing = [flag_of(key) for key in ("tls_cert", "tls_key") if not getattr(settings, key)]
    if missing and (settings.tls_cert or settings.tls_key or settings.tls_ca):
        raise FatalError(f"TLS for clients also needs {' and '.join(missing)}")
    if settings.tls_client_certs == REQUIRED and not settings.tls_ca:
        raise FatalError("to require client certificates, name their CA with --tls-ca")


def _check_trust(settings: Settings) -> None:
    files = {key: getattr(settings, key) for key in ("cluster_ca", "cluster_cert", "cluster_key")}
    missing = [flag_of(key) for key, path in files.items() if path is None]
    has_certificates = len(missing) < len(files)
    if has_certificates and missing:
        raise FatalError(f"certificates for the cluster also need {' and '.join(missing)}")
    if has_certificates and settings.cluster_secret:
        raise FatalError("give either a cluster secret or --cluster-ca, not both")
    has_company = settings.join or len(settings.peers) > 1
    if has_company and not has_certificates and not settings.cluster_secret:
        raise FatalError(
            "several nodes need a shared secret: set LEVERET_CLUSTER_SECRET or --secret-file "
            "to the same long random text on each"
        )
