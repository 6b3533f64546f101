"""A node's ports: the setting of each, and the protocol that is spoken there."""

from typing import NamedTuple


class ClientPorts(NamedTuple):
    """The two ports of one way to connect, without TLS and with it."""

    front_end: str
    plain: str  # The port's setting.
    secure: str
    plain_name: str  # What the API calls the listener.
    secure_name: str


def _ports(name: str, secure: str) -> ClientPorts:
    return ClientPorts(name, f"{name}_port", secure, name, f"{name}/ssl")


def _web_ports(name: str) -> ClientPorts:
    settings = f"web_{name}_port", f"web_{name}_tls_port"
    return ClientPorts(name, *settings, f"http/web-{name}", f"https/web-{name}")


# These are open only if `--protocols` names them.
OPTIONAL_PORTS = {
    "mqtt": _ports("mqtt", "mqtts_port"),
    "stomp": _ports("stomp", "stomp_tls_port"),
    "web-mqtt": _web_ports("mqtt"),
    "web-stomp": _web_ports("stomp"),
}
CLIENT_PORTS = {
    "amqp": _ports("amqp", "amqps_port"),
    "stream": _ports("stream", "stream_tls_port"),
    **OPTIONAL_PORTS,
}
OPTIONAL_PROTOCOL_OF = {
    key: name for name, ports in OPTIONAL_PORTS.items() for key in (ports.plain, ports.secure)
}

# Each port's setting, and the API's name for what is spoken there.
PLAIN_PORTS = {each.plain: each.plain_name for each in CLIENT_PORTS.values()} | {
    "http_port": "http"
}
TLS_PORTS = {each.secure: each.secure_name for each in CLIENT_PORTS.values()} | {
    "https_port": "https"
}
METRICS_PORTS = {"prometheus_port": "http/prometheus", "prometheus_tls_port": "https/prometheus"}
PORTS = PLAIN_PORTS | TLS_PORTS | METRICS_PORTS | {"cluster_port": "clustering"}
