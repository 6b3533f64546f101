"""Has a courier forward dead letters, and delayed messages when due, for each queue led here."""

from broker.queues.base import Services
from broker.queues.courier import Courier
from broker.queues.directory import Queues
from broker.queues.handle import FifoQueue
from broker.queues.machine import QueueMachine
from broker.queues.waiting_room import record_of
from broker.router import Router
from raft.group import Group


class DeadLetterOffice:
    """Keeps one courier for each term in which this node leads a queue that has letters."""

    def __init__(self, services: Services, queues: Queues, router: Router) -> None:
        self._services, self._queues, self._router = services, queues, router
        self._couriers: dict[int, Courier] = {}
        services.cluster.on_group_changed.append(self._forget_if_deposed)
        services.cluster.on_group_deleted.append(self._forget_if_deposed)

    def _forget_if_deposed(self, group: int) -> None:
        if group in self._couriers and not self._couriers[group].is_in_office:
            del self._couriers[group]

    def attend(self, group: Group, machine: QueueMachine) -> None:
        """This node leads the queue, which has letters that are new or parked."""
        self._forget_if_deposed(group.id)
        if group.id not in self._couriers:
            record = record_of(self._services.catalog.now, group.id)
            queue = self._queues.open(record) if record else None
            if not isinstance(queue, FifoQueue):
                return
            self._couriers[group.id] = Courier(queue, group, machine, self._router)
        self._couriers[group.id].attend()
