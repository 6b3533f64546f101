"""The interface to the disk, which the simulator replaces, and its real implementation.

No other module touches files or threads. Failures raise `OSError`.
"""

import fcntl
import os
import queue
import shutil
import sys
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVar, cast

import outcome
import trio

T = TypeVar("T")
Buffer = bytes | memoryview
OnDone = Callable[[outcome.Outcome[Any]], None]
# Has the event loop call a function, for another thread. It returns False if it cannot do so now.
TryCallFromThread = Callable[[Callable[[], None]], bool]


class File(Protocol):
    """An open file, with blocking reads and writes at given offsets."""

    def read(self, offset: int, size: int) -> bytes:
        """Fewer than `size` bytes come back only at the end of the file."""

    def write(self, offset: int, buffers: Sequence[Buffer]) -> int:
        """Write a few buffers end to end, and return how many bytes fitted."""

    def size(self) -> int: ...

    def link_count(self) -> int:
        """The number of hard links to the file."""

    def truncate(self, size: int) -> None: ...

    def allocate(self, size: int) -> None:
        """Make an empty file take up `size` bytes of the disk."""

    def sync(self) -> None: ...

    def close(self) -> None: ...


class Lock(Protocol):
    """An exclusive lock on a directory, which `close` releases."""

    def close(self) -> None: ...


class Worker(Protocol):
    """Runs blocking disk jobs for the event loop, one at a time."""

    async def run(self, job: Callable[[], T], is_brief: bool = False) -> T:
        """Run a blocking job. Cancellation can keep it from starting, but never abandons it.

        A brief job is one small write and sync. It may be done at once, without yielding.
        """

    def try_start(self, job: Callable[[], None], on_done: OnDone) -> bool:
        """Begin a brief job for which no task waits, or return False to ask for `run` instead.

        `on_done` gets its outcome on the event loop, perhaps before this returns.
        """

    def close(self) -> None: ...


class Disk(Protocol):
    """The file system operations that storage uses."""

    def create(self, path: Path) -> File:
        """Open a file for writing, emptying it if it exists."""

    def open(self, path: Path, *, writable: bool = False) -> File: ...

    def exists(self, path: Path) -> bool: ...

    def names(self, directory: Path) -> list[str]:
        """What a directory holds, sorted."""

    def make_directory(self, path: Path) -> None: ...

    def sync_directory(self, path: Path) -> None: ...

    def rename(self, source: Path, target: Path) -> None: ...

    def link(self, source: Path, target: Path) -> None: ...

    def remove(self, path: Path) -> None:
        """Remove a file, or a directory with all it holds. One that is missing is no error."""

    def lock(self, directory: Path) -> Lock:
        """Hold a directory until `close` or exit. Raises `BlockingIOError` if it is held."""

    def free_bytes(self, directory: Path) -> int: ...

    def worker(self) -> Worker: ...


class LocalFile:
    """An open file on the real file system."""

    def __init__(self, path: Path, flags: int) -> None:
        self.descriptor = os.open(path, flags, 0o600)

    def read(self, offset: int, size: int) -> bytes:
        data = os.pread(self.descriptor, size, offset)
        while len(data) < size and (
            more := os.pread(self.descriptor, size - len(data), offset + len(data))
        ):
            data += more
        return data

    def write(self, offset: int, buffers: Sequence[Buffer]) -> int:
        return os.pwritev(self.descriptor, buffers, offset)

    def size(self) -> int:
        return os.fstat(self.descriptor).st_size

    def link_count(self) -> int:
        return os.fstat(self.descriptor).st_nlink

    def truncate(self, size: int) -> None:
        os.ftruncate(self.descriptor, size)

    def allocate(self, size: int) -> None:
        if sys.platform == "darwin":
            self.write(0, [bytes(size)])
        else:
            os.posix_fallocate(self.descriptor, 0, size)

    def sync(self) -> None:
        if sys.platform == "darwin":  # On macOS, only this call flushes the drive's cache.
            fcntl.fcntl(self.descriptor, fcntl.F_FULLFSYNC)
        else:
            os.fdatasync(self.descriptor)

    def close(self) -> None:
        descriptor, self.descriptor = self.descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)


_IN_PLACE_S = 0.001
_Request = tuple[Callable[[], object], OnDone, trio.lowlevel.TrioToken]


