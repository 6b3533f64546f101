"""When publishers must wait: a resource alarm on any node, or too much that is unconfirmed."""

from collections.abc import Callable
from typing import NamedTuple

import trio
from structlog.typing import FilteringBoundLogger

from cluster.interface import NodeHealth, Peers, Signal
from storage.latency import LatencyHistogram

CONNECTION_UNCONFIRMED_BYTES = 8 << 20
NODE_UNCONFIRMED_BYTES = 256 << 20
MAX_UNSYNCED_BYTES = 256 << 20  # A disk that is this far behind counts as low on memory.
BLOCKED_NOTICE_S = 1  # A shorter wait for confirms is ordinary back-pressure.

ALARMS = Signal("alarms", list[str])
DISK, MEMORY = "disk", "memory"


class ResourceLimits(NamedTuple):
    """The levels at which a node raises its memory and disk alarms."""

    memory_bytes: int
    disk_free_bytes: int


class FlowControl:
    """Tracks every node's resource alarms and this node's unconfirmed bytes."""

    def __init__(
        self,
        peers: Peers,
        health: NodeHealth,
        limits: ResourceLimits,
        memory_used_bytes: Callable[[], int],
        log: FilteringBoundLogger,
    ) -> None:
        self.alarms: dict[str, list[str]] = {}  # By node. Every replica writes what is published.
        self.unconfirmed_bytes = 0
        self.confirm_latencies = LatencyHistogram()
        self.limits, self.memory_used_bytes = limits, memory_used_bytes
        self._peers, self._health, self._log = peers, health, log
        self._waiting = trio.lowlevel.ParkingLot()
        peers.listen(ALARMS, self._set_alarms)
        peers.on_peer_change.append(self._on_peer_change)
        health.on_check.append(self.check)

    def check(self) -> None:
        name, alarms = self._peers.name, self._measure()
        if alarms != self.alarms.get(name, []):
            if alarms:
                self._log.warning("publishers are blocked", low_on=alarms)
            else:
                self._log.info("resource alarms cleared")
            self._set_alarms(name, alarms)
            self._peers.tell_all(ALARMS, alarms)
        if self.alarms and not self.blocking_alarms:  # The node with the alarm may have failed.
            self._waiting.unpark_all()

    def _measure(self) -> list[str]:
        disk = self._health.disk_usage()
        is_low = {
            DISK: disk.is_full or disk.free_bytes < self.limits.disk_free_bytes,
            MEMORY: self.memory_used_bytes() > self.limits.memory_bytes
            or disk.unsynced_bytes > MAX_UNSYNCED_BYTES,
        }
        return [resource for resource, low in is_low.items() if low]

    def _set_alarms(self, node: str, alarms: list[str]) -> None:
        if alarms:
            self.alarms[node] = alarms
        elif self.alarms.pop(node, None):
            self._waiting.unpark_all()

    def _on_peer_change(self, node: str) -> None:
        self._set_alarms(node, [])
        if own := self.alarms.get(self._peers.name):
            self._peers.tell(node, ALARMS, own)

    @property
    def blocking_alarms(self) -> list[str]:
        """No confirm waits for a non-voter or a failed node, so those stop only their clients."""
        return [
            resource
            for name, low in self.alarms.items()
            if name == self._peers.name or self._health.is_working_voter(name)
            for resource in low
        ]

    def confirmed(self, size_bytes: int) -> None:
        self.unconfirmed_bytes -= size_bytes
        if self._waiting and not self.blocking_alarms:
            self._waiting.unpark_all()

    async def wait_for_change(self) -> None:
        await self._waiting.park()


class PublishWindow:
    """Counts one session's unconfirmed bytes, and says when that session must stop publishing."""

    def __init__(self, flow: FlowControl) -> None:
        self.unconfirmed_bytes = 0
        self._flow = flow

    def obstacle(self) -> str | None:
        """Why the session may not publish now."""
        flow = self._flow
        if flow.alarms and (resources := flow.blocking_alarms):
            return f"low on {' & '.join(sorted(set(resources)))}"
        if (
            self.unconfirmed_bytes > CONNECTION_UNCONFIRMED_BYTES
            or flow.unconfirmed_bytes > NODE_UNCONFIRMED_BYTES
        ):
            return "waiting for a majority of a queue's replicas"
        return None

    async def wait_until_open(self, on_blocked: Callable[[str | None], None]) -> None:
        """`on_blocked` gets the reason of a long wait or an alarm, and None at its end."""
        flow = self._flow
        with trio.move_on_after(BLOCKED_NOTICE_S):
            while self.obstacle() and not flow.blocking_alarms:
                await flow.wait_for_change()
        if reason := self.obstacle():
            on_blocked(reason)
            while self.obstacle():
                await flow.wait_for_change()
            on_blocked(None)

    def charge(self, size_bytes: int) -> None:
        self.unconfirmed_bytes += size_bytes
        self._flow.unconfirmed_bytes += size_bytes

    def release(self, size_bytes: int) -> None:
        """The queues have answered for these bytes."""
        self.unconfirmed_bytes -= size_bytes
        self._flow.confirmed(size_bytes)

    def abandon(self, size_bytes: int) -> None:
        """The session no longer waits for these bytes. They count against the node until stored."""
        self.unconfirmed_bytes -= size_bytes
        self._flow.confirmed(0)

    def release_abandoned(self, size_bytes: int) -> None:
        self._flow.confirmed(size_bytes)

    def note_confirm(self, sent_at: float, count: int) -> None:
        self._flow.confirm_latencies.observe(trio.current_time() - sent_at, count)
