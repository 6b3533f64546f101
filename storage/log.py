"""One replica's log, as Raft sees it. Writes are visible at once and durable later."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager

from storage import files
from storage.cache import CachedEntries
from storage.context import StoreContext
from storage.entry import Entry, Snapshot
from storage.errors import DamageError, StorageError
from storage.formats import FRAME_BYTES
from storage.install import SnapshotInstall
from storage.ranges import IndexRanges, NeededIndexes
from storage.records import (
    Change,
    LabelChanged,
    LogTruncated,
    ReplicaRecord,
    Segment,
    SnapshotFile,
    SnapshotInstalled,
    SnapshotSaved,
    VoteSaved,
)
from storage.state import ReplicaState, clip_segments, files_of, snapshot_size


class ReplicaLog:
    """Stores one replica's entries, vote and snapshot, in the shared WAL and in segments.

    Once the replica is replaced or deleted, its log is closed: it ignores writes and refuses reads.
    """

    def __init__(self, state: ReplicaState, context: StoreContext) -> None:
        self.group = state.group
        self.incarnation = state.incarnation
        self.synced_index = state.last_index
        self.is_closed = False
        self.state = state  # For the rest of this package only.
        # Set while a checkpoint has yet to capture this log. The call unsets it.
        self.before_change: Callable[[ReplicaLog], None] | None = None
        self._context = context
        self._wal = context.wal
        self._cached: CachedEntries = {}
        self._pins: list[IndexRanges] = []
        self._vote_ticket = context.wal.last_ticket
        # By WAL ticket, the last index that its sync makes durable.
        self._unsynced: dict[int, int] = {}
        self._unchanged_through = 0  # No entry up to here was dropped since `capture`.

    @property
    def label(self) -> bytes:
        return self.state.label

    @property
    def term(self) -> int:
        return self.state.term

    @property
    def voted_for(self) -> int:
        return self.state.voted_for

    @property
    def vote_is_synced(self) -> bool:
        return self._vote_ticket <= self._wal.synced_ticket

    @property
    def base_index(self) -> int:
        """Every entry above this is readable."""
        return self.state.base_index

    @property
    def last_index(self) -> int:
        return self.state.last_index

    @property
    def last_term(self) -> int:
        return self.state.terms[-1]

    @property
    def marked_indexes(self) -> list[int]:
        """The marked entries above the snapshot."""
        return self.state.marked_indexes

    @property
    def snapshot_index(self) -> int:
        return self.state.snapshot_index

    @property
    def snapshot_bytes(self) -> int:
        return snapshot_size(self.state.snapshot)

    @property
    def appended_bytes(self) -> int:
        """The bytes appended since the last snapshot."""
        return self.state.appended_bytes

    @property
    def stored_bytes(self) -> int:
        """The bytes in this log's segments, including entries that are no longer needed."""
        return sum(segment.frame_bytes for segment in self.state.segments)

    @property
    def size_bytes(self) -> int:
        """As `stored_bytes`, plus this log's entries in the WAL."""
        return self.stored_bytes + sum(self.state.sizes)

    def entry_bytes(self, index: int) -> int:
        """The size of an entry on disk, without reading it. It is 0 if the entry is gone."""
        self._raise_if_closed()
        state = self.state
        if state.wal_first <= index <= state.last_index:
            return state.sizes[index - state.wal_first]
        segment = state.segment_for(index)
        return self._context.reader.size_in_segment(self.group, index, segment) if segment else 0

    def has_room_for(self, size_bytes: int, may_borrow: bool = False) -> bool:
        """Whether entries of this size fit without the space kept for acks and checkpoints.

        With `may_borrow` they may use half of the reserve.
        """
        return self._context.reserve.admits(size_bytes, may_borrow)

    def has_room_for_snapshot(self, snapshot: Snapshot, base_index: int) -> bool:
        """Whether to save this snapshot.

        If it would take space that a checkpoint needs, it is saved only if it frees at least its
        own size.
        """
        reserve, state, size_bytes = self._context.reserve, self.state, snapshot_size(snapshot)
        if snapshot.index == state.snapshot_index:
            return True
        replaced_bytes = self.snapshot_bytes if isinstance(state.snapshot, SnapshotFile) else 0
        # It is written to the WAL, and then copied.
        if reserve.fits_at_all(reserve.claimed_bytes() + 2 * size_bytes - replaced_bytes):
            return True
        if size_bytes + self._wal.pending_bytes > reserve.usable_bytes():
            return False
        needed = NeededIndexes(base_index, state.last_index, [snapshot.live, *self._pins])
        dead = [each for each in state.segments if not needed.overlaps(each.first, each.last)]
        if sum(segment.frame_bytes for segment in dead) >= size_bytes:
            return True
        # The snapshot must also spare a checkpoint a quarter of this log's copying, so that only a
        # few such snapshots are written.
        wal_bytes = state.wal_bytes(self.needed())
        return wal_bytes - state.wal_bytes(needed) >= max(size_bytes, wal_bytes // 4)

    @property
    def unsynced_bytes(self) -> int:
        """What all logs together have written that is still held in memory."""
        return self._wal.pending_bytes

    def size_of(self, index: int) -> int | None:
        """An entry's size on disk, or None if only reading a segment could tell."""
        slot = index - self.state.wal_first
        return self.state.sizes[slot] if slot >= 0 else None

    def term_at(self, index: int) -> int:
        return self.state.term_at(index)

    def entry(self, index: int) -> Entry:
        """Raises `DamageError`, or `IndexError` for an entry that was not to be kept."""
        entry = self._cached.get(index)
        if entry is None:
            entry = self._read(index)
            self._context.cache.add(self._cached, entry)
        return entry

    def entries(self, first: int, max_bytes: int) -> list[Entry]:
        """Return entry `first`, and those after it that fit. They are not added to the cache."""
        entry = self._cached.get(first) or self._read(first)
        found = [entry]
        max_bytes -= FRAME_BYTES + len(entry.data)
        for index in range(first + 1, self.state.last_index + 1):
            if max_bytes < FRAME_BYTES:
                break
            entry = self._cached.get(index) or self._read(index)
            max_bytes -= FRAME_BYTES + len(entry.data)
            if max_bytes >= 0:
                found.append(entry)
        return found

    def read_snapshot(self) -> Snapshot | None:
        self._raise_if_closed()
        if isinstance(self.state.snapshot, SnapshotFile):
            return self._context.files.read_snapshot(self.state.snapshot)
        return self.state.snapshot

    def save_vote(self, term: int, voted_for: int) -> None:
        self.write(VoteSaved(term, voted_for))
        self._vote_ticket = self._wal.last_ticket

    def append(self, entries: Iterable[Entry]) -> None:
        if self.is_closed:
            return
        if self.before_change:
            self.before_change(self)
        state, wal, cache = self.state, self._wal, self._context.cache
        for entry in entries:
            index = entry.index
            if index != state.last_index + 1:
                raise ValueError(f"group {self.group} ends at {state.last_index}, not {index - 1}")
            position = wal.add_entry(self.group, entry)
            size = FRAME_BYTES + len(entry.data)
            state.add_entry(index, entry.term, entry.marked, position, size)
            cache.add(self._cached, entry)
            self._unsynced[wal.last_ticket] = index
            self._context.changed[self.group] = None

    def truncate(self, first_dropped_index: int) -> None:
        last_index = self.state.last_index
        if first_dropped_index > last_index:
            return
        self.write(LogTruncated(first_dropped_index))
        for index in range(first_dropped_index, last_index + 1):
            self._cached.pop(index, None)
        self._limit_synced_index(first_dropped_index - 1)
        self._unchanged_through = min(self._unchanged_through, first_dropped_index - 1)

    def save_snapshot(self, snapshot: Snapshot, base_index: int) -> None:
        """From now on, only `snapshot.live` and the entries above `base_index` need be kept."""
        if not self._has_saved(snapshot):
            self.write(SnapshotSaved(snapshot, base_index))
        elif base_index != self.state.base_index:
            self.write(SnapshotSaved(None, base_index))

    @contextmanager
    def pin(self, indexes: IndexRanges) -> Iterator[None]:
        """Keep these entries, which must be needed now, whatever later snapshots say."""
        self._pins.append(indexes)
        try:
            yield
        finally:
            self._pins.remove(indexes)
            if not self.is_closed:
                self._retire_files(files_of(self.state))
                self._context.review(self.group)

    def begin_install(self, applied_index: int) -> SnapshotInstall:
        """Prepare to replace this log by a peer's snapshot. Nothing changes until `commit`."""

        def switch(record: SnapshotInstalled) -> None:
            self.write(record)
            self._cached.clear()
            self._limit_synced_index(min(applied_index, max(record.snapshot.index - 1, 0)))
            self._unsynced[self._wal.last_ticket] = record.snapshot.index
            self._unchanged_through = min(self._unchanged_through, record.held_through)
            if self.is_closed:
                self._context.retire(record.segments)

        segments = self.state.segments
        held_through = min(applied_index, segments[-1].last if segments else 0)
        return SnapshotInstall(self.group, held_through, self._context, switch)

    # The rest is for the store and its maintenance.

    def write(self, change: Change) -> None:
        if self.is_closed:
            return
        if self.before_change:
            self.before_change(self)
        before = None if isinstance(change, VoteSaved) else files_of(self.state)
        self.state.apply(change)
        self._wal.add_record(self.group, change)
        self._context.changed[self.group] = None
        if before is not None:
            self._retire_files(before)

    def relabel(self, label: bytes) -> None:
        if self.before_change:
            self.before_change(self)
        self.state.apply(change := LabelChanged(label))
        self._wal.add_deferred_record(self.group, change)
        self._context.changed[self.group] = None

    def note_synced(self, ticket: int) -> None:
        self.synced_index = self._unsynced.pop(ticket, self.synced_index)

    def needed(self) -> NeededIndexes:
        return self.state.needed(self._pins)

    def capture(self) -> ReplicaRecord:
        """The log as it is now, for a checkpoint whose result is then given to `adopt`."""
        self._unchanged_through = self.state.last_index
        return self.state.to_record()

    def adopt(self, captured: ReplicaRecord, stored: ReplicaRecord) -> None:
        """Switch to a checkpoint's files, allowing for what has changed since the capture."""
        state = self.state
        if self.is_closed:
            self._context.retire(files_of(stored))
            return
        before = files_of(stored)
        old = {segment.number for segment in captured.segments}
        retired = old - {segment.number for segment in state.segments}
        installed = [segment for segment in state.segments if segment.number not in old]
        kept = [segment for segment in stored.segments if segment.number not in retired]
        state.segments = clip_segments(kept, self._unchanged_through) + installed
        state.leave_wal_through(self._unchanged_through)
        if state.snapshot is captured.snapshot:
            state.snapshot = stored.snapshot
        self._retire_files(before)

    def close(self) -> None:
        if self.before_change:
            self.before_change(self)
        self.is_closed = True
        self._cached.clear()
        self._context.retire(files_of(self.state))

    def _limit_synced_index(self, index: int) -> None:
        """Keep pending syncs from counting above `index`, where they wrote replaced entries."""
        self.synced_index = min(self.synced_index, index)
        self._unsynced = {ticket: min(last, index) for ticket, last in self._unsynced.items()}

    def _has_saved(self, snapshot: Snapshot) -> bool:
        if self.is_closed or snapshot.index != self.state.snapshot_index:
            return False
        try:
            return self.read_snapshot() == snapshot
        except DamageError:
            return False

    def _retire_files(self, candidates: list[Segment | SnapshotFile]) -> None:
        if self.state.segments:
            self.state.drop_dead_segments(self.needed())
        in_use = {file.number for file in files_of(self.state)}
        self._context.retire(file for file in candidates if file.number not in in_use)

    def _read(self, index: int) -> Entry:
        self._raise_if_closed()
        state, reader = self.state, self._context.reader
        if state.wal_first <= index <= state.last_index:
            position = state.positions[index - state.wal_first]
            size = state.sizes[index - state.wal_first]
            unsynced = self._wal.unsynced_entry(position)
            return unsynced or reader.from_wal(self.group, index, position, size)
        segment = state.segment_for(index)
        if segment and (entry := reader.from_segment(self.group, index, segment)):
            return entry
        if index in state.needed():
            manifest = self._context.files.directory / files.MANIFEST
            raise DamageError(manifest, 0, f"no file holds entry {index} of group {self.group}")
        raise IndexError(f"group {self.group} does not keep entry {index}")

    def _raise_if_closed(self) -> None:
        if self.is_closed:
            raise StorageError(f"this replica of group {self.group} was replaced or deleted")
