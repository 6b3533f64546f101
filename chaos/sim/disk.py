"""An in-memory disk that loses as much as POSIX allows, driven by one random generator.

Every file and directory has two states: what the page cache shows, and what is durable.
"""

import errno
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from copy import deepcopy
from pathlib import Path
from random import Random
from typing import TypeVar

import trio

from chaos.sim.inodes import Directory, Inode, NameChange, assign, make_durable
from chaos.sim.runtime import sleep_shielded
from storage.disk import Buffer, File, Lock, OnDone, Worker

T = TypeVar("T")

_HUNG_POLL_S = 0.1


class SimulatedCrash(BaseException):
    """Unwinds a process that has died. It is a `BaseException`, so no node can catch it."""


class SimulatedDisk:
    """Keeps one machine's files in memory, and injects the faults of its disk.

    Set `capacity_bytes` and `sync_latency_s` at any time to fill or slow the disk.
    After a `SimulatedCrash`, every call raises again until `crash`, `power_cut` or `wipe`.
    """

    CAPACITY_BYTES = 1 << 40

    def __init__(self, random: Random, sector_bytes: int = 512) -> None:
        self.capacity_bytes = self.CAPACITY_BYTES
        self.sync_latency_s = 0.001  # Each sync takes between half and twice this.
        self.operation_count = 0  # Calls that changed or synced something.
        self.sync_count = 0
        self._random = random
        self._sector_bytes = sector_bytes
        self._root = Directory()
        self._unsynced_names: list[NameChange] = []
        self._handles: dict[_Handle, None] = {}
        self._workers: list[_SimulatedWorker] = []
        self._operations_left: int | None = None
        self._syncs_before_failure: int | None = None
        self.is_down = False
        self.is_hung = False  # While it is set, no worker's job takes effect or returns.
        self.hung_jobs = 0  # How many have waited for that.
        self.on_call: Callable[[], None] | None = None  # Runs at every call, reads included.

    # Faults.

    def crash_after(self, operations: int | None) -> None:
        """Let this many more operations finish, and crash in the next. `None` cancels that."""
        self._operations_left = operations

    def fail_sync_after(self, syncs: int | None = 0) -> None:
        """Fail one sync. Its data stays readable, but a later sync will not write it."""
        self._syncs_before_failure = syncs

    def crash(self) -> None:
        """The process dies, part-way through any job. The page cache survives."""
        for worker in self._workers:
            if worker.job and not self.is_down:
                self._operations_left = self._random.randrange(1 << self._random.randrange(5))
                with suppress(SimulatedCrash, Exception):  # The caller is dead.
                    worker.job()
            worker.is_dead = True
        self._workers.clear()
        self._handles.clear()
        self._operations_left, self.is_down = None, False

    def power_cut(self) -> None:
        """Crash, and keep none, all or any part of what was not synced."""
        self.crash()
        excess_bytes = max(0, self.used_bytes - self.capacity_bytes)
        for change in self._unsynced_names:
            if self._random.random() < 0.5:
                make_durable(change)
        self._unsynced_names.clear()
        self._root.lose_power(self._random, self._sector_bytes)
        # On a real disk, a removed file that can come back still has its blocks.
        self.capacity_bytes = max(self.capacity_bytes, self.used_bytes - excess_bytes)

    def wipe(self) -> None:
        """Crash, and come back with a new disk."""
        self.crash()
        self._root, self._unsynced_names = Directory(), []

    def image(self) -> "SimulatedDisk":
        """Copy the disk as a volume snapshot would. The copy holds what a power cut leaves."""
        copy = SimulatedDisk(Random(self._random.getrandbits(64)), self._sector_bytes)
        copy._root, copy._unsynced_names = deepcopy((self._root, self._unsynced_names))
        copy.power_cut()
        return copy

    def restore(self, image: "SimulatedDisk") -> None:
        """Crash, and come back with the files of `image`."""
        self.wipe()
        self._root = deepcopy(image._root)

    def flip_bit(self, path: Path, offset: int | None = None) -> int:
        """Flip a bit in both the cached and the durable data. Returns the offset of its byte."""
        inode = self._inode(path)
        offset = self._random.randrange(len(inode.cache)) if offset is None else offset
        inode.flip(offset, 1 << self._random.randrange(8))
        return offset

    def files(self, under: Path = Path("/")) -> dict[Path, int]:
        """The size of the data in every file at any depth, in order of name."""
        return {path: len(inode.cache) for path, inode in self._walk(under)}

    def names_of(self, path: Path, under: Path = Path("/")) -> list[Path]:
        """The hard links to a file."""
        wanted = self._inode(path)
        return [name for name, inode in self._walk(under) if inode is wanted]

    def synced_bytes(self, path: Path) -> bytes:
        """What a power cut is sure to leave of a file's data."""
        return bytes(self._inode(path).durable)

    @property
    def used_bytes(self) -> int:
        """The space in use. A removed file counts for as long as it is open."""
        inodes = dict.fromkeys(self._root.inodes())
        inodes.update((each.node, None) for each in self._handles if isinstance(each.node, Inode))
        return sum(inode.size for inode in inodes)

    @property
    def open_file_count(self) -> int:
        return sum(isinstance(handle.node, Inode) for handle in self._handles)

    # The `Disk` interface.

    def create(self, path: Path) -> File:
        self._operate()
        if not self.exists(path):
            self._change_names((self._directory(path.parent), path.name, Inode()))
        self._inode(path).truncate(0)
        return self.open(path, writable=True)

    def open(self, path: Path, *, writable: bool = False) -> File:
        return _SimulatedFile(self, self._inode(path), writable)

    def exists(self, path: Path) -> bool:
        try:
            self._find(path)
        except FileNotFoundError:
            return False
        return True

    def names(self, directory: Path) -> list[str]:
        return sorted(self._directory(directory).cache)

    def make_directory(self, path: Path) -> None:
        self._add_name(path, Directory())

    def sync_directory(self, path: Path) -> None:
        directories = [self._directory(path)]
        if self._sync_fails():
            raise _error(errno.EIO, path)
        syncing: list[NameChange] = []
        waiting: list[NameChange] = []
        for change in reversed(self._unsynced_names):
            touched = [directory for directory, _, _ in change]
            if any(directory in directories for directory in touched):
                directories += [each for each in touched if each not in directories]
                syncing.append(change)  # A rename also syncs its other directory's older changes.
            else:
                waiting.append(change)
        for change in reversed(syncing):
            make_durable(change)
        self._unsynced_names = waiting[::-1]

    def rename(self, source: Path, target: Path) -> None:
        self._operate()
        self._change_names(
            (self._directory(source.parent), source.name, None),
            (self._directory(target.parent), target.name, self._find(source)),
        )

    def link(self, source: Path, target: Path) -> None:
        self._add_name(target, self._inode(source))

    def remove(self, path: Path) -> None:
        self._operate()
        if self.exists(path):
            self._change_names((self._directory(path.parent), path.name, None))

    def lock(self, directory: Path) -> Lock:
        node = self._directory(directory)
        if any(handle.node is node for handle in self._handles):
            raise _error(errno.EWOULDBLOCK, directory)
        return _Handle(self, node)

    def free_bytes(self, directory: Path) -> int:
        self._find(directory)
        return self._free_bytes()

    def worker(self) -> Worker:
        self._workers.append(_SimulatedWorker(self))
        return self._workers[-1]

    # Shared with the handles below.

    def _free_bytes(self) -> int:
        return max(0, self.capacity_bytes - self.used_bytes)

    def _operate(self) -> None:
        if self._operations_left == 0:
            self.is_down = True
        if self.is_down:
            raise SimulatedCrash
        if self._operations_left is not None:
            self._operations_left -= 1
        self.operation_count += 1

    def _sync_fails(self) -> bool:
        self._operate()
        self.sync_count += 1
        left = self._syncs_before_failure
        self._syncs_before_failure = left - 1 if left else None
        return left == 0

    def _latency_s(self, syncs: float) -> float:
        return syncs * self.sync_latency_s * self._random.uniform(0.5, 2)

    def _add_name(self, path: Path, node: Inode | Directory) -> None:
        self._operate()
        if self.exists(path):
            raise _error(errno.EEXIST, path)
        self._change_names((self._directory(path.parent), path.name, node))

    def _change_names(self, *change: tuple[Directory, str, Inode | Directory | None]) -> None:
        for directory, name, node in change:
            assign(directory.cache, name, node)
        self._unsynced_names.append(change)

    def _find(self, path: Path) -> Inode | Directory:
        if self.is_down:
            raise SimulatedCrash
        if self.on_call:
            self.on_call()
        node: Inode | Directory = self._root
        for name in path.parts[1:] if path.is_absolute() else path.parts:
            if not isinstance(node, Directory):
                raise _error(errno.ENOTDIR, path)
            if name not in node.cache:
                raise _error(errno.ENOENT, path)
            node = node.cache[name]
        return node

    def _inode(self, path: Path) -> Inode:
        if isinstance(node := self._find(path), Inode):
            return node
        raise _error(errno.EISDIR, path)

    def _directory(self, path: Path) -> Directory:
        if isinstance(node := self._find(path), Directory):
            return node
        raise _error(errno.ENOTDIR, path)

    def _walk(self, path: Path) -> Iterator[tuple[Path, Inode]]:
        for name, node in sorted(self._directory(path).cache.items()):
            if isinstance(node, Inode):
                yield path / name, node
            else:
                yield from self._walk(path / name)


