"""Removes the files that a store no longer needs."""

from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import islice
from pathlib import Path

import trio

from storage.cache import LogFileReader
from storage.disk import Disk, Worker

_FILES_PER_JOB = 64

_Removal = tuple[int, Iterator[Path]]  # The ticket to wait for, and the files.


class ObsoleteFileRemover:
    """Removes each file once the WAL batch that made it useless is synced."""

    def __init__(
        self, disk: Disk, worker: Worker, reader: LogFileReader, synced_ticket: int
    ) -> None:
        self._disk = disk
        self._worker = worker
        self._reader = reader
        self._synced_ticket = synced_ticket
        self._pending: deque[_Removal] = deque()  # In order of ticket.
        self._held: list[_Removal] | None = None
        self._idle = trio.lowlevel.ParkingLot()

    def remove_after(self, ticket: int, paths: Iterable[Path]) -> None:
        """`paths` is read later, a few at a time."""
        pending = self._pending if self._held is None else self._held
        pending.append((ticket, iter(paths)))
        self.note_synced(self._synced_ticket)

    def remove_soon(self, paths: Iterable[Path]) -> None:
        """Remove files that nothing on disk refers to, without waiting for a sync."""
        self._pending.appendleft((0, iter(paths)))
        self.note_synced(self._synced_ticket)

    @contextmanager
    def holding(self) -> Iterator[None]:
        """Keep the files that are in use now, while another thread reads them."""
        held: list[_Removal] = []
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
            due = list(islice(self._due(), _FILES_PER_JOB))
            if not due:
                await self._idle.park()
                continue
            for path in due:
                self._reader.forget(path)
            await self._worker.run(partial(self._remove, due))

    def _due(self) -> Iterator[Path]:
        while self._pending and self._pending[0][0] <= self._synced_ticket:
            if path := next(self._pending[0][1], None):
                yield path
            else:
                self._pending.popleft()

    def _remove(self, paths: list[Path]) -> None:
        for path in paths:
            self._disk.remove(path)
