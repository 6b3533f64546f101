"""The write-ahead log (WAL), which all groups of a node share.

One batch is written and synced at a time, and writes that arrive meanwhile form the next. A write's
*ticket* is the sequence number of its batch, and tells when the write is durable.
"""

from collections import deque
from collections.abc import Callable
from functools import partial
from pathlib import Path

import trio
from msgspec import Struct
from outcome import Outcome
from structlog.typing import FilteringBoundLogger

from storage import files, records, wal_format
from storage.disk import Disk
from storage.entry import Entry
from storage.errors import StorageError, SyncError
from storage.formats import FRAME_BYTES, FRAME_FIELDS, frame_prefix
from storage.latency import LatencyHistogram
from storage.limits import StorageLimits
from storage.reserve import ReservedSpace
from storage.wal_file import WalBatch, WalFile
from storage.wal_format import FIRST_BATCH_OFFSET, RECORD_HEADER, BatchKind

_BRIEF_BYTES = 256 << 10
# After this many small batches of one group in a row, waiting for more writes would gain nothing.
_LIGHT_BATCHES = 8
_LIGHT_BYTES = 8 << 10

# The WAL calls this with a job that writes the new batch, and with whether the load is light. The
# function returns True if it will run that job itself, once the current task has queued all of its
# writes.
DeferWrite = Callable[[Callable[[], None], bool], bool]


class WalEnd(Struct):
    """Where recovery left the WAL."""

    number: int
    offset: int
    last_sequence: int
    record_count: int = 0  # In the newest file.
    older_bytes: int = 0  # In the files before it.
    needs_idle_batch: bool = False


