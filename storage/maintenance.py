"""When to checkpoint, and the order of steps that makes a checkpoint safe to interrupt."""

from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

import trio

from storage import files, formats, records
from storage.checkpoint import ReplicaCheckpoint, planning_jobs
from storage.compaction import SegmentUsage
from storage.context import StoreContext
from storage.errors import DamageError, ShortageError, SyncError
from storage.log import ReplicaLog
from storage.records import Manifest, ReplicaRecord, SnapshotFile
from storage.recovery import StoreRecovery
from storage.slices import for_each

# Entries are applied some time after they are written, so a quiet log is looked at a few times.
_REVIEWS_PER_CHANGE = 3
_FREE_WAL_FILES_FOR_REUSE = 4
_BLOCKS_WORTH_A_SEGMENT = 16

Parts = dict[ReplicaLog, ReplicaCheckpoint]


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
        self.may_link: Callable[[], bool] = lambda: False  # Whether segments may be linked.
        self._first_wal = recovery.manifest.first_wal
        self._stored = {record.group: record for record in recovery.manifest.replicas}
        self._found_at_start = [(logs[group], error) for group, error in recovery.damage.items()]
        self._damaged: dict[int, ReplicaLog] = {}  # Reported, and no longer compacted.
        self._usages: dict[int, dict[int, SegmentUsage]] = {}
        self._recent = deque([dict(context.changed)], maxlen=_REVIEWS_PER_CHANGE)
        self._lacks_room = False
        self._has_reported_lack_of_room = False
        self._reuses_wal = False
        self._written_bytes = 0  # What the WAL had written before this round.
        self._attempted_at_bytes = 0  # What it had written before the latest checkpoint.
        self._rounds_with_large_wal = 0
        self._checkpoint_lock = trio.Lock()
        self._asleep = trio.lowlevel.ParkingLot()
        self._between_rounds = trio.lowlevel.ParkingLot()
        self._size_reserve(recovery.manifest_bytes, recovery.manifest.replicas)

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
            if not (any(self._recent) or self._lacks_room or self._context.reserve.needs_restoring):
                await self._asleep.park()
            if not self._is_urgent():
                with trio.move_on_after(self._context.limits.maintenance_period_s):
                    await self._between_rounds.park()
            await self._do_round()

    async def checkpoint(self) -> bool:
        """Returns False if there is no room for one now."""
        async with self._checkpoint_lock:
            self._attempted_at_bytes = self._context.wal.written_bytes
            await self._ask_for_snapshots(self._context.changed)
            with self._context.remover.holding():
                is_done = await self._try_checkpoint()
        if not is_done and not self._lacks_room:
            self._context.log.warning("a checkpoint is waiting for disk space")
        self._lacks_room = not is_done
        return is_done

    def _is_urgent(self) -> bool:
        """Whether a checkpoint is due now.

        That is so when the WAL file is full, or when acks are using up the reserve, which only a
        checkpoint can restore.
        """
        wal, reserve = self._context.wal, self._context.reserve
        if (
            reserve.is_released
            and wal.written_bytes - self._attempted_at_bytes > reserve.step_bytes
        ):
            return True
        return wal.should_roll and not self._lacks_room

    async def _do_round(self) -> None:
        recent = {group: None for groups in self._recent for group in groups}
        self._recent.append({})
        self._report_lack_of_room()
        self._decide_on_reuse()
        if self._is_urgent() or self._lacks_room or await self._is_worthwhile(recent):
            await self.checkpoint()
        if not (self._lacks_room or self._context.wal.is_full):
            self._context.reserve.restore()

    def _report_lack_of_room(self) -> None:
        """Log that messages found no room on the disk.

        A nack carries no reason, and a large message may be refused before any alarm is raised.
        """
        reserve = self._context.reserve
        if reserve.has_lacked_room and not self._has_reported_lack_of_room:
            room_bytes = max(0, reserve.room_bytes())
            self._context.log.warning("the disk lacks room for new messages", room_bytes=room_bytes)
        self._has_reported_lack_of_room, reserve.has_lacked_room = reserve.has_lacked_room, False

    async def _is_worthwhile(self, recent: dict[int, None]) -> bool:
        context = self._context
        if context.reserve.is_short:  # Emptying the WAL makes room even if all of it is needed.
            least_bytes = min(context.reserve.step_bytes // 2, context.limits.reclaim_bytes)
            if context.wal.size_bytes >= least_bytes:
                return True
            return await self._would_reclaim(recent, least_bytes)
        if self._has_outgrown_reserve():
            return True
        return await self._would_reclaim(recent, context.limits.reclaim_bytes)

    def _has_outgrown_reserve(self) -> bool:
        """Whether the WAL has for a while been too large to copy, should the disk fill.

        While writes go on, a large WAL is tolerated if a checkpoint would write many tiny segments.
        """
        context, limits = self._context, self._context.limits
        is_large = context.wal.size_bytes >= limits.reclaim_bytes
        self._rounds_with_large_wal = self._rounds_with_large_wal + 1 if is_large else 0
        if not any(self._recent):
            return is_large
        worthwhile_bytes = len(context.changed) * _BLOCKS_WORTH_A_SEGMENT * limits.block_bytes
        is_old = self._rounds_with_large_wal >= _REVIEWS_PER_CHANGE
        return is_old and context.wal.size_bytes >= worthwhile_bytes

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

    def _decide_on_splitting(self, parts: Parts, wal_bytes: int) -> None:
        """While one group fills the WAL with entries that stay, make its files fit to be linked."""
        limits = self._context.limits
        most_bytes = max([part.drain_bytes for part in parts.values()], default=0)
        self._context.wal.splits_files = (
            self.may_link()
            and wal_bytes >= limits.wal_file_bytes
            and most_bytes >= wal_bytes * (1 - 2 * limits.link_waste_fraction)
        )

    async def _would_reclaim(self, recent: dict[int, None], least_bytes: int) -> bool:
        context = self._context
        wal_matters = context.wal.size_bytes >= least_bytes
        if not (wal_matters or any(log.state.segments for log in self._logs.values())):
            return False
        groups = {log.group: None for log in self._logs_of(recent) if log.state.segments}
        await self._ask_for_snapshots(groups | context.changed if wal_matters else groups)
        async with self._checkpoint_lock:
            with context.remover.holding():
                wal_bytes = context.wal.size_bytes
                parts = await self._capture(context.changed)
                await self._plan(parts)
        freed_bytes = sum(each.freed_bytes for part in parts.values() for each in part.rewrites)
        return freed_bytes + wal_bytes - _drain_bytes(parts) >= least_bytes

    def _logs_of(self, groups: dict[int, None]) -> list[ReplicaLog]:
        return [self._logs[group] for group in groups if group in self._logs]

    async def _ask_for_snapshots(self, groups: dict[int, None]) -> None:
        def ask(log: ReplicaLog) -> None:
            if not log.is_closed:
                self._want_snapshots([log])

        await for_each(self._logs_of(groups), ask)

    async def _capture(self, groups: dict[int, None]) -> Parts:
        """Capture the logs as they are now, over several turns.

        A log that is about to change is captured at once, before the change.
        """
        parts: Parts = {}

        def capture(log: ReplicaLog) -> None:
            if log.before_change:
                log.before_change = None
                parts[log] = ReplicaCheckpoint(log, self._context, self._usages.get(log.group, {}))

        logs = self._logs_of(groups)
        for log in logs:
            log.before_change = capture
        await for_each(logs, capture)
        return parts

    async def _plan(self, parts: Parts) -> list[int]:
        """Choose the rewrites that fit. Returns the groups whose other rewrites must wait."""
        context = self._context
        budget = (context.reserve.usable_bytes() - _drain_bytes(parts)) // 2
        budget = min(budget, context.limits.compaction_bytes)
        unfinished = []
        with_segments = [
            part
            for log, part in parts.items()
            if part.captured.segments and self._damaged.get(log.group) is not log
        ]
        for job in planning_jobs(with_segments):
            await context.worker.run(job)
        for part in with_segments:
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
        if not await self._may_fit() or context.wal.is_full:
            return False
        context.wal.roll()
        first_wal, groups = context.wal.number, list(self._logs)
        drained_bytes = context.wal.older_bytes
        changed = context.changed.copy()
        context.changed.clear()
        try:
            # Nothing has awaited since the roll, so this is the state at the end of the old file.
            parts = await self._capture(changed)
            self._decide_on_splitting(parts, drained_bytes)
            await context.wal.flush()
            context.wal.throttle(True)
            unfinished = await self._plan(parts)
            if not await self._write(parts, first_wal, groups):
                return False
            changed.clear()
        finally:
            context.wal.throttle(False)
            context.changed.update(changed)
        await self._finish(parts, first_wal)
        for group in unfinished:
            context.review(group)
        return True

    async def _may_fit(self) -> bool:
        """Whether the needed entries of the WAL can be copied, if need be into the reserve."""
        context = self._context
        if context.reserve.usable_bytes() >= context.claimed_bytes():
            return True
        drain_bytes = _drain_bytes(await self._capture(context.changed))
        return context.reserve.usable_bytes() >= drain_bytes

    async def _write(self, parts: Parts, first_wal: int, groups: list[int]) -> bool:
        """Write the files and then the manifest. If space runs out, clean up and return False."""
        context = self._context
        rewrite_bytes = sum(each.frame_bytes for part in parts.values() for each in part.rewrites)
        context.reserve.make_free(_drain_bytes(parts) + rewrite_bytes + self._manifest_bytes)
        sealed = context.wal.sealed_sizes if self.may_link() else {}
        linkable = {number: size for number, size in sealed.items() if number < first_wal}
        try:
            for part in parts.values():
                if part.rewrites or part.drain_bytes:
                    for job in part.writing_jobs(linkable):
                        await context.worker.run(job)
            fresh = {log.group: part.stored for log, part in parts.items()}
            stored = {group: fresh.get(group) or self._stored[group] for group in groups}
            manifest = Manifest(first_wal, next(context.file_numbers), list(stored.values()))
            size_bytes = await context.worker.run(partial(self._replace_manifest, manifest))
        except (OSError, ShortageError) as error:
            if isinstance(error, OSError) and not files.is_shortage(error):
                raise
            written = [file for part in parts.values() for file in part.written]
            context.remover.remove_soon(map(context.files.path, written))
            context.reserve.release()
            return False
        self._stored = stored
        self._size_reserve(size_bytes, manifest.replicas)
        return True

    def _replace_manifest(self, manifest: Manifest) -> int:
        """Returns its size."""
        disk, directory = self._context.files.disk, self._context.files.directory
        payload = records.encode(manifest)
        envelope = formats.envelope(formats.MANIFEST_MAGIC, payload, manifest.format_version)
        # The new files must be durable before the manifest names them.
        files.sync_directory(disk, directory)
        files.rename_into_place(disk, directory / files.MANIFEST, envelope, payload)
        try:
            disk.sync_directory(directory)
        except OSError as error:  # Either manifest may survive, so this cannot be undone.
            raise SyncError(directory, error) from error
        return len(envelope) + len(payload)

    def _size_reserve(self, manifest_bytes: int, replicas: Iterable[ReplicaRecord]) -> None:
        """Size the reserve for what must be written in order to free space.

        That is a new manifest, the small snapshots that go into it, and one large snapshot.
        """
        self._manifest_bytes = manifest_bytes
        sizes = [r.snapshot.size_bytes for r in replicas if isinstance(r.snapshot, SnapshotFile)]
        size_bytes = 2 * manifest_bytes + max(sizes, default=0)
        self._context.reserve.add_for(self._context.files.directory, size_bytes)

    async def _finish(self, parts: Parts, first_wal: int) -> None:
        context = self._context

        def adopt(log: ReplicaLog) -> None:
            part = parts.pop(log)
            log.adopt(part.captured, part.stored)
            if part.rewritten:
                context.remover.remove_soon(map(context.files.path, part.rewritten))
            self._note_damage(log, part.damage)

        await for_each(list(parts), adopt)
        drained = [
            files.numbered(context.files.directory, number, files.WAL)
            for number in range(self._first_wal, first_wal)
        ]
        if drained and self._reuses_wal and not context.wal.splits_files:
            context.wal.spare = drained.pop()
            context.reader.forget(context.wal.spare)
        context.remover.remove_soon(drained)
        context.wal.note_drained(first_wal)
        self._first_wal, self._rounds_with_large_wal = first_wal, 0
        self._usages = {group: each for group, each in self._usages.items() if group in self._logs}
        self._damaged = {group: log for group, log in self._damaged.items() if not log.is_closed}

    def _note_damage(self, log: ReplicaLog, error: DamageError | None) -> None:
        if error and not log.is_closed and self._damaged.get(log.group) is not log:
            self._damaged[log.group] = log
            self._context.log.error("a replica is damaged", group=log.group, cause=str(error))
            self._report_damage(log, error)


def _drain_bytes(parts: Parts) -> int:
    return sum([part.drain_bytes for part in parts.values()])
