"""A node's settings, each declared once: its flag, variable and TOML key follow from `Settings`."""

import socket
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, NamedTuple, get_args

import msgspec

from broker.auth.credentials import PasswordCredentials
from broker.auth.passwords import HASHING
from broker.catalog.defaults import CatalogLimits, VHostDefaults
from broker.http.site import Site
from broker.model.mqtt_options import MqttOptions
from broker.model.node_limits import NodeLimits
from broker.model.product import DEFAULT_DATA_DIR, PRODUCT
from broker.model.queue_options import DEFAULT_VOTERS, Dialect
from broker.node.log_files import LogOutputs
from broker.node.login_settings import LoginSettings
from broker.node.ports import METRICS_PORTS, OPTIONAL_PROTOCOL_OF, PLAIN_PORTS, PORTS, TLS_PORTS
from broker.node.setting_values import (
    Option,
    one_of,
    parse_address,
    parse_filled,
    parse_host,
    parse_label,
    parse_message_bytes,
    parse_name,
    parse_names,
    parse_origins,
    parse_path,
    parse_peers,
    parse_port,
    parse_port_or_off,
    parse_protocols,
    parse_rate,
    parse_seconds,
    parse_seconds_or_off,
    parse_switch,
    parse_url_path,
    parse_vhost,
    parse_workers,
    parse_zone,
)
from broker.node.sizes import MIB, parse_size
from broker.protocols.stomp.options import StompOptions
from broker.transport.terms import AMQP_TERMS, OPTIONAL_TERMS, STREAM_TERMS, ClientTerms
from broker.transport.tls_options import TlsOptions, TlsRules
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
# By a value of `tls_login_from`, the kind of subject alternative name that it stands for.
ALTERNATIVE_SOURCES = {
    f"san-{kind.replace('_', '-')}": kind for kind in ("dns", "email", "ip", "uri", "other_name")
}
LOGIN_SOURCES = ("distinguished-name", COMMON_NAME := "common-name", *ALTERNATIVE_SOURCES)


class Remark(NamedTuple):
    """Tells the operator of configuration that is not obeyed as it is written."""

    level: Literal["info", "warning"]
    event: str
    settings: list[str]


