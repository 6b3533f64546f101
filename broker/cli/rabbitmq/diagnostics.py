"""The checks and reports that probes run, in the words that scripts look for."""

import socket
from collections.abc import Mapping

from broker.cli.api import CONNECT_TIMEOUT_S, Json, RefusalError, UnreachableError
from broker.cli.ctl import nodes
from broker.cli.ctl.health import READY, run_check
from broker.cli.ctl.verbs import VerbSection
from broker.cli.rabbitmq.context import LocalContext
from broker.model.product import RABBITMQ_VERSION

section = VerbSection("Diagnostics")

_LOOPBACK_OF = {"0.0.0.0": "127.0.0.1", "::": "localhost"}
_MAINTENANCE = {True: "under maintenance", False: "not under maintenance"}


def unready_reason(remote: LocalContext) -> str | None:
    """Why the node that answers serves no clients, or None if it does."""
    try:
        run_check(remote, READY)
    except RefusalError as error:
        if error.status != 503:
            raise
        return str(error)
    return None


def listeners_of(remote: LocalContext) -> list[Json]:
    overview = remote.api.get("overview")
    node = remote.named_node or overview["node"]
    return [each for each in overview["listeners"] if each["node"] == node]


def _describe(listener: Json) -> str:
    return "Interface: {ip_address}, port: {port}, protocol: {protocol}".format_map(listener)


def _alarms(summaries: list[Json]) -> list[str]:
    return [f"{kind} alarm on node {n['name']}" for n in summaries for kind in n["alarms"] or ()]


def _print_sections(remote: LocalContext, sections: Mapping[str, list[str]]) -> None:
    for number, (title, lines) in enumerate(sections.items()):
        for line in [*([""] if number else []), title, "", *(lines or ["(none)"])]:
            remote.out.line(line)


@section.verb()
def ping(remote: LocalContext) -> None:
    """Check that the node answers, even if it still waits for its cluster."""
    if remote.named_node is None:
        unready_reason(remote)
    elif not remote.find_node(remote.named_node)["running"]:
        raise UnreachableError(f"node {remote.named_node} does not answer")
    remote.out.verdict("Ping succeeded")


@section.verb()
def check_running(remote: LocalContext) -> None:
    """Check that the node serves clients."""
    run_check(remote, READY)
    remote.out.verdict(f"Leveret on node {remote.node()} is fully booted and running")


@section.verb()
def is_running(remote: LocalContext) -> None:
    """Say whether the node serves clients. Unlike check_running, it succeeds either way."""
    reason = unready_reason(remote)
    if remote.out.is_json:
        remote.out.json({"result": reason is None})
    elif reason:
        remote.out.verdict(f"Leveret is not running or has not finished booting: {reason}")
    else:
        remote.out.verdict(f"Leveret on node {remote.node()} is fully booted and running")


@section.verb()
def check_local_alarms(remote: LocalContext) -> None:
    """Check that this node has no alarm."""
    run_check(remote, "local-alarms")
    remote.out.verdict(f"Node {remote.node()} reported no local alarms")


@section.verb()
def check_alarms(remote: LocalContext) -> None:
    """Check that no node has an alarm."""
    run_check(remote, "alarms")
    remote.out.verdict(f"Node {remote.node()} reported no alarms, local or clusterwide")


@section.verb()
def alarms(remote: LocalContext) -> None:
    """List the alarms of all nodes."""
    raised = _alarms([nodes.summary(node) for node in remote.api.get("nodes")])
    if remote.out.is_json:
        remote.out.json({"result": "ok", "alarms": raised})
        return
    for line in raised or [f"Node {remote.node()} reported no alarms, local or clusterwide"]:
        remote.out.line(line)


@section.verb()
def listeners(remote: LocalContext) -> None:
    """List the node's ports."""
    found = listeners_of(remote)
    if remote.out.is_json:
        rows = [each | {"interface": each["ip_address"]} for each in found]
        remote.out.json({"result": "ok", "node": remote.node(), "listeners": rows})
        return
    for listener in found:
        remote.out.line(_describe(listener))


