"""The keys that say where a node listens, and on which terms it talks to clients."""

from broker.node.rabbitmq import values
from broker.node.rabbitmq.conf import Conf, Keys, Values
from broker.node.setting_values import parse_host, parse_label, parse_port, parse_url_path
from broker.node.sizes import MIB
from broker.transport.terms import AMQP_TERMS, MECHANISMS, STREAM_TERMS, ClientTerms
from cluster.network import Address

SMALLEST_FRAME_BYTES, LARGEST_FRAME_BYTES = 4096, MIB
LISTENERS = {
    "amqp_port": "listeners.tcp",
    "amqps_port": "listeners.ssl",
    "stream_port": "stream.listeners.tcp",
    "stream_tls_port": "stream.listeners.ssl",
    "mqtt_port": "mqtt.listeners.tcp",
    "mqtts_port": "mqtt.listeners.ssl",
    "stomp_port": "stomp.listeners.tcp",
    "stomp_tls_port": "stomp.listeners.ssl",
}
# The plain and the TLS port of each HTTP server, with their defaults.
SERVERS = {
    "management": {"tcp": ("http_port", 15672), "ssl": ("https_port", 15671)},
    "prometheus": {"tcp": ("prometheus_port", 15692), "ssl": ("prometheus_tls_port", 15691)},
}

KEYS: Keys = {
    "{,stream.,mqtt.,stomp.}listeners.{tcp,ssl}": values.choice("none"),
    "prometheus.tcp.listener": lambda text: () if text == "none" else (values.listener(text),),
    "{,stream.,mqtt.,stomp.}listeners.{tcp,ssl}.*": values.listener,
    "{management,prometheus}.{tcp,ssl}.port management.listener.port": parse_port,
    "{management,prometheus}.{tcp,ssl}.ip management.listener.ip": parse_host,
    "management.listener.ssl proxy_protocol": values.switch,
    "prometheus.return_per_object_metrics prometheus.authentication.enabled": values.switch,
    "prometheus.path": lambda text: parse_url_path("/" + text.removeprefix("/")),
    "stream.advertised_{host,tls_host}": parse_host,
    "stream.advertised_{port,tls_port}": parse_port,
    "{,stream.}heartbeat channel_max max_channels_per_connection": values.integer(0, 65_535),
    "{,stream.}frame_max": values.binary_size,
    "session_max_per_connection link_max_per_session": values.integer(1, 65_535),
    "handshake_timeout": values.integer(1),
    "auth_mechanisms.*": str.upper,
    "product.name": parse_label,
}


def translate(conf: Conf) -> Values:
    addresses = _messaging_addresses(conf)
    for server in SERVERS:
        addresses |= _http_addresses(conf, server)
    for key in conf.under("auth_mechanisms"):
        if conf.get(key) not in MECHANISMS:
            conf.remark(key, f"Leveret offers only the login mechanisms {', '.join(MECHANISMS)}")
    if "bind" not in conf.given and any(
        not host for each in addresses.values() for host, _ in each
    ):
        conf.remark("--bind", "a port without an address is open only to this machine", "info")
    return {
        **{setting: found[0].port if found else 0 for setting, found in addresses.items()},
        "listen_on": {setting: tuple(found) for setting, found in addresses.items() if found},
        "amqp_terms": _terms(conf, "", AMQP_TERMS),
        "stream_terms": _terms(conf, "stream.", STREAM_TERMS),
        **conf.renamed(
            proxy_protocol="proxy_protocol",
            prometheus_path="prometheus.path",
            prometheus_per_object="prometheus.return_per_object_metrics",
            prometheus_login="prometheus.authentication.enabled",
            stream_advertised_host="stream.advertised_host",
            stream_advertised_port="stream.advertised_port",
            stream_advertised_tls_host="stream.advertised_tls_host",
            stream_advertised_tls_port="stream.advertised_tls_port",
            product_name="product.name",
        ),
    }


def _messaging_addresses(conf: Conf) -> dict[str, list[Address]]:
    """By the port's setting. One that the file says nothing of is left out."""
    addresses: dict[str, list[Address]] = {}
    for setting, key in LISTENERS.items():
        if conf.get(key) or conf.each(key):
            addresses[setting] = [] if conf.get(key) else list(conf.each(key).values())
    amqp = addresses.get("amqp_port")
    if amqp is not None and "stream_port" not in addresses and all(host for host, _ in amqp):
        # RabbitMQ's stream port is off by default. Ours must not undo what is denied to AMQP.
        addresses["stream_port"] = [Address(host, 5552) for host, _ in amqp]
    return addresses


def _http_addresses(conf: Conf, server: str) -> dict[str, list[Address]]:
    """As in RabbitMQ, a server that has only keys for TLS has no plain port."""
    addresses: dict[str, list[Address]] = {}
    old_kind = "ssl" if conf.get(f"{server}.listener.ssl") else "tcp"
    for kind, (setting, usual_port) in SERVERS[server].items():
        prefixes = [f"{server}.{kind}", *([f"{server}.listener"] if kind == old_kind else [])]
        for prefix in filter(conf.under, prefixes):
            address = Address(conf.get(f"{prefix}.ip", ""), conf.get(f"{prefix}.port", usual_port))
            addresses.setdefault(setting, []).append(address)
    plain = SERVERS[server]["tcp"][0]
    if addresses:
        addresses[plain] = list(conf.get(f"{server}.tcp.listener", addresses.get(plain, [])))
    return addresses


def _terms(conf: Conf, prefix: str, usual: ClientTerms) -> ClientTerms:
    key = f"{prefix}frame_max"
    frame_max = conf.get(key, usual.frame_max)
    if 0 < frame_max < SMALLEST_FRAME_BYTES:
        raise conf.refusal(key, f"must be at least {SMALLEST_FRAME_BYTES}")
    if not 0 < frame_max <= LARGEST_FRAME_BYTES:
        conf.remark(key, "frames are limited to 1 MiB, which clients are told as they connect")
    return usual._replace(
        heartbeat_s=conf.get(f"{prefix}heartbeat", usual.heartbeat_s),
        frame_max=min(frame_max or LARGEST_FRAME_BYTES, LARGEST_FRAME_BYTES),
        channel_max=conf.get(
            "max_channels_per_connection", conf.get("channel_max", usual.channel_max)
        ),
        most_sessions=conf.get("session_max_per_connection", usual.most_sessions),
        most_links=conf.get("link_max_per_session", usual.most_links),
        mechanisms=_mechanisms(conf),
        handshake_timeout_s=conf.get("handshake_timeout", usual.handshake_timeout_s * 1000) / 1000,
    )


def _mechanisms(conf: Conf) -> tuple[str, ...]:
    """With RabbitMQ's TLS keys, a certificate replaces a password only if the file says so."""
    if not (keys := sorted(conf.under("auth_mechanisms"))):
        return ("PLAIN", "AMQPLAIN", "ANONYMOUS") if conf.under("ssl_options") else MECHANISMS
    if not (known := [conf.get(key) for key in keys if conf.get(key) in MECHANISMS]):
        raise conf.refusal(keys[0], f"leaves no way to log in; Leveret has {', '.join(MECHANISMS)}")
    return tuple(dict.fromkeys(known))
