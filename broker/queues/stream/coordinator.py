"""The stream coordinator, which says where the replicas of each stream's segment log belong.

Its decisions are entries in the metadata group, so it needs no process or election of its own.
The same machinery as for quorum queues carries them out, and repairs them after a failure: the
registry chooses nodes, each node's reconciler creates or deletes its replica, and the stream's
leader changes the voters.
"""

from broker.catalog.changes import PlacementRequest
from broker.catalog.policy_keys import Definition
from broker.catalog.records import QueueRecord
from broker.formats.tables import decode_table
from broker.model.queue_options import EffectiveOptions
from broker.queues.replica_counts import replicated_counts
from cluster.interface import NodeHealth, RaftGroups, ReplicaCounts

MACHINE_TYPE = "stream"


class StreamCoordinator:
    """Assigns a stream's replicas to nodes, and tells clients where its leader and replicas are."""

    def __init__(self, node: str, groups: RaftGroups, health: NodeHealth) -> None:
        self._node, self._groups, self._health = node, groups, health

    def placement_for(self, record: QueueRecord) -> PlacementRequest:
        """For a new stream. Nodes that are down or whose disk hangs are chosen last."""
        options = EffectiveOptions(record.type, decode_table(record.arguments), {})
        voters = options["initial-cluster-size"]
        first = self._node if options["queue-leader-locator"] == "client-local" else None
        return PlacementRequest(MACHINE_TYPE, voters, self._health.working_nodes(), first)

    def replica_counts_for(self, record: QueueRecord, policy: Definition) -> ReplicaCounts:
        """What the registry maintains from then on, as nodes and policies come and go."""
        return replicated_counts(record, policy)

    def leader_of(self, stream: QueueRecord) -> str | None:
        return self._groups.leader_of(stream.group)

    def replicas_of(self, stream: QueueRecord) -> list[str]:
        group = self._groups.record_of(stream.group)
        return group.nodes if group else []
