"""The parts of one store that its replicas and its maintenance have in common."""

from collections.abc import Callable, Iterable, Iterator

from msgspec import Struct
from structlog.typing import FilteringBoundLogger

from storage.cache import EntryCache, LogFileReader
from storage.disk import Worker
from storage.limits import StorageLimits
from storage.records import Segment, SnapshotFile
from storage.remover import ObsoleteFileRemover
from storage.reserve import ReservedSpace
from storage.segments import SegmentFiles
from storage.wal import Wal


class StoreContext(Struct, kw_only=True):
    """Holds the WAL, caches and files that a store's logs and its maintenance share."""

    limits: StorageLimits
    log: FilteringBoundLogger
    files: SegmentFiles
    file_numbers: Iterator[int]  # An `itertools.count`, so the worker may draw from it too.
    worker: Worker  # Does all blocking work except the WAL's.
    wal: Wal
    cache: EntryCache
    reader: LogFileReader
    remover: ObsoleteFileRemover
    reserve: ReservedSpace
    changed: dict[int, None]  # The groups that the next checkpoint must look at.
    review: Callable[[int], None]  # Asks maintenance to look at a group soon.

    def free_bytes(self) -> int:
        return self.files.disk.free_bytes(self.files.directory)

    def claimed_bytes(self) -> int:
        """The most that must still be written before the WAL's files can be removed."""
        copy_bytes = self.wal.size_bytes + len(self.changed) * self.limits.block_bytes
        return self.wal.pending_bytes + copy_bytes

    def retire(self, unneeded: Iterable[Segment | SnapshotFile]) -> None:
        """Remove files once all queued writes are durable, including the one that freed them."""
        if unneeded := list(unneeded):
            self.remover.remove_after(self.wal.last_ticket, map(self.files.path, unneeded))
