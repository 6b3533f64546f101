"""Continues a group that has lost its majority as a new group, copied from one surviving replica.

The old group is deleted in the same metadata entry that creates the new one. Ids are never reused,
so that fences the old replicas: whatever they send names a group that no longer exists. They stay
on disk until the copy is complete, so that it can be made again from another survivor.
"""

from collections.abc import Callable, Mapping
from random import Random

import trio
from msgspec import Struct, msgpack
from structlog.typing import FilteringBoundLogger

from cluster import metadata
from cluster.alarms import FaultAlarms
from cluster.identity import new_id
from cluster.messenger import PeerMessenger, Procedure
from cluster.registry import METADATA_GROUP, GroupRecord, Registry
from raft.config import Configuration
from raft.core import NOBODY
from raft.machine import MachineError, MachineType, as_machine_error
from raft.replay import replay
from raft.replica import ReplicaLabel
from raft.sessions import ReplicatedState
from raft.turns import paced
from storage.entry import Snapshot
from storage.errors import ShortageError, StorageError, SyncError
from storage.log import ReplicaLog
from storage.store import Store

RETRY_S = 5.0


class Survivor(Struct):
    """Describes one reachable replica of a group that has no leader."""

    node: str
    worker_count: int
    last_term: int
    last_index: int
    last_write_ms: int
    figures: dict[str, int]  # Of the state that its whole log gives.
    size_bytes: int
    free_bytes: int
    voters: dict[str, int] = {}  # Empty if the replica has been fenced.
    incarnation: int = 0  # 0 unless it could vote now.
    is_leader: bool = False


# Both lists are empty on a worker that has no usable replica, or that makes no copy.
FIND_SURVIVOR = Procedure("find-survivor", int, list[Survivor])
COPIED_PERCENT = Procedure("copied-percent", int, list[int])


