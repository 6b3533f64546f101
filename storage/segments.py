"""The files that checkpoints write: segments of entry frames, and large snapshots.

A *linked* segment is a sealed WAL file under a second name, with an index added at its end. Its
entries are thus written only once.
"""

import struct
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from contextlib import closing
from functools import partial
from itertools import accumulate, chain
from pathlib import Path

from msgspec import Struct

from storage import files, formats, records
from storage.disk import Buffer, Disk
from storage.entry import Snapshot
from storage.errors import DamageError
from storage.limits import StorageLimits
from storage.ranges import IndexRanges
from storage.reading import Span, read_spans
from storage.records import Segment, SnapshotFile
from storage.state import snapshot_size

_HEADER = struct.Struct("<QQQQ")  # File number, group, entry count, bytes of frames.
FRAMES_OFFSET = formats.ENVELOPE_BYTES + _HEADER.size

Sizes = dict[int, int]  # The size of each frame by entry index, in ascending order.


class SegmentIndex(Struct):
    """Locates the entries in one segment file.

    Entry `indexes[i]` begins at `starts[i]`, and takes `offsets[i + 1] - offsets[i]` bytes.
    """

    indexes: "array[int]"
    offsets: "array[int]"  # Where the frames would lie without gaps.
    starts: "array[int]"  # The same array, unless the segment is linked.

    @property
    def size_bytes(self) -> int:
        return len(self.indexes) * (16 if self.starts is self.offsets else 24)

    def span(self, slot: int) -> Span:
        return self.starts[slot], self.offsets[slot + 1] - self.offsets[slot]

    def slots(self, run: range) -> range:
        """The slots of the entries in `run` that the file holds."""
        return range(bisect_left(self.indexes, run.start), bisect_left(self.indexes, run.stop))

    def spans(self, wanted: IndexRanges) -> dict[int, Span]:
        """Where the wanted entries that the file holds are, by index."""
        slots = chain.from_iterable(map(self.slots, wanted.runs()))
        return {self.indexes[slot]: self.span(slot) for slot in slots}


