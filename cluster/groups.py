"""How the layer above uses Raft groups: their clients, their leaders and the local replicas."""

from collections.abc import Mapping
from typing import Any, Protocol

from cluster.alarms import DISK_HUNG, FaultAlarms
from cluster.metadata import SetReplicaCounts
from cluster.metadata_view import MetadataView
from cluster.partial_cuts import UnreachableLeaders
from cluster.partition_monitor import PartitionMonitor
from cluster.placement import ReplicaCounts
from cluster.reconciler import Reconciler
from cluster.registry import GroupRecord
from raft.client import GroupClient
from raft.machine import MachineCodec, MachineType
from raft.multi_raft import ABANDON_AFTER_S, MultiRaft
from raft.replica import Replica
from raft.workers import holder_number, worker_name


class LeaderTasks(Protocol):
    """Runs one type of group's work that needs a timer or a client, on the leader's node."""

    machine_type: MachineType

    def on_elected(self, replica: Replica) -> None: ...
    def on_advanced(self, replica: Replica) -> None: ...


class RaftGroups:
    """Gives access to any group through its leader, and to the replicas of this worker."""

    def __init__(
        self,
        raft: MultiRaft,
        metadata: MetadataView[Any],
        partitions: PartitionMonitor,
        reconciler: Reconciler,
        unreachable_leaders: UnreachableLeaders,
        alarms: FaultAlarms,
    ) -> None:
        self.scheduler = raft.scheduler
        self.local_replicas: Mapping[int, Replica] = raft.replicas
        self.on_changed = metadata.on_group_changed  # Listeners, which get the group's id.
        self.on_deleted = metadata.on_group_deleted
        self._raft, self._metadata, self._partitions = raft, metadata, partitions
        self._reconciler, self._unreachable_leaders = reconciler, unreachable_leaders
        self._alarms = alarms

    @property
    def node(self) -> str:
        return self._raft.own.node

    # Any group

    def client(self, group: int, codec: MachineCodec) -> GroupClient:
        return self._raft.leader_router.client(group, codec)

    def leader_of(self, group: int) -> str | None:
        leader = self._raft.leader_router.leaders.get(group)
        return leader.node if leader else None

    def leading_worker(self, group: int) -> str | None:
        leader = self._raft.leader_router.leaders.get(group)
        return leader.worker if leader else None

    def worker_on_this_node(self, group: int) -> str | None:
        """The worker of this node that should have a replica, which may be this worker."""
        record, own = self.record_of(group), self._raft.own
        if record is None or not record.is_held_by(own.node):
            return None
        return worker_name(own.node, holder_number(group, own.total))

    def replica_workers(self, group: int) -> list[str]:
        """The other workers that this one can reach, and that should have a replica."""
        record, linked = self.record_of(group), self._raft.outbox.linked
        return [
            name
            for name, worker in linked.items()
            if record and worker.holds(group) and record.is_held_by(worker.node)
        ]

    def record_of(self, group: int) -> GroupRecord | None:
        return self._metadata.registry.groups.get(group)

    def set_replica_counts(self, group: int, counts: ReplicaCounts, nodes: list[str]) -> None:
        """Ask for more or fewer replicas, without waiting. New ones go to `nodes` if they can."""
        self._metadata.submit(SetReplicaCounts(group, counts, nodes))

    @property
    def machine_version(self) -> int:
        """The version that every node can apply."""
        return self._raft.leader_router.version

    # Availability

    def outage(self, group: int, subject: object) -> str | None:
        """Explain why the group is unavailable, calling it `subject`. None if waiting may help."""
        record = self._metadata.registry.groups.get(group)
        if record and record.lost and record.origin:
            return f"{subject} could not be forced online: {record.lost}"
        if record and record.lost:
            return f"{subject} has lost its only copy; delete it to start over: {record.lost}"
        if group in self._raft.leader_router.leaders:
            return None
        if self._partitions.is_cut_off:
            return f"{subject} has no quorum on this side of a network partition"
        if record is None:
            return None
        if leader := self._unreachable_leaders.leader_of(group):
            return f"node '{leader}' leads {subject}, and this node cannot reach it"
        halted = self._reconciler.halted_replicas(group)
        if 2 * len(halted) >= record.voters:
            node, cause = next(iter(halted.items()))
            return f"{subject} has been stopped by a fault on node '{node}': {cause}"
        if len(record.holders) > 1:
            return None
        home = record.nodes[0]
        if self._raft.absent_s(home) >= ABANDON_AFTER_S:
            return f"home node '{home}' of {subject} is down or inaccessible"
        if record.durable and DISK_HUNG in self._alarms.of(home):
            return f"the disk of home node '{home}' of {subject} does not answer"
        return None

    @property
    def may_have_outages(self) -> bool:
        """False while all is well, so that nobody need ask about each group."""
        working = self._alarms.working_nodes()
        has_failed_node = any(node not in working for node in self._metadata.registry.nodes)
        return has_failed_node or self._partitions.is_cut_off or self._reconciler.knows_of_halts

    # Local replicas

    def wake(self, replica: Replica) -> None:
        """Make the replica act, in this turn, on what has been proposed to it."""
        self._raft.touch(replica)

    def fail(self, replica: Replica, error: Exception) -> None:
        """Stop the replica. If the error is damage, the replica is rebuilt from its peers."""
        self._raft.fail(replica, error)

    def is_receiving_snapshot(self, group: int) -> bool:
        return group in self._raft.snapshot_transfers.receiving
