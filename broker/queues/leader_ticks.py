"""A state machine sees time only in its entries, so its leader proposes one at each deadline."""

from functools import partial
from typing import Protocol, cast

from broker.timers import Timers
from cluster.interface import RaftGroups
from raft.replica import Replica

LONGEST_TIMER_S = 60  # The agreed time may jump, so long waits are made in steps.


class _TimedMachine(Protocol):
    """A state machine that has deadlines."""

    def next_deadline_ms(self) -> int | None: ...


class LeaderTicks:
    """Proposes `tick` to each group of one kind that is led here, when its deadline has come."""

    def __init__(self, groups: RaftGroups, timers: Timers, tick: object, gap_s: float) -> None:
        """Deadlines that are within `gap_s` of each other share an entry."""
        self._groups, self._timers, self._tick, self._gap_s = groups, timers, tick, gap_s
        # By group, its last tick. There is one at a time, or a stalled log would fill with them.
        self._tick_indexes: dict[int, int] = {}
        # By group, the applied index for which its timer was last set.
        self._planned_indexes: dict[int, int] = {}
        groups.on_deleted.append(self.forget)

    def forget(self, group: int) -> None:
        """Call this when a new term begins."""
        self._tick_indexes.pop(group, None)
        self._planned_indexes.pop(group, None)
        self._timers.cancel((self, group))

    def plan(self, replica: Replica) -> bool:
        """Set the group's timer. Returns False if nothing has happened since the last call."""
        group, index = replica.id, replica.state.index
        if self._planned_indexes.get(group) == index:
            return False
        self._planned_indexes[group] = index
        deadline_ms = cast(_TimedMachine, replica.machine).next_deadline_ms()
        if deadline_ms is not None and index >= self._tick_indexes.get(group, 0):
            delay_s = (deadline_ms - replica.now_ms()) / 1000
            delay_s = min(max(delay_s, self._gap_s), LONGEST_TIMER_S)
            self._timers.call_within((self, group), delay_s, partial(self._on_deadline, group))
        return True

    def _on_deadline(self, group: int) -> None:
        self._planned_indexes.pop(group, None)
        replica = self._groups.local_replicas.get(group)
        if replica is None or not replica.leadership:
            return
        deadline_ms = cast(_TimedMachine, replica.machine).next_deadline_ms()
        if deadline_ms is not None and deadline_ms <= replica.now_ms():
            self._tick_indexes[group] = replica.log.last_index + 1
            replica.propose_as_leader([self._tick])
        self._groups.wake(replica)
