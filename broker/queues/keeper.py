"""What a queue's leader does besides replicating: rules, timers, dead letters and deletion."""

from dataclasses import dataclass

from broker.catalog.changes import DeleteQueue
from broker.queues import operations as op
from broker.queues.arguments import rules_of
from broker.queues.base import Services
from broker.queues.bodies import BodyCache
from broker.queues.dead_letters import DeadLetterOffice
from broker.queues.machine import QueueMachine
from raft.group import Group
from raft.machine import Kind

LONGEST_TIMER_S = 60  # The wall clock may jump, so long waits are made in steps.
TICK_GAP_S = 0.005  # Messages that expire this close together share an entry.


@dataclass
class _Term:
    tick_index: int = 0  # One tick at a time, so that a stalled log does not fill with them.
    has_asked_for_deletion: bool = False


class QueueKeeper:
    def __init__(self, services: Services, dead_letters: DeadLetterOffice) -> None:
        bodies = BodyCache()
        self.kind = Kind(lambda: QueueMachine(bodies), op.CODEC)
        self._services, self._dead_letters = services, dead_letters
        self._terms: dict[int, _Term] = {}
        services.cluster.on_group_deleted.append(self._forget)

    def _forget(self, group: int) -> None:
        self._terms.pop(group, None)
        self._services.timers.cancel((self, group))

    def on_elected(self, group: Group) -> None:
        self._terms[group.id] = _Term()
        record = self._services.catalog.now.queues.get(group.id)
        if record is None:
            return
        rules = rules_of(record)
        operations: list[op.Operation] = [op.Configure(rules, self._services.cluster.applied_index)]
        if group.predates_boot and rules.is_classic and len(group.core.config.members) == 1:
            operations.append(op.DropTransient())
        group.predates_boot = False
        group.decree(operations)

    def on_advanced(self, group: Group) -> None:
        machine = group.machine
        if not (group.is_established and isinstance(machine, QueueMachine)):
            return
        term = self._terms[group.id]
        if machine.state.is_closed:
            if not term.has_asked_for_deletion:
                term.has_asked_for_deletion = True
                self._services.catalog.submit(DeleteQueue(group.id))
            return
        if machine.state.dead.count:
            self._dead_letters.collect(group.id, machine)
        deadline_ms = machine.next_deadline_ms()
        if deadline_ms is not None and group.state.index >= term.tick_index:
            delay_s = (deadline_ms - max(self._services.clock(), group.state.time_ms)) / 1000
            delay_s = min(max(delay_s, TICK_GAP_S), LONGEST_TIMER_S)
            key = self, group.id
            self._services.timers.ring_within(key, delay_s, lambda: self._ring(group.id))

    def _ring(self, group_id: int) -> None:
        host = self._services.cluster.host
        group = host.groups.get(group_id)
        if group is None or not group.office or not isinstance(group.machine, QueueMachine):
            return
        deadline_ms = group.machine.next_deadline_ms()
        now_ms = max(self._services.clock(), group.state.time_ms)
        if deadline_ms is not None and deadline_ms <= now_ms:
            self._terms[group_id].tick_index = group.log.last_index + 1
            group.decree([op.Tick()])
        host.touch(group)
