"""A node's settings, each declared once: its flag, variable and TOML key follow from `Settings`."""

import difflib
import socket
import tomllib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, NamedTuple, get_args

import msgspec

from broker.model.errors import FatalError
from broker.model.queue_options import Dialect
from broker.node.setting_values import (
    ip_address,
    one_of,
    parse_address,
    parse_filled,
    parse_host,
    parse_message_bytes,
    parse_name,
    parse_path,
    parse_peers,
    parse_port,
    parse_port_or_off,
    parse_rate,
    parse_seconds,
    parse_seconds_or_off,
    parse_switch,
    parse_url_path,
    parse_workers,
    parse_zone,
)
from broker.node.sizes import MIB, parse_size
from broker.textfiles import read_text
from cluster.network import Address
from cluster.partitions import AUTO, MODES
from cluster.registry import NON_VOTER, VOTER
from raft.rate_limit import COPY_BYTES_PER_S

VARIABLE_PREFIX = "LEVERET_"
LOG_LEVELS = ("debug", "info", "warning", "error")
ROLES = (VOTER, NON_VOTER)
WILDCARDS = ("0.0.0.0", "::")
DIALECTS = get_args(Dialect)
CLIENT_CERTS = ("optional", REQUIRED := "required")
LOGIN_SOURCES = ("distinguished-name", COMMON_NAME := "common-name")
# Each port's setting, and the API's name for what is spoken there.
PLAIN_PORTS = {"amqp_port": "amqp", "stream_port": "stream", "http_port": "http"}
TLS_PORTS = {"amqps_port": "amqp/ssl", "stream_tls_port": "stream/ssl", "https_port": "https"}
METRICS_PORTS = {"prometheus_port": "http/prometheus", "prometheus_tls_port": "https/prometheus"}
PORTS = PLAIN_PORTS | TLS_PORTS | METRICS_PORTS | {"cluster_port": "clustering"}


class Option(NamedTuple):
    """How one setting is read and explained."""

    parse: Callable[[object], Any]
    metavar: str  # Empty for a switch, whose flag takes no value.
    help: str
    secret: bool = False  # Never shown, and never a flag: any user can list a process's flags.


