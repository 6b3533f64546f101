"""When publishers must wait: a resource alarm on any node, or too much that is unconfirmed."""

from collections.abc import Callable

import trio
from structlog.typing import FilteringBoundLogger

from broker.core.memory import ALLOWANCE_BYTES, MemoryBudget, Reservation
from broker.model.errors import InvalidRequestError
from cluster.interface import NodeHealth, Peers, Signal
from raft.workers import node_of
from storage.latency import LatencyHistogram

CONNECTION_UNCONFIRMED_BYTES = 8 << 20
UNSYNCED_ALARM_BYTES = 256 << 20  # A disk that is this far behind counts as low on memory.
BLOCKED_NOTICE_S = 1  # A shorter wait for confirms is ordinary back-pressure.

ALARMS = Signal("alarms", list[str])
WAITING_FOR_CONFIRMS = "waiting for a majority of a queue's replicas"
DISK, MEMORY = "disk", "memory"


class FlowControl:
    """Tracks every node's resource alarms, and wakes the publishers that wait for them."""

    def __init__(
        self,
        peers: Peers,
        health: NodeHealth,
        memory: MemoryBudget,
        disk_free_limit_bytes: int,
        limit_unsynced: Callable[[int], None],
        log: FilteringBoundLogger,
    ) -> None:
        self.alarms: dict[str, list[str]] = {}  # By node. Every replica writes what is published.
        self._by_worker: dict[str, list[str]] = {}
        # On the primary worker, it gets each resource whose alarm this node raises or clears.
        self.on_own_alarm: Callable[[str, bool], None] = lambda *_: None
        self.confirm_latencies = LatencyHistogram()
        self.latest_confirm_s = 0.0
        self.memory, self.disk_free_limit_bytes = memory, disk_free_limit_bytes
        self._peers, self._health, self._log = peers, health, log
        self._limit_unsynced = limit_unsynced
        self._waiting = trio.lowlevel.ParkingLot()
        peers.listen(ALARMS, self._set_alarms)
        peers.on_peer_change.append(self._on_peer_change)
        health.on_check.append(self.check)

    @property
    def unconfirmed_bytes(self) -> int:
        return self.memory.unconfirmed.used_bytes

    def check(self) -> None:
        name, alarms = self._peers.name, self._measure()
        if alarms != self._by_worker.get(name, []):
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
        self.memory.check(len(self._peers.workers()), disk.unsynced_bytes)
        self._limit_unsynced(self.memory.most_unsynced_bytes)
        is_low = {
            DISK: disk.is_full or disk.free_bytes < self.disk_free_limit_bytes,
            MEMORY: self.memory.is_low or disk.unsynced_bytes > UNSYNCED_ALARM_BYTES,
        }
        return [resource for resource, low in is_low.items() if low]

    def _set_alarms(self, worker: str, alarms: list[str]) -> None:
        """A node is low on whatever any of its workers is low on."""
        self._by_worker[worker], node = alarms, node_of(worker)
        raised = {r for name, low in self._by_worker.items() if node_of(name) == node for r in low}
        if node == self._peers.name:
            for resource in sorted(raised.symmetric_difference(self.alarms.get(node, ()))):
                self.on_own_alarm(resource, resource in raised)
        if raised:
            self.alarms[node] = sorted(raised)
        elif self.alarms.pop(node, None):
            self._waiting.unpark_all()

    def _on_peer_change(self, worker: str) -> None:
        self._set_alarms(worker, [])
        if own := self._by_worker.get(self._peers.name):
            self._peers.tell(worker, ALARMS, own)

    @property
    def blocking_alarms(self) -> list[str]:
        """No confirm waits for a non-voter or a failed node, so those stop only their clients."""
        return [
            resource
            for name, low in self.alarms.items()
            if name == self._peers.node or self._health.is_working_voter(name)
            for resource in low
        ]

    async def wait_until_unblocked(self) -> None:
        while self.blocking_alarms:
            await self._waiting.park()


