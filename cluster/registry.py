"""The replicated record of which nodes and groups exist, and where each group should live."""

from collections import Counter
from collections.abc import Sequence

from msgspec import Struct

from cluster.placement import Candidate, place

METADATA_GROUP = 1
METADATA_KIND = "metadata"
MAX_METADATA_VOTERS = 5


class NodeRecord(Struct):
    name: str
    node_id: int
    host: str
    port: int
    zone: str


class GroupRecord(Struct):
    id: int
    kind: str
    nodes: list[str]  # Where its replicas belong.
    voters: int  # How many of them should vote. The group's own log says which.
    founders: dict[str, int]  # The first voters, with their node ids. It never changes.
    durable: bool = True
    leaving: list[str] = []  # These keep their replica until the group has let them go.
    retired: list[str] = []  # Founders that have left, and could return only as newcomers.
    lost: str = ""  # Why its only copy is gone.

    def is_held_by(self, node: str) -> bool:
        return not self.lost and (node in self.nodes or node in self.leaving)


class RegistryState(Struct):
    nodes: dict[str, NodeRecord] = {}
    groups: dict[int, GroupRecord] = {}
    next_group: int = METADATA_GROUP + 1  # Ids are never reused.


def found_metadata_group(nodes: Sequence[NodeRecord]) -> GroupRecord:
    """Every founder works this out alike, before there is a log to agree through."""
    candidates = [Candidate(node.name, node.zone) for node in nodes]
    voters = place(candidates, min(len(nodes), MAX_METADATA_VOTERS))
    ids = {node.name: node.node_id for node in nodes}
    founders = {name: ids[name] for name in voters}
    return GroupRecord(METADATA_GROUP, METADATA_KIND, list(ids), len(voters), founders)


class Registry:
    def __init__(self, state: RegistryState | None = None) -> None:
        self.state = state or RegistryState()
        self.nodes, self.groups = self.state.nodes, self.state.groups
        self.changed_groups: dict[int, None] = {}  # For the local reconciler to take.
        self._replicas: Counter[str] = Counter()
        self._leaders: Counter[str] = Counter()
        for group in self.groups.values():
            self._count(group, 1)

    def _count(self, group: GroupRecord, step: int) -> None:
        for node in group.nodes:
            self._replicas[node] += step
        if len(group.founders) > 1 and group.id != METADATA_GROUP:
            self._leaders[next(iter(group.founders))] += step

    def is_deleted(self, group: int) -> bool:
        """False for a group that this copy of the registry has not heard of yet."""
        return group < self.state.next_group and group not in self.groups and bool(self.nodes)

    def found(self, nodes: Sequence[NodeRecord]) -> None:
        if not self.nodes:
            self.nodes.update({node.name: node for node in nodes})
            self._add(found_metadata_group(nodes))

    def register(self, node: NodeRecord, loss: str) -> None:
        known = self.nodes.get(node.name)
        self.nodes[node.name] = node
        if known and known.node_id != node.node_id:
            for group in self.groups.values():
                if [*group.nodes, *group.leaving] == [node.name] and not group.lost:
                    self.lose(group.id, loss or f"{node.name} came back with an empty disk")

    def create_group(
        self,
        kind: str,
        voters: int,
        reachable: Sequence[str],
        first: str | None = None,
        durable: bool = True,
    ) -> GroupRecord:
        """Its first leader is `first`, or else the node that was given the fewest so far."""
        candidates = [
            Candidate(name, node.zone, name in reachable, self._replicas[name], self._leaders[name])
            for name, node in self.nodes.items()
        ]
        nodes = place(candidates, min(voters, len(candidates)), first)
        founders = {name: self.nodes[name].node_id for name in nodes}
        group = GroupRecord(self.state.next_group, kind, nodes, len(nodes), founders, durable)
        self.state.next_group += 1
        self._add(group)
        return group

    def _add(self, group: GroupRecord) -> None:
        self.groups[group.id] = group
        self._count(group, 1)
        self.changed_groups[group.id] = None

    def delete_group(self, group_id: int) -> None:
        self._count(self.groups.pop(group_id), -1)
        self.changed_groups[group_id] = None

    def move(self, group_id: int, nodes: Sequence[str], voters: int) -> None:
        group = self.groups.get(group_id)
        if group is None or group.lost or not nodes or not set(nodes) <= self.nodes.keys():
            return
        self._count(group, -1)
        group.leaving = [node for node in (*group.leaving, *group.nodes) if node not in nodes]
        group.nodes, group.voters = list(nodes), max(1, min(voters, len(nodes)))
        self._add(group)

    def retire(self, group_id: int, node: str) -> None:
        group = self.groups.get(group_id)
        if group and node in group.leaving:
            group.leaving.remove(node)
            if node in group.founders and node not in group.retired:
                group.retired.append(node)
            self.changed_groups[group_id] = None

    def lose(self, group_id: int, reason: str) -> None:
        if group := self.groups.get(group_id):
            group.lost = reason
            self.changed_groups[group_id] = None
