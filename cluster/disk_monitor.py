"""Treats a disk that has stopped answering as a failure of its node."""

from structlog.typing import FilteringBoundLogger

from cluster.alarms import DISK_HUNG, FaultAlarms
from cluster.registry import METADATA_GROUP
from raft.group_backlog import GroupBacklog
from raft.multi_raft import MultiRaft
from storage.store import Store

HUNG_AFTER_S = 10.0


class DiskMonitor:
    """Suspends this node's durable replicas while the WAL makes no progress, then resumes them."""

    def __init__(
        self, raft: MultiRaft, store: Store, alarms: FaultAlarms, log: FilteringBoundLogger
    ) -> None:
        self.is_hung = False
        self._raft, self._store, self._alarms, self._log = raft, store, alarms, log
        self._awaited_ticket: int | None = None
        self._waited_s = 0.0
        self._to_update = GroupBacklog(raft.scheduler, self._update_replica)

    def check(self, elapsed_s: float) -> None:
        """Look for a hang. A freeze of the whole process counts as one tick, so it is not one."""
        ticket = self._store.awaited_ticket
        is_stalled = ticket is not None and ticket == self._awaited_ticket
        self._awaited_ticket = ticket
        self._waited_s = self._waited_s + elapsed_s if is_stalled else 0.0
        self._alarms.set(DISK_HUNG, self._waited_s >= HUNG_AFTER_S)
        # The workers of a node share its disk, so an idle one need not find out for itself.
        was_hung, self.is_hung = self.is_hung, DISK_HUNG in self._alarms.of(self._raft.node)
        if self.is_hung and not was_hung:
            self._log.warning("the disk does not answer, so this node has failed")
        elif was_hung and not self.is_hung:
            self._log.info("the disk answers again")
        if self.is_hung or was_hung:  # At each tick, for the replicas that were started since.
            self._to_update.add(self._raft.replicas)

    def _update_replica(self, group: int) -> None:
        replica = self._raft.replicas.get(group)
        if replica and group in self._store.logs and replica.core.is_suspended != self.is_hung:
            # The clients here are served by other replicas, but still need the metadata.
            replica.suspend(self.is_hung, keeps_following=group == METADATA_GROUP)
            self._raft.touch(replica)
