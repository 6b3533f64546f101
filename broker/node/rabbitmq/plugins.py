"""Reads `enabled_plugins`, and knows which of RabbitMQ's plugins Leveret has built in."""

import re
from collections.abc import Mapping, Set
from pathlib import Path

from broker.model.errors import FatalError
from broker.node.ports import OPTIONAL_PORTS
from broker.node.rabbitmq import files
from broker.textfiles import read_text

MANAGEMENT, PROMETHEUS, STREAM = "rabbitmq_management", "rabbitmq_prometheus", "rabbitmq_stream"
EVENT_EXCHANGE = "rabbitmq_event_exchange"  # Listing it stands for `--open-events`.
# The plugins that stand for a value of `--protocols`.
PROTOCOLS = {f"rabbitmq_{name.replace('-', '_')}": name for name in OPTIONAL_PORTS}
# The ports that a plugin opens. With a list of plugins that lacks it, they stay closed.
PORTS_OF = {
    MANAGEMENT: ("http_port", "https_port"),
    PROMETHEUS: ("prometheus_port", "prometheus_tls_port"),
    STREAM: ("stream_port", "stream_tls_port"),
    **{
        plugin: (OPTIONAL_PORTS[name].plain, OPTIONAL_PORTS[name].secure)
        for plugin, name in PROTOCOLS.items()
    },
}
# These work whether or not they are listed.
ALWAYS_ON = (
    *(f"rabbitmq_auth_backend_{name}" for name in ("cache", "http", "ldap", "oauth2")),
    "rabbitmq_auth_mechanism_ssl",
    "rabbitmq_consistent_hash_exchange",
    "rabbitmq_delayed_message_exchange",
    EVENT_EXCHANGE,
    "rabbitmq_exchange_federation",
    "rabbitmq_federation",
    "rabbitmq_federation_common",
    "rabbitmq_federation_management",
    "rabbitmq_management_agent",
    "rabbitmq_peer_discovery_common",
    "rabbitmq_queue_federation",
    "rabbitmq_shovel",
    "rabbitmq_shovel_management",
    "rabbitmq_web_dispatch",
)
BUILT_IN = (*PORTS_OF, "rabbitmq_stream_management", *ALWAYS_ON)
_NEEDED_BY = {
    MANAGEMENT: re.compile(r"rabbitmq_(\w+_management|top|tracing)"),
    PROMETHEUS: re.compile(r"rabbitmq_\w+_prometheus"),
    STREAM: re.compile(r"rabbitmq_stream_management"),
    "rabbitmq_mqtt": re.compile(r"rabbitmq_web_mqtt"),
    "rabbitmq_stomp": re.compile(r"rabbitmq_web_stomp"),
}


def running_with(open_ports: Set[str]) -> tuple[str, ...]:
    """The plugins that a node stands in for, given the settings of the ports that it opens."""
    return tuple(p for p in BUILT_IN if p not in PORTS_OF or not open_ports.isdisjoint(PORTS_OF[p]))


def plugins_file(config: Path, environment: Mapping[str, str]) -> Path | None:
    """Where the list belongs for this `--config`. The file need not exist."""
    moved_to = environment.get("RABBITMQ_ENABLED_PLUGINS_FILE")
    return files.companion(config, "enabled_plugins", moved_to)


def listed_plugins(config: Path, environment: Mapping[str, str]) -> list[str] | None:
    """The names as they are listed, or None if there is no list. Raises FatalError."""
    if names := environment.get("RABBITMQ_ENABLED_PLUGINS"):
        return list(BUILT_IN) if names == "ALL" else names.replace(",", " ").split()
    path = plugins_file(config, environment)
    return _read(path) if path and path.exists() else None


def with_dependencies(names: list[str]) -> list[str]:
    needed = [each for each, by in _NEEDED_BY.items() if any(map(by.fullmatch, names))]
    return list(dict.fromkeys(names + needed))


def _read(path: Path) -> list[str]:
    text = re.sub(r"%.*", "", read_text(path)).strip() or "[]."
    found = re.fullmatch(r"\[([^\]]*)\]\s*\.?", text)
    names = [name.strip().strip("'") for name in found[1].split(",")] if found else []
    if not found or not all(re.fullmatch(r"([a-z]\w*)?", name) for name in names):
        raise FatalError(f"{path} should read like [{MANAGEMENT},{PROMETHEUS}].")
    return list(filter(None, names))
