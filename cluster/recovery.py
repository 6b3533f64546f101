"""Makes a stopped survivor the whole cluster. It overrides Raft, so confirmed data may be lost."""

from random import Random
from typing import Generic, NamedTuple

from msgspec import msgpack
from msgspec.structs import replace

from cluster import metadata
from cluster.identity import RECORD_NAME, FoundingRecord, NodeIdentity, new_id, save_identity
from cluster.metadata import CatalogT, MetadataMachine
from cluster.registry import METADATA_GROUP, GroupRecord
from cluster.sync_marks import StoredMarks, save_marks
from raft.config import Configuration
from raft.machine import LEADER, Request
from raft.sessions import ReplicatedState, VersionError
from storage.directory import DataDirectory
from storage.entry import Entry
from storage.errors import StorageError
from storage.log import ReplicaLog
from storage.store import Store


class GroupRecoveryPlan(NamedTuple):
    """What recovery will make of one group."""

    group: GroupRecord
    is_held: bool
    last_write_ms: int  # Of the newest entry that is still here; 0 if that is unknown.


class ClusterRecovery(Generic[CatalogT]):
    """Rewrites a stopped node's logs so that it forms a cluster alone.

    Nothing changes until `apply`. Its methods raise StorageError.
    """

    def __init__(self, directory: DataDirectory, stores: list[Store], catalog: CatalogT) -> None:
        """`stores` has the store of each worker, the primary's first."""
        self._directory, self._stores, store = directory, stores, stores[0]
        self._logs = {group: log for each in stores for group, log in each.logs.items()}
        record = directory.read_record(RECORD_NAME)
        if record is None or METADATA_GROUP not in store.logs:
            raise StorageError(f"{directory.path} has never been part of a cluster")
        self.identity = msgpack.decode(record, type=NodeIdentity)
        self.metadata = MetadataMachine(catalog)
        try:
            _replay(store.logs[METADATA_GROUP], ReplicatedState(self.metadata, metadata.CODEC))
        except VersionError as error:
            raise StorageError(f"{directory.path} cannot be read: {error}") from error
        if self.identity.name not in self.metadata.registry.nodes:
            raise StorageError(
                f"{directory.path} has no complete copy of the metadata; choose another survivor"
            )

    def plan_groups(self) -> list[GroupRecoveryPlan]:
        plans = []
        for group in self.metadata.registry.groups.values():
            log = self._logs.get(group.id)
            if log and log.last_index and not group.lost:
                plans.append(GroupRecoveryPlan(group, True, _last_write_ms(log)))
            elif group.durable:
                plans.append(GroupRecoveryPlan(group, False, 0))
        return plans

    async def apply(self, random: Random) -> None:
        """The stores must be running. If interrupted, it must run again before the node starts.

        The new cluster id comes first, so that no old node can ever link to the altered logs.
        """
        registry, name = self.metadata.registry, self.identity.name
        survivor = replace(registry.nodes[name], node_id=self.identity.node_id, is_departing=False)
        founding = FoundingRecord(new_id(random), [survivor])
        identity = replace(self.identity, founding=founding, others={}, is_copy=False)
        save_identity(self._directory, replace(identity, is_recovering=True))
        save_marks(self._directory, StoredMarks())  # The old marks no longer apply to this disk.
        held = [plan.group.id for plan in self.plan_groups() if plan.is_held]
        for group in held:
            log = self._logs[group]
            log.save_vote(log.term + 1, log.incarnation)
            _append(log, Configuration({name: log.incarnation}), marked=True)
        operations = [metadata.ClusterRecovered(survivor, held)]
        request = Request(registry.state.version, LEADER, 0, 0, 0, operations)
        _append(self._logs[METADATA_GROUP], request, marked=False)
        for store in self._stores:
            await store.flush()
        save_identity(self._directory, replace(identity, is_recovering=False))


def _replay(log: ReplicaLog, state: ReplicatedState) -> None:
    """Apply the whole log, since recovery makes all of it count as committed."""
    if snapshot := log.read_snapshot():
        state.restore(snapshot)
    for index in range(state.index + 1, log.last_index + 1):
        state.apply(log.entry(index))


def _last_write_ms(log: ReplicaLog) -> int:
    times_ms = (log.entry(index).time_ms for index in range(log.last_index, log.base_index, -1))
    return next(filter(None, times_ms), 0)


def _append(log: ReplicaLog, value: object, marked: bool) -> None:
    log.append([Entry(log.last_index + 1, log.term, 0, msgpack.encode(value), marked)])
