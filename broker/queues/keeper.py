"""What a queue's leader does besides replicating: rules, timers, dead letters and deletion."""

from dataclasses import dataclass

from broker.catalog.changes import DeleteQueue
from broker.queues import operations as op
from broker.queues.base import Services
from broker.queues.bodies import BodyCache
from broker.queues.dead_letters import DeadLetterOffice
from broker.queues.machine import QueueMachine
from broker.queues.precedence import rules_now
from broker.queues.rules import Rules
from broker.queues.waiting_room import record_of
from raft.group import Group
from raft.machine import Kind

LONGEST_TIMER_S = 60  # The wall clock may jump, so long waits are made in steps.
SWEEP_BATCH = 50
TICK_GAP_S = 0.005  # Messages that expire this close together share an entry.


@dataclass
class _Term:
    decreed: Rules | None = None  # The machine may not have applied them yet.
    decreed_index: int = 0
    is_established: bool = False
    tick_index: int = 0  # One tick at a time, so that a stalled log does not fill with them.
    has_asked_for_deletion: bool = False


class QueueKeeper:
    """Proposes rules, ticks and deletion for the queues that this node leads."""

    def __init__(self, services: Services, dead_letters: DeadLetterOffice) -> None:
        bodies = BodyCache()
        self.kind = Kind(lambda: QueueMachine(bodies), op.CODEC)
        self._services, self._dead_letters = services, dead_letters
        self._terms: dict[int, _Term] = {}
        self._policy_version: int | None = None
        self._unswept: list[int] = []
        services.cluster.on_group_deleted.append(self._forget)
        services.cluster.on_metadata_change.append(self._follow_policies)

    def _forget(self, group: int) -> None:
        self._terms.pop(group, None)
        self._services.timers.cancel((self, group))

    # Rules

    def _follow_policies(self) -> None:
        version = self._services.catalog.now.policy_version
        if version != self._policy_version:
            self._policy_version, self._unswept = version, list(self._terms)
            self._sweep()

    def _sweep(self) -> None:
        """In pieces, because matching a name against the policies may take a millisecond."""
        host = self._services.cluster.host
        for group_id in self._unswept[-SWEEP_BATCH:]:
            if (group := host.groups.get(group_id)) and group.office and group_id in self._terms:
                self._configure(group)
        del self._unswept[-SWEEP_BATCH:]
        if self._unswept:
            host.turn.next(self._sweep)

    def _configure(self, group: Group) -> None:
        """Decree the rules that this node knows, unless they are in force and will stay so."""
        services, term, machine = self._services, self._terms[group.id], group.machine
        record = record_of(services.catalog.now, group.id)
        if record is None or not isinstance(machine, QueueMachine):
            return
        rules = rules_now(services.catalog, record)
        if not rules == term.decreed == machine.state.rules:
            term.decreed, term.decreed_index = rules, services.cluster.applied_index
            group.decree([op.Configure(rules, term.decreed_index)])
            services.cluster.host.touch(group)

    # As the host advances its groups

    def on_elected(self, group: Group) -> None:
        term = self._terms[group.id] = _Term()
        self._configure(group)
        is_alone = len(group.core.config.members) == 1
        if group.predates_boot and is_alone and term.decreed and term.decreed.is_classic:
            group.decree([op.DropTransient()])
        group.predates_boot = False

    def on_advanced(self, group: Group) -> None:
        machine = group.machine
        if group.predates_boot and len(group.core.config.members) > 1:
            group.predates_boot = False  # The queue outlived the restart, on its other replicas.
        if not (group.is_established and isinstance(machine, QueueMachine)):
            return
        term = self._terms[group.id]
        if not term.is_established:
            term.is_established = True
            if term.decreed is None or machine.state.rules_index > term.decreed_index:
                self._configure(group)  # An earlier leader knew more than this one did then.
        if machine.state.is_closed:
            if not term.has_asked_for_deletion:
                term.has_asked_for_deletion = True
                self._services.catalog.submit(DeleteQueue(group.id))
            return
        if machine.state.dead.count or machine.parking.count:
            self._dead_letters.attend(group, machine)
        deadline_ms = machine.next_deadline_ms()
        if deadline_ms is not None and group.state.index >= term.tick_index:
            delay_s = (deadline_ms - group.now_ms()) / 1000
            delay_s = min(max(delay_s, TICK_GAP_S), LONGEST_TIMER_S)
            key = self, group.id
            self._services.timers.ring_within(key, delay_s, lambda: self._ring(group.id))

    def _ring(self, group_id: int) -> None:
        host = self._services.cluster.host
        group = host.groups.get(group_id)
        if group is None or not group.office or not isinstance(group.machine, QueueMachine):
            return
        deadline_ms = group.machine.next_deadline_ms()
        now_ms = group.now_ms()
        if deadline_ms is not None and deadline_ms <= now_ms:
            self._terms[group_id].tick_index = group.log.last_index + 1
            group.decree([op.Tick()])
        host.touch(group)
