"""What the WAL and the manifest say, as MessagePack. Tags and field order are the format."""

import msgspec
from msgspec import Struct

from storage.entry import Natural, Snapshot


class Segment(Struct, array_like=True, frozen=True, gc=False):
    """An immutable file that answers for the entries from `first` to `last`, maybe sparsely."""

    number: Natural
    first: Natural
    last: Natural  # Truncation lowers this; the file's entries above it no longer count.
    entry_count: Natural
    frame_bytes: Natural


class SnapshotFile(Struct, array_like=True, frozen=True, gc=False, tag=2):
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
    """The whole store as it stood when the WAL file `first_wal` began."""

    first_wal: Natural
    next_file_number: Natural
    replicas: list[ReplicaRecord]


class Created(Struct, array_like=True, tag=1):
    incarnation: int
    label: bytes


class Deleted(Struct, array_like=True, tag=2):
    pass


class Relabelled(Struct, array_like=True, tag=3):
    label: bytes


class Voted(Struct, array_like=True, tag=4):
    term: int
    voted_for: int


class Truncated(Struct, array_like=True, tag=5):
    first_dropped_index: Natural


class Snapshotted(Struct, array_like=True, tag=6):
    snapshot: Snapshot | None  # None moves only the base.
    base_index: Natural


class Installed(Struct, array_like=True, tag=7):
    snapshot: Snapshot
    held_through: Natural
    segments: list[Segment]


Change = Relabelled | Voted | Truncated | Snapshotted | Installed
Record = Created | Deleted | Change

encode = msgspec.msgpack.encode
decode_record = msgspec.msgpack.Decoder[Record](Record).decode
decode_manifest = msgspec.msgpack.Decoder(Manifest).decode
decode_snapshot = msgspec.msgpack.Decoder(tuple[int, Snapshot]).decode  # With its file's number.
