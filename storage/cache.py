"""Bounded memory in front of the disk: recent entries, segment indexes and open files."""

from collections import OrderedDict, deque
from pathlib import Path

from storage import files, formats
from storage.disk import File
from storage.entry import Entry
from storage.formats import FRAME_BYTES
from storage.limits import KIB, StorageLimits
from storage.records import Segment
from storage.segments import SegmentFiles, SegmentIndex
from storage.wal_format import split_position

_ENTRY_OVERHEAD_BYTES = 400  # The entry's objects, and its slots in the queue and the dictionary.
_INDEX_OVERHEAD_BYTES = 400
_COPIED_FRAME_BYTES = 64 * KIB  # For a larger frame, a second read costs less than a copy.

# One replica's cached entries, by index. The replica may remove some itself.
CachedEntries = dict[int, Entry]


class EntryCache:
    """Keeps recent entries of all replicas in memory, within one budget. The oldest go first."""

    def __init__(self, budget_bytes: int) -> None:
        self._budget_bytes = budget_bytes
        self._arrivals: deque[tuple[CachedEntries, int, int]] = deque()
        self.used_bytes = 0

    def add(self, cached: CachedEntries, entry: Entry) -> None:
        cost = len(entry.data) + _ENTRY_OVERHEAD_BYTES
        if cost > self._budget_bytes:
            return
        cached[entry.index] = entry
        self._arrivals.append((cached, entry.index, cost))
        self.used_bytes += cost
        while self.used_bytes > self._budget_bytes:
            cached, index, cost = self._arrivals.popleft()
            self.used_bytes -= cost
            cached.pop(index, None)
            if not cached:
                cached.clear()  # An emptied dictionary keeps its table otherwise.


class LogFileReader:
    """Reads and verifies single entries from WAL and segment files, on the Trio thread."""

    def __init__(self, segment_files: SegmentFiles, limits: StorageLimits) -> None:
        self._files = segment_files
        self._limits = limits
        self._open: OrderedDict[tuple[int, str], tuple[File, Path]] = OrderedDict()
        self._indexes: OrderedDict[int, SegmentIndex] = OrderedDict()
        self._index_bytes = 0

    def from_wal(self, group: int, index: int, position: int, size: int) -> Entry:
        number, offset = split_position(position)
        return self._read((number, files.WAL), group, index, offset, size)

    def from_segment(self, group: int, index: int, segment: Segment) -> Entry | None:
        table = self._index_of(group, segment)
        for slot in table.slots(range(index, index + 1)):
            return self._read((segment.number, files.SEGMENT), group, index, *table.span(slot))
        return None

    def size_in_segment(self, group: int, index: int, segment: Segment) -> int:
        table = self._index_of(group, segment)
        slots = table.slots(range(index, index + 1))
        return table.offsets[slots.stop] - table.offsets[slots.start]

    def forget(self, path: Path) -> None:
        """Close a file that is about to be removed, or its space would not come back."""
        if opened := self._open.pop((int(path.stem), path.suffix), None):
            opened[0].close()

    def close(self) -> None:
        while self._open:
            self._close_oldest()

    def _read(self, key: tuple[int, str], group: int, index: int, offset: int, size: int) -> Entry:
        try:
            file, path = self._opened(key)
            if size <= _COPIED_FRAME_BYTES:
                frame = file.read(offset, size)
                prefix, data = frame[:FRAME_BYTES], frame[FRAME_BYTES:]
            else:
                prefix = file.read(offset, FRAME_BYTES)
                data = file.read(offset + FRAME_BYTES, size - FRAME_BYTES)
        except OSError as error:
            path = files.numbered(self._files.directory, *key)
            raise files.read_error(path, offset, error) from error
        return formats.decode_frame(group, index, prefix, data, path, offset)

    def _opened(self, key: tuple[int, str]) -> tuple[File, Path]:
        if key in self._open:
            self._open.move_to_end(key)
        else:
            if len(self._open) >= self._limits.open_files:
                self._close_oldest()
            path = files.numbered(self._files.directory, *key)
            self._open[key] = self._files.disk.open(path), path
        return self._open[key]

    def _close_oldest(self) -> None:
        _, (file, _) = self._open.popitem(last=False)
        file.close()

    def _index_of(self, group: int, segment: Segment) -> SegmentIndex:
        if table := self._indexes.get(segment.number):
            self._indexes.move_to_end(segment.number)
            return table
        table = self._indexes[segment.number] = self._files.read_index(group, segment)
        self._index_bytes += _cost_of(table)
        while self._index_bytes > self._limits.index_cache_bytes and len(self._indexes) > 1:
            self._index_bytes -= _cost_of(self._indexes.popitem(last=False)[1])
        return table


def _cost_of(table: SegmentIndex) -> int:
    return table.size_bytes + _INDEX_OVERHEAD_BYTES
