"""When to checkpoint, and the order of steps that makes a checkpoint safe to interrupt."""

from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import trio

from storage import files
from storage.checkpoint import ReplicaCheckpoint
from storage.compaction import SegmentUsage
from storage.context import StoreContext
from storage.errors import DamageError, ShortageError, SyncError
from storage.log import ReplicaLog
from storage.records import Manifest
from storage.recovery import StoreRecovery, encode_manifest

# Entries are applied some time after they are written, so a quiet log is looked at a few times.
_REVIEWS_PER_CHANGE = 3
_FREE_WAL_FILES_FOR_REUSE = 4


class StoreMaintenance:
    """Runs a store's checkpoints, which move entries from the WAL into segments.

    It also rewrites sparse segments, restores the disk reserve and reports damaged replicas.
    """

    def __init__(
        self,
        context: StoreContext,
        logs: dict[int, ReplicaLog],
        recovery: StoreRecovery,
        want_snapshots: Callable[[list[ReplicaLog]], None],
        report_damage: Callable[[ReplicaLog, DamageError], None],
    ) -> None:
        self._context = context
        self._logs = logs
        self._want_snapshots = want_snapshots
        self._report_damage = report_damage
        self._first_wal = recovery.manifest.first_wal
        self._stored = {record.group: record for record in recovery.manifest.replicas}
        self._found_at_start = [(logs[group], error) for group, error in recovery.damage.items()]
        self._damaged: dict[int, ReplicaLog] = {}  # Reported, and no longer compacted.
        self._usages: dict[int, dict[int, SegmentUsage]] = {}
        self._recent = deque([dict(context.changed)], maxlen=_REVIEWS_PER_CHANGE)
        self._lacks_room = False
        self._reuses_wal = False
        self._written_bytes = 0  # What the WAL had written before this round.
        self._checkpoint_lock = trio.Lock()
        self._asleep = trio.lowlevel.ParkingLot()
        self._between_rounds = trio.lowlevel.ParkingLot()

    def note_activity(self, groups: dict[int, None]) -> None:
        self._recent[-1].update(groups)
        if self._asleep and groups:
            self._asleep.unpark()
        if self._is_urgent():
            self._between_rounds.unpark()

    async def run(self) -> None:
        """Maintain the store. Cancellation may leave unused files, which the next start removes."""
        while self._found_at_start:
            self._note_damage(*self._found_at_start.pop())
        while True:
            if not (any(self._recent) or self._lacks_room or self._context.reserve.is_missing):
                await self._asleep.park()
            if not self._is_urgent():
                with trio.move_on_after(self._context.limits.maintenance_period_s):
                    await self._between_rounds.park()
            await self._do_round()

    async def checkpoint(self) -> bool:
        """Returns False if there is no room for one now."""
        async with self._checkpoint_lock:
            self._ask_for_snapshots(self._context.changed)
            with self._context.remover.holding():
                is_done = await self._try_checkpoint()
        if not is_done and not self._lacks_room:
            self._context.log.warning("a checkpoint is waiting for disk space")
        self._lacks_room = not is_done
        return is_done

    def _is_urgent(self) -> bool:
        return self._context.wal.should_roll and not self._lacks_room

    async def _do_round(self) -> None:
        recent = {group: None for groups in self._recent for group in groups}
        self._recent.append({})
        self._decide_on_reuse()
        if self._context.wal.should_roll or self._lacks_room or await self._would_reclaim(recent):
            await self.checkpoint()
        if self._context.reserve.is_missing and not (self._lacks_room or self._context.wal.is_full):
            self._context.reserve.restore()

    def _decide_on_reuse(self) -> None:
        """Old WAL files are kept for overwriting only while there is much traffic and room."""
        context, wal = self._context, self._context.wal
        is_busy = wal.written_bytes - self._written_bytes >= context.limits.reclaim_bytes
        self._written_bytes = wal.written_bytes
        room_bytes = _FREE_WAL_FILES_FOR_REUSE * context.limits.wal_file_bytes
        self._reuses_wal = is_busy and not self._lacks_room and context.free_bytes() >= room_bytes
        if not self._reuses_wal:
            if wal.spare:
                context.remover.remove_soon([wal.spare])
                wal.spare = None
            wal.drop_leftovers()

    async def _would_reclaim(self, recent: dict[int, None]) -> bool:
        context = self._context
        wal_matters = context.wal.size_bytes >= context.limits.reclaim_bytes
        if not (wal_matters or any(log.state.segments for log in self._logs.values())):
            return False
        groups = {log.group: None for log in self._logs_of(recent) if log.state.segments}
        self._ask_for_snapshots(groups | context.changed if wal_matters else groups)
        async with self._checkpoint_lock:
            with context.remover.holding():
                parts = self._capture()
                drain_bytes = sum(part.drain_bytes for part in parts)
                freed_bytes = context.wal.size_bytes - drain_bytes
                await self._plan(parts, drain_bytes)
        freed_bytes += sum(rewrite.freed_bytes for part in parts for rewrite in part.rewrites)
        return freed_bytes >= context.limits.reclaim_bytes

    def _logs_of(self, groups: dict[int, None]) -> list[ReplicaLog]:
        return [self._logs[group] for group in groups if group in self._logs]

    def _ask_for_snapshots(self, groups: dict[int, None]) -> None:
        if logs := self._logs_of(groups):
            self._want_snapshots(logs)

    def _capture(self) -> list[ReplicaCheckpoint]:
        return [
            ReplicaCheckpoint(log, self._context, self._usages.get(log.group, {}))
            for log in self._logs_of(self._context.changed)
        ]

    async def _plan(self, parts: list[ReplicaCheckpoint], drain_bytes: int) -> list[int]:
        """Choose the rewrites that fit. Returns the groups whose other rewrites must wait."""
        parts = [
            part
            for part in parts
            if part.captured.segments and self._damaged.get(part.log.group) is not part.log
        ]
        if not parts:
            return []
        await self._context.worker.run(partial(_find_rewrites, parts))
        budget = (self._context.free_bytes() - drain_bytes) // 2
        budget = min(budget, self._context.limits.compaction_bytes)
        unfinished = []
        for part in parts:
            self._usages[part.log.group] = part.usages
            wanted, part.rewrites = part.rewrites, []
            for rewrite in wanted:
                if rewrite.frame_bytes <= budget:
                    budget -= rewrite.frame_bytes
                    part.rewrites.append(rewrite)
            if len(part.rewrites) < len(wanted):
                unfinished.append(part.log.group)
            self._note_damage(part.log, part.damage)
        return unfinished

    async def _try_checkpoint(self) -> bool:
        context = self._context
        parts = self._capture()
        drain_bytes = sum(part.drain_bytes for part in parts)
        if context.wal.is_full or not self._make_room(drain_bytes):
            return False
        # Nothing has awaited since the capture, so it is the state at the end of this file.
        context.wal.roll()
        first_wal, groups = context.wal.number, list(self._logs)
        changed = context.changed.copy()
        context.changed.clear()
        try:
            await context.wal.flush()
            context.wal.throttle(True)
            unfinished = await self._plan(parts, drain_bytes)
            if not await self._write(parts, first_wal, groups):
                return False
            changed.clear()
        finally:
            context.wal.throttle(False)
            context.changed.update(changed)
        self._finish(parts, first_wal)
        for group in unfinished:
            context.review(group)
        return True

    def _make_room(self, size_bytes: int) -> bool:
        lacking = size_bytes - self._context.free_bytes()
        reserve = self._context.reserve
        return lacking <= 0 or (lacking <= reserve.size_bytes and reserve.release())

    async def _write(
        self, parts: list[ReplicaCheckpoint], first_wal: int, groups: list[int]
    ) -> bool:
        """Write the files and then the manifest. If space runs out, clean up and return False."""
        context = self._context
        try:
            await self._write_files(parts)
            fresh = {part.log.group: part.stored for part in parts}
            stored = {group: fresh.get(group) or self._stored[group] for group in groups}
            manifest = Manifest(first_wal, next(context.file_numbers), list(stored.values()))
            await context.worker.run(partial(self._replace_manifest, manifest))
        except (OSError, ShortageError) as error:
            if isinstance(error, OSError) and not files.is_shortage(error):
                raise
            written = [file for part in parts for file in part.written]
            context.remover.remove_soon(map(context.files.path, written))
            context.reserve.release()
            return False
        self._stored = stored
        return True

    async def _write_files(self, parts: list[ReplicaCheckpoint]) -> None:
        for part in parts:
            if part.rewrites or part.drain_bytes:
                await self._context.worker.run(part.write)

    def _replace_manifest(self, manifest: Manifest) -> None:
        disk, directory = self._context.files.disk, self._context.files.directory
        # The new files must be durable before the manifest names them.
        files.sync_directory(disk, directory)
        files.rename_into_place(disk, directory / files.MANIFEST, encode_manifest(manifest))
        try:
            disk.sync_directory(directory)
        except OSError as error:  # Either manifest may survive, so this cannot be undone.
            raise SyncError(directory, error) from error

    def _finish(self, parts: list[ReplicaCheckpoint], first_wal: int) -> None:
        context = self._context
        for part in parts:
            part.log.adopt(part.captured, part.stored)
            context.remover.remove_soon(map(context.files.path, part.rewritten))
        drained = [
            files.numbered(context.files.directory, number, files.WAL)
            for number in range(self._first_wal, first_wal)
        ]
        if drained and self._reuses_wal:
            context.wal.spare = drained.pop()
            context.reader.forget(context.wal.spare)
        context.remover.remove_soon(drained)
        self._first_wal, context.wal.older_bytes = first_wal, 0
        self._usages = {group: each for group, each in self._usages.items() if group in self._logs}
        self._damaged = {group: log for group, log in self._damaged.items() if not log.is_closed}
        for part in parts:
            self._note_damage(part.log, part.damage)

    def _note_damage(self, log: ReplicaLog, error: DamageError | None) -> None:
        if error and not log.is_closed and self._damaged.get(log.group) is not log:
            self._damaged[log.group] = log
            self._context.log.error("a replica is damaged", group=log.group, cause=str(error))
            self._report_damage(log, error)


def _find_rewrites(parts: list[ReplicaCheckpoint]) -> None:
    for part in parts:
        with suppress(ShortageError):  # Compaction can wait for a file descriptor.
            part.find_rewrites()
