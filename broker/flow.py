"""When publishers must wait: a resource alarm on any node, or too much that is unconfirmed."""

from collections.abc import Callable

import trio

from broker.queues.base import Services
from broker.settings import Settings
from cluster.messenger import Signal
from cluster.registry import NON_VOTER
from storage.latency import Latencies

CONNECTION_UNCONFIRMED_BYTES = 8 << 20
NODE_UNCONFIRMED_BYTES = 256 << 20
MAX_UNSYNCED_BYTES = 256 << 20  # A disk that is this far behind counts as low on memory.

ALARMS = Signal("alarms", list[str])
DISK, MEMORY = "disk", "memory"


class Flow:
    def __init__(
        self,
        services: Services,
        settings: Settings,
        memory_used_bytes: Callable[[], int],
        memory_limit_bytes: int,
    ) -> None:
        self.alarms: dict[str, list[str]] = {}  # By node. Every replica writes what is published.
        self.unconfirmed_bytes = 0
        self.confirm_latencies = Latencies()
        self.memory_used_bytes, self.memory_limit_bytes = memory_used_bytes, memory_limit_bytes
        self._cluster, self._log = services.cluster, services.log
        self._disk_free_limit_bytes = settings.disk_free_limit_bytes
        self._waiting = trio.lowlevel.ParkingLot()
        self._cluster.messenger.listen(ALARMS, self._set_alarms)
        self._cluster.messenger.on_peer_change.append(self._on_peer_change)
        self._cluster.on_watch.append(self.check)

    def check(self) -> None:
        name, alarms = self._cluster.name, self._measure()
        if alarms != self.alarms.get(name, []):
            if alarms:
                self._log.warning("publishers are blocked", low_on=alarms)
            else:
                self._log.info("resource alarms cleared")
            self._set_alarms(name, alarms)
            self._cluster.messenger.tell_all(ALARMS, alarms)
        if self.alarms and not self.blocking_alarms:  # The node with the alarm may have failed.
            self._waiting.unpark_all()

    def _measure(self) -> list[str]:
        store, spool = self._cluster.holdings.store, self._cluster.holdings.spool
        # A hung disk's backlog no longer grows, and waiting for it would be waiting for ever.
        unsynced_bytes = 0 if self._cluster.disk_monitor.is_hung else store.pending_bytes
        is_low = {
            DISK: store.is_full or store.free_bytes() < self._disk_free_limit_bytes,
            MEMORY: self.memory_used_bytes() > self.memory_limit_bytes
            or unsynced_bytes + spool.pending_bytes > MAX_UNSYNCED_BYTES,
        }
        return [resource for resource, low in is_low.items() if low]

    def _set_alarms(self, node: str, alarms: list[str]) -> None:
        if alarms:
            self.alarms[node] = alarms
        elif self.alarms.pop(node, None):
            self._waiting.unpark_all()

    def _on_peer_change(self, node: str) -> None:
        self._set_alarms(node, [])
        if own := self.alarms.get(self._cluster.name):
            self._cluster.messenger.tell(node, ALARMS, own)

    @property
    def blocking_alarms(self) -> list[str]:
        """No confirm waits for a non-voter or a failed node, so those stop only their clients."""
        nodes, own = self._cluster.metadata.registry.nodes, self._cluster.name
        working = self._cluster.working_nodes()
        return [
            resource
            for name, low in self.alarms.items()
            if name == own or (name in nodes and nodes[name].role != NON_VOTER and name in working)
            for resource in low
        ]

    def obstacle(self, connection_unconfirmed_bytes: int) -> str | None:
        """Why a connection may not publish now."""
        if self.alarms and (resources := self.blocking_alarms):
            return f"low on {' & '.join(sorted(set(resources)))}"
        if (
            connection_unconfirmed_bytes > CONNECTION_UNCONFIRMED_BYTES
            or self.unconfirmed_bytes > NODE_UNCONFIRMED_BYTES
        ):
            return "waiting for a majority of a queue's replicas"
        return None

    def confirmed(self, size_bytes: int) -> None:
        self.unconfirmed_bytes -= size_bytes
        if self._waiting and not self.blocking_alarms:
            self._waiting.unpark_all()

    async def wait_for_change(self) -> None:
        await self._waiting.park()
