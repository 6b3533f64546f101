"""The logs of all of a node's replicas, which share one write-ahead log (WAL)."""

import itertools
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from pathlib import Path

import trio
from structlog.typing import FilteringBoundLogger

from storage import files
from storage.cache import EntryCache, LogFileReader
from storage.context import StoreContext
from storage.disk import Disk
from storage.errors import DamageError, StorageError, SyncError
from storage.limits import StorageLimits
from storage.log import ReplicaLog
from storage.maintenance import StoreMaintenance
from storage.records import ReplicaCreated, ReplicaDeleted
from storage.recovery import StoreRecovery, create_store
from storage.remover import ObsoleteFileRemover
from storage.reserve import ReservedSpace
from storage.segments import SegmentFiles
from storage.state import ReplicaState, files_of
from storage.wal import DeferWrite, Wal
from storage.wal_file import WalBatch
from storage.wal_format import split_position

DAMAGED = "damaged"  # Beside the store's own directory.


class Store:
    """Creates and deletes a node's replica logs, and runs their WAL and checkpoints.

    The constructor recovers from disk. If the WAL or the manifest is damaged, it raises
    `DamageError` and changes nothing.
    """

    def __init__(
        self,
        disk: Disk,
        directory: Path,
        log: FilteringBoundLogger,
        limits: StorageLimits,
        cache: EntryCache,
        reserve: ReservedSpace,
        already_read: StoreRecovery | None = None,
    ) -> None:
        # Called after each sync, with the logs that had a write in that batch.
        self.on_synced: Callable[[Iterable[ReplicaLog]], None] = lambda logs: None
        # Called when a `save_snapshot` on these logs, made during the call, would save disk space.
        self.on_snapshots_wanted: Callable[[Iterable[ReplicaLog]], None] = lambda logs: None
        # Called once per replica, when recovery or a checkpoint finds one of its files damaged.
        self.on_damage: Callable[[ReplicaLog, DamageError], None] = lambda log, error: None

        recovery = _recover(disk, directory, already_read, log)
        self._context = self._assemble(
            SegmentFiles(disk, directory), recovery, log, limits, cache, reserve
        )
        self._wal = self._context.wal
        reserve.claims[directory] = self._context.claimed_bytes
        self.first_ticket = recovery.end.last_sequence  # The last that was found on disk.
        self.sync_latencies = self._wal.sync_latencies
        self.logs = {
            group: ReplicaLog(state, self._context) for group, state in recovery.states.items()
        }
        self._maintenance = StoreMaintenance(
            self._context,
            self.logs,
            recovery,
            lambda logs: self.on_snapshots_wanted(logs),
            lambda log, error: self.on_damage(log, error),
        )
        self._running = trio.Lock()
        self._run_scope = trio.CancelScope()

    @property
    def pending_bytes(self) -> int:
        """Bytes queued but not synced. They grow when the disk or the checkpoints are slow."""
        return self._wal.pending_bytes

    @property
    def is_full(self) -> bool:
        """Whether writes are waiting for space."""
        return self._wal.is_full

    @property
    def is_short_of_space(self) -> bool:
        """Whether new messages would take the space that acks and checkpoints need."""
        return self._wal.is_full or self._context.reserve.is_short

    @property
    def last_written_ticket(self) -> int:
        """The ticket of the last synced batch with records, or 0 if this boot has none."""
        return self._wal.last_written_ticket

    @property
    def awaited_ticket(self) -> int | None:
        """The ticket of the oldest unsynced batch. None if there is none, or it waits for room."""
        wal = self._wal
        is_owing = wal.synced_ticket < wal.last_ticket and not wal.waits_for_room
        return wal.synced_ticket + 1 if is_owing else None

    def free_bytes(self) -> int:
        """Free space, not counting the reserve for acks and votes."""
        return max(0, self._context.reserve.spare_bytes())

    def defer_writes_with(self, defer: DeferWrite) -> None:
        """Let the caller's own task do a small write, if `defer` promises to call the job soon."""
        self._wal.defer = defer

    def link_segments_when(self, is_allowed: Callable[[], bool]) -> None:
        """While `is_allowed`, WAL files may become segments, which format version 1 lacks."""
        self._maintenance.may_link = is_allowed

    def create(self, group: int, incarnation: int, label: bytes) -> ReplicaLog:
        """Start an empty replica, which atomically replaces any earlier one of the group.

        A group's first replica has nothing to lose yet, so it is synced with the next write.
        """
        record = ReplicaCreated(incarnation, label)
        self._context.changed[group] = None
        if earlier := self.logs.get(group):
            self._wal.add_record(group, record)
            earlier.close()
        else:
            self._wal.add_deferred_record(group, record)
        log = self.logs[group] = ReplicaLog(ReplicaState(group, incarnation, label), self._context)
        return log

    def delete(self, group: int) -> None:
        if log := self.logs.pop(group, None):
            self._wal.add_record(group, ReplicaDeleted())
            log.close()

    def relabel(self, group: int, label: bytes) -> None:
        """Change a label.

        It is synced with the next write, or once the WAL has been idle briefly.
        """
        self.logs[group].relabel(label)

    def set_aside(self, group: int) -> Path:
        """Keep a replica's files under `damaged/`, so that they outlive its replacement."""
        state, segment_files = self.logs[group].state, self._context.files
        disk, directory = segment_files.disk, segment_files.directory
        wal_numbers = sorted({split_position(position)[0] for position in state.positions})
        paths = [directory / files.MANIFEST, *map(segment_files.path, files_of(state))]
        paths += [files.numbered(directory, number, files.WAL) for number in wal_numbers]
        with files.as_storage_error(f"keep the damaged files of group {group}"):
            target = files.next_numbered_directory(disk, directory.parent / DAMAGED)
            files.make_directories(disk, target)
            try:
                for path in paths:
                    with suppress(FileNotFoundError):  # The damage may be that the file is missing.
                        disk.link(path, target / path.name)
                files.sync_directory(disk, target)
            except OSError:
                disk.remove(target)  # Or each new attempt would leave another.
                raise
        return target

    async def run(self) -> None:
        """Write and maintain until `close`. Call it once. Raises `SyncError` if the disk fails.

        Cancellation loses nothing: `close` still writes what is queued.
        """
        context = self._context
        tasks = (
            self._wal.run,
            self._wal.write_idle_batches,
            context.remover.run,
            self._maintenance.run,
        )
        async with self._running:
            with self._run_scope:  # Already cancelled, if `close` came first.
                async with trio.open_nursery() as nursery:
                    for task in tasks:
                        nursery.start_soon(self._until_failure, task, nursery.cancel_scope)
                if self._wal.failure and not self._run_scope.cancel_called:
                    raise self._wal.failure

    async def flush(self) -> None:
        """Return once all that is queued now is synced."""
        await trio.lowlevel.checkpoint_if_cancelled()
        await self._wal.flush()

    async def checkpoint(self) -> bool:
        """Empty the WAL now, rather than when it is due. Returns False if there is no room."""
        try:
            return await self._maintenance.checkpoint()
        except StorageError as error:
            self._wal.fail(error)
            raise

    async def close(self) -> None:
        """End `run`, write what is queued unless the disk is full, and mark a clean stop."""
        self._run_scope.cancel()
        with trio.CancelScope(shield=True):
            await self._running.acquire()
        try:
            await self._wal.close()
        finally:
            self._context.reader.close()
            self._context.worker.close()
            self._running.release()

    def _assemble(
        self,
        segment_files: SegmentFiles,
        recovery: StoreRecovery,
        log: FilteringBoundLogger,
        limits: StorageLimits,
        cache: EntryCache,
        reserve: ReservedSpace,
    ) -> StoreContext:
        disk, directory = segment_files.disk, segment_files.directory
        worker, reader = disk.worker(), LogFileReader(segment_files, limits)
        with_segments = {group: None for group, each in recovery.states.items() if each.segments}
        return StoreContext(
            limits=limits,
            log=log,
            files=segment_files,
            file_numbers=itertools.count(recovery.next_file_number),
            worker=worker,
            wal=Wal(disk, directory, recovery.end, reserve, limits, log, self._note_synced),
            cache=cache,
            reader=reader,
            remover=ObsoleteFileRemover(disk, worker, reader, recovery.end.last_sequence),
            reserve=reserve,
            changed=recovery.replayed | with_segments,
            review=self._review,
        )

    async def _until_failure(
        self, task: Callable[[], Awaitable[None]], others: trio.CancelScope
    ) -> None:
        """Keep the first failure for `run` to raise bare, rather than in an exception group."""
        try:
            await task()
        except StorageError as error:
            self._wal.fail(error)
        except OSError as error:
            self._wal.fail(SyncError(self._context.files.directory, error))
        others.cancel()

    def _note_synced(self, batch: WalBatch) -> None:
        logs = [self.logs[group] for group in batch.groups if group in self.logs]
        for log in logs:
            log.note_synced(batch.sequence)
        self._context.remover.note_synced(batch.sequence)
        self._maintenance.note_activity(batch.groups)
        if logs:
            self.on_synced(logs)

    def _review(self, group: int) -> None:
        self._context.changed[group] = None
        self._maintenance.note_activity({group: None})


def _recover(
    disk: Disk, directory: Path, already_read: StoreRecovery | None, log: FilteringBoundLogger
) -> StoreRecovery:
    if not disk.exists(directory):
        create_store(disk, directory)
    files.sync_directory(disk, directory.parent)
    recovery = already_read or StoreRecovery(disk, directory)
    if recovery.torn_bytes:
        log.warning(
            "dropped the torn end of the WAL",
            path=str(recovery.newest_wal),
            offset=recovery.end.offset,
            size_bytes=recovery.torn_bytes,
        )
    recovery.repair()
    return recovery
