"""Verbs about nodes, and the cluster as a whole."""

import click

from broker.cli.api import Json, RefusalError, UnreachableError, path
from broker.cli.ctl.replicas import replicated_queues
from broker.cli.ctl.verbs import Columns, VerbSection
from broker.cli.output import count
from broker.cli.remote import CommandContext

section = VerbSection("Cluster")

_NODE_COLUMNS = ("name", "state", "zone", "role", "leaders", "replicas", "alarms", "cannot_reach")
_ALARMS = {
    "mem_alarm": "memory",
    "disk_free_alarm": "disk",
    "disk_hung_alarm": "disk_hung",
    "clock_skew_alarm": "clock_skew",
    "log_conflict_alarm": "log_conflict",
}


def summary(node: Json) -> Json:
    flags = {
        "down": not node["running"],
        "paused": node["paused"],
        "drained": node["being_drained"],
    }
    return node | {
        "state": next((state for state, is_set in flags.items() if is_set), "running"),
        "alarms": [name for field, name in _ALARMS.items() if node.get(field)] or None,
        "cannot_reach": node["partitions"] or None,
    }


def cluster_json(name: str, nodes: list[Json]) -> Json:
    return {
        "cluster_name": name,
        "disk_nodes": [node["name"] for node in nodes],
        "running_nodes": [node["name"] for node in nodes if node["running"]],
        "partitions": {node["name"]: node["partitions"] for node in nodes if node["partitions"]},
        "nodes": nodes,
    }


@section.verb()
def cluster_status(remote: CommandContext) -> None:
    """Show the nodes, their alarms, and who cannot reach whom."""
    name, nodes = remote.api.get("cluster-name")["name"], remote.api.get("nodes")
    running = [node["name"] for node in nodes if node["running"]]
    if remote.out.is_json:
        remote.out.json(cluster_json(name, nodes))
        return
    remote.out.remark(f"Cluster '{name}': {len(running)} of {count(len(nodes), 'node')} running.")
    remote.out.table([summary(node) for node in nodes], _NODE_COLUMNS)
    if handling := next(
        (n["partition_handling"] for n in nodes if "partition_handling" in n), None
    ):
        remote.out.remark(f"In a partition: {handling['mode']} ({handling['reason']}).")


@section.verb()
def status(remote: CommandContext) -> None:
    """Show a node's version, listeners, memory and disk."""
    overview = remote.api.get("overview")
    node = summary(remote.find_node(remote.named_node or overview["node"]))
    listeners = [each for each in overview["listeners"] if each["node"] == node["name"]]
    figures = ("mem_used", "mem_limit", "disk_free", "disk_free_limit", "sockets_used")
    remote.out.record(
        {
            **{field: node.get(field) for field in (*_NODE_COLUMNS, *figures)},
            "uptime_s": node["uptime"] // 1000 if "uptime" in node else None,
            "version": overview["product_version"] if node["name"] == overview["node"] else None,
            "listeners": [f"{each['protocol']}:{each['port']}" for each in listeners],
        }
    )


@section.verb()
@click.argument("name")
def set_cluster_name(remote: CommandContext, name: str) -> None:
    """Name the cluster."""
    remote.api.call("PUT", "cluster-name", {"name": name})
    remote.out.done(f"The cluster is now called '{name}'.")


def _can_hand_over(queue: Json, node: str, serving: set[str]) -> bool:
    candidates = (serving - {node}).intersection(queue["voters"], queue["online"])
    return queue["leader"] == node and bool(candidates)


@section.verb()
@click.argument("name", metavar="[NODE]", required=False)
@click.option("--force", is_flag=True, help="Even if stopping it would cost a quorum.")
def drain(remote: CommandContext, name: str | None, force: bool) -> None:
    """Move a node's leaders and clients away, until revive or its next start."""
    node = remote.node() if name is None else name
    remote.api.call("POST", path("nodes/{}/drain", node), query={"force": "true"} if force else {})
    if not remote.find_node(node)["running"]:
        remote.out.done(f"Marked '{node}' as drained.")
        return
    serving = {each["name"] for each in remote.api.get("nodes") if not each["being_drained"]}

    def led() -> int:
        return sum(_can_hand_over(queue, node, serving) for queue in replicated_queues(remote))

    remote.wait(f"Moving leaders off '{node}'", led(), led)
    remote.out.done(f"Drained '{node}'.")


@section.verb()
@click.argument("name", metavar="[NODE]", required=False)
def revive(remote: CommandContext, name: str | None) -> None:
    """Let a drained node serve again."""
    node = remote.node() if name is None else name
    remote.api.call("POST", path("nodes/{}/revive", node))
    if remote.find_node(node)["running"]:
        remote.out.done(f"Revived '{node}'. `leveret ctl rebalance` gives it leaders again.")
    else:
        remote.out.done(f"Marked '{node}' as not drained. Start it to bring it back.")


@section.verb()
@click.argument("name", metavar="NODE")
@click.option("--force", is_flag=True, help="Even if queues are then left without a quorum.")
@click.option("--no-wait", is_flag=True, help="Do not wait for a running node to leave.")
def forget_cluster_node(remote: CommandContext, name: str, force: bool, no_wait: bool) -> None:
    """Remove a node for good. A running one first hands over its replicas."""
    node, is_asked = remote.find_node(name), remote.api.get("overview")["node"] == name
    remote.api.call("DELETE", path("nodes/{}", name), query={"force": "true"} if force else {})
    if no_wait:
        remote.out.done(f"'{name}' is leaving the cluster.")
        return

    def steps_left() -> int:
        """Count one step for each of the node's replicas, and one for the node itself."""
        nodes = remote.api.get("nodes")
        return sum(each.get("replicas", 0) + 1 for each in nodes if each["name"] == name)

    try:
        remote.wait(f"Moving replicas off '{name}'", node.get("replicas", 0) + 1, steps_left)
    except (UnreachableError, RefusalError):
        if not is_asked:
            raise
        remote.out.done(f"'{name}' has stopped answering, as it does when it has left.")
    else:
        remote.out.done(f"Forgot '{name}'.")


@section.verb()
def finalize_upgrade(remote: CommandContext) -> None:
    """End --hold-upgrade. After this, no node can return to the old release."""
    remote.api.call("POST", "upgrade/finalize")
    remote.out.done("The upgrade is final.")


section.listing(
    "list_feature_flags",
    "List RabbitMQ's feature flags, which are all on.",
    "feature-flags",
    Columns("name state", "stability"),
)


@section.verb()
@click.argument("flag")
def enable_feature_flag(remote: CommandContext, flag: str) -> None:
    """Change nothing, for the sake of upgrade scripts."""
    remote.api.call("PUT", path("feature-flags/{}/enable", flag), {})
    remote.out.done("All feature flags are always enabled.")