class ForcedGroups:
    """Describes this worker's surviving replicas, and copies the chosen one into its new group."""

    def __init__(
        self,
        messenger: PeerMessenger,
        store: Store,
        registry: Callable[[], Registry],
        machine_types: Mapping[str, MachineType],
        alarms: FaultAlarms,
        nursery: trio.Nursery,
        random: Random,
        log: FilteringBoundLogger,
    ) -> None:
        self._raft, self._store, self._registry = messenger.raft, store, registry
        self._machine_types, self._alarms = machine_types, alarms
        self._nursery, self._random, self._log = nursery, random, log
        self._metadata = self._raft.leader_router.client(METADATA_GROUP, metadata.CODEC)
        self._copying: dict[int, trio.CancelScope] = {}
        self._percent: dict[int, int] = {}
        messenger.serve(FIND_SURVIVOR, self._describe)
        messenger.serve(COPIED_PERCENT, self._report_progress)

    # Answering operators

    async def _describe(self, group: int) -> list[Survivor]:
        log, replica = self._store.logs.get(group), self._raft.replicas.get(group)
        if not (log and log.last_index and (replica or self._registry().is_origin(group))):
            return []
        try:
            state = await self._replay(log)
        except (StorageError, MachineError) as error:
            self._log.warning("a surviving replica cannot be read", group=group, cause=str(error))
            return []
        survivor = Survivor(
            self._raft.node,
            self._raft.own.total,
            log.last_term,
            state.index,
            state.time_ms,
            state.machine.figures(),
            log.size_bytes,
            self._store.free_bytes(),
        )
        if replica:
            survivor.voters = replica.core.config.voters
            survivor.incarnation = 0 if replica.core.is_suspended else log.incarnation
            survivor.is_leader = replica.leadership is not None
        return [survivor]

    async def _report_progress(self, group: int) -> list[int]:
        record, own = self._registry().groups.get(group), self._raft.own
        if record and record.origin and record.is_held_by(own.node) and own.holds(group):
            return [self._percent.get(group, 0)]
        return []

    async def _replay(self, log: ReplicaLog) -> ReplicatedState:
        kind = msgpack.decode(log.label, type=ReplicaLabel).kind
        return await replay(log, self._machine_types[kind])

    # Copying

    def start_copy(self, record: GroupRecord) -> None:
        """Make the group's first replica from its origin, unless that is under way."""
        if record.id not in self._copying:
            scope = self._copying[record.id] = trio.CancelScope()
            self._nursery.start_soon(self._copy_and_report, record.id, record.origin, scope)

    def cancel_copy(self, group: int) -> None:
        if scope := self._copying.get(group):
            scope.cancel()

    async def _copy_and_report(self, group: int, origin: int, scope: trio.CancelScope) -> None:
        with scope:
            try:
                await self._copy_when_room(group, origin)
                self._metadata.submit(metadata.FinishForcing(group, self._alarms.working_nodes()))
            except SyncError:
                pass  # The node is about to stop, and copies again after its restart.
            except (StorageError, MachineError) as error:
                self._log.warning("a forced copy has failed", group=group, cause=str(error))
                cause = f"the copy on {self._raft.node} failed ({error}); try to force it again"
                self._metadata.submit(metadata.MarkGroupLost(group, cause))
        del self._copying[group]
        self._percent.pop(group, None)

    async def _copy_when_room(self, group: int, origin: int) -> None:
        # A copy that was complete before a restart may have confirmed messages since.
        while not ((log := self._store.logs.get(group)) and log.snapshot_index):
            try:
                await self._copy(group, origin)
            except (ShortageError, OSError) as error:
                self._log.warning("a forced copy is waiting", group=group, cause=str(error))
                await trio.sleep(RETRY_S)
        await self._store.flush()

    async def _copy(self, group: int, origin: int) -> None:
        await trio.lowlevel.checkpoint_if_cancelled()
        self._raft.stop(origin)
        self._raft.stop(group)  # A restart has started what an interrupted copy left.
        if (source := self._store.logs.get(origin)) is None or not source.last_index:
            raise StorageError("the worker that makes it does not have the old replica")
        state, incarnation = await self._replay(source), new_id(self._random)
        await trio.lowlevel.checkpoint_if_cancelled()
        config = Configuration({self._raft.node: incarnation})
        kind = msgpack.decode(source.label, type=ReplicaLabel).kind
        if prepare := self._machine_types[kind].prepare_forced:
            prepare(state.machine)
        snapshot = _first_snapshot(state, source.last_term, config)
        label = msgpack.encode(ReplicaLabel(kind, Configuration()))
        log = self._store.create(group, incarnation, label)
        log.save_vote(snapshot.term, NOBODY)
        await self._install(source, log, snapshot)
        self._log.warning(
            "continuing a group from this replica; what it lacks is lost",
            group=group,
            former_group=origin,
            last_index=snapshot.index,
        )

    async def _install(self, source: ReplicaLog, log: ReplicaLog, snapshot: Snapshot) -> None:
        install, copied_bytes, total_bytes = log.begin_install(0), 0, max(1, source.size_bytes)
        try:
            async for index in paced(snapshot.live):
                [entry] = source.entries(index, 0)  # Unlike `entry`, this spares the cache.
                await install.add([entry])
                copied_bytes += len(entry.data)
                self._percent[log.group] = min(99, 100 * copied_bytes // total_bytes)
            await install.prepare()
            await trio.lowlevel.checkpoint_if_cancelled()
            install.commit(snapshot)
        finally:
            install.abort()


def _first_snapshot(state: ReplicatedState, term: int, config: Configuration) -> Snapshot:
    """Requeue all deliveries and drop all sessions, since clients start afresh in a new group."""
    with as_machine_error("take a snapshot"):
        for node in list(state.machine.dependents()):
            state.machine.abandon(state, node)
        state.sessions.clear()
        return state.snapshot(term, config)
