"""The stream queue type."""

from broker.catalog.changes import PlacementRequest
from broker.catalog.policy_keys import Definition
from broker.catalog.records import QueueRecord
from broker.model.queue_options import compared_arguments
from broker.queues.arguments import check_declaration, require_lasting
from broker.queues.base import QueueHandle
from broker.queues.stream.coordinator import StreamCoordinator
from broker.queues.stream.handle import StreamHandle
from broker.queues.stream.replicas import StreamReplicas
from broker.queues.stream.sub_batches import SubBatchCache
from broker.timers import Timers
from cluster.interface import RaftGroups, ReplicaCounts


class StreamType:
    """Checks the declaration of a stream, and opens handles on streams."""

    name = "stream"
    significant_arguments = compared_arguments(name)

    def __init__(
        self,
        coordinator: StreamCoordinator,
        groups: RaftGroups,
        replicas: StreamReplicas,
        sub_batches: SubBatchCache,
        timers: Timers,
    ) -> None:
        self._coordinator, self._groups, self._replicas = coordinator, groups, replicas
        self._sub_batches, self._timers = sub_batches, timers

    def placement_for(self, record: QueueRecord) -> PlacementRequest:
        require_lasting(record)
        check_declaration(record)
        return self._coordinator.placement_for(record)

    def replica_counts_for(self, record: QueueRecord, policy: Definition) -> ReplicaCounts:
        return self._coordinator.replica_counts_for(record, policy)

    def open(self, record: QueueRecord) -> QueueHandle:
        return StreamHandle(record, self._groups, self._replicas, self._sub_batches, self._timers)