class Wal:
    """Queues the writes of all replicas, and syncs them to the write-ahead log in batches."""

    def __init__(
        self,
        disk: Disk,
        directory: Path,
        end: WalEnd,
        reserve: ReservedSpace,
        limits: StorageLimits,
        log: FilteringBoundLogger,
        on_synced: Callable[[WalBatch], None],
    ) -> None:
        self._disk = disk
        self._directory = directory
        self._reserve = reserve
        self._limits = limits
        self._log = log
        self._on_synced = on_synced
        path = files.numbered(directory, end.number, files.WAL)
        self.defer: DeferWrite = lambda write, is_light: False
        self._file = WalFile(disk, path, end.offset, limits.wal_padding_bytes)
        self._worker = disk.worker()

        self.number = end.number  # These three describe the end of all that is queued.
        self._offset = end.offset
        self._record_count = end.record_count
        self._split_bytes = 0  # In the files that were split off since the last roll.
        self.older_bytes = end.older_bytes
        self.last_ticket = self.synced_ticket = end.last_sequence
        self.last_written_ticket = 0  # The last synced batch with records, in this boot.
        self.written_bytes = 0
        self.spare: Path | None = None  # A file that nothing needs, for the next roll to reuse.
        self.sealed_sizes: dict[int, int] = {}  # By number, of the undrained files of this boot.
        self.splits_files = False  # If set, each file is sealed before it outgrows a segment.
        self.is_full = False
        self.sync_latencies = LatencyHistogram()
        self.failure: StorageError | None = None

        self._queue: deque[WalBatch] = deque()  # Unsynced, oldest first.
        self._open: WalBatch | None = None  # The last of the queue, while it takes records.
        self._deferred_records: dict[tuple[int, type], records.Record] = {}  # For the next batch.
        self._light_batches, self._last_groups = 0, dict[int, None]()
        self._is_writing = False
        self._is_throttled = False
        self._needs_idle_batch = end.needs_idle_batch
        self._awaiting_work = trio.lowlevel.ParkingLot()
        self._awaiting_progress = trio.lowlevel.ParkingLot()

    @property
    def pending_bytes(self) -> int:
        return sum(batch.size for batch in self._queue)

    @property
    def size_bytes(self) -> int:
        return self.older_bytes + self._offset

    @property
    def waits_for_room(self) -> bool:
        """False while it tries the write again, because a full disk can hang too."""
        return self.is_full and not self._is_writing

    @property
    def should_roll(self) -> bool:
        return (
            self._split_bytes + self._offset >= self._limits.wal_file_bytes
            or self._record_count >= self._limits.wal_file_records
        )

    def add_entry(self, group: int, entry: Entry) -> int:
        """Queue an entry under `last_ticket`, and return the position of its frame."""
        data = entry.data
        size = FRAME_BYTES + len(data)
        fields = FRAME_FIELDS.pack(entry.index, entry.term, entry.time_ms, entry.marked)
        header = RECORD_HEADER.pack(wal_format.ENTRY_RECORD, group, size)
        batch = self._add(group, (header, frame_prefix(group, fields, data), data), size)
        position = wal_format.position_of(self.number, self._offset - size)
        batch.entries[position] = entry
        return position

    def add_record(self, group: int, record: records.Record) -> None:
        payload = records.encode(record)
        header = RECORD_HEADER.pack(wal_format.CHANGE_RECORD, group, len(payload))
        self._add(group, (header, payload), len(payload))

    def add_deferred_record(self, group: int, record: records.Record) -> None:
        """Add a record to the next batch, without causing a sync.

        A later deferred record of the same group and type replaces it.
        """
        if self._open:
            self.add_record(group, record)
        else:
            self._deferred_records[group, type(record)] = record
            self._awaiting_progress.unpark_all()

    def unsynced_entry(self, position: int) -> Entry | None:
        for batch in self._queue:
            if position in batch.entries:
                return batch.entries[position]
        return None

    def roll(self) -> None:
        """Start a new file, unless this one is empty. That is done once `last_ticket` is synced."""
        if self._record_count:
            self._seal()
        self._record_count = self._split_bytes = 0

    def note_drained(self, first_kept: int) -> None:
        """A checkpoint has emptied the files before this one, which the last roll began."""
        sizes = self.sealed_sizes.items()
        self.sealed_sizes = {number: size for number, size in sizes if number >= first_kept}
        self.older_bytes = sum(self.sealed_sizes.values())

    def drop_leftovers(self) -> None:
        """With the next batch, truncate the old content at the end of a reused file."""
        if self._file.has_leftovers:
            (self._open or self._begin_batch()).drops_leftovers = True

    def throttle(self, is_throttled: bool) -> None:
        """While throttled, writes wait rather than let the file outgrow twice its usual size."""
        self._is_throttled = is_throttled
        self._awaiting_progress.unpark_all()

    def fail(self, error: StorageError) -> None:
        """Never write again, and raise `error` to all who wait."""
        self.failure = self.failure or error
        self._awaiting_work.unpark_all()
        self._awaiting_progress.unpark_all()

    async def run(self) -> None:
        """Write whatever is queued. Cancellation leaves the rest queued for `close`."""
        while True:
            if not self._queue and not self.failure:
                await self._awaiting_work.park()
            await self.flush()

    async def write_idle_batches(self) -> None:
        """Write an empty batch whenever the WAL falls idle.

        Recovery can then tell damage to the last real batch from a torn write.
        """
        while True:
            if not (self._needs_idle_batch or self._deferred_records):
                await self._awaiting_progress.park()
            ticket = self.last_ticket
            await trio.sleep(self._limits.idle_batch_after_s)
            is_idle = self.synced_ticket == self.last_ticket == ticket
            if is_idle and (self._needs_idle_batch or self._deferred_records):
                self._begin_batch()

    async def flush(self, *, wait_for_room: bool = True) -> None:
        """Return once all that is queued now is synced, writing it if nobody else is."""
        if self._deferred_records:
            self._begin_batch()
        ticket = self.last_ticket
        while self.synced_ticket < ticket and not self.failure:
            if self._is_writing or self._must_wait_for_checkpoint():
                await self._awaiting_progress.park()
            elif not await self._write_oldest():
                if not wait_for_room:
                    return
                await trio.sleep(self._limits.full_retry_s)
        if self.failure:
            raise self.failure

    async def close(self) -> None:
        try:
            if not self.failure:
                if self.spare:
                    self._disk.remove(self.spare)
                self._begin_batch().kind = BatchKind.STOP
                await self.flush(wait_for_room=False)
        finally:
            self.fail(StorageError(f"{self._directory} is closed"))
            with trio.CancelScope(shield=True):
                while self._is_writing:
                    await self._awaiting_progress.park()
            self._file.close()
            self._worker.close()

    def _seal(self) -> None:
        seal = self._open or self._begin_batch()
        seal.kind, seal.spare, self.spare = BatchKind.SEAL, self.spare, None
        self._open = None
        self.older_bytes += self._offset
        self.sealed_sizes[self.number] = self._offset
        self.number, self._offset = self.number + 1, FIRST_BATCH_OFFSET

    def _add(self, group: int, parts: tuple[bytes, ...], size: int) -> WalBatch:
        batch = self._open or self._begin_batch()
        batch.parts += parts
        batch.groups[group] = None
        size += RECORD_HEADER.size
        batch.size += size
        self._offset += size
        self._record_count += 1
        return batch

    def _begin_batch(self) -> WalBatch:
        self.last_ticket += 1
        batch = self._open = WalBatch(self.number, self._offset, self.last_ticket)
        self._offset += batch.size
        self._queue.append(batch)
        if self._deferred_records:
            deferred, self._deferred_records = self._deferred_records, {}
            for (group, _), record in deferred.items():
                self.add_record(group, record)
        is_light = self._light_batches >= _LIGHT_BATCHES
        if self._awaiting_work and not self.defer(self._write_at_once, is_light):
            self._awaiting_work.unpark()
        return batch

    def _write_at_once(self) -> None:
        """Write a lone, small batch without waking `run`, which would cost turns of the loop."""
        is_idle = self._awaiting_work and not (self._is_writing or self._is_throttled)
        is_lone = len(self._queue) == 1 and self._queue[0].size <= _LIGHT_BYTES
        if is_idle and is_lone and not (self.failure or self.is_full):
            batch, self._is_writing = self._queue[0], True
            on_done = partial(self._on_written, batch, trio.current_time())
            if self._worker.try_start(self._prepare(batch), on_done):
                return
            self._is_writing = False
        if self._queue:
            self._awaiting_work.unpark()

    def _on_written(self, batch: WalBatch, started: float, result: Outcome[None]) -> None:
        self._is_writing = False
        try:
            result.unwrap()
        except SyncError as error:
            self.fail(error)
        except OSError as error:
            if not files.is_shortage(error):  # For that, `run` makes room and tries again.
                self._recover_from(error, batch)
        else:
            self._finish(batch, started)
        if self._awaiting_progress:
            self._awaiting_progress.unpark_all()
        if self._queue:
            self._awaiting_work.unpark()

    def _prepare(self, batch: WalBatch) -> Callable[[], None]:
        """Close the batch to further records, and return the blocking job that writes it."""
        if batch is self._open:
            if self.splits_files and self._fills_segment(batch):
                self._split_bytes += self._offset
                self._seal()
            self._open = None
        body = batch.body()
        header = wal_format.encode_batch_header(
            batch.number, batch.offset, batch.kind, batch.sequence, body
        )
        return partial(self._file.write, batch, [header, *body])

    def _fills_segment(self, batch: WalBatch) -> bool:
        """Whether another batch like this one would leave little room in a segment, or none."""
        is_plain = batch.kind is BatchKind.PLAIN
        return is_plain and self._offset + batch.size > self._limits.segment_bytes * 7 // 8

    def _must_wait_for_checkpoint(self) -> bool:
        if not self._is_throttled:
            return False
        synced_bytes = self._split_bytes + self._offset - self.pending_bytes
        return synced_bytes >= 2 * self._limits.wal_file_bytes

    async def _write_oldest(self) -> bool:
        """Returns False if there is no room for it."""
        batch = self._queue[0]
        write = self._prepare(batch)
        # A checkpoint's syncs may hold this one up for long.
        is_brief = batch.size <= _BRIEF_BYTES and not self._is_throttled
        self._is_writing, started = True, trio.current_time()
        try:
            await self._worker.run(write, is_brief)
        except SyncError as error:
            self.fail(error)
        except OSError as error:
            return self._recover_from(error, batch)
        else:
            self._finish(batch, started)
        finally:
            self._is_writing = False
            if self._awaiting_progress:
                self._awaiting_progress.unpark_all()
        return True

    def _recover_from(self, error: OSError, batch: WalBatch) -> bool:
        """Try to free space after a failed write. Returns False if the caller should wait."""
        if not files.is_shortage(error):
            self.fail(SyncError(files.numbered(self._directory, batch.number, files.WAL), error))
            return True
        if self._remove_spares():
            return True
        if self._reserve.release():
            self._log.warning("the disk is full: using its reserve", cause=error.strerror)
            return True
        if not self.is_full:
            self._log.error("writes are waiting for disk space", cause=error.strerror)
            self.is_full = True
        return False

    def _remove_spares(self) -> bool:
        """Returns whether that made room."""
        holders: list[Wal | WalBatch] = [self, *self._queue]
        spares = [holder.spare for holder in holders if holder.spare]
        for holder in holders:
            holder.spare = None
        for spare in spares:
            self._disk.remove(spare)
        return bool(spares)

    def _finish(self, batch: WalBatch, started: float) -> None:
        self.sync_latencies.observe(trio.current_time() - started)
        self._queue.popleft()
        self.synced_ticket = batch.sequence
        self.written_bytes += batch.size
        if groups := batch.groups:
            is_light = (
                batch.size <= _LIGHT_BYTES and len(groups) == 1 and groups == self._last_groups
            )
            self._light_batches = self._light_batches + 1 if is_light else 0
            self._last_groups = groups
        self._needs_idle_batch = bool(batch.parts)
        if batch.parts:
            self.last_written_ticket = batch.sequence
        if self.is_full:
            self._log.info("writes have resumed")
            self.is_full = False
        self._on_synced(batch)