class PublishWindow:
    """Counts one session's unconfirmed bytes, and says when that session must stop publishing.

    A message counts against the session once for each of its queues, which bounds the work that
    one client has under way. It counts against the node by the memory that it holds.
    """

    def __init__(self, flow: FlowControl) -> None:
        self.unconfirmed_bytes = 0
        self._flow, self._share = flow, flow.memory.unconfirmed
        self._memory, self._staged = Reservation(self._share), Reservation(flow.memory.transactions)
        self._confirmed = trio.lowlevel.ParkingLot()

    def obstacle(self, size_bytes: int) -> str | None:
        """Why the session may not publish that much now."""
        if self._flow.alarms and (alarm := self.alarm):
            return alarm
        return None if self.has_room(size_bytes) else WAITING_FOR_CONFIRMS

    @property
    def alarm(self) -> str | None:
        resources = sorted(set(self._flow.blocking_alarms))
        return f"low on {' & '.join(resources)}" if resources else None

    def has_room(self, size_bytes: int) -> bool:
        """Whether few enough messages are unconfirmed, of this session and of the node."""
        is_open = self.unconfirmed_bytes <= CONNECTION_UNCONFIRMED_BYTES
        return is_open and (self._is_within_allowance(size_bytes) or self._share.has_room_for(0))

    def _is_within_allowance(self, size_bytes: int) -> bool:
        return self._memory.size_bytes + size_bytes <= ALLOWANCE_BYTES

    async def wait_for_room(self, size_bytes: int) -> None:
        """Wait until the session may publish that much.

        Nothing is reserved, so the caller must publish before it next awaits. That publish may take
        the node's share beyond its limit.
        """
        while self.unconfirmed_bytes > CONNECTION_UNCONFIRMED_BYTES:
            await self._confirmed.park()
        if not self.has_room(size_bytes):
            await self._share.wait_in_line(min(size_bytes, self._share.limit_bytes // 4))

    async def wait_until_open(
        self, size_bytes: int, on_blocked: Callable[[str | None], None]
    ) -> None:
        """`on_blocked` gets the reason of a long wait or an alarm, and None at its end."""
        if not self.alarm:
            with trio.move_on_after(BLOCKED_NOTICE_S):
                await self.wait_for_room(size_bytes)
                if not self.alarm:
                    return
        if reason := self.obstacle(size_bytes):
            on_blocked(reason)
            await self._flow.wait_until_unblocked()
            await self.wait_for_room(size_bytes)
            await self._flow.wait_until_unblocked()
            on_blocked(None)

    def charge(self, work_bytes: int, memory_bytes: int) -> None:
        self.unconfirmed_bytes += work_bytes
        self._memory.force(self._memory.size_bytes + memory_bytes)

    def release(self, work_bytes: int, memory_bytes: int) -> None:
        """Undo `charge`, once the queues have answered or the session no longer waits for them."""
        self.unconfirmed_bytes -= work_bytes
        self._memory.force(self._memory.size_bytes - memory_bytes)
        if self._confirmed and self.unconfirmed_bytes <= CONNECTION_UNCONFIRMED_BYTES:
            self._confirmed.unpark_all()

    def stage(self, size_bytes: int, transaction_bytes: int) -> None:
        """Charge `size_bytes` to a transaction, whose total is then `transaction_bytes`.

        Raises InvalidRequestError if there is no room. Waiting would not help, because other
        clients may never end their transactions.
        """
        share, total_bytes = self._staged.share, self._staged.size_bytes + size_bytes
        if transaction_bytes > (limit_bytes := share.limit_bytes * 3 // 4):
            detail = f"a transaction may take at most {limit_bytes} bytes of memory"
            raise InvalidRequestError(f"{detail}, because {share.describe_limit()}")
        if total_bytes > ALLOWANCE_BYTES and not share.has_room_for(size_bytes):
            raise InvalidRequestError(f"too many transactions are open: {share.describe_limit()}")
        self._staged.force(total_bytes)

    def unstage(self, size_bytes: int) -> None:
        self._staged.force(self._staged.size_bytes - size_bytes)

    def note_confirm(self, sent_at: float, count: int) -> None:
        self._flow.latest_confirm_s = elapsed_s = trio.current_time() - sent_at
        self._flow.confirm_latencies.observe(elapsed_s, count)
