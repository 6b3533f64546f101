"""Faults of a node that an operator must know of, and that do not block publishers."""

import trio

from cluster.broadcast import PeerBroadcast
from cluster.messenger import PeerMessenger, Signal
from raft.workers import node_of

DISK_HUNG, CLOCK_SKEW, LOG_CONFLICT = "disk_hung", "clock_skew", "log_conflict"
FAULT_KINDS = (DISK_HUNG, CLOCK_SKEW, LOG_CONFLICT)

FAULT_ALARMS = Signal("fault-alarms", list[str])


class FaultAlarms:
    """Tells the peers which fault alarms this node has raised, and keeps track of theirs."""

    def __init__(self, messenger: PeerMessenger) -> None:
        self._messenger = messenger
        self._broadcast = PeerBroadcast(messenger, FAULT_ALARMS)
        self._first_seen_at: dict[tuple[str, str], float] = {}

    def of(self, node: str) -> list[str]:
        """The alarms that any worker of that node has raised."""
        raised = [each for each in self._broadcast.by_worker.items() if each[1]]
        return [*{kind: None for name, kinds in raised if node_of(name) == node for kind in kinds}]

    def working_nodes(self) -> list[str]:
        """The reachable nodes whose disk answers."""
        return [node for node in self._messenger.reachable() if DISK_HUNG not in self.of(node)]

    def set(self, kind: str, is_raised: bool) -> None:
        own = self._broadcast.by_worker.get(self._messenger.name, [])
        if is_raised != (kind in own):
            self._broadcast.post([*own, kind] if is_raised else [k for k in own if k != kind])

    def raised_s(self, node: str, kind: str) -> float:
        """For how long the alarm has been on, counted from the first call that found it on."""
        if kind not in self.of(node):
            self._first_seen_at.pop((node, kind), None)
            return 0.0
        now = trio.current_time()
        return now - self._first_seen_at.setdefault((node, kind), now)
