"""Makes this node's replicas match the registry.

Every step is idempotent and follows from stored state alone, so any crash resumes.
"""

from collections.abc import Iterable
from contextlib import suppress
from random import Random

import trio
from msgspec import msgpack
from structlog.typing import FilteringBoundLogger

from cluster import metadata
from cluster.alarms import LOG_CONFLICT, FaultAlarms
from cluster.broadcast import PeerBroadcast
from cluster.forcing import ForcedGroups
from cluster.identity import new_id
from cluster.messenger import PeerMessenger, Signal
from cluster.registry import METADATA_GROUP, GroupRecord, Registry
from cluster.unleased_writes import UnleasedWrites
from raft.config import Configuration
from raft.core import ConflictError
from raft.replica import ReplicaLabel
from raft.turns import paced
from raft.workers import node_of
from storage.errors import DamageError, ShortageError
from storage.log import ReplicaLog
from storage.store import Store

RETRY_S = 1.0

HALTED = Signal("halted", dict[int, str])


class Reconciler:
    """Creates, deletes and rebuilds this node's replicas, as the registry requires."""

    def __init__(
        self,
        messenger: PeerMessenger,
        store: Store,
        spool: Store,
        alarms: FaultAlarms,
        unleased: UnleasedWrites,
        forced: ForcedGroups,
        random: Random,
        log: FilteringBoundLogger,
    ) -> None:
        self.failures: dict[int, Exception] = {}  # Of the replicas that have been stopped.
        self._halted = PeerBroadcast(messenger, HALTED)
        self._postponed: dict[int, str] = {}  # The kind of each rebuild that waits for room.
        self._retrier = trio.lowlevel.ParkingLot()
        self._raft, self._store, self._spool = messenger.raft, store, spool
        self._alarms, self._unleased, self._random, self._log = alarms, unleased, random, log
        self._forced = forced
        self._metadata = self._raft.leader_router.client(METADATA_GROUP, metadata.CODEC)

    async def run(self) -> None:
        while True:
            if not self._postponed:
                await self._retrier.park()
            await trio.sleep(RETRY_S)
            async for group_id in paced(list(self._postponed)):
                if kind := self._postponed.get(group_id):
                    self.rebuild(group_id, kind)

    def note_failure(self, group_id: int, error: Exception) -> None:
        self.failures[group_id] = error
        self._raft.scheduler.soon(self._post_halted)
        if isinstance(error, ConflictError):
            # After a restart the replica follows the leader, and drops the entries that differ.
            with suppress(ShortageError):
                kept_in = str(self._store.set_aside(group_id))
                self._log.warning("kept a replica's files", group=group_id, kept_in=kept_in)

    def _post_halted(self) -> None:
        """Damage ends in a rebuild or a loss. Any other failure lasts until the node restarts."""
        failures = self.failures.items()
        self._halted.post({g: str(e) for g, e in failures if not isinstance(e, DamageError)})
        self._alarms.set(LOG_CONFLICT, any(isinstance(e, ConflictError) for _, e in failures))

    def halted_replicas(self, group_id: int) -> dict[str, str]:
        """By node, the reason why the group's replica there has stopped."""
        reports = self._halted.by_worker.items()
        return {node_of(name): halted[group_id] for name, halted in reports if group_id in halted}

    @property
    def knows_of_halts(self) -> bool:
        return any(self._halted.by_worker.values())

    def known_groups(self, registry: Registry) -> Iterable[int]:
        clients = self._raft.leader_router.clients
        return {**registry.groups, **self._store.logs, **self._spool.logs, **clients}

    def reconcile(self, registry: Registry, group_id: int, node_id: int) -> None:
        """Bring one group's local replica in line with the registry.

        `registry` must be no older than any that this node has acted on, in any boot.
        """
        record = registry.groups.get(group_id)
        if record is None:
            if registry.is_deleted(group_id):
                self._raft.leader_router.forget(group_id)
                self._stop(group_id)
                if not (
                    registry.is_origin(group_id) or self._unleased.takes_over_deletion(group_id)
                ):
                    self._delete(group_id)
        elif record.lost:
            self._raft.leader_router.forget(group_id)
        elif not self._raft.own.holds(group_id):
            return  # Another worker of this node looks after it.
        elif not record.is_held_by(self._raft.node) and group_id != METADATA_GROUP:
            self._delete(group_id)
        elif record.origin:
            self._forced.start_copy(record)
        elif isinstance(failure := self.failures.get(group_id), DamageError):
            self._recover(record, failure)
        elif replica := self._raft.replicas.get(group_id):
            self._raft.touch(replica)
        elif group_id not in self.failures:
            # A forced group's first replica is stored before it starts.
            self._raft.start(self._store.logs.get(group_id) or self.create(record, node_id))

    def create(self, record: GroupRecord, node_id: int) -> ReplicaLog:
        """Create a replica. Only a founder's first one starts as a voter; others are promoted."""
        node = self._raft.node
        if record.founders.get(node) != node_id or node in record.retired:
            return self._create_newcomer(record.id, record.kind)
        label = msgpack.encode(ReplicaLabel(record.kind, Configuration(record.founders)))
        return (self._store if record.durable else self._spool).create(record.id, node_id, label)

    def _create_newcomer(self, group_id: int, kind: str) -> ReplicaLog:
        label = msgpack.encode(ReplicaLabel(kind, Configuration()))
        return self._store.create(group_id, new_id(self._random), label)

    def _stop(self, group_id: int) -> None:
        self._raft.stop(group_id)
        self._forced.cancel_copy(group_id)
        self._postponed.pop(group_id, None)
        if self.failures.pop(group_id, None):
            self._raft.scheduler.soon(self._post_halted)

    def _delete(self, group_id: int) -> None:
        self._stop(group_id)
        for store in (self._store, self._spool):
            if group_id in store.logs:
                store.delete(group_id)

    def _recover(self, record: GroupRecord, damage: DamageError) -> None:
        if len(record.holders) > 1:
            self.rebuild(record.id, record.kind)
        else:
            self._log.error("the only copy is damaged", group=record.id, cause=str(damage))
            self._metadata.submit(metadata.MarkGroupLost(record.id, str(damage)))

    def rebuild(self, group_id: int, kind: str) -> None:
        """Keep a damaged replica's files aside, and copy the group anew from its other members."""
        try:
            self._store.set_aside(group_id)
        except ShortageError as error:
            if group_id not in self._postponed:
                self._log.warning("a rebuild is waiting", group=group_id, cause=str(error))
            self._postponed[group_id] = kind
            self._retrier.unpark()
            return
        self._log.warning("rebuilding a damaged replica from its peers", group=group_id)
        self._postponed.pop(group_id, None)
        del self.failures[group_id]
        self._raft.start(self._create_newcomer(group_id, kind))
