"""What a stream's replicas do besides replicating: wake readers and, as leader, keep house."""

from dataclasses import dataclass
from typing import cast

import trio

from broker.amqp.fields import decode_table
from broker.catalog.changes import DeleteQueue
from broker.streams import operations as op
from broker.streams.compaction import Compaction
from broker.streams.machine import StreamMachine
from broker.streams.replicas import Replica, Replicas
from broker.streams.rules import Dialect, Rules, rules_of
from raft.group import Group
from raft.machine import Kind

LONGEST_TIMER_S = 60  # The wall clock may jump, so long waits are made in steps.
TICK_GAP_S = 0.05
STREAMS_PER_TURN = 50


@dataclass
class _Term:
    rules: Rules | None = None  # As last decreed.
    compaction: Compaction | None = None
    tick_index: int = 0  # One tick at a time, so that a stalled log does not fill with them.
    has_asked_for_deletion: bool = False


class StreamKeeper:
    kind = Kind(StreamMachine, op.CODEC, read_locally=True)

    def __init__(self, replicas: Replicas) -> None:
        self._replicas, self._services = replicas, replicas.services
        self._terms: dict[int, _Term] = {}
        self._policy_version = -1
        self._unchecked: list[int] = []  # Streams whose policy may have changed.
        self._compaction_turns = trio.Lock()
        self._services.cluster.on_group_deleted.append(self._forget)
        self._services.cluster.on_metadata_change.append(self._follow_policies)

    def _forget(self, group: int) -> None:
        self._terms.pop(group, None)
        self._services.timers.cancel((self, group))

    # Rules

    def on_elected(self, group: Group) -> None:
        self._terms[group.id] = _Term()
        self._configure(group)

    def _follow_policies(self) -> None:
        version = self._services.catalog.now.policy_version
        if version != self._policy_version:
            self._policy_version, self._unchecked = version, list(self._terms)
            self._sweep()

    def _sweep(self) -> None:
        host, unchecked = self._services.cluster.host, self._unchecked
        for _ in range(min(len(unchecked), STREAMS_PER_TURN)):
            if (group := host.groups.get(unchecked.pop())) and group.office:
                self._configure(group)
        if unchecked:
            host.turn.next(self._sweep)

    def _configure(self, group: Group) -> None:
        services, machine = self._services, group.machine
        record = services.catalog.now.queues.get(group.id)
        if record is None or not isinstance(machine, StreamMachine):
            return
        term, state = self._terms[group.id], machine.state
        dialect = state.rules.dialect if state.metadata_index else services.settings.stream_dialect
        policy = services.catalog.definition_for(record)
        rules = rules_of(decode_table(record.arguments), policy, cast(Dialect, dialect))
        if not (group.is_established and rules == term.rules == state.rules):
            term.rules = rules
            group.decree([op.Configure(rules, services.cluster.applied_index)])
            services.cluster.host.touch(group)

    # Chores

    def on_advanced(self, group: Group) -> None:
        self._replicas.wake(group.id)
        machine = group.machine
        if not (group.is_established and isinstance(machine, StreamMachine)):
            return
        term = self._terms[group.id]
        if machine.state.is_closed:
            if not term.has_asked_for_deletion:
                term.has_asked_for_deletion = True
                self._services.catalog.submit(DeleteQueue(group.id))
            return
        if machine.needs_compaction:
            self._compact(Replica(group, machine), term)
        deadline_ms = machine.next_deadline_ms()
        if deadline_ms is not None and group.state.index >= term.tick_index:
            delay_s = min(max((deadline_ms - group.now_ms()) / 1000, TICK_GAP_S), LONGEST_TIMER_S)
            key = self, group.id
            self._services.timers.ring_within(key, delay_s, lambda: self._ring(group.id))

    def _compact(self, replica: Replica, term: _Term) -> None:
        if term.compaction is None:
            term.compaction = Compaction(self._replicas, replica, self._compaction_turns)
        if not term.compaction.is_running:
            term.compaction.is_running = True
            self._services.nursery.start_soon(term.compaction.run)

    def _ring(self, group_id: int) -> None:
        replica = self._replicas.find(group_id)
        if replica is None or not replica.group.office:
            return
        group, deadline_ms = replica.group, replica.machine.next_deadline_ms()
        if deadline_ms is not None and deadline_ms <= group.now_ms():
            self._terms[group_id].tick_index = group.log.last_index + 1
            group.decree([op.Tick()])
        self._services.cluster.host.touch(group)