@section.verb()
def check_port_connectivity(remote: LocalContext) -> None:
    """Check that the node serves clients, and connect to each of its ports."""
    run_check(remote, READY)  # Until then, the kernel accepts connections that nobody answers.
    found = listeners_of(remote)
    for listener in found:
        host = _LOOPBACK_OF.get(listener["ip_address"], listener["ip_address"])
        try:
            socket.create_connection((host, listener["port"]), CONNECT_TIMEOUT_S).close()
        except OSError as error:
            cause = error.strerror or error
            raise UnreachableError(f"cannot connect ({cause}): {_describe(listener)}") from None
    ports = ", ".join(str(port) for port in sorted(each["port"] for each in found))
    remote.out.verdict(f"Successfully connected to ports {ports} on node {remote.node()}")


@section.verb()
def node_health_check(remote: LocalContext) -> None:
    """Check that the node serves clients, under RabbitMQ 3's name."""
    run_check(remote, READY)
    remote.out.verdict("Health check passed")


@section.verb()
def status(remote: LocalContext) -> None:
    """Show the node's version, alarms, memory, disk and ports."""
    overview = remote.api.get("overview")
    node = nodes.summary(remote.find_node(remote.named_node or overview["node"]))
    if "uptime" not in node:
        raise UnreachableError(f"node {node['name']} does not answer")
    ports = [each for each in overview["listeners"] if each["node"] == node["name"]]
    if remote.out.is_json:
        product = ("product_name", "product_version", "rabbitmq_version")
        fields = {"uptime": node["uptime"] // 1000, "alarms": _alarms([node]), "listeners": ports}
        fields["is_under_maintenance"] = node["being_drained"]
        remote.out.json(node | {key: overview[key] for key in product} | fields)
        return
    remote.out.banner(f"Status of node {node['name']} ...")
    runtime = [
        f"Uptime (seconds): {node['uptime'] // 1000}",
        f"Is under maintenance?: {str(node['being_drained']).lower()}",
        f"Product name: {overview['product_name']}",
        f"Product version: {overview['product_version']}",
        f"RabbitMQ version: {overview['rabbitmq_version']}",
        f"Node name: {node['name']}",
    ]
    memory = {"Total memory used": "mem_used", "Memory high watermark setting": "mem_limit"}
    disk = {"Low free disk space watermark": "disk_free_limit", "Free disk space": "disk_free"}
    sections = {
        "Runtime": runtime,
        "Alarms": _alarms([node]),
        "Memory": [f"{label}: {node[field] / 1e9:.4f} gb" for label, field in memory.items()],
        "Free Disk Space": [
            f"{label}: {node[field] / 1e9:.4f} gb" for label, field in disk.items()
        ],
        "Listeners": [_describe(each) for each in ports],
    }
    _print_sections(remote, sections)


@section.verb()
def cluster_status(remote: LocalContext) -> None:
    """Show the nodes, their alarms, and who cannot reach whom."""
    name, members = remote.api.get("cluster-name")["name"], remote.api.get("nodes")
    summaries, state = [nodes.summary(node) for node in members], nodes.cluster_json(name, members)
    if remote.out.is_json:
        remote.out.json(state | {"alarms": _alarms(summaries)})
        return
    remote.out.banner(f"Cluster status of node {remote.node()} ...")
    sections = {
        "Basics": [f"Cluster name: {name}"],
        "Disk Nodes": state["disk_nodes"],
        "Running Nodes": state["running_nodes"],
        "Maintenance status": [
            f"Node: {node['name']}, status: {_MAINTENANCE[node['being_drained']]}"
            for node in members
        ],
        "Alarms": _alarms(summaries),
        "Network Partitions": [
            f"Node {node} cannot communicate with {', '.join(others)}"
            for node, others in state["partitions"].items()
        ],
    }
    _print_sections(remote, sections)


@section.verb()
def version(remote: LocalContext) -> None:
    """Print the version of RabbitMQ that these commands follow. This needs no node."""
    remote.out.line(RABBITMQ_VERSION)


@section.verb()
def server_version(remote: LocalContext) -> None:
    """Print the version of RabbitMQ that the node follows."""
    remote.out.line(remote.api.get("overview")["rabbitmq_version"])
