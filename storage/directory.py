"""A node's data directory: its lock, its format version, and what lives inside."""

import errno
from functools import partial
from pathlib import Path
from typing import Self

import trio
from msgspec.structs import replace
from structlog.typing import FilteringBoundLogger

from storage import files, formats, transfer
from storage.cache import EntryCache
from storage.disk import Disk, Lock, UnsyncedDisk
from storage.errors import ShortageError, StorageError, SyncError
from storage.limits import StorageLimits
from storage.recovery import StoreRecovery, create_store
from storage.reserve import ReservedSpace
from storage.store import DAMAGED, Store

MARKER = "leveret.format"
RECORD = ".record"
STORE = "store"
WORKERS = "workers"  # Each secondary worker has a data directory of its own in here.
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
        return read_record(self._disk, self.path, name)

    def write_record(self, name: str, data: bytes) -> None:
        write_record(self._disk, self.path, name, data)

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

    # Sharing the disk with other workers

    def promised_bytes(self) -> int:
        return self._reserve.promised_bytes() if self._reserve else 0

    def leave_free(self, size_bytes: int) -> None:
        if self._reserve:
            self._reserve.others_bytes = size_bytes

    # The directories of secondary workers

    def worker_numbers(self) -> list[int]:
        with files.as_storage_error(f"list {self.path / WORKERS}"):
            return worker_numbers(self._disk, self.path)

    def worker_path(self, number: int) -> Path:
        return worker_path(self.path, number)

    def open_worker(self, number: int) -> Self:
        return self.open(self._disk, self.worker_path(number))

    def drop_worker(self, number: int, is_empty: bool) -> Path | None:
        """Remove a worker's directory, or keep it under `damaged/` and return its new place."""
        disk, path, kept_in = self._disk, self.worker_path(number), None
        with files.as_storage_error(f"remove {path}"):
            if is_empty and not disk.exists(path / DAMAGED):
                disk.remove(path)
            else:
                kept_in = files.next_numbered_directory(disk, self.path / DAMAGED)
                disk.rename(path, kept_in)
                files.sync_directory(disk, kept_in.parent)
            files.sync_directory(disk, path.parent)
        return kept_in

    # Moving replicas between stores, none of which may be open

    def create_store(self, store_id: int) -> None:
        with files.as_storage_error(f"create {self.path / STORE}"):
            create_store(self._disk, self.path / STORE, store_id * transfer.FILE_NUMBERS_PER_STORE)
            files.sync_directory(self._disk, self.path)

    @property
    def store_id(self) -> int | None:
        """Known after `read_last_ticket`. None if there is no store."""
        read = self._already_read
        return read.next_file_number // transfer.FILE_NUMBERS_PER_STORE if read else None

    def stored_groups(self) -> list[int]:
        with files.as_storage_error(f"open {self.path / STORE}"):
            return list(StoreRecovery(self._disk, self.path / STORE).states)

    async def empty_wal(self, log: FilteringBoundLogger, limits: StorageLimits) -> None:
        self.read_last_ticket()
        if not (self._already_read and self._already_read.replayed):
            self._already_read = None
            return
        store = self.open_store(log, limits)
        async with trio.open_nursery() as nursery:
            nursery.start_soon(store.run)
            is_done = await store.checkpoint()
            await store.close()
        if not is_done:
            raise ShortageError(
                f"Cannot move replicas out of or into {self.path}: No space left on device. Free "
                "some, or start with the earlier number of --workers."
            )

    def move_replicas(self, groups: list[int], target: "DataDirectory") -> None:
        with files.as_storage_error(f"move replicas from {self.path} to {target.path}"):
            transfer.move_replicas(self._disk, groups, self.path / STORE, target.path / STORE)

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
            if not (files.is_shortage(error) and self._release_reserves()):
                raise
        return Store(disk, self.path / name, log, limits, self._cache, reserve)

    def _release_reserves(self) -> bool:
        """Delete this worker's reserve, or else those of the workers that start after it."""
        if self._reserve and self._reserve.release():
            return True
        paths = [self.worker_path(number) / _RESERVE_FILE for number in self.worker_numbers()]
        held = [path for path in paths if self._disk.exists(path)]
        for path in held:
            self._disk.remove(path)
        return bool(held)


def read_record(disk: Disk, data_directory: Path, name: str) -> bytes | None:
    path = data_directory / (name + RECORD)
    with files.as_storage_error(f"read {path}"):
        if not disk.exists(path):
            return None
    return formats.unwrap(formats.RECORD_MAGIC, files.read_at(disk, path, 0), path)


def write_record(disk: Disk, data_directory: Path, name: str, data: bytes) -> None:
    """Replace a small file atomically and durably."""
    path = data_directory / (name + RECORD)
    with files.as_storage_error(f"write {path}"):
        files.replace_file(disk, path, formats.wrap(formats.RECORD_MAGIC, data))


def remove_record(disk: Disk, data_directory: Path, name: str) -> None:
    path = data_directory / (name + RECORD)
    with files.as_storage_error(f"remove {path}"):
        disk.remove(path)
        files.sync_directory(disk, data_directory)


def worker_path(data_directory: Path, number: int) -> Path:
    return data_directory / WORKERS / str(number)


def worker_numbers(disk: Disk, data_directory: Path) -> list[int]:
    parent = data_directory / WORKERS
    names = disk.names(parent) if disk.exists(parent) else []
    return sorted(int(name) for name in names if name.isdecimal())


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
