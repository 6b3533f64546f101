"""What one replica holds and where. No I/O: live writes and WAL replay share these rules."""

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from itertools import accumulate
from operator import attrgetter
from typing import Self, assert_never

from msgspec.structs import replace

from storage.entry import Snapshot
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


def clip_segments(segments: list[Segment], last_index: int) -> list[Segment]:
    return [
        segment if segment.last <= last_index else replace(segment, last=last_index)
        for segment in segments
        if segment.first <= last_index
    ]


def snapshot_size(snapshot: Snapshot | SnapshotFile | None) -> int:
    if isinstance(snapshot, Snapshot):
        return len(snapshot.state) + len(snapshot.live.packed)
    return snapshot.size_bytes if snapshot else 0


class ReplicaState:
    """Tracks one replica's term, vote and snapshot, and where each of its entries is stored.

    Entries below `wal_first` are in `segments`. The rest are at `positions` in the WAL.
    """

    def __init__(self, group: int, incarnation: int, label: bytes) -> None:
        self.group = group
        self.incarnation = incarnation
        self.label = label
        self.term = 0
        self.voted_for = 0
        self.base_index = 0
        self.last_index = 0
        self.term_starts = [0]  # terms[i] holds from term_starts[i] until the next start.
        self.terms = [0]
        self.marked_indexes: list[int] = []
        self.appended_bytes = 0
        self.segments: list[Segment] = []
        self.snapshot: Snapshot | SnapshotFile | None = None
        self.live = IndexRanges()
        self.wal_first = 1
        self.positions = array("Q")
        self.sizes = array("I")

    @classmethod
    def from_record(cls, record: ReplicaRecord) -> Self:
        """Build the state from the manifest. For a snapshot in a file, the caller sets `live`."""
        state = cls(record.group, record.incarnation, record.label)
        state.term, state.voted_for = record.term, record.voted_for
        state.base_index, state.last_index = record.base_index, record.last_index
        state.term_starts, state.terms = record.term_starts[:], record.terms[:]
        state.marked_indexes = record.marked_indexes[:]
        state.appended_bytes = record.appended_bytes
        state.segments = record.segments[:]
        state.snapshot = record.snapshot
        if isinstance(record.snapshot, Snapshot):
            state.live = record.snapshot.live
        state.wal_first = record.last_index + 1
        return state

    def to_record(self) -> ReplicaRecord:
        return ReplicaRecord(
            self.group,
            self.incarnation,
            self.label,
            self.term,
            self.voted_for,
            self.base_index,
            self.last_index,
            self.term_starts[:],
            self.terms[:],
            self.marked_indexes[:],
            self.appended_bytes,
            self.segments[:],
            self.snapshot,
        )

    @property
    def snapshot_index(self) -> int:
        return self.snapshot.index if self.snapshot else 0

    def term_at(self, index: int) -> int:
        if not self.base_index <= index <= self.last_index:
            raise IndexError(
                f"group {self.group} knows the terms from {self.base_index} to "
                f"{self.last_index}, not that of {index}"
            )
        return self.terms[bisect_right(self.term_starts, index) - 1]

    def needed(self, pins: Iterable[IndexRanges] = ()) -> NeededIndexes:
        """The entries that must stay readable."""
        return NeededIndexes(self.base_index, self.last_index, [self.live, *pins])

    def wal_bytes(self, needed: NeededIndexes) -> int:
        """The size of the needed entries that are in the WAL."""
        first, sums = self.wal_first, list(accumulate(self.sizes, initial=0))
        runs = needed.between(first, self.last_index).runs()
        return sum([sums[run.stop - first] - sums[run.start - first] for run in runs])

    def segment_for(self, index: int) -> Segment | None:
        position = bisect_right(self.segments, index, key=attrgetter("first")) - 1
        if position >= 0 and index <= self.segments[position].last:
            return self.segments[position]
        return None

    def add_entry(self, index: int, term: int, marked: bool, position: int, size: int) -> None:
        if term != self.terms[-1]:
            self.term_starts.append(index)
            self.terms.append(term)
        if marked:
            self.marked_indexes.append(index)
        self.positions.append(position)
        self.sizes.append(size)
        self.last_index = index
        self.appended_bytes += size

    def apply(self, change: Change) -> None:
        """Raises `ValueError`, having changed nothing, if the change does not fit this log."""
        match change:
            case VoteSaved(term, voted_for):
                self.term, self.voted_for = term, voted_for
            case LabelChanged(label):
                self.label = label
            case LogTruncated(first_dropped_index):
                self._truncate(first_dropped_index)
            case SnapshotSaved(snapshot, base_index):
                self._compact(snapshot, base_index)
            case SnapshotInstalled(snapshot, held_through, segments):
                self._install(snapshot, held_through, segments)
            case _:
                assert_never(change)

    def drop_dead_segments(self, needed: NeededIndexes) -> None:
        self.segments = [each for each in self.segments if needed.overlaps(each.first, each.last)]

    def leave_wal_through(self, index: int) -> None:
        """Forget the WAL positions of entries that a checkpoint has dealt with."""
        if (count := index + 1 - self.wal_first) > 0:
            del self.positions[:count], self.sizes[:count]
            self.wal_first = index + 1

    def _truncate(self, first_dropped: int) -> None:
        if not self.snapshot_index < first_dropped <= self.last_index:
            raise ValueError(
                f"group {self.group} cannot truncate from {first_dropped}: its snapshot is at "
                f"{self.snapshot_index} and its log ends at {self.last_index}"
            )
        self.last_index = first_dropped - 1
        runs_kept = bisect_left(self.term_starts, first_dropped)
        del self.term_starts[runs_kept:], self.terms[runs_kept:]
        del self.marked_indexes[bisect_left(self.marked_indexes, first_dropped) :]
        if first_dropped < self.wal_first:
            self.segments = clip_segments(self.segments, self.last_index)
            self.wal_first = first_dropped
        kept = first_dropped - self.wal_first
        del self.positions[kept:], self.sizes[kept:]

    def _compact(self, snapshot: Snapshot | None, base_index: int) -> None:
        index = snapshot.index if snapshot else self.snapshot_index
        if not (self.base_index <= base_index <= index <= self.last_index) or (
            index < self.snapshot_index
        ):
            raise ValueError(
                f"group {self.group} cannot snapshot at {index} with base {base_index}: it has a "
                f"snapshot at {self.snapshot_index}, base {self.base_index} and entries to "
                f"{self.last_index}"
            )
        if snapshot:
            self._take_snapshot(snapshot)
        self.base_index = base_index
        runs_dropped = bisect_right(self.term_starts, base_index) - 1
        del self.term_starts[:runs_dropped], self.terms[:runs_dropped]

    def _install(self, snapshot: Snapshot, held_through: int, staged: list[Segment]) -> None:
        last_held = staged[-1].last if staged else held_through
        if snapshot.index < max(self.snapshot_index, last_held):
            raise ValueError(
                f"group {self.group} cannot install a snapshot at {snapshot.index}: it has one at "
                f"{self.snapshot_index} and would keep entries to {last_held}"
            )
        self.segments = clip_segments(self.segments, held_through) + staged
        self.base_index = self.last_index = snapshot.index
        self.term_starts, self.terms = [snapshot.index], [snapshot.term]
        self.wal_first = snapshot.index + 1
        del self.positions[:], self.sizes[:], self.marked_indexes[:]
        self._take_snapshot(snapshot)

    def _take_snapshot(self, snapshot: Snapshot) -> None:
        self.snapshot, self.live = snapshot, snapshot.live
        self.appended_bytes = 0
        del self.marked_indexes[: bisect_right(self.marked_indexes, snapshot.index)]


def files_of(replica: ReplicaState | ReplicaRecord) -> list[Segment | SnapshotFile]:
    if isinstance(replica.snapshot, SnapshotFile):
        return [*replica.segments, replica.snapshot]
    return [*replica.segments]