class Settings(LoginSettings, msgspec.Struct, frozen=True, kw_only=True):
    """Holds a node's settings. `peers` is never empty: by default it holds the node itself."""

    name: Annotated[
        str, Option(parse_name, "NAME", "This node's name. Default: as before, or the host's.")
    ] = msgspec.field(default_factory=socket.gethostname)
    data_dir: Annotated[
        Path, Option(parse_path, "DIR", "Where the node keeps its data; created if missing.")
    ] = DEFAULT_DATA_DIR
    bind: Annotated[str, Option(parse_host, "ADDRESS", "The address of every listener.")] = (
        "127.0.0.1"
    )
    amqp_port: Annotated[int, Option(parse_port, "PORT", "For AMQP clients.")] = 5672
    stream_port: Annotated[int, Option(parse_port, "PORT", "For stream clients.")] = 5552
    http_port: Annotated[int, Option(parse_port, "PORT", "For the management API.")] = 15672
    cluster_port: Annotated[int, Option(parse_port, "PORT", "For the other nodes.")] = 25672
    protocols: Annotated[
        tuple[str, ...],
        Option(parse_protocols, "NAME,...|none", "Also serve mqtt, stomp, web-mqtt or web-stomp."),
    ] = ()
    mqtt_port: Annotated[int, Option(parse_port, "PORT", "For MQTT clients.")] = 1883
    stomp_port: Annotated[int, Option(parse_port, "PORT", "For STOMP clients.")] = 61613
    web_mqtt_port: Annotated[int, Option(parse_port, "PORT", "For MQTT over WebSockets.")] = 15675
    web_stomp_port: Annotated[int, Option(parse_port, "PORT", "For STOMP over WebSockets.")] = 15674
    websocket_origins: Annotated[
        tuple[str, ...],
        Option(parse_origins, "ORIGIN,...", "The only sites whose pages may open a WebSocket."),
    ] = ()
    control_socket: Annotated[
        Path | None,
        Option(parse_path, "PATH", "A socket on which this node's user needs no password."),
    ] = None
    peers: Annotated[
        dict[str, Address],
        Option(parse_peers, "NAME=HOST:PORT,...", "The founding nodes; others join through them."),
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
    rebalance_after: Annotated[
        float,
        Option(parse_seconds_or_off, "SECONDS|off", "When a returned node gets leaders back."),
    ] = 60.0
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
    secondary_cluster_secret: Annotated[
        str,
        Option(parse_filled, "SECRET", "Accepted too, while the secret is changed.", secret=True),
    ] = ""
    secondary_secret_file: Annotated[
        Path | None,
        Option(parse_path, "FILE", "Read LEVERET_SECONDARY_CLUSTER_SECRET from this file."),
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
        Option(one_of(LOGIN_SOURCES), "PART", f"What names the user: {', '.join(LOGIN_SOURCES)}."),
    ] = "distinguished-name"
    tls_crl: Annotated[
        Path | None, Option(parse_path, "PATH", "The CAs' revocation lists: a file or a directory.")
    ] = None
    amqps_port: Annotated[int, Option(parse_port, "PORT", "For AMQP clients, with TLS.")] = 5671
    stream_tls_port: Annotated[int, Option(parse_port, "PORT", "For stream clients, with TLS.")] = (
        5551
    )
    https_port: Annotated[int, Option(parse_port, "PORT", "For the management API, with TLS.")] = (
        15671
    )
    mqtts_port: Annotated[int, Option(parse_port, "PORT", "For MQTT clients, with TLS.")] = 8883
    stomp_tls_port: Annotated[int, Option(parse_port, "PORT", "For STOMP clients, with TLS.")] = (
        61614
    )
    web_mqtt_tls_port: Annotated[
        int, Option(parse_port, "PORT", "For MQTT over secure WebSockets.")
    ] = 15676
    web_stomp_tls_port: Annotated[
        int, Option(parse_port, "PORT", "For STOMP over secure WebSockets.")
    ] = 15673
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
    default_vhost: Annotated[str, Option(parse_vhost, "VHOST", "A new cluster's vhost.")] = "/"
    event_vhost: Annotated[
        str | None,
        Option(parse_vhost, "VHOST", "The vhost of amq.rabbitmq.event, if not --default-vhost."),
    ] = None
    open_events: Annotated[
        bool, Option(parse_switch, "", "Let users bind it without the tag monitoring.")
    ] = False
    load_definitions: Annotated[
        Path | None,
        Option(parse_path, "PATH", "Import this definitions file or directory at each start."),
    ] = None
    loopback_users: Annotated[
        tuple[str, ...],
        Option(parse_names, "USER,...|none", "Who may log in only from this machine."),
    ] = ("guest",)
    anonymous_login_user: Annotated[
        str, Option(parse_filled, "USER|none", "Whom a client without credentials logs in as.")
    ] = "guest"
    anonymous_login_pass: Annotated[
        str, Option(parse_filled, "PASSWORD", "That user's password.", secret=True)
    ] = "guest"
    proxy_protocol: Annotated[
        bool, Option(parse_switch, "", "AMQP connections begin with a proxy's PROXY header.")
    ] = False
    rabbitmq_image_defaults: Annotated[
        bool, Option(parse_switch, "", "Default to the name rabbit@HOST and no loopback users.")
    ] = False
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
    product_name: Annotated[
        str, Option(parse_label, "NAME", "The product that clients and tools are told of.")
    ] = PRODUCT
    log_level: Annotated[
        str, Option(one_of(LOG_LEVELS), "|".join(LOG_LEVELS), "The least that is logged.")
    ] = "info"

    # The rest have no flag. They come from RabbitMQ's configuration, or from the settings above.
    listen_on: dict[str, tuple[Address, ...]] = {}  # By the port's setting. No host means `bind`.
    stream_advertised_tls_host: str = ""
    amqp_terms: ClientTerms = AMQP_TERMS
    stream_terms: ClientTerms = STREAM_TERMS
    optional_terms: dict[str, ClientTerms] = {}  # For those `protocols` that depart from the usual.
    stomp: StompOptions = StompOptions()
    mqtt: MqttOptions = MqttOptions()
    tls_rules: TlsRules = TlsRules()
    http_tls: dict[str, TlsOptions] = {}  # For each HTTPS or WebSocket port with files of its own.
    http_site: Site = Site()
    password_hashing: str = HASHING
    quorum_voters: int = DEFAULT_VOTERS  # For a quorum queue that asks for no number.
    default_user_tags: tuple[str, ...] = ("administrator",)
    default_permissions: tuple[str, str, str] = (".*", ".*", ".*")  # Configure, write and read.
    vhost_defaults: VHostDefaults = VHostDefaults()
    node_limits: NodeLimits = NodeLimits()
    catalog_limits: CatalogLimits = CatalogLimits()
    definition_files: tuple[Path, ...] | None = None  # With these there is no default user.
    skips_unchanged_definitions: bool = False
    cluster_name: str = ""
    peers_hostname: str = ""  # A DNS name that lists the peers.
    expected_nodes: int = 1
    log_outputs: LogOutputs = LogOutputs()
    remarks: tuple[Remark, ...] = ()  # To be logged, once the log is set up.

    def __post_init__(self) -> None:
        defaults = self.vhost_defaults._replace(event_vhost=self.event_vhost or self.default_vhost)
        msgspec.structs.force_setattr(self, "vhost_defaults", defaults)
        if not self.peers:
            bound = socket.gethostname() if self.bind in WILDCARDS else self.bind
            alone = {self.name: Address(self.advertise or bound, self.cluster_port)}
            msgspec.structs.force_setattr(self, "peers", alone)

    @property
    def anonymous_login(self) -> PasswordCredentials | None:
        user, password = self.anonymous_login_user, self.anonymous_login_pass
        return None if user == "none" else PasswordCredentials(user, password.encode())

    @property
    def address(self) -> Address:
        """Where the other nodes reach this one."""
        listed = self.peers.get(self.name) or Address("", self.cluster_port)
        return Address(self.advertise or listed.host, listed.port)

    @property
    def listeners(self) -> dict[str, Address]:
        """The first address of each open port, by the port's setting."""
        return {key: found[0] for key in PORTS if (found := self.addresses(key))}

    def addresses(self, key: str) -> list[Address]:
        """Everywhere that this node listens for one of the PORTS."""
        port = getattr(self, key)
        if not port or (key in TLS_PORTS and not (self.tls_cert or key in self.http_tls)):
            return []
        if key in OPTIONAL_PROTOCOL_OF and OPTIONAL_PROTOCOL_OF[key] not in self.protocols:
            return []
        listed = self.listen_on.get(key) or (Address("", port),)
        if listed[0].port != port:  # A flag or a variable has overridden the file.
            listed = tuple(Address(host, port) for host, _ in listed)
        found = [Address(self._own_bind(key) or host or self.bind, at) for host, at in listed]
        # A listener on :: takes IPv4 too.
        return [
            each
            for each in dict.fromkeys(found)
            if each.host != "0.0.0.0" or Address("::", each.port) not in found
        ]

    def _own_bind(self, key: str) -> str:
        plain = self.plain_bind if key in (*PLAIN_PORTS, "prometheus_port") else ""
        return (self.prometheus_bind if key in METRICS_PORTS else "") or plain

    def terms_of(self, protocol: str) -> ClientTerms:
        """For one of the CLIENT_PORTS."""
        if protocol == "amqp":
            return self.amqp_terms._replace(
                expects_proxy_header=self.proxy_protocol, header_bytes=8
            )
        if protocol == "stream":
            return self.stream_terms
        terms = self.optional_terms.get(protocol, OPTIONAL_TERMS[protocol])
        if terms.websocket and self.websocket_origins:
            return terms._replace(
                websocket=terms.websocket._replace(origins=self.websocket_origins)
            )
        return terms

    def stream_address(self, is_secure: bool) -> Address | None:
        """Where stream clients are sent to find this node."""
        if not (first := self.listeners.get("stream_tls_port" if is_secure else "stream_port")):
            return None
        is_chosen = first.host != self.bind or (self.plain_bind and not is_secure)
        is_own = is_chosen and first.host not in WILDCARDS
        host = self.stream_advertised_host or (first.host if is_own else self.address.host)
        if is_secure:
            host = self.stream_advertised_tls_host or host
            return Address(host, self.stream_advertised_tls_port or first.port)
        return Address(host, self.stream_advertised_port or first.port)

    def __rich_repr__(self) -> list[tuple[str, Any]]:
        return [(key, getattr(self, key)) for key, option in OPTIONS.items() if not option.secret]

    def __repr__(self) -> str:
        return f"Settings({', '.join(f'{key}={value!r}' for key, value in self.__rich_repr__())})"


OPTIONS: Mapping[str, Option] = {
    key: annotation.__metadata__[0]
    for key, annotation in (Settings.__annotations__ | LoginSettings.__annotations__).items()
    if hasattr(annotation, "__metadata__")
}


def flag_of(key: str) -> str:
    return "--" + key.replace("_", "-")


def variable_of(key: str) -> str:
    return VARIABLE_PREFIX + key.upper()
