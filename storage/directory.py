"""A node's data directory: its lock, its format version, and what lives inside."""

import errno
from functools import partial
from pathlib import Path
from typing import Self

from msgspec.structs import replace
from structlog.typing import FilteringBoundLogger

from storage import files, formats
from storage.cache import EntryCache
from storage.disk import Disk, Lock, UnsyncedDisk
from storage.errors import StorageError, SyncError
from storage.limits import StorageLimits
from storage.recovery import StoreRecovery
from storage.reserve import ReservedSpace
from storage.store import DAMAGED, Store

MARKER = "leveret.format"
RECORD = ".record"
STORE = "store"
_SPOOL = "spool"
_RESERVE_FILE = "ballast"
_HARMLESS_NAMES = ("lost+found", MARKER + files.TEMPORARY)
_DEFAULT_LIMITS = StorageLimits()
_SPOOL_WAL_SHARE = 4  # A spool's checkpoints run on the Trio thread, so they are kept short.


class DataDirectory:
    """Opens the stores and records of one node. Its methods raise only `StorageError`."""

    def __init__(self, disk: Disk, path: Path, lock: Lock) -> None:
        self.path = path
        self._disk = disk
        self._lock = lock
        self._cache: EntryCache | None = None
        self._reserve: ReservedSpace | None = None
        self._already_read: StoreRecovery | None = None
        self._worker = disk.worker()

    @classmethod
    def open(cls, disk: Disk, path: Path) -> Self:
        """Create the directory if it is missing, and lock it."""
        with files.as_storage_error(f"use {path} as the data directory"):
            files.make_directories(disk, path)
            lock = lock_directory(disk, path)
            try:
                _check_or_initialize(disk, path)
            except BaseException:
                lock.close()
                raise
        return cls(disk, path, lock)

    def read_record(self, name: str) -> bytes | None:
        path = self.path / (name + RECORD)
        with files.as_storage_error(f"read {path}"):
            if not self._disk.exists(path):
                return None
        return formats.unwrap(formats.RECORD_MAGIC, files.read_at(self._disk, path, 0), path)

    def write_record(self, name: str, data: bytes) -> None:
        """Replace a small file atomically and durably."""
        path = self.path / (name + RECORD)
        with files.as_storage_error(f"write {path}"):
            files.replace_file(self._disk, path, formats.wrap(formats.RECORD_MAGIC, data))

    async def save_record(self, name: str, data: bytes) -> None:
        """Like `write_record`, but off the event loop."""
        await self._worker.run(partial(self.write_record, name, data))

    def read_last_ticket(self) -> int:
        """How far the WAL got. It changes no file, and `open_store` reuses what it has read."""
        with files.as_storage_error(f"open {self.path / STORE}"):
            if not self._disk.exists(self.path / STORE):
                return 0
            self._already_read = StoreRecovery(self._disk, self.path / STORE)
        return self._already_read.end.last_sequence

    def open_store(
        self,
        log: FilteringBoundLogger,
        limits: StorageLimits = _DEFAULT_LIMITS,
        cache: EntryCache | None = None,
    ) -> Store:
        """Recover the durable store, or start an empty one."""
        with files.as_storage_error(f"open {self.path / STORE}"):
            reserve = self._reserve = ReservedSpace(
                self._disk, self.path / _RESERVE_FILE, limits.reserve_bytes
            )
            store = self._open(self._disk, STORE, log, limits, cache, reserve)
            reserve.restore()
        return store

    def open_spool(
        self,
        log: FilteringBoundLogger,
        limits: StorageLimits = _DEFAULT_LIMITS,
        cache: EntryCache | None = None,
    ) -> Store:
        """An empty store that is never synced, for what need not survive a restart."""
        wal_file_bytes = limits.wal_file_bytes // _SPOOL_WAL_SHARE
        limits = replace(limits, wal_file_bytes=wal_file_bytes, wal_padding_bytes=0)
        with files.as_storage_error(f"open {self.path / _SPOOL}"):
            self._disk.remove(self.path / _SPOOL)
            reserve = self._reserve or ReservedSpace(self._disk, self.path / _RESERVE_FILE, 0)
            return self._open(UnsyncedDisk(self._disk), _SPOOL, log, limits, cache, reserve)

    def set_aside_store(self) -> Path:
        """Move the store, which must not be open, under `damaged/`. Returns its new place."""
        self._already_read = None
        with files.as_storage_error(f"move {self.path / STORE} aside"):
            target = files.next_numbered_directory(self._disk, self.path / DAMAGED)
            self._disk.rename(self.path / STORE, target)
            files.sync_directory(self._disk, target.parent)
            files.sync_directory(self._disk, self.path)
        return target

    def close(self) -> None:
        """Release the lock. Close the stores first."""
        self._worker.close()
        self._lock.close()

    def _open(
        self,
        disk: Disk,
        name: str,
        log: FilteringBoundLogger,
        limits: StorageLimits,
        cache: EntryCache | None,
        reserve: ReservedSpace,
    ) -> Store:
        self._cache = cache or self._cache or EntryCache(limits.entry_cache_bytes)
        already_read = self._already_read if name == STORE else None
        self._already_read = None
        try:
            return Store(disk, self.path / name, log, limits, self._cache, reserve, already_read)
        except OSError as error:
            # A node must start on a full disk, or its consumers could never empty it.
            if not (files.is_shortage(error) and self._reserve and self._reserve.release()):
                raise
        return Store(disk, self.path / name, log, limits, self._cache, reserve)


def lock_directory(disk: Disk, path: Path) -> Lock:
    try:
        return disk.lock(path)
    except BlockingIOError:
        raise StorageError(
            f"The data directory {path} is locked by another process. Stop that node, or choose "
            "another directory."
        ) from None


def check_marker(disk: Disk, path: Path) -> None:
    formats.unwrap(formats.DIRECTORY_MAGIC, files.read_at(disk, path / MARKER, 0), path / MARKER)


def _check_or_initialize(disk: Disk, path: Path) -> None:
    names = disk.names(path)
    if MARKER in names:
        check_marker(disk, path)
        files.sync_directory(disk, path)  # A crash may have left a record's name unsynced.
    elif foreign := [name for name in names if name not in _HARMLESS_NAMES]:
        raise StorageError(
            f"{path} is not a Leveret data directory: it holds {foreign[0]!r} and no {MARKER}. "
            "Choose an empty or new directory."
        )
    else:
        _sync_ancestors(disk, path)
        files.replace_file(disk, path / MARKER, formats.wrap(formats.DIRECTORY_MAGIC, b""))


def _sync_ancestors(disk: Disk, path: Path) -> None:
    """An earlier start may have made them, and crashed before it synced them."""
    for ancestor in path.parents:
        try:
            disk.sync_directory(ancestor)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EINVAL, errno.EROFS):  # Not made by us.
                raise SyncError(ancestor, error) from error
