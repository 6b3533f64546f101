"""The queues that this node has in use."""

from collections.abc import Callable

from broker.catalog.records import QueueRecord
from broker.catalog.view import CatalogView
from broker.model.queue_options import TYPE_ARGUMENT
from broker.queues.arguments import invalid
from broker.queues.base import QueueHandle, QueueType
from broker.routing import DELAYED_TYPE
from cluster.interface import NodeHealth, RaftGroups
from raft.group_backlog import GroupBacklog


class QueueDirectory:
    """Opens one handle for each queue, and has it nack what is waiting during an outage."""

    def __init__(
        self, types: list[QueueType], groups: RaftGroups, health: NodeHealth, catalog: CatalogView
    ) -> None:
        self.on_closed: list[Callable[[], None]] = []  # The queue of an open handle was deleted.
        self._types, self._groups = {each.name: each for each in types}, groups
        self._open: dict[int, QueueHandle] = {}
        self._to_check = GroupBacklog(groups.scheduler, self._give_up_if_down)
        self._catalog, self._policy_version = catalog, 0
        catalog.on_change.append(self._follow_alterations)
        groups.on_deleted.append(self._on_group_deleted)
        groups.on_changed.append(self._give_up_if_down)  # It may have been reported as lost.
        health.on_check.append(self._nack_during_outages)

    def type_named(self, name: object, subject: object) -> QueueType:
        """One of the types that clients may declare. A refusal names the `subject`."""
        if not isinstance(name, str) or name not in self._types or name == DELAYED_TYPE:
            known = ", ".join(each for each in self._types if each != DELAYED_TYPE)
            raise invalid(TYPE_ARGUMENT, subject, f"unsupported queue type {name!r}; use {known}")
        return self._types[name]

    def type_of(self, record: QueueRecord) -> QueueType:
        return self._types[record.type]

    def open(self, record: QueueRecord) -> QueueHandle:
        """`record` must be in the catalog now."""
        if record.group not in self._open:
            self._open[record.group] = self._types[record.type].open(record)
        return self._open[record.group]

    def _follow_alterations(self) -> None:
        """Give each handle its queue's present type and arguments."""
        now = self._catalog.now
        if now.policy_version != self._policy_version:
            self._policy_version = now.policy_version
            for group, queue in self._open.items():
                queue.record = now.queues.get(group, queue.record)

    def _on_group_deleted(self, group: int) -> None:
        if self._open.pop(group, None):
            for listener in self.on_closed:
                listener()

    def _give_up_if_down(self, group: int) -> None:
        if queue := self._open.get(group):
            queue.give_up_if_down()

    def _nack_during_outages(self) -> None:
        if self._groups.may_have_outages:
            self._to_check.add(self._open)
