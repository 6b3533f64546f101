"""The replicated record of which nodes and groups exist, and where each group should live."""

from collections import defaultdict
from collections.abc import Collection, Hashable, Sequence

from msgspec import Struct

from cluster import partitions
from cluster.placement import CandidateNode, Placement, ReplicaCounts, place, plan

METADATA_GROUP = 1
METADATA_KIND = "metadata"
METADATA_REPLICA_COUNTS = ReplicaCounts(voters=5, everywhere=True)
VOTER, NON_VOTER = "voter", "non-voter"


class RefusedError(Exception):
    """A change to the membership was not made. The text says why."""


class NodeRecord(Struct):
    """Describes one member of the cluster: its address, zone, role and state."""

    name: str
    node_id: int
    host: str
    port: int
    zone: str
    role: str = VOTER
    version: int = 1  # The newest machine version that it agrees to.
    free_bytes: int = 0  # Roughly.
    is_draining: bool = False
    is_departing: bool = False  # It will be forgotten once its replicas have moved.

    @property
    def is_in_service(self) -> bool:
        return not (self.is_draining or self.is_departing)


class GroupRecord(Struct):
    """Describes one Raft group: its kind, and the nodes that should hold its replicas."""

    id: int
    kind: str
    nodes: list[str]  # Where its replicas belong.
    voters: int  # How many of them should vote. The group's own log says which.
    founders: dict[str, int]  # The first voters, with their node ids. It never changes.
    goal: ReplicaCounts
    durable: bool = True
    leaving: list[str] = []  # These keep their replica until they have left the configuration.
    retired: list[str] = []  # Founders that have left, and could return only as newcomers.
    lost: str = ""  # Why its only copy is gone.
    revision: int = 0  # Counts the changes of `nodes`.
    override: ReplicaCounts | None = None  # An operator's choice, until the goal changes.
    pinned: dict[str, bool] = {}  # Replicas that an operator added, and whether to vote.
    barred: list[str] = []  # Nodes from which an operator deleted its replica.
    origin: int = 0  # The deleted group that this one is being copied from; see `forcing.py`.

    @property
    def is_movable(self) -> bool:
        return self.durable and not (self.lost or self.origin)

    @property
    def holders(self) -> list[str]:
        return [*self.nodes, *self.leaving]

    def is_held_by(self, node: str) -> bool:
        return not self.lost and (node in self.nodes or node in self.leaving)


class RegistryState(Struct):
    """Holds the part of the registry that snapshots store."""

    nodes: dict[str, NodeRecord] = {}
    groups: dict[int, GroupRecord] = {}
    next_group: int = METADATA_GROUP + 1  # Ids are never reused.
    forgotten: list[int] = []  # Ids of nodes that may never return.
    version: int = 1  # The machine version that all nodes can apply. It never falls.
    automatic: partitions.ModeChoice = partitions.ModeChoice(partitions.AUTOHEAL, "not yet founded")


def found_metadata_group(nodes: Sequence[NodeRecord]) -> GroupRecord:
    """Place the metadata group. Every founder gets the same result, without a log."""
    candidates = [
        CandidateNode(node.name, node.zone, may_vote=node.role == VOTER) for node in nodes
    ]
    names, voters = place(candidates, METADATA_REPLICA_COUNTS)
    ids = {node.name: node.node_id for node in nodes}
    founders = {name: ids[name] for name in names[:voters]}
    return GroupRecord(
        METADATA_GROUP, METADATA_KIND, names, voters, founders, METADATA_REPLICA_COUNTS
    )


