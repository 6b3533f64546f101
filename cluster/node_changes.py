"""Updates the registry as nodes join and leave. This is part of the metadata's state machine."""

from collections.abc import Collection, Sequence

from cluster import partitions
from cluster.placement import Placement
from cluster.registry import (
    METADATA_GROUP,
    NodeRecord,
    RefusedError,
    Registry,
    found_metadata_group,
)


def found(registry: Registry, nodes: Sequence[NodeRecord]) -> None:
    if not registry.nodes:
        registry.nodes.update({node.name: node for node in nodes})
        registry.add(found_metadata_group(nodes))
        _agree_on_version(registry)
        _choose_partition_handling(registry)


def check_admissible(
    registry: Registry, node: NodeRecord, supported_version: int, was_member: bool
) -> None:
    is_forgotten = node.node_id in registry.state.forgotten
    holder = registry.nodes.get(node.name)
    # A node that was replaced under machine version 1 is not listed as forgotten.
    is_former = is_forgotten or (was_member and _refuses_replaced(registry))
    if is_former and holder and holder.node_id != node.node_id:
        raise RefusedError(
            f"{node.name} has been replaced by another machine or disk, so the cluster has "
            "forgotten this one; to join again, empty its data directory and give it a new name"
        )
    if is_forgotten:
        raise RefusedError(
            f"the cluster has forgotten {node.name}; to join again, empty its data directory"
        )
    if (newest := max(node.version, supported_version)) < registry.state.version:
        raise RefusedError(
            f"the cluster uses machine version {registry.state.version}, and the release on "
            f"{node.name} knows only {newest}; upgrade it"
        )


def register(
    registry: Registry,
    node: NodeRecord,
    loss: str,
    supported_version: int = 0,
    was_member: bool = False,
) -> None:
    """Record a node that has started or asks to join. That ends a drain, as in RabbitMQ."""
    check_admissible(registry, node, supported_version, was_member)
    known = registry.nodes.get(node.name)
    registry.nodes[node.name] = node
    if known and known.node_id != node.node_id:
        _lose_only_copies(registry, node.name, loss or f"{node.name} came back with an empty disk")
        if _refuses_replaced(registry):
            registry.state.forgotten.append(known.node_id)
    if known:
        node.is_departing = known.is_departing
    if known is None or (known.zone, known.role) != (node.zone, node.role):
        _replan_all(registry, registry.nodes)
    _agree_on_version(registry)


def begin_departure(registry: Registry, name: str, reachable: Collection[str]) -> None:
    """Move every replica off a running node. `forget_departed` forgets it afterwards."""
    _check_not_last(registry, name)
    registry.nodes[name].is_departing = True
    _unpin(registry, name)
    _replan_all(registry, reachable)


def forget_departed(registry: Registry) -> None:
    """Forget the departing nodes that no longer hold any replica."""
    for name in [name for name, node in registry.nodes.items() if node.is_departing]:
        if not registry.holds_data(name):
            registry.replan(group := registry.groups[METADATA_GROUP], registry.nodes)
            if not group.is_held_by(name):
                forget(registry, name, registry.nodes)


def forget(registry: Registry, name: str, reachable: Collection[str]) -> None:
    _check_not_last(registry, name)
    registry.state.forgotten.append(registry.nodes.pop(name).node_id)
    _unpin(registry, name)
    _lose_only_copies(registry, name, f"its node, {name}, was forgotten")
    _replan_all(registry, reachable)
    _agree_on_version(registry)


def recover(registry: Registry, survivor: NodeRecord, held: Collection[int]) -> None:
    """`survivor` is now the whole cluster, and the only voter of the groups that it holds."""
    name = survivor.name
    others = [node.node_id for node in registry.nodes.values() if node.node_id != survivor.node_id]
    registry.state.forgotten += others
    registry.nodes.clear()
    registry.nodes[name] = survivor
    for group in registry.groups.values():
        registry.move(group, Placement([name], 1))
        registry.set_leaving(group, [])
        group.pinned, group.barred, group.override = {}, [], None
        group.retired = list(group.founders)
        if group.id not in held and not group.lost:
            registry.lose(group.id, f"the cluster was recovered from {name}, which had no copy")
    _choose_partition_handling(registry)


def _refuses_replaced(registry: Registry) -> bool:
    return registry.state.version >= 2


def _check_not_last(registry: Registry, name: str) -> None:
    registry.node(name)
    if all(node.is_departing or node.name == name for node in registry.nodes.values()):
        raise RefusedError(f"'{name}' is the last node of the cluster")


def _unpin(registry: Registry, name: str) -> None:
    for group in registry.groups.values():
        group.pinned.pop(name, None)
        if name in group.barred:
            group.barred = [node for node in group.barred if node != name]


def _lose_only_copies(registry: Registry, name: str, reason: str) -> None:
    for group in registry.groups.values():
        if group.holders == [name] and not group.lost:
            registry.lose(group.id, reason)


def _replan_all(registry: Registry, reachable: Collection[str]) -> None:
    registry.replan_all(reachable)
    _choose_partition_handling(registry)


def _agree_on_version(registry: Registry) -> None:
    common = min(node.version for node in registry.nodes.values())
    registry.state.version = max(registry.state.version, common)


def _choose_partition_handling(registry: Registry) -> None:
    """Choose between pause-minority and autoheal for the setting `auto`.

    It goes by where the voters would be if all nodes ran, so that an outage does not change it.
    """
    nodes = list(registry.nodes.values())
    voters = found_metadata_group(nodes).founders
    zones = [registry.nodes[name].zone for name in voters]
    registry.state.automatic = partitions.choose(zones, [node.zone for node in nodes])
