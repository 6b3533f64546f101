"""The files that checkpoints write: segments of entry frames, and large snapshots."""

import struct
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator
from itertools import accumulate, chain
from pathlib import Path

from msgspec import Struct

from storage import files, formats, records
from storage.disk import Buffer, Disk
from storage.entry import Snapshot
from storage.errors import DamageError
from storage.limits import StorageLimits
from storage.ranges import IndexRanges
from storage.records import Segment, SnapshotFile
from storage.state import snapshot_size

_HEADER = struct.Struct("<QQQQ")  # File number, group, entry count, bytes of frames.
FRAMES_OFFSET = formats.ENVELOPE_BYTES + _HEADER.size

Frame = tuple[int, Buffer]  # An entry's index, and its bytes on disk.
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
        self, number: int, group: int, sizes: Sizes, frames: Iterable[Frame]
    ) -> Segment:
        """Write a segment. Frames are taken one by one, so that few are in memory at once."""
        indexes = array("Q", sizes)
        offsets = array("Q", accumulate(sizes.values(), initial=FRAMES_OFFSET))
        segment = Segment(number, indexes[0], indexes[-1], len(sizes), offsets[-1] - FRAMES_OFFSET)
        header = formats.wrap(formats.SEGMENT_MAGIC, _header_of(segment, group))
        footer = formats.wrap(formats.INDEX_MAGIC, formats.pack_numbers(indexes + offsets))
        parts = chain([header], (frame for _, frame in frames), [footer])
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

    def read_frames(self, group: int, segment: Segment, wanted: IndexRanges) -> list[Frame]:
        """The wanted entries that the segment holds, verified."""
        index, path = self.read_index(group, segment), self.path(segment)
        runs = wanted.between(segment.first, segment.last).runs()
        slots = [slot for run in runs for slot in index.slots(run)]
        if not slots:
            return []
        start, stop = index.offsets[slots[0]], index.offsets[slots[-1] + 1]
        data = memoryview(files.read_at(self.disk, path, start, stop - start))
        frames: list[Frame] = []
        for slot in slots:
            frame = data[index.offsets[slot] - start : index.offsets[slot + 1] - start]
            formats.decode_frame(group, index.indexes[slot], frame, path, index.offsets[slot])
            frames.append((index.indexes[slot], frame))
        return frames

    def write_snapshot(self, number: int, snapshot: Snapshot) -> SnapshotFile:
        file = SnapshotFile(number, snapshot.index, snapshot.term, snapshot_size(snapshot))
        payload = records.encode((number, snapshot))
        parts = [formats.envelope(formats.SNAPSHOT_MAGIC, payload), payload]
        files.write_file(self.disk, self.path(file), parts)
        return file

    def read_snapshot(self, file: SnapshotFile) -> Snapshot:
        path = self.path(file)
        payload = formats.unwrap(formats.SNAPSHOT_MAGIC, files.read_at(self.disk, path, 0), path)
        number, snapshot = records.decode_snapshot(payload)
        if (number, snapshot.index) != (file.number, file.index):
            raise DamageError(path, 0, "it is not the snapshot that was written under this name")
        return snapshot


def sizes_of(frames: list[Frame]) -> Sizes:
    return {index: len(frame) for index, frame in frames}


def fill_segments(sizes: Sizes, limits: StorageLimits) -> Iterator[Sizes]:
    """Divide frames among segments. Only the last may be short of full."""
    filling: Sizes = {}
    total = 0
    for index, size in sizes.items():
        filling[index] = size
        total += size
        if total >= limits.segment_bytes or len(filling) >= limits.segment_entries:
            yield filling
            filling, total = {}, 0
    if filling:
        yield filling


def _header_of(segment: Segment, group: int) -> bytes:
    return _HEADER.pack(segment.number, group, segment.entry_count, segment.frame_bytes)
