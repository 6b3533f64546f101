"""How much memory the machine has, and how much of it this process uses."""

import ctypes
import time
from contextlib import suppress
from pathlib import Path

import psutil

CGROUP_LIMIT_FILES = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")
TRIM_ABOVE = 0.75  # Of the memory limit.
TRIM_EVERY_S = 0.2


def machine_bytes() -> int:
    """The machine's memory, or the limit of the container if that is lower."""
    limits = [psutil.virtual_memory().total]
    for path in CGROUP_LIMIT_FILES:
        with suppress(OSError, ValueError):  # No such cgroup, or "max".
            limits.append(int(Path(path).read_text()))
    return min(limits)


class ResidentMemory:
    """Measures the process's resident memory.

    glibc keeps freed memory for later use, and that could hold the alarm for ever. So near the
    limit it is given back to the system first.
    """

    def __init__(self, limit_bytes: int) -> None:
        self._process, self._trim_above_bytes = psutil.Process(), limit_bytes * TRIM_ABOVE
        self._trim = getattr(ctypes.CDLL(None), "malloc_trim", None)
        self._trimmed_at = 0.0

    def used_bytes(self) -> int:
        used_bytes: int = self._process.memory_info().rss
        is_due = time.monotonic() - self._trimmed_at >= TRIM_EVERY_S
        if self._trim and is_due and used_bytes > self._trim_above_bytes:
            self._trim(0)
            self._trimmed_at, used_bytes = time.monotonic(), self._process.memory_info().rss
        return used_bytes
