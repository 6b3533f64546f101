"""The records of the WAL and the manifest, as MessagePack. Tags and field order are the format."""

import msgspec
from msgspec import Struct

from storage import formats
from storage.entry import Natural, Snapshot


class Segment(Struct, array_like=True, frozen=True, gc=False):
    """Describes an immutable file with some or all of the entries from `first` to `last`."""

    number: Natural
    first: Natural
    last: Natural  # Truncation lowers this; the file's entries above it no longer count.
    entry_count: Natural
    frame_bytes: Natural
    wal_bytes: Natural = 0  # If it is linked: the size of the WAL file that its index follows.


class SnapshotFile(Struct, array_like=True, frozen=True, gc=False, tag=2):
    """Describes a snapshot that is large enough to have a file of its own."""

    number: Natural
    index: Natural
    term: int
    size_bytes: Natural


class ReplicaRecord(Struct, array_like=True, frozen=True):
    """One replica in the manifest."""

    group: int
    incarnation: int
    label: bytes
    term: int
    voted_for: int
    base_index: Natural
    last_index: Natural
    term_starts: list[int]
    terms: list[int]
    marked_indexes: list[int]
    appended_bytes: int
    segments: list[Segment]
    snapshot: Snapshot | SnapshotFile | None

    @property
    def is_coherent(self) -> bool:
        snapshot_index = self.snapshot.index if self.snapshot else 0
        return (
            len(self.terms) == len(self.term_starts) > 0
            and self.term_starts == sorted(self.term_starts)
            and self.term_starts[0] <= self.base_index <= snapshot_index <= self.last_index
        )


class Manifest(Struct, array_like=True, frozen=True):
    """Describes the whole store as it was when the WAL file `first_wal` began."""

    first_wal: Natural
    next_file_number: Natural
    replicas: list[ReplicaRecord]

    @property
    def format_version(self) -> int:
        """The oldest version of the format that has all of its files."""
        has_links = any(each.wal_bytes for replica in self.replicas for each in replica.segments)
        return formats.LINKED_SEGMENTS_VERSION if has_links else formats.VERSION


class ReplicaCreated(Struct, array_like=True, tag=1):
    """Records a new, empty replica, which replaces any earlier one of its group."""

    incarnation: int
    label: bytes


class ReplicaDeleted(Struct, array_like=True, tag=2):
    """Records that a replica was deleted."""


class LabelChanged(Struct, array_like=True, tag=3):
    """Records a replica's new label."""

    label: bytes


class VoteSaved(Struct, array_like=True, tag=4):
    """Records a replica's current term and its vote in that term."""

    term: int
    voted_for: int


class LogTruncated(Struct, array_like=True, tag=5):
    """Records that the entries from an index onwards were dropped."""

    first_dropped_index: Natural


class SnapshotSaved(Struct, array_like=True, tag=6):
    """Records a replica's own snapshot, and how far its log is compacted."""

    snapshot: Snapshot | None  # None moves only the base.
    base_index: Natural


class SnapshotInstalled(Struct, array_like=True, tag=7):
    """Records that a leader's snapshot and its staged segments replaced the log."""

    snapshot: Snapshot
    held_through: Natural
    segments: list[Segment]


Change = LabelChanged | VoteSaved | LogTruncated | SnapshotSaved | SnapshotInstalled
Record = ReplicaCreated | ReplicaDeleted | Change

encode = msgspec.msgpack.encode
decode_record = msgspec.msgpack.Decoder[Record](Record).decode
decode_manifest = msgspec.msgpack.Decoder(Manifest).decode
decode_snapshot = msgspec.msgpack.Decoder(tuple[int, Snapshot]).decode  # With its file's number.
