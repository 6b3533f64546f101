"""The keys and variables that name a node, and say how it finds and trusts the others."""

import socket
from pathlib import Path

from broker.model.errors import FatalError
from broker.model.product import DEFAULT_DATA_DIR
from broker.node.rabbitmq import values
from broker.node.rabbitmq.conf import Conf, Keys, Values
from broker.node.setting_values import parse_filled, parse_host, parse_name, parse_port
from broker.textfiles import read_text
from cluster.identity import stored_name
from cluster.network import Address
from storage.disk import LocalDisk

USUAL_PREFIX, USUAL_PORT = "rabbit", 25672
BACKEND = "cluster_formation.peer_discovery_backend"
NODES = "cluster_formation.classic_config.nodes"
HOSTNAME = "cluster_formation.dns.hostname"
INTERFACE = "distribution.listener.interface"
PARTITIONS = "cluster_partition_handling"


def _node_name(text: str) -> str:
    prefix, _, host = (name := parse_name(text)).rpartition("@")
    if not (prefix and host):
        raise ValueError("expected a node's name, such as rabbit@host")
    return name


def _backend(text: str) -> str:
    name = parse_filled(text).removeprefix("rabbit_peer_discovery_")
    return "list" if name in ("classic_config", "classic", "config") else name


KEYS: Keys = {
    BACKEND: _backend,
    f"{NODES}.*": _node_name,
    f"{HOSTNAME} {INTERFACE}": parse_host,
    "cluster_formation.target_cluster_size_hint": values.integer(),
    "distribution.listener.port_range.min": parse_port,
    PARTITIONS: values.choice("ignore", "pause_minority", "autoheal", "pause_if_all_down"),
}


def translate(conf: Conf) -> Values:
    found = conf.renamed(
        cluster_port="distribution.listener.port_range.min",
        expected_nodes="cluster_formation.target_cluster_size_hint",
    )
    port = conf.given.get("cluster_port") or found.get("cluster_port", USUAL_PORT)
    if interface := conf.get(INTERFACE):
        found["listen_on"] = {"cluster_port": (Address(interface, port),)}
    if conf.get(PARTITIONS) in ("pause_minority", "autoheal"):
        found["partition_handling"] = conf.get(PARTITIONS).replace("_", "-")
    elif conf.get(PARTITIONS):
        conf.remark(PARTITIONS, "partitions are handled as by --partition-handling auto", "info")

    has_own_peers = "peers" in conf.given or "join" in conf.given
    backend = None if has_own_peers else conf.get(BACKEND, "list")
    listed = list(dict.fromkeys(conf.each(NODES).values())) if backend == "list" else []
    forms_cluster = bool(listed) or backend == "dns"
    if name := conf.given.get("name") or _own_name(conf, listed, forms_cluster):
        found["name"] = name
    if listed:
        found |= _from_list(conf, name, listed, port)
    elif backend == "dns":
        if not conf.get(HOSTNAME):
            raise conf.refusal(BACKEND, f"needs {HOSTNAME}")
        found |= {"peers_hostname": conf.get(HOSTNAME), "advertise": _host_of(name)}
    elif backend not in ("list", None):
        # Ignoring it would make each node a cluster of its own.
        raise conf.refusal(BACKEND, "must be classic_config or dns, unless --peers is given")
    if forms_cluster and "bind" not in conf.given and not interface:
        conf.remark("--bind", "other machines cannot reach this node, which listens on 127.0.0.1")
    return found | (_cookie(conf) if forms_cluster or has_own_peers else {})


def _own_name(conf: Conf, listed: list[str], forms_cluster: bool) -> str:
    """RabbitMQ's name for this node, or nothing if the configuration does not call for one."""
    written = conf.environment.get("RABBITMQ_NODENAME", "")
    if not (written or forms_cluster):
        return ""
    if "@" in written:
        return _valid_name(written)
    prefix, host = written or USUAL_PREFIX, socket.gethostname()
    stored = stored_name(LocalDisk(), conf.given.get("data_dir", DEFAULT_DATA_DIR))
    if stored and stored.startswith(f"{prefix}@"):  # A container's host name changes.
        return stored
    short = host.partition(".")[0]
    own = [name for name in listed if _host_of(name).partition(".")[0] == short]
    if len(own) == 1 and own[0].startswith(f"{written}@" if written else ""):
        return own[0]
    is_long = conf.environment.get("RABBITMQ_USE_LONGNAME", "").lower() == "true"
    return _valid_name(f"{prefix}@{socket.getfqdn(host) if is_long else short}")


def _valid_name(name: str) -> str:
    try:
        return _node_name(name)
    except ValueError as error:
        raise FatalError(f"RABBITMQ_NODENAME {name!r} is not valid: {error}") from error


def _from_list(conf: Conf, name: str, listed: list[str], port: int) -> Values:
    """The listed nodes found the cluster together. Any other joins through them."""
    peers = {each: Address(_host_of(each), port) for each in listed}
    first_key = conf.under(NODES)[0]
    if len(set(peers.values())) < len(peers):
        raise conf.refusal(first_key, "lists two nodes on one host; give their ports with --peers")
    host = _host_of(name) if "@" in name else socket.gethostname()
    if name not in peers and host in map(_host_of, listed):
        raise conf.refusal(first_key, f"lists this host, but not this node's name, {name}")
    return {"peers": peers} | ({} if name in peers else {"advertise": host})


def _host_of(name: str) -> str:
    return name.rpartition("@")[2]


def _cookie(conf: Conf) -> Values:
    """The Erlang cookie serves as the cluster secret, unless nodes have another way to trust."""
    if conf.given.keys() & {"cluster_secret", "secret_file", "cluster_ca"}:
        return {}
    cookie = conf.environment.get("RABBITMQ_ERLANG_COOKIE")
    if not cookie and (home := conf.environment.get("HOME")):
        path = Path(home, ".erlang.cookie")
        cookie = read_text(path).strip() if path.exists() else None
    return {"cluster_secret": cookie} if cookie else {}
