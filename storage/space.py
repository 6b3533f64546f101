"""Frees disk space: the reserve for a full disk, and files that are no longer needed."""

from collections.abc import Iterable, Iterator
from contextlib import closing, contextmanager
from functools import partial
from pathlib import Path

import trio

from storage import files
from storage.cache import LogFileReader
from storage.disk import Disk, Worker


class ReservedSpace:
    """Reserves space in the file `ballast`, so that a full disk can still take acks and votes."""

    def __init__(self, disk: Disk, path: Path, size_bytes: int) -> None:
        self._disk = disk
        self._path = path
        self.size_bytes = size_bytes
        self.is_missing = size_bytes > 0
        if self.is_missing and disk.exists(path):
            with closing(disk.open(path)) as file:
                self.is_missing = file.size() < size_bytes

    def release(self) -> bool:
        """Delete the file, and return whether that freed any space."""
        if self.is_missing or not self.size_bytes:
            return False
        self._disk.remove(self._path)
        self.is_missing = True
        return True

    def restore(self) -> None:
        """Reserve the space again, if at least as much would stay free."""
        if not self.is_missing or self._disk.free_bytes(self._path.parent) < 2 * self.size_bytes:
            return
        try:
            with closing(self._disk.create(self._path)) as file:
                file.allocate(self.size_bytes)
            self.is_missing = False
        except OSError as error:
            if not files.is_shortage(error):
                raise
            self._disk.remove(self._path)


class ObsoleteFileRemover:
    """Removes each file once the WAL batch that made it useless is synced."""

    def __init__(
        self, disk: Disk, worker: Worker, reader: LogFileReader, synced_ticket: int
    ) -> None:
        self._disk = disk
        self._worker = worker
        self._reader = reader
        self._synced_ticket = synced_ticket
        self._pending: list[tuple[int, Path]] = []
        self._held: list[tuple[int, Path]] | None = None
        self._idle = trio.lowlevel.ParkingLot()

    def remove_after(self, ticket: int, paths: Iterable[Path]) -> None:
        pending = self._pending if self._held is None else self._held
        pending.extend((ticket, path) for path in paths)
        self.note_synced(self._synced_ticket)

    def remove_soon(self, paths: Iterable[Path]) -> None:
        """Remove files that nothing on disk refers to, without waiting for a sync."""
        self._pending.extend((0, path) for path in paths)
        self.note_synced(self._synced_ticket)

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Keep the files that are in use now, while another thread reads them."""
        held: list[tuple[int, Path]] = []
        self._held = held
        try:
            yield
        finally:
            self._held = None
            self._pending += held
            self.note_synced(self._synced_ticket)

    def note_synced(self, ticket: int) -> None:
        self._synced_ticket = ticket
        if self._pending:
            self._idle.unpark()

    async def run(self) -> None:
        """Remove files as they become due. The next start removes any that cancellation leaves."""
        while True:
            due = [path for ticket, path in self._pending if ticket <= self._synced_ticket]
            if not due:
                await self._idle.park()
                continue
            self._pending = [each for each in self._pending if each[0] > self._synced_ticket]
            for path in due:
                self._reader.forget(path)
            await self._worker.run(partial(self._remove, due))

    def _remove(self, paths: list[Path]) -> None:
        for path in paths:
            self._disk.remove(path)
