"""The files that checkpoints write: segments of entry frames, and large snapshots."""

import struct
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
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

    Entry `indexes[i]` lies from `offsets[i]` to `offsets[i + 1]`.
    """

    indexes: "array[int]"
    offsets: "array[int]"

    def slots(self, run: range) -> range:
        """The slots of the entries in `run` that the file holds."""
        return range(bisect_left(self.indexes, run.start), bisect_left(self.indexes, run.stop))

    def spans(self, wanted: IndexRanges) -> dict[int, Span]:
        """Where the wanted entries that the file holds are, by index."""
        offsets = self.offsets
        return {
            self.indexes[slot]: (offsets[slot], offsets[slot + 1] - offsets[slot])
            for run in wanted.runs()
            for slot in self.slots(run)
        }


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
        indexes = array("Q", sizes)
        offsets = array("Q", accumulate(sizes.values(), initial=FRAMES_OFFSET))
        segment = Segment(number, indexes[0], indexes[-1], len(sizes), offsets[-1] - FRAMES_OFFSET)
        header = formats.wrap(formats.SEGMENT_MAGIC, _header_of(segment, group))
        footer = formats.wrap(formats.INDEX_MAGIC, formats.pack_numbers(indexes + offsets))
        parts = chain([header], frames, [footer])
        files.write_file(self.disk, self.path(segment), parts)
        return segment

    def read_index(self, group: int, segment: Segment) -> SegmentIndex:
        path, count = self.path(segment), segment.entry_count
        header = files.read_at(self.disk, path, 0, FRAMES_OFFSET)
        if formats.unwrap(formats.SEGMENT_MAGIC, header, path) != _header_of(segment, group):
            raise DamageError(path, 0, "it is not the segment that was written under this name")
        offset = FRAMES_OFFSET + segment.frame_bytes
        size = formats.ENVELOPE_BYTES + 8 * (2 * count + 1)
        footer = files.read_at(self.disk, path, offset, size)
        numbers = formats.unpack_numbers(formats.unwrap(formats.INDEX_MAGIC, footer, path, offset))
        return SegmentIndex(numbers[:count], numbers[count:])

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


def _header_of(segment: Segment, group: int) -> bytes:
    return _HEADER.pack(segment.number, group, segment.entry_count, segment.frame_bytes)