class _Handle:
    """An open file or a lock. A crash of its process releases it."""

    def __init__(self, disk: SimulatedDisk, node: Inode | Directory) -> None:
        self.node = node
        self._disk = disk
        disk._handles[self] = None

    def close(self) -> None:
        self._disk._handles.pop(self, None)


class _SimulatedFile(_Handle):
    """Reads and writes one file's page cache, and makes it durable on a sync."""

    def __init__(self, disk: SimulatedDisk, inode: Inode, writable: bool) -> None:
        super().__init__(disk, inode)
        self._inode = inode
        self._writable = writable

    def read(self, offset: int, size: int) -> bytes:
        self._check_alive()
        return bytes(self._inode.cache[offset : offset + size])

    def write(self, offset: int, buffers: Sequence[Buffer]) -> int:
        self._check_writable()
        data = b"".join(buffers)
        if offset + len(data) > self._inode.size:
            data = data[: max(0, self._inode.size + self._disk._free_bytes() - offset)]
        try:
            self._disk._operate()
        except SimulatedCrash:
            self._inode.write(offset, data[: self._disk._random.randint(0, len(data))])
            raise
        if not data and any(buffers):
            raise _error(errno.ENOSPC)
        self._inode.write(offset, data)
        return len(data)

    def size(self) -> int:
        self._check_alive()
        return self._inode.size

    def link_count(self) -> int:
        return sum(inode is self._inode for _, inode in self._disk._walk(Path("/")))

    def truncate(self, size: int) -> None:
        self._check_writable()
        self._disk._operate()
        self._inode.truncate(size)

    def allocate(self, size: int) -> None:
        self._check_writable()
        self._disk._operate()
        if size > self._disk._free_bytes():
            raise _error(errno.ENOSPC)
        self._inode.allocated_bytes = size

    def sync(self) -> None:
        self._check_alive()
        if self._disk._sync_fails():
            self._inode.dirty.clear()
            raise _error(errno.EIO)
        self._inode.sync()

    def _check_alive(self) -> None:
        if self._disk.is_down or self not in self._disk._handles:
            raise SimulatedCrash
        if self._disk.on_call:
            self._disk.on_call()

    def _check_writable(self) -> None:
        self._check_alive()
        if not self._writable:
            raise _error(errno.EBADF)