class SegmentFiles:
    """Reads and writes a store's segment and snapshot files.

    Its methods block. It keeps no state, so any thread may call them.
    """

    def __init__(self, disk: Disk, directory: Path) -> None:
        self.disk = disk
        self.directory = directory

    def path(self, file: Segment | SnapshotFile) -> Path:
        suffix = files.SEGMENT if isinstance(file, Segment) else files.SNAPSHOT
        return files.numbered(self.directory, file.number, suffix)

    def write_segment(
        self, number: int, group: int, sizes: Sizes, frames: Iterable[Buffer]
    ) -> Segment:
        """Write a segment. Frames are taken piece by piece, so that little is in memory at once."""
        segment = segment_of(number, sizes)
        header = formats.wrap(formats.SEGMENT_MAGIC, _header_of(segment, group))
        footer = formats.wrap(formats.INDEX_MAGIC, _pack_index(sizes))
        parts = chain([header], frames, [footer])
        files.write_file(self.disk, self.path(segment), parts)
        return segment

    def link_wal_file(self, wal_number: int, segment: Segment) -> bool:
        """Give a WAL file the segment's name too. Returns False if the file system refuses."""
        wal_path = files.numbered(self.directory, wal_number, files.WAL)
        try:
            self.disk.link(wal_path, self.path(segment))
        except OSError as error:
            if files.is_shortage(error):
                raise
            return False
        return True

    def append_index(self, group: int, segment: Segment, sizes: Sizes, starts: list[int]) -> None:
        """Complete a linked segment. A replay of the WAL ends at the seal, and so ignores this."""
        path, header = self.path(segment), _header_of(segment, group)
        payload = header + _pack_index(sizes) + formats.pack_numbers(array("Q", starts))
        footer = formats.wrap(formats.INDEX_MAGIC, payload, formats.LINKED_SEGMENTS_VERSION)
        with closing(self.disk.open(path, writable=True)) as file:
            file.truncate(segment.wal_bytes)  # Padding or leftovers may follow the seal.
            files.write_all(file, segment.wal_bytes, [footer])
            files.sync_file(file, path)

    def read_index(self, group: int, segment: Segment) -> SegmentIndex:
        path, count = self.path(segment), segment.entry_count
        if offset := segment.wal_bytes:
            size = _HEADER.size + 8 * (3 * count + 1)
            payload = self._read_envelope(formats.INDEX_MAGIC, path, offset, size)
            _check_header(payload[: _HEADER.size], segment, group, path, offset)
            packed = payload[_HEADER.size :]
        else:
            header = self._read_envelope(formats.SEGMENT_MAGIC, path, 0, _HEADER.size)
            _check_header(header, segment, group, path, 0)
            offset = FRAMES_OFFSET + segment.frame_bytes
            packed = self._read_envelope(formats.INDEX_MAGIC, path, offset, 8 * (2 * count + 1))
        numbers = formats.unpack_numbers(packed)
        offsets, starts = numbers[count : 2 * count + 1], numbers[2 * count + 1 :]
        return SegmentIndex(numbers[:count], offsets, starts or offsets)

    def _read_envelope(self, magic: bytes, path: Path, offset: int, payload_bytes: int) -> bytes:
        data = files.read_at(self.disk, path, offset, formats.ENVELOPE_BYTES + payload_bytes)
        return formats.unwrap(magic, data, path, offset)

    def read_frames(self, group: int, segment: Segment, spans: dict[int, Span]) -> Iterator[Buffer]:
        """Yield frames in pieces. A damaged one raises, at the latest after its last piece."""
        path = self.path(segment)
        pieces = read_spans(partial(files.read_at, self.disk, path), spans.values())
        for index, (offset, size) in spans.items():
            yield from formats.verify_frame(group, index, size, pieces, path, offset)

    def write_snapshot(self, number: int, snapshot: Snapshot) -> SnapshotFile:
        file = SnapshotFile(number, snapshot.index, snapshot.term, snapshot_size(snapshot))
        payload = records.encode((number, snapshot))
        parts = [formats.envelope(formats.SNAPSHOT_MAGIC, payload), payload]
        files.write_file(self.disk, self.path(file), parts)
        return file

    def read_snapshot(self, file: SnapshotFile) -> Snapshot:
        path = self.path(file)
        data = memoryview(files.read_at(self.disk, path, 0))
        payload = formats.unwrap(formats.SNAPSHOT_MAGIC, data, path)
        number, snapshot = records.decode_snapshot(payload)
        if (number, snapshot.index) != (file.number, file.index):
            raise DamageError(path, 0, "it is not the snapshot that was written under this name")
        return snapshot


def fill_segments(sizes: Iterable[tuple[int, int]], limits: StorageLimits) -> Iterator[Sizes]:
    """Divide frames, given as index and size, among segments. Only the last may not be full."""
    filling: Sizes = {}
    total = 0
    for index, size in sizes:
        filling[index] = size
        total += size
        if total >= limits.segment_bytes or len(filling) >= limits.segment_entries:
            yield filling
            filling, total = {}, 0
    if filling:
        yield filling


def segment_of(number: int, sizes: Sizes, wal_bytes: int = 0) -> Segment:
    return Segment(number, min(sizes), max(sizes), len(sizes), sum(sizes.values()), wal_bytes)


def _pack_index(sizes: Sizes) -> bytes:
    offsets = accumulate(sizes.values(), initial=FRAMES_OFFSET)
    return formats.pack_numbers(array("Q", chain(sizes, offsets)))


def _check_header(found: bytes, segment: Segment, group: int, path: Path, offset: int) -> None:
    if found != _header_of(segment, group):
        raise DamageError(path, offset, "it is not the segment that was written under this name")


def _header_of(segment: Segment, group: int) -> bytes:
    return _HEADER.pack(segment.number, group, segment.entry_count, segment.frame_bytes)