class Registry:
    """Keeps the cluster's nodes and groups, and decides where each group's replicas go.

    A method that raises RefusedError has changed nothing.
    """

    def __init__(self, state: RegistryState | None = None) -> None:
        self.state = state or RegistryState()
        self.nodes, self.groups = self.state.nodes, self.state.groups
        self.changed_groups: dict[int, None] = {}  # For the local reconciler to take.
        self._replicas: defaultdict[str, int] = defaultdict(int)
        self._leaders: defaultdict[str, int] = defaultdict(int)
        # This also counts the copies that are leaving a node.
        self._durable_copies: defaultdict[str, int] = defaultdict(int)
        self._origins: set[int] = set()
        for group in self.groups.values():
            self._count(group, 1)

    def _count(self, group: GroupRecord, step: int) -> None:
        for node in group.nodes:
            self._replicas[node] += step
        if group.id == METADATA_GROUP:
            return
        if group.origin:
            (self._origins.add if step > 0 else self._origins.discard)(group.origin)
        if len(group.founders) > 1:
            self._leaders[next(iter(group.founders))] += step
        if group.durable and not group.lost:
            for node in group.nodes + group.leaving:
                self._durable_copies[node] += step

    def is_deleted(self, group: int) -> bool:
        """False for a group that this copy of the registry has not heard of yet."""
        return group < self.state.next_group and group not in self.groups and bool(self.nodes)

    def is_origin(self, group: int) -> bool:
        """Whether a deleted group's replicas must stay, because a forced group needs one."""
        return group in self._origins

    def node(self, name: str) -> NodeRecord:
        if name not in self.nodes:
            raise RefusedError(f"'{name}' is not a node of this cluster")
        return self.nodes[name]

    def holds_data(self, name: str) -> bool:
        return self._durable_copies[name] > 0

    def _candidates(
        self, reachable: Collection[str], is_metadata: bool = False
    ) -> list[CandidateNode]:
        """The nodes that may hold a replica.

        A departing node keeps the metadata until last, as it needs that to give up the others.
        """
        return [
            CandidateNode(
                name,
                node.zone,
                name in reachable and node.is_in_service,
                self._replicas[name],
                self._leaders[name],
                node.free_bytes,
                node.role == VOTER,
            )
            for name, node in self.nodes.items()
            if not node.is_departing or (is_metadata and self.holds_data(name))
        ]

    # Groups

    def create_group(
        self,
        kind: str,
        voters: int,
        reachable: Sequence[str],
        first: str | None = None,
        durable: bool = True,
    ) -> GroupRecord:
        """Its first leader is `first`, or else the node that was given the fewest so far."""
        goal = ReplicaCounts(voters)
        nodes, voters = place(self._candidates(reachable), goal, first)
        founders = {name: self.nodes[name].node_id for name in nodes[:voters]}
        group = GroupRecord(self.state.next_group, kind, nodes, voters, founders, goal, durable)
        self.state.next_group += 1
        self.add(group)
        return group

    def add(self, group: GroupRecord) -> None:
        self.groups[group.id] = group
        self._count(group, 1)
        self.changed_groups[group.id] = None

    def delete_group(self, group_id: int) -> None:
        self._count(group := self.groups.pop(group_id), -1)
        self.changed_groups[group_id] = None
        if group.origin:
            self.changed_groups[group.origin] = None

    def set_replica_counts(
        self, group_id: int, goal: ReplicaCounts, reachable: Collection[str]
    ) -> None:
        group = self.groups.get(group_id)
        if group and group.goal != goal:
            group.goal, group.override = goal, None
            self.changed_groups[group_id] = None
            self.replan(group, reachable)

    def replan(self, group: GroupRecord, reachable: Collection[str]) -> None:
        if group.is_movable:
            self.move(group, self._plan(group, reachable))

    def replan_all(self, reachable: Collection[str]) -> None:
        """Replan every group. Most are alike, so each distinct plan is made only once."""
        plans: dict[Hashable, Placement] = {}
        for group in self.groups.values():
            if not group.is_movable:
                continue
            # This is all that a plan depends on and that differs between groups.
            case = (
                group.id == METADATA_GROUP,
                (*group.nodes, group.voters, *group.barred),
                tuple(group.pinned.items()),
                group.override or group.goal,
                tuple(sorted(self.nodes, key=self._replicas.__getitem__)),
            )
            if (layout := plans.get(case)) is None:
                layout = plans[case] = self._plan(group, reachable)
            if layout != (group.nodes, group.voters):
                self.move(group, layout)

    def _plan(self, group: GroupRecord, reachable: Collection[str]) -> Placement:
        candidates = self._candidates(reachable, group.id == METADATA_GROUP)
        # Barred nodes are used if there are no others.
        allowed = [c for c in candidates if c.name not in group.barred] or candidates
        known = [c.name for c in allowed]
        goal = group.override or group.goal
        if goal.only and not any(name in goal.only for name in known):
            goal = ReplicaCounts(group.voters, len(group.nodes) - group.voters)
        return plan(allowed, goal, Placement(group.nodes, group.voters), group.pinned)

    def move(self, group: GroupRecord, layout: Placement) -> None:
        if (sorted(layout.nodes), layout.voters) == (sorted(group.nodes), group.voters):
            return
        self._count(group, -1)
        group.leaving = [node for node in group.holders if node not in layout.nodes]
        group.nodes, group.voters = layout.nodes.copy(), layout.voters
        group.revision += 1
        self.add(group)

    def retire(self, group_id: int, node: str, revision: int) -> None:
        """Record that `node` has left the group, unless the placement has changed since."""
        group = self.groups.get(group_id)
        if group and group.revision == revision and node in group.leaving:
            self.set_leaving(group, [each for each in group.leaving if each != node])
            if node in group.founders and node not in group.retired:
                group.retired.append(node)
            self.changed_groups[group_id] = None

    def set_leaving(self, group: GroupRecord, nodes: list[str]) -> None:
        self._count(group, -1)
        group.leaving = nodes
        self._count(group, 1)

    def lose(self, group_id: int, reason: str) -> None:
        if group := self.groups.get(group_id):
            self._count(group, -1)
            group.lost = reason
            self.add(group)

    # Forcing a group online

    def force(self, old: GroupRecord, node: str, worker_count: int) -> GroupRecord:
        """Replace a group by a new one, which `node` is to copy from its replica."""
        origin = old.origin or old.id
        self.delete_group(old.id)
        # Ids are skipped so that the worker which has the old replica also gets the new one.
        group_id = self.state.next_group + (origin - self.state.next_group) % worker_count
        self.state.next_group = group_id + 1
        group = GroupRecord(group_id, old.kind, [node], 1, {}, old.goal, origin=origin)
        group.override = old.override
        self.add(group)
        return group

    def finish_forcing(self, group_id: int, reachable: Collection[str]) -> None:
        group = self.groups.get(group_id)
        if group and group.origin and not group.lost:
            self._count(group, -1)
            self.changed_groups[group.origin], group.origin = None, 0
            self.add(group)
            self.replan(group, reachable)

    # An operator's choices

    def add_replica(self, group_id: int, name: str, votes: bool, voted: bool) -> None:
        """Add a replica, or change whether one votes. `voted` says whether it did until now."""
        group = self._movable(group_id)
        self._check_staying(name)
        is_new = name not in group.nodes
        if not is_new and group.pinned.get(name) == votes:
            return
        voters = group.voters + votes - (voted and not is_new)
        if voters < 1:
            raise RefusedError(f"'{name}' is its only voter")
        group.pinned[name] = votes
        group.barred = [node for node in group.barred if node != name]
        self._override(group, [*group.nodes, name] if is_new else group.nodes, voters)

    def delete_replica(self, group_id: int, name: str, voted: bool) -> None:
        group = self._movable(group_id)
        if name not in group.nodes:
            raise RefusedError(f"it has no replica on '{name}'")
        if group.nodes == [name]:
            raise RefusedError(f"its only replica is on '{name}'")
        group.pinned.pop(name, None)
        group.barred.append(name)
        self._override(group, [n for n in group.nodes if n != name], group.voters - voted)

    def relocate(self, group_id: int, names: list[str], voters: int) -> None:
        group = self._movable(group_id)
        if not names or len(set(names)) < len(names):
            raise RefusedError("name at least one node, and each only once")
        for name in names:
            self._check_staying(name)
        group.pinned = {name: votes for name, votes in group.pinned.items() if name in names}
        group.barred = [name for name in group.barred if name not in names]
        self._override(group, names, voters)

    def forget_operator_choices(self, group_id: int) -> None:
        """Let `set_replica_counts` alone decide the replicas again. It knows which nodes run."""
        group = self.groups.get(group_id)
        if group and (group.override or group.pinned or group.barred):
            group.goal = group.override or group.goal
            group.pinned, group.barred, group.override = {}, [], None
            self.changed_groups[group_id] = None

    def _check_staying(self, name: str) -> None:
        if self.node(name).is_departing:
            raise RefusedError(f"'{name}' is leaving the cluster")

    def _movable(self, group_id: int) -> GroupRecord:
        group = self.groups.get(group_id)
        if group is None or not group.is_movable:
            raise RefusedError("it is deleted, lost, not durable or being forced online")
        return group

    def _override(self, group: GroupRecord, nodes: list[str], voters: int) -> None:
        voters = max(1, min(voters, len(nodes)))
        group.override = ReplicaCounts(voters, len(nodes) - voters)
        self.changed_groups[group.id] = None
        self.move(group, Placement(nodes, voters))
