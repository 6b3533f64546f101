"""The types of queue that the queue machine serves."""

from typing import Any, NamedTuple

from broker.catalog.changes import PlacementRequest
from broker.catalog.policy_keys import Definition
from broker.catalog.records import QueueRecord
from broker.catalog.view import CatalogView
from broker.formats.tables import decode_table
from broker.model.queue_options import DEFAULT_VOTERS, EffectiveOptions, compared_arguments
from broker.queues import arguments
from broker.queues.base import QueueHandle
from broker.queues.fifo.delayed_messages import DelayedMessages
from broker.queues.fifo.delivery_bodies import DeliveryBodies
from broker.queues.fifo.handle import FifoQueueHandle
from broker.queues.replica_counts import MAX_REPLICAS, replicated_counts, wanted_non_voters
from broker.routing import DELAYED_TYPE
from cluster.interface import METADATA_REPLICA_COUNTS, NodeHealth, RaftGroups, ReplicaCounts

MACHINE_TYPE = "queue"


class FifoDefaults(NamedTuple):
    """What this node gives a queue whose arguments and policy do not say."""

    consumer_timeout_s: float
    quorum_voters: int


class _FifoType:
    """Opens handles on the queues of one type."""

    significant_arguments: tuple[str, ...] = ()
    handle_class = FifoQueueHandle

    def __init__(
        self,
        node: str,
        groups: RaftGroups,
        health: NodeHealth,
        catalog: CatalogView,
        bodies: DeliveryBodies,
        defaults: FifoDefaults,
    ) -> None:
        self._node, self._groups, self._health, self._catalog = node, groups, health, catalog
        self._bodies, self._defaults = bodies, defaults

    def open(self, record: QueueRecord) -> QueueHandle:
        return self.handle_class(
            record, self._groups, self._catalog, self._bodies, self._defaults.consumer_timeout_s
        )

    def _placement(self, voters: int, is_local: bool) -> PlacementRequest:
        first = self._node if is_local else None
        return PlacementRequest(MACHINE_TYPE, voters, self._health.working_nodes(), first)


class ClassicType(_FifoType):
    """Places a classic queue on the node where it is declared. A mirroring policy adds replicas."""

    name = "classic"
    significant_arguments = compared_arguments(name)

    def placement_for(self, record: QueueRecord) -> PlacementRequest:
        arguments.check_declaration(record)
        return self._placement(voters=1, is_local=True)

    def replica_counts_for(self, record: QueueRecord, policy: Definition) -> ReplicaCounts:
        if not record.survives_restart:
            return ReplicaCounts(1)
        return _mirrored_counts(policy, wanted_non_voters(record, policy))


class QuorumType(_FifoType):
    """Places a quorum queue's replicas. An argument or a policy overrides their usual number."""

    name = "quorum"
    significant_arguments = compared_arguments(name)

    def placement_for(self, record: QueueRecord) -> PlacementRequest:
        arguments.require_lasting(record)
        arguments.check_declaration(record)
        usual = {"x-quorum-initial-group-size": self._defaults.quorum_voters}
        options = EffectiveOptions(self.name, usual | decode_table(record.arguments), {})
        is_local = options["queue-leader-locator"] == "client-local"
        return self._placement(options["quorum-initial-group-size"], is_local)

    def replica_counts_for(self, record: QueueRecord, policy: Definition) -> ReplicaCounts:
        return replicated_counts(record, policy, self._defaults.quorum_voters)


class DelayedMessagesType(_FifoType):
    """Places the queue in which a delayed exchange keeps its messages. No client declares one."""

    name = DELAYED_TYPE
    handle_class = DelayedMessages

    def placement_for(self, record: QueueRecord) -> PlacementRequest:
        return self._placement(DEFAULT_VOTERS, is_local=False)

    def replica_counts_for(self, record: QueueRecord, policy: Definition) -> ReplicaCounts:
        return ReplicaCounts(DEFAULT_VOTERS)


def _mirrored_counts(policy: Definition, non_voters: int) -> ReplicaCounts:
    parameters: Any = policy.get("ha-params")
    match policy.get("ha-mode"):
        case "all":
            return METADATA_REPLICA_COUNTS
        case "exactly":
            # One mirror was meant to outlive a node, and that takes three votes.
            count = min(parameters, MAX_REPLICAS)
            return ReplicaCounts(DEFAULT_VOTERS if count == 2 else count, non_voters)
        case "nodes":
            hosts = [name.partition("@")[2] for name in parameters if "@" in name]
            voters = METADATA_REPLICA_COUNTS.voters
            return ReplicaCounts(voters, everywhere=True, only=(*parameters, *hosts))
    return ReplicaCounts(1)
