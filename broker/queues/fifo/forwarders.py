"""Starts a forwarder for each queue that this node leads and that has dead letters."""

import trio

from broker.catalog.view import CatalogView
from broker.queues.delays import record_of
from broker.queues.directory import QueueDirectory
from broker.queues.fifo.dead_letter_routing import DeadLetterRouter
from broker.queues.fifo.forwarder import DeadLetterForwarder
from broker.queues.fifo.forwarding_budget import ForwardingBudget
from broker.queues.fifo.handle import FifoQueueHandle
from broker.queues.fifo.machine import QueueMachine
from cluster.interface import RaftGroups
from raft.replica import Replica


class DeadLetterForwarders:
    """Keeps one forwarder for each term in which this node leads a queue that has dead letters."""

    def __init__(
        self,
        groups: RaftGroups,
        catalog: CatalogView,
        queues: QueueDirectory,
        router: DeadLetterRouter,
        nursery: trio.Nursery,
    ) -> None:
        self._groups, self._catalog, self._queues = groups, catalog, queues
        self._router, self._nursery, self._budget = router, nursery, ForwardingBudget()
        self._forwarders: dict[int, DeadLetterForwarder] = {}
        groups.on_changed.append(self._forget_unless_leader)
        groups.on_deleted.append(self._forget_unless_leader)

    def _forget_unless_leader(self, group: int) -> None:
        if group in self._forwarders and not self._forwarders[group].is_leader:
            del self._forwarders[group]

    def forward_from(self, replica: Replica, machine: QueueMachine) -> None:
        """Start or wake the forwarder of a queue that this node leads and that has dead letters."""
        self._forget_unless_leader(replica.id)
        if replica.id not in self._forwarders:
            record = record_of(self._catalog.now, replica.id)
            queue = self._queues.open(record) if record else None
            if not isinstance(queue, FifoQueueHandle):
                return
            self._forwarders[replica.id] = DeadLetterForwarder(
                queue,
                replica,
                machine,
                self._router,
                self._budget,
                self._groups,
                self._catalog,
                self._nursery,
            )
        self._forwarders[replica.id].wake()
