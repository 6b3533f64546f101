"""The queues that this node has in use."""

from broker.amqp.errors import AmqpError, Reply
from broker.catalog.changes import Siting
from broker.catalog.records import QueueRecord
from broker.queues.base import Queue, QueueType, Services
from broker.queues.types import DEFAULT_VOTERS, KIND
from broker.queues.waiting_room import WaitingRoom
from broker.routing import DELAYED_TYPE
from raft.host import ABANDON_AFTER_S


class Queues:
    """Opens each queue once, and has it nack what is waiting when it becomes unavailable."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._types: dict[str, QueueType] = {}
        self._open: dict[int, Queue] = {}
        services.cluster.messenger.on_peer_change.append(self._on_peer_change)
        services.cluster.on_group_deleted.append(self._on_group_deleted)
        services.cluster.on_group_changed.append(self._on_group_changed)
        services.cluster.on_watch.append(self._give_up_if_in_trouble)

    def add_type(self, queue_type: QueueType) -> None:
        self._types[queue_type.name] = queue_type

    def type_named(self, name: object) -> QueueType:
        if not isinstance(name, str) or name not in self._types:
            known = ", ".join(self._types)
            detail = f"invalid arg 'x-queue-type': unsupported queue type {name!r}; use {known}"
            raise AmqpError(Reply.PRECONDITION_FAILED, detail)
        return self._types[name]

    def open(self, record: QueueRecord) -> Queue:
        """`record` must be in the catalog now."""
        if record.group not in self._open:
            if record.type == DELAYED_TYPE:
                self._open[record.group] = WaitingRoom(record, self._services)
            else:
                self._open[record.group] = self._types[record.type].open(record)
        return self._open[record.group]

    def site_waiting_room(self) -> Siting:
        return Siting(KIND, DEFAULT_VOTERS, self._services.cluster.working_nodes(), None)

    def _on_group_deleted(self, group: int) -> None:
        self._open.pop(group, None)

    def _on_group_changed(self, group: int) -> None:
        if queue := self._open.get(group):  # It may have been reported as lost.
            queue.give_up_if_down()

    def _give_up_if_in_trouble(self) -> None:
        cluster = self._services.cluster
        has_hung_disk = len(cluster.working_nodes()) < len(cluster.reachable())
        has_faults = has_hung_disk or cluster.reconciler.knows_of_halts
        if has_faults or cluster.lookout.is_cut_off or cluster.unreachable_leaders.knows_of_any:
            for queue in list(self._open.values()):
                queue.give_up_if_down()

    def _on_peer_change(self, node: str) -> None:
        self._services.timers.ring_within((self, node), 0, lambda: self._check_on(node))

    def _check_on(self, node: str) -> None:
        absent_s = self._services.cluster.host.absent_s(node)
        if absent_s >= ABANDON_AFTER_S:
            for queue in list(self._open.values()):
                queue.give_up_if_down()
        elif node not in self._services.cluster.reachable():
            delay_s = ABANDON_AFTER_S - absent_s + 0.01
            self._services.timers.ring_within((self, node), delay_s, lambda: self._check_on(node))