class ThreadWorker:
    """Runs disk jobs on its own thread, so that a sync never waits for Trio's shared pool.

    On a fast disk, handing a brief job to the thread and back costs more than the job. So those run
    in place for as long as they are measured to be quick.
    """

    def __init__(self, try_call_from_thread: TryCallFromThread) -> None:
        self._try_call_from_thread = try_call_from_thread
        self._requests: queue.SimpleQueue[_Request | None] = queue.SimpleQueue()
        self._thread: threading.Thread | None = None
        self._brief_job_s = 2 * _IN_PLACE_S  # A moving average.

    async def run(self, job: Callable[[], T], is_brief: bool = False) -> T:
        await trio.lowlevel.checkpoint_if_cancelled()
        if is_brief:
            if self._brief_job_s < _IN_PLACE_S:
                return self._timed(job)
            job = partial(self._timed, job)
        self._submit(job, partial(trio.lowlevel.reschedule, trio.lowlevel.current_task()))
        result = await trio.lowlevel.wait_task_rescheduled(lambda _: trio.lowlevel.Abort.FAILED)
        return cast(T, result)

    def try_start(self, job: Callable[[], None], on_done: OnDone) -> bool:
        if self._brief_job_s < _IN_PLACE_S:
            on_done(outcome.capture(self._timed, job))
        else:
            self._submit(partial(self._timed, job), on_done)
        return True

    def close(self) -> None:
        if self._thread is not None:
            self._thread = None
            self._requests.put(None)

    def _timed(self, job: Callable[[], T]) -> T:
        started = time.perf_counter()
        result = job()
        self._brief_job_s += (time.perf_counter() - started - self._brief_job_s) / 16
        return result

    def _submit(self, job: Callable[[], object], on_done: OnDone) -> None:
        if self._thread is None:
            self._thread = threading.Thread(target=self._serve, name="disk", daemon=True)
            self._thread.start()
        self._requests.put((job, on_done, trio.lowlevel.current_trio_token()))

    def _serve(self) -> None:
        while request := self._requests.get():
            self._do(*request)
            del request  # An idle thread must not keep its last batch alive.

    def _do(
        self, job: Callable[[], object], on_done: OnDone, token: trio.lowlevel.TrioToken
    ) -> None:
        report = partial(on_done, outcome.capture(job))
        if not self._try_call_from_thread(report):
            with suppress(trio.RunFinishedError):
                token.run_sync_soon(report)


class LocalDisk:
    """The machine's own file system."""

    def __init__(self, try_call_from_thread: TryCallFromThread = lambda call: False) -> None:
        """Without that function, workers report through Trio, which takes a turn longer."""
        self._try_call_from_thread = try_call_from_thread

    def create(self, path: Path) -> File:
        return LocalFile(path, os.O_RDWR | os.O_CREAT | os.O_TRUNC)

    def open(self, path: Path, *, writable: bool = False) -> File:
        return LocalFile(path, os.O_RDWR if writable else os.O_RDONLY)

    def exists(self, path: Path) -> bool:
        try:
            os.stat(path)
        except FileNotFoundError:  # Any other error is raised: unreadable is not absent.
            return False
        return True

    def names(self, directory: Path) -> list[str]:
        return sorted(os.listdir(directory))

    def make_directory(self, path: Path) -> None:
        os.mkdir(path)

    def sync_directory(self, path: Path) -> None:
        descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)

    def rename(self, source: Path, target: Path) -> None:
        os.replace(source, target)

    def link(self, source: Path, target: Path) -> None:
        os.link(source, target)

    def remove(self, path: Path) -> None:
        if path.is_dir():
            shutil.rmtree(path)
        else:
            path.unlink(missing_ok=True)

    def lock(self, directory: Path) -> Lock:
        handle = LocalFile(directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            fcntl.flock(handle.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            handle.close()
            raise
        return handle

    def free_bytes(self, directory: Path) -> int:
        return shutil.disk_usage(directory).free

    def worker(self) -> Worker:
        return ThreadWorker(self._try_call_from_thread)


class UnsyncedFile:
    """Wraps a file and skips its syncs."""

    def __init__(self, file: File) -> None:
        self.read, self.write, self.size = file.read, file.write, file.size
        self.truncate, self.allocate, self.close = file.truncate, file.allocate, file.close
        self.link_count = file.link_count

    def sync(self) -> None:
        """Nothing here has to survive a restart."""


class InlineWorker:
    """Runs disk jobs on the event loop, for a disk that never waits for a sync."""

    async def run(self, job: Callable[[], T], is_brief: bool = False) -> T:
        await trio.lowlevel.checkpoint()
        return job()

    def try_start(self, job: Callable[[], None], on_done: OnDone) -> bool:
        on_done(outcome.capture(job))
        return True

    def close(self) -> None:
        """There is no thread to stop."""


class UnsyncedDisk:
    """Wraps a disk and skips its syncs, for data that is deleted at the next start."""

    def __init__(self, disk: Disk) -> None:
        self._disk = disk
        self.exists, self.names, self.make_directory = disk.exists, disk.names, disk.make_directory
        self.rename, self.link, self.remove = disk.rename, disk.link, disk.remove
        self.lock, self.free_bytes = disk.lock, disk.free_bytes

    def create(self, path: Path) -> File:
        return UnsyncedFile(self._disk.create(path))

    def open(self, path: Path, *, writable: bool = False) -> File:
        return UnsyncedFile(self._disk.open(path, writable=writable))

    def sync_directory(self, path: Path) -> None:
        """Nothing here has to survive a restart."""

    def worker(self) -> Worker:
        return InlineWorker()
