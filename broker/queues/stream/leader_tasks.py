"""Wakes a stream's readers and, on its leader, drives retention, compaction and deletion."""

from dataclasses import dataclass

import trio

from broker.catalog.changes import DeleteQueue
from broker.catalog.view import CatalogView
from broker.formats.tables import decode_table
from broker.model.actor import acting_as
from broker.model.queue_options import Dialect
from broker.queues.leader_ticks import LeaderTicks
from broker.queues.policy_watcher import PolicyWatcher
from broker.queues.stream import operations as op
from broker.queues.stream.compaction import KeyCompaction
from broker.queues.stream.machine import StreamMachine
from broker.queues.stream.replicas import LocalStream, StreamReplicas
from broker.queues.stream.rules import StreamRules, rules_of
from broker.timers import Timers
from cluster.interface import RaftGroups
from raft.machine import MachineType
from raft.replica import Replica

TICK_GAP_S = 0.05


@dataclass
class _LeaderTerm:
    """What this node has proposed and started since it became a stream's leader."""

    rules: StreamRules | None = None
    compaction: KeyCompaction | None = None
    has_asked_for_deletion: bool = False


class StreamLeaderTasks:
    """Wakes a stream's readers. On the leader it also proposes rules, retention and compaction."""

    # Appends are never refused: a producer's later ids would make the refused ones look stored.
    machine_type = MachineType(
        StreamMachine,
        op.CODEC,
        read_locally=True,
        message_operations=(op.Append, op.AppendDeduplicated, op.AppendAt),
    )

    def __init__(
        self,
        groups: RaftGroups,
        catalog: CatalogView,
        replicas: StreamReplicas,
        timers: Timers,
        nursery: trio.Nursery,
        default_dialect: Dialect,
    ) -> None:
        self._groups, self._catalog, self._replicas = groups, catalog, replicas
        self._nursery, self._default_dialect = nursery, default_dialect
        self._terms: dict[int, _LeaderTerm] = {}
        self._ticks = LeaderTicks(groups, timers, op.Tick(), TICK_GAP_S)
        self._policies = PolicyWatcher(groups, catalog, self._terms, self._configure)
        self._compaction_lock = trio.Lock()
        groups.on_deleted.append(self._forget)

    def _forget(self, group: int) -> None:
        self._terms.pop(group, None)

    # Rules

    def on_elected(self, replica: Replica) -> None:
        self._terms[replica.id] = _LeaderTerm()
        self._ticks.forget(replica.id)
        self._configure(replica)

    def _configure(self, replica: Replica) -> None:
        catalog, machine = self._catalog, replica.machine
        record = catalog.now.queues.get(replica.id)
        if record is None or not isinstance(machine, StreamMachine):
            return
        term, state = self._terms[replica.id], machine.state
        dialect = state.rules.dialect if state.metadata_index else self._default_dialect
        rules = rules_of(decode_table(record.arguments), catalog.definition_for(record), dialect)
        if not (replica.is_established and rules == term.rules == state.rules):
            term.rules = rules
            replica.propose_as_leader([op.Configure(rules, catalog.applied_index)])
            self._groups.wake(replica)

    # Retention, compaction and deletion

    def on_advanced(self, replica: Replica) -> None:
        self._replicas.wake_readers(replica.id)
        machine = replica.machine
        if not (replica.is_established and isinstance(machine, StreamMachine)):
            return
        term = self._terms[replica.id]
        if machine.state.is_closed:
            if not term.has_asked_for_deletion:
                term.has_asked_for_deletion = True
                with acting_as(machine.closed_by):
                    self._catalog.submit(DeleteQueue(replica.id))
            return
        if machine.needs_compaction:
            self._compact(LocalStream(replica, machine), term)
        self._ticks.plan(replica)

    def _compact(self, stream: LocalStream, term: _LeaderTerm) -> None:
        if term.compaction is None:
            lock = self._compaction_lock
            term.compaction = KeyCompaction(self._groups, self._replicas, stream, lock)
        if not term.compaction.is_running:
            term.compaction.is_running = True
            self._nursery.start_soon(term.compaction.run)
