"""How much memory the machine has, and how much of it this process uses."""

import ctypes
import os
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

import psutil

CGROUPS = Path("sys/fs/cgroup")
DEFAULT_MEMORY_FRACTION = 0.6  # Of the machine's, unless the node is given a limit.
TRIM_ABOVE = 0.75  # Of the memory limit.
TRIM_EVERY_S = 0.2
SMALL_NODE_BYTES = 1 << 30
M_TRIM_THRESHOLD, M_MMAP_THRESHOLD, M_ARENA_MAX = -1, -3, -8  # Options of glibc's `mallopt`.


def machine_bytes(root: Path = Path("/")) -> int:
    """The machine's memory, or the lowest limit of this process's cgroups if that is lower."""
    limits = [psutil.virtual_memory().total]
    for path in _cgroup_limit_files(root):
        with suppress(OSError, ValueError):  # No such cgroup, or "max".
            limits.append(int(path.read_text()))
    return min(limits)


def _cgroup_limit_files(root: Path) -> Iterator[Path]:
    """Yield the memory limit files of this process's cgroup and its ancestors, for v1 and v2.

    In a container the listed path may not exist, because its own cgroup is mounted as the root.
    """
    own = own_cgroups(root)
    for controller, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        cgroup = own.get(controller, Path())
        for each in (cgroup, *cgroup.parents):
            yield root / CGROUPS / controller / each / name


def own_cgroups(root: Path = Path("/")) -> dict[str, Path]:
    """This process's cgroups by controller, as relative paths. That of version 2 is under ""."""
    try:
        lines = os.fsdecode((root / "proc/self/cgroup").read_bytes()).splitlines()
    except OSError:
        return {}
    return {
        controller: Path(path.lstrip("/"))
        for _, controllers, path in (line.split(":", 2) for line in lines)
        for controller in controllers.split(",")
    }


def restart_with_system_allocator(limit_bytes: int) -> None:
    """On a small node, replace this process by one in which Python allocates through `malloc`.

    Python's own allocator is faster, but keeps a whole megabyte for as long as one object in it
    lives. After a burst, the node would stay near its limit, and its alarm might never clear.
    """
    reads_a_pipe = any("/dev/fd/" in each or "/dev/stdin" in each for each in sys.argv)
    if limit_bytes < SMALL_NODE_BYTES and "PYTHONMALLOC" not in os.environ and not reads_a_pipe:
        arguments = [sys.executable, *sys.orig_argv[1:]]
        os.execve(sys.executable, arguments, {**os.environ, "PYTHONMALLOC": "malloc"})


def tune_heap(limit_bytes: int) -> None:
    """Tell glibc how soon to give freed memory back to the system.

    A small node gives large buffers back at once, or the holes between large messages add up.
    Others keep a few, since faulting a buffer's pages in again costs more than filling it.
    """
    if not (mallopt := getattr(ctypes.CDLL(None), "mallopt", None)):
        return
    mallopt(M_ARENA_MAX, 1)  # Or each disk thread would keep freed buffers of its own.
    if limit_bytes < SMALL_NODE_BYTES:
        mallopt(M_MMAP_THRESHOLD, 1 << 20)
        mallopt(M_TRIM_THRESHOLD, 4 << 20)
    else:
        mallopt(M_MMAP_THRESHOLD, 3 << 20)
        mallopt(M_TRIM_THRESHOLD, 16 << 20)


class _HeapUsage(ctypes.Structure):
    """What glibc's `mallinfo2` returns. Only two of its ten numbers are needed."""

    _fields_ = (
        ("_before", ctypes.c_size_t * 4),
        ("mapped_bytes", ctypes.c_size_t),  # hblkhd
        ("_between", ctypes.c_size_t * 2),
        ("heap_bytes", ctypes.c_size_t),  # uordblks
        ("_after", ctypes.c_size_t * 2),
    )


class ResidentMemory:
    """Measures the process's resident memory.

    glibc keeps freed memory for later use, and that could hold the alarm for ever. So near the
    limit it is given back to the system first.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._process, self._trim_above_bytes = psutil.Process(), limit_bytes * TRIM_ABOVE
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        self._trimmed_at = 0.0
        self._heap_usage = getattr(ctypes.CDLL(None), "mallinfo2", None)
        if self._heap_usage and os.environ.get("PYTHONMALLOC") == "malloc":
            self._heap_usage.restype = _HeapUsage
            self._outside_heap_bytes = self._process.memory_info().rss - self._allocated_bytes()
        else:
            self._heap_usage = None  # It would not see what Python's own allocator holds.

    def reusable_bytes(self) -> int:
        """Freed memory that cannot be given back, as its pages also hold something that lives."""
        if self._heap_usage is None:
            return 0
        resident_bytes: int = self._process.memory_info().rss
        return max(0, resident_bytes - int(self._outside_heap_bytes) - self._allocated_bytes())

    def _allocated_bytes(self) -> int:
        assert self._heap_usage
        usage: _HeapUsage = self._heap_usage()
        return int(usage.heap_bytes + usage.mapped_bytes)

    def used_bytes(self) -> int:
        used_bytes: int = self._process.memory_info().rss
        is_due = time.monotonic() - self._trimmed_at >= TRIM_EVERY_S
        if self._trim and is_due and used_bytes > self._trim_above_bytes:
            self._trim(0)
            self._trimmed_at, used_bytes = time.monotonic(), self._process.memory_info().rss
        return used_bytes
