"""The storage side of InstallSnapshot: stage the live entries, then switch in one WAL record."""

import errno
from collections.abc import Callable, Iterable
from functools import partial
from itertools import chain

import trio

from storage import files, formats
from storage.context import StoreContext
from storage.entry import Entry, Snapshot
from storage.errors import SyncError
from storage.ranges import IndexRanges
from storage.records import Segment, SnapshotInstalled
from storage.state import snapshot_size


class SnapshotInstall:
    """Stages a received snapshot's entries in segments, and then switches the log to it.

    The caller must end it with `commit` or `abort`, even after cancellation. On a full disk it
    waits for a while and then raises `OSError`, since the staged files may be what fills the disk.
    """

    def __init__(
        self,
        group: int,
        held_through: int,
        context: StoreContext,
        switch: Callable[[SnapshotInstalled], None],
    ) -> None:
        self.held_through = held_through  # The sender sends the live entries above this.
        self._group = group
        self._context = context
        self._switch = switch
        self._last_index = held_through
        self._buffered: list[Entry] = []  # At most one segment's worth, between calls.
        self._buffered_bytes = 0
        self._staged: list[Segment] = []
        self._staged_indexes = IndexRanges()
        self._is_prepared = True
        self._is_over = False

    async def add(self, entries: Iterable[Entry]) -> None:
        """Stage entries in ascending order. They need not be neighbours."""
        limits = self._context.limits
        for entry in entries:
            if entry.index <= self._last_index:
                raise ValueError(f"entry {entry.index} does not come after {self._last_index}")
            self._buffered.append(entry)
            self._buffered_bytes += formats.FRAME_BYTES + len(entry.data)
            self._last_index, self._is_prepared = entry.index, False
            if (
                self._buffered_bytes >= limits.segment_bytes
                or len(self._buffered) >= limits.segment_entries
            ):
                await self._stage_buffered()

    async def prepare(self) -> None:
        """Make all that was added durable."""
        await self._stage_buffered()
        disk, directory = self._context.files.disk, self._context.files.directory
        await self._run_when_room(0, partial(files.sync_directory, disk, directory))
        self._is_prepared = True

    def commit(self, snapshot: Snapshot) -> None:
        """Drop all entries above `held_through`, and continue the log from `snapshot`."""
        if self._is_over or not self._is_prepared:
            raise ValueError("an install is committed once, after it is prepared")
        wanted = snapshot.live.above(self.held_through)
        if self._staged_indexes.union(wanted) != self._staged_indexes:
            raise ValueError(f"the snapshot of group {self._group} lacks some of its live entries")
        if not self._context.reserve.fits_at_all(snapshot_size(snapshot)):
            raise self._no_room()
        self._switch(SnapshotInstalled(snapshot, self.held_through, self._staged))
        self._is_over, self._staged = True, []

    def abort(self) -> None:
        """Remove what was staged. Does nothing after `commit`."""
        self._context.remover.remove_soon(map(self._context.files.path, self._staged))
        self._is_over, self._staged, self._buffered = True, [], []

    async def _stage_buffered(self) -> None:
        if self._buffered:
            await self._run_when_room(self._buffered_bytes, partial(self._write, self._buffered))
            self._buffered, self._buffered_bytes = [], 0
        if self._is_over:  # Aborted while the worker wrote.
            self.abort()

    def _write(self, entries: list[Entry]) -> None:
        number = next(self._context.file_numbers)
        sizes = {entry.index: formats.FRAME_BYTES + len(entry.data) for entry in entries}
        frames = chain.from_iterable(formats.encode_frame(self._group, each) for each in entries)
        segment = self._context.files.write_segment(number, self._group, sizes, frames)
        self._staged.append(segment)  # An abort during the write has replaced the list.
        self._staged_indexes = self._staged_indexes.union(IndexRanges.from_sorted(sizes))

    async def _run_when_room(self, size_bytes: int, job: Callable[[], None]) -> None:
        context = self._context
        deadline = trio.current_time() + context.limits.install_timeout_s
        while not self._is_over:
            try:
                if not size_bytes or context.reserve.room_bytes() >= size_bytes:
                    await context.worker.run(job)
                    return
            except SyncError as error:
                context.wal.fail(error)
                raise
            except OSError as error:
                if not files.is_shortage(error):
                    failure = SyncError(context.files.directory, error)
                    context.wal.fail(failure)
                    raise failure from error
            if trio.current_time() >= deadline:
                raise self._no_room()
            await trio.sleep(context.limits.full_retry_s)

    def _no_room(self) -> OSError:
        self._context.log.warning("a snapshot does not fit on the disk", group=self._group)
        return OSError(errno.ENOSPC, "there is no room for the snapshot")