class _SimulatedWorker:
    """Replaces a disk thread. It runs each job in one step, between two virtual delays."""

    def __init__(self, disk: SimulatedDisk) -> None:
        self.job: Callable[[], object] | None = None  # Under way, and yet to take effect.
        self.is_dead = False
        self._disk = disk
        self._lock = trio.StrictFIFOLock()

    async def run(self, job: Callable[[], T], is_brief: bool = False) -> T:
        async with self._lock:
            self.job = job
            await self._spend(0.5)
            self.job, syncs_before = None, self._disk.sync_count
            result = job()
            await self._spend(max(0.0, self._disk.sync_count - syncs_before - 0.5))
            return result

    def try_start(self, job: Callable[[], None], on_done: OnDone) -> bool:
        """A simulated job always has a task, which spends its time and ends at a crash."""
        return False

    def close(self) -> None:
        """There is no thread to stop."""

    async def _spend(self, syncs: float) -> None:
        if not self.is_dead:
            await sleep_shielded(self._disk._latency_s(syncs))
        self._disk.hung_jobs += self._disk.is_hung and not self.is_dead
        while self._disk.is_hung and not self.is_dead:
            await sleep_shielded(_HUNG_POLL_S)
        if self.is_dead:
            await trio.lowlevel.checkpoint_if_cancelled()
            raise SimulatedCrash


def _error(code: int, path: Path | None = None) -> OSError:
    return OSError(code, os.strerror(code), path and str(path))