class Settings(msgspec.Struct, frozen=True, kw_only=True):
    """Holds a node's settings. `peers` is never empty: by default it holds the node itself."""

    name: Annotated[
        str, Option(parse_name, "NAME", "This node's name. Default: the host's name.")
    ] = msgspec.field(default_factory=socket.gethostname)
    data_dir: Annotated[
        Path, Option(parse_path, "DIR", "Where the node keeps its data; created if missing.")
    ] = Path("leveret-data")
    bind: Annotated[str, Option(parse_host, "ADDRESS", "The address of every listener.")] = (
        "127.0.0.1"
    )
    amqp_port: Annotated[int, Option(parse_port, "PORT", "For AMQP clients.")] = 5672
    stream_port: Annotated[int, Option(parse_port, "PORT", "For stream clients.")] = 5552
    http_port: Annotated[int, Option(parse_port, "PORT", "For the management API.")] = 15672
    cluster_port: Annotated[int, Option(parse_port, "PORT", "For the other nodes.")] = 25672
    peers: Annotated[
        dict[str, Address],
        Option(parse_peers, "NAME=HOST:PORT,...", "The founding nodes, this one included."),
    ] = {}
    zone: Annotated[str, Option(parse_zone, "ZONE", "This node's availability zone.")] = ""
    join: Annotated[
        Address | None,
        Option(parse_address, "HOST:PORT", "Enter a running cluster through this node."),
    ] = None
    advertise: Annotated[
        str, Option(parse_host, "HOST", "Where other nodes reach this one. Default: as bound.")
    ] = ""
    role: Annotated[
        str, Option(one_of(ROLES), "|".join(ROLES), "A non-voter votes only to replace a voter.")
    ] = VOTER
    partition_handling: Annotated[
        str, Option(one_of(MODES), "|".join(MODES), "What a node does without a majority.")
    ] = AUTO
    promote_after: Annotated[
        float, Option(parse_seconds_or_off, "SECONDS|off", "When an absent voter loses its vote.")
    ] = 30.0
    copy_rate: Annotated[
        int, Option(parse_rate, "SIZE", "How much this node sends to new replicas each second.")
    ] = COPY_BYTES_PER_S
    workers: Annotated[
        int | None, Option(parse_workers, "N|auto", "How many processes share this node's work.")
    ] = 1
    hold_upgrade: Annotated[
        bool,
        Option(parse_switch, "", "Keep the old formats until `leveret ctl finalize_upgrade`."),
    ] = False
    cluster_secret: Annotated[
        str,
        Option(parse_filled, "SECRET", "Shared by all nodes, to trust each other.", secret=True),
    ] = ""
    secret_file: Annotated[
        Path | None, Option(parse_path, "FILE", "Read LEVERET_CLUSTER_SECRET from this file.")
    ] = None
    cluster_ca: Annotated[
        Path | None, Option(parse_path, "FILE", "Instead of a secret: the nodes' CA, as PEM.")
    ] = None
    cluster_cert: Annotated[
        Path | None, Option(parse_path, "FILE", "This node's certificate from that CA.")
    ] = None
    cluster_key: Annotated[Path | None, Option(parse_path, "FILE", "That certificate's key.")] = (
        None
    )
    tls_cert: Annotated[
        Path | None,
        Option(parse_path, "FILE", "Serve clients TLS with this certificate chain, as PEM."),
    ] = None
    tls_key: Annotated[Path | None, Option(parse_path, "FILE", "That certificate's key.")] = None
    tls_ca: Annotated[
        Path | None, Option(parse_path, "FILE", "Accept client certificates from these CAs.")
    ] = None
    tls_client_certs: Annotated[
        str, Option(one_of(CLIENT_CERTS), "|".join(CLIENT_CERTS), "Whether clients need one.")
    ] = "optional"
    tls_login_from: Annotated[
        str,
        Option(one_of(LOGIN_SOURCES), "|".join(LOGIN_SOURCES), "What in one names the user."),
    ] = "distinguished-name"
    amqps_port: Annotated[int, Option(parse_port, "PORT", "For AMQP clients, with TLS.")] = 5671
    stream_tls_port: Annotated[int, Option(parse_port, "PORT", "For stream clients, with TLS.")] = (
        5551
    )
    https_port: Annotated[int, Option(parse_port, "PORT", "For the management API, with TLS.")] = (
        15671
    )
    plain_bind: Annotated[
        str,
        Option(parse_host, "ADDRESS", "The address of the ports without TLS. Default: as bound."),
    ] = ""
    prometheus_port: Annotated[
        int, Option(parse_port_or_off, "PORT|off", "For metrics under RabbitMQ's names.")
    ] = 0
    prometheus_tls_port: Annotated[
        int, Option(parse_port_or_off, "PORT|off", "The same, with TLS.")
    ] = 0
    prometheus_bind: Annotated[
        str, Option(parse_host, "ADDRESS", "The address of those two ports. Default: as bound.")
    ] = ""
    prometheus_path: Annotated[
        str, Option(parse_url_path, "PATH", "Where those ports serve the metrics.")
    ] = "/metrics"
    prometheus_per_object: Annotated[
        bool, Option(parse_switch, "", "List each queue at that path, instead of totals.")
    ] = False
    prometheus_login: Annotated[
        bool, Option(parse_switch, "", "Serve those ports only to monitoring users.")
    ] = False
    default_user: Annotated[str, Option(parse_filled, "USER", "A new cluster's administrator.")] = (
        "guest"
    )
    default_pass: Annotated[
        str, Option(parse_filled, "PASSWORD", "That administrator's password.", secret=True)
    ] = "guest"
    max_message_bytes: Annotated[
        int, Option(parse_message_bytes, "SIZE", "The largest message body that is accepted.")
    ] = 128 * MIB
    silence_timeout_s: Annotated[
        float, Option(parse_seconds, "SECONDS", "How long a silent node counts as running.")
    ] = 1.0
    disk_free_limit_bytes: Annotated[
        int, Option(parse_size, "SIZE", "Block publishers when less disk than this is free.")
    ] = 256 * MIB
    memory_limit_bytes: Annotated[
        int,
        Option(parse_size, "SIZE", "Block publishers above this. 0: 60% of machine or cgroup."),
    ] = 0
    consumer_timeout_s: Annotated[
        float,
        Option(parse_seconds, "SECONDS", "How long a consumer may keep a delivery unsettled."),
    ] = 1800.0
    stream_advertised_host: Annotated[
        str,
        Option(parse_host, "HOST", "Where stream clients reach this node. Default: as peers do."),
    ] = ""
    stream_advertised_port: Annotated[
        int, Option(parse_port, "PORT", "And at which port. Default: the one that it listens on.")
    ] = 0
    stream_advertised_tls_port: Annotated[
        int, Option(parse_port, "PORT", "The same, for stream clients with TLS.")
    ] = 0
    stream_dialect: Annotated[
        Dialect, Option(one_of(DIALECTS), "|".join(DIALECTS), "Whose habits new streams follow.")
    ] = "rabbitmq"
    log_level: Annotated[
        str, Option(one_of(LOG_LEVELS), "|".join(LOG_LEVELS), "The least that is logged.")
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
        hosts["prometheus_port"] = self.prometheus_bind or self.plain_bind
        hosts["prometheus_tls_port"] = self.prometheus_bind
        return {
            key: Address(hosts.get(key) or self.bind, port)
            for key in PORTS
            if (port := getattr(self, key)) and (self.tls_cert or key not in TLS_PORTS)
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
    bound, own = ip_address(settings.bind), ip_address(settings.address.host)
    if bound and own and bound.is_loopback and not own.is_loopback:
        raise FatalError(
            f"{'--advertise' if settings.advertise else '--peers'} puts this node at {own}, "
            f"but it listens only on {bound}; "
            "set --bind to an address that the others can reach"
        )


def _check_tls(settings: Settings) -> None:
    missing = [flag_of(key) for key in ("tls_cert", "tls_key") if not getattr(settings, key)]
    wanted = settings.tls_cert, settings.tls_key, settings.tls_ca, settings.prometheus_tls_port
    if missing and any(wanted):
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
    has_peers = settings.join or len(settings.peers) > 1
    if has_peers and not has_certificates and not settings.cluster_secret:
        raise FatalError(
            "several nodes need a shared secret: set LEVERET_CLUSTER_SECRET or --secret-file "
            "to the same long random text on each"
        )
