"""The blocking half of the WAL, which writes batches to files on the worker.

Overwriting an old file takes half the CPU of growing a new one, and its syncs change no metadata.
"""

from contextlib import closing
from pathlib import Path

from storage import files, wal_format
from storage.disk import Disk
from storage.entry import Entry
from storage.wal_format import BATCH_HEADER_BYTES, END_MARK, FIRST_BATCH_OFFSET, BatchKind

_SMALL_BATCHES_PER_PADDING = 16  # Padding pays only if at least this many batches land in it.
_ALWAYS_JOINED_BYTES = 16 << 10
_PARTS_PER_JOIN = 256
_JOINED_PART_BYTES = 1 << 10  # Copying larger parts costs more than handling each.


class WalBatch:
    """Holds the records that are written to the WAL together, with one sync."""

    def __init__(self, number: int, offset: int, sequence: int) -> None:
        self.number = number
        self.offset = offset
        self.sequence = sequence
        self.kind = BatchKind.PLAIN
        self.size = BATCH_HEADER_BYTES
        self.parts: list[bytes] = []
        self.entries: dict[int, Entry] = {}  # By position, until the file can serve them.
        self.groups: dict[int, None] = {}
        self.drops_leftovers = False
        self.spare: Path | None = None  # In a SEAL batch, an old file to reuse as the next one.

    def body(self) -> list[bytes]:
        """The parts, with small ones joined."""
        if self.size <= _ALWAYS_JOINED_BYTES:
            return [b"".join(self.parts)]
        body = []
        for start in range(0, len(self.parts), _PARTS_PER_JOIN):
            some = self.parts[start : start + _PARTS_PER_JOIN]
            are_small = sum(map(len, some)) <= _JOINED_PART_BYTES * len(some)
            body += [b"".join(some)] if are_small else some
        return body


class WalFile:
    """Writes and syncs batches to the newest WAL file, and switches to the next file."""

    def __init__(self, disk: Disk, path: Path, size_bytes: int, padding_bytes: int) -> None:
        self._disk = disk
        self._path = path
        self._file = disk.open(path, writable=True)
        self._end = self._size = size_bytes  # The ends of the last batch and of the file.
        self._leftovers_end = 0  # A reused file holds old batches up to here.
        self._padding = bytes(padding_bytes)

    @property
    def has_leftovers(self) -> bool:
        return self._end < self._leftovers_end

    def write(self, batch: WalBatch, parts: list[bytes]) -> None:
        """Write and sync a batch. A shortage comes before the sync, so it is safe to retry then."""
        if (batch.drops_leftovers or batch.kind is BatchKind.STOP) and self.has_leftovers:
            self._drop_leftovers()
        if batch.kind is BatchKind.SEAL:
            self._seal(batch, parts)
        else:
            self._write_and_sync(batch, parts)

    def close(self) -> None:
        self._file.close()

    def _drop_leftovers(self) -> None:
        try:
            self._file.truncate(self._end)
        except OSError as error:
            if not files.is_shortage(error):  # Some file systems need room even for this.
                raise
        else:
            self._size, self._leftovers_end = self._end, 0

    def _seal(self, batch: WalBatch, parts: list[bytes]) -> None:
        """End this file. The next is created first, so if recovery misses it, it was lost."""
        path = files.numbered(self._path.parent, batch.number + 1, files.WAL)
        header = wal_format.encode_file_header(batch.number + 1, batch.sequence + 1)
        spare, batch.spare = batch.spare, None
        if not (spare and self._reuse(spare, path, header)):
            files.replace_file(self._disk, path, header)
        successor = self._disk.open(path, writable=True)
        try:
            size_bytes = successor.size()
            self._write_and_sync(batch, parts)
            self._file, successor = successor, self._file
            self._path, self._end = path, FIRST_BATCH_OFFSET
            self._size = self._leftovers_end = size_bytes
        finally:
            successor.close()

    def _reuse(self, spare: Path, path: Path, header: bytes) -> bool:
        """Try to make `spare` the file at `path`.

        Either way, `spare` no longer exists afterwards.
        """
        try:
            with closing(self._disk.open(spare, writable=True)) as file:
                if file.link_count() > 1:  # It is also under `damaged/`, or in a backup.
                    return False
                files.write_all(file, 0, [header, END_MARK])
                files.sync_file(file, spare)
            self._disk.rename(spare, path)
        finally:
            self._disk.remove(spare)
        files.sync_directory(self._disk, path.parent)
        return True

    def _write_and_sync(self, batch: WalBatch, parts: list[bytes]) -> None:
        buffers, end = parts, batch.offset + batch.size
        if end < self._leftovers_end:
            buffers = [*parts, END_MARK]
        elif (
            end > self._size
            and batch.size * _SMALL_BATCHES_PER_PADDING <= len(self._padding)
            and batch.kind is BatchKind.PLAIN
        ):
            buffers = [*parts, self._padding]
        written = self._file.write(batch.offset, buffers[: files.PARTS_PER_WRITE])
        if len(buffers) > files.PARTS_PER_WRITE and end < self._leftovers_end:
            self._file.write(end, [END_MARK])
        if written < batch.size:
            files.write_all(self._file, batch.offset + written, files.skip_bytes(parts, written))
        self._size = max(self._size, batch.offset + written, end)
        files.sync_file(self._file, self._path)
        self._end = end
