"""What a queue's leader does besides replicating: rules, timers, dead letters and deletion."""

from collections.abc import Callable
from dataclasses import dataclass

from broker.catalog.changes import DeleteQueue
from broker.catalog.view import CatalogView
from broker.model.actor import acting_as
from broker.queues.delays import record_of
from broker.queues.fifo import operations as op
from broker.queues.fifo.bodies import BodyCache
from broker.queues.fifo.forwarders import DeadLetterForwarders
from broker.queues.fifo.machine import QueueMachine
from broker.queues.fifo.precedence import rules_now
from broker.queues.fifo.relocator import MessageRelocator
from broker.queues.fifo.rules import QueueRules
from broker.queues.leader_ticks import LeaderTicks
from broker.queues.policy_watcher import PolicyWatcher
from broker.timers import Timers
from cluster.interface import RaftGroups
from raft.machine import MachineType
from raft.replica import Replica

TICK_GAP_S = 0.005  # Messages that expire this close together share an entry.


@dataclass
class _LeaderTerm:
    """What this node has proposed since it became a queue's leader."""

    proposed: QueueRules | None = None  # The machine may not have applied them yet.
    proposed_index: int = 0
    is_established: bool = False
    has_asked_for_deletion: bool = False


class QueueLeaderTasks:
    """Proposes rules, ticks and deletion for the queues that this node leads."""

    def __init__(
        self,
        groups: RaftGroups,
        catalog: CatalogView,
        timers: Timers,
        dead_letters: DeadLetterForwarders,
        relocator: MessageRelocator,
    ) -> None:
        bodies = BodyCache()
        self.machine_type = MachineType(
            lambda: QueueMachine(bodies),
            op.CODEC,
            message_operations=(op.Enqueue,),
            refusal=op.RefuseEnqueue(),
            prepare_forced=QueueMachine.suspend_expiry,
        )
        self._groups, self._catalog = groups, catalog
        self._ticks = LeaderTicks(groups, timers, op.Tick(), TICK_GAP_S)
        self._dead_letters, self._relocator = dead_letters, relocator
        # Gets each queue that is led here and has an unfinished move. The core carries moves out.
        self.on_moves: Callable[[Replica, QueueMachine], None] = lambda *_: None
        self._terms: dict[int, _LeaderTerm] = {}
        self._policies = PolicyWatcher(groups, catalog, self._terms, self._configure)
        groups.on_deleted.append(self._forget)

    def _forget(self, group: int) -> None:
        self._terms.pop(group, None)

    def _configure(self, replica: Replica) -> None:
        """Propose the rules that this node knows, unless they are in force and will stay so."""
        term, machine = self._terms[replica.id], replica.machine
        record = record_of(self._catalog.now, replica.id)
        if record is None or not isinstance(machine, QueueMachine):
            return
        rules = rules_now(self._catalog, record)
        if not rules == term.proposed == machine.state.rules:
            term.proposed, term.proposed_index = rules, self._catalog.applied_index
            replica.propose_as_leader([op.Configure(rules, term.proposed_index)])
            self._groups.wake(replica)

    def on_elected(self, replica: Replica) -> None:
        term = self._terms[replica.id] = _LeaderTerm()
        self._ticks.forget(replica.id)
        self._configure(replica)
        if replica.resumes_after_downtime and term.proposed and term.proposed.is_classic:
            replica.propose_as_leader([op.DropTransient()])

    def on_advanced(self, replica: Replica) -> None:
        machine = replica.machine
        if not (replica.is_established and isinstance(machine, QueueMachine)):
            return
        term = self._terms[replica.id]
        if not term.is_established:
            term.is_established = True
            if term.proposed is None or machine.state.rules_index > term.proposed_index:
                # An earlier leader had a newer catalog than this one had when it was elected.
                self._configure(replica)
        if machine.state.is_closed:
            if not term.has_asked_for_deletion:
                term.has_asked_for_deletion = True
                with acting_as(machine.closed_by):
                    self._catalog.submit(DeleteQueue(replica.id))
            return
        if machine.state.dead.count or machine.forwarding.count:
            self._dead_letters.forward_from(replica, machine)
        if machine.moves.has_unfinished:
            self.on_moves(replica, machine)
        if self._ticks.plan(replica):
            self._relocator.watch(replica.id)
