"""Makes this node's replicas match the registry.

Every step is idempotent and follows from stored state alone, so any crash resumes.
"""

from collections.abc import Iterable
from random import Random

from msgspec import msgpack
from structlog.typing import FilteringBoundLogger

from cluster import metadata
from cluster.identity import new_id
from cluster.registry import METADATA_GROUP, GroupRecord, Registry
from raft.config import Configuration
from raft.group import Label
from raft.host import Host
from storage.errors import DamageError
from storage.log import ReplicaLog
from storage.store import Store


class Reconciler:
    def __init__(
        self, host: Host, store: Store, spool: Store, random: Random, log: FilteringBoundLogger
    ) -> None:
        self.failures: dict[int, Exception] = {}  # Of the replicas that have been stopped.
        self._host, self._store, self._spool = host, store, spool
        self._random, self._log = random, log
        self._metadata = host.switchboard.client(METADATA_GROUP, metadata.CODEC)

    def known_groups(self, registry: Registry) -> Iterable[int]:
        clients = self._host.switchboard.clients
        return {**registry.groups, **self._store.logs, **self._spool.logs, **clients}

    def reconcile(self, registry: Registry, group_id: int, node_id: int) -> None:
        """`registry` must be no older than any that this node acted on, in any boot."""
        record = registry.groups.get(group_id)
        if record is None:
            if registry.is_deleted(group_id):
                self._host.switchboard.forget(group_id)
                self._delete(group_id)
        elif record.lost:
            self._host.switchboard.forget(group_id)
        elif not record.is_held_by(self._host.node) and group_id != METADATA_GROUP:
            self._delete(group_id)
        elif isinstance(failure := self.failures.get(group_id), DamageError):
            self._recover(record, failure)
        elif group := self._host.groups.get(group_id):
            self._host.touch(group)
        elif group_id not in self.failures:
            self._host.start(self.create(record, node_id))

    def create(self, record: GroupRecord, node_id: int) -> ReplicaLog:
        """Only a founder's first replica has a vote from the start. Any other must earn it."""
        node = self._host.node
        if record.founders.get(node) != node_id or node in record.retired:
            return self._create_newcomer(record.id, record.kind)
        label = msgpack.encode(Label(record.kind, Configuration(record.founders)))
        return (self._store if record.durable else self._spool).create(record.id, node_id, label)

    def _create_newcomer(self, group_id: int, kind: str) -> ReplicaLog:
        label = msgpack.encode(Label(kind, Configuration()))
        return self._store.create(group_id, new_id(self._random), label)

    def _delete(self, group_id: int) -> None:
        self._host.stop(group_id)
        self.failures.pop(group_id, None)
        for store in (self._store, self._spool):
            if group_id in store.logs:
                store.delete(group_id)

    def _recover(self, record: GroupRecord, damage: DamageError) -> None:
        if len(record.holders) > 1:
            self.rebuild(record.id, record.kind)
        else:
            self._log.error("the only copy is damaged", group=record.id, cause=str(damage))
            self._metadata.submit(metadata.LoseGroup(record.id, str(damage)))

    def rebuild(self, group_id: int, kind: str) -> None:
        """Keep a damaged replica's files aside, and copy the group anew from its other members."""
        self._log.warning("rebuilding a damaged replica from its peers", group=group_id)
        del self.failures[group_id]
        self._store.set_aside(group_id)
        self._host.start(self._create_newcomer(group_id, kind))
