"""Faults inside one process, made by preloading a library that wraps calls to the C library.

They need Linux and a C compiler. They need no root, and no help from the broker.
"""

import os
import struct
from enum import IntEnum
from pathlib import Path

from chaos.clusters.processes import ProcessNode
from chaos.clusters.tools import compile_c

_INTEGER = struct.Struct("q")


class _SharedIntegers:
    """A file of 64-bit integers, which a preloaded library maps into the node's memory."""

    def __init__(self, path: Path, count: int) -> None:
        self.path = path
        path.write_bytes(bytes(count * _INTEGER.size))

    def __getitem__(self, index: int) -> int:
        return int(_INTEGER.unpack_from(self.path.read_bytes(), index * _INTEGER.size)[0])

    def __setitem__(self, index: int, value: int) -> None:
        with self.path.open("r+b") as file:  # Truncating a mapped file would crash the node.
            os.pwrite(file.fileno(), _INTEGER.pack(value), index * _INTEGER.size)


def _preload(node: ProcessNode, name: str) -> None:
    library = compile_c(Path(__file__).with_name(f"{name}.c"), "-shared", "-fPIC", "-ldl")
    node.environment["LD_PRELOAD"] = f"{node.environment.get('LD_PRELOAD', '')} {library}".strip()


class ShiftedClock:
    """Controls the wall clock of one node, from the node's next start on."""

    def __init__(self, node: ProcessNode) -> None:
        self._shared = _SharedIntegers(node.directory / "clock-shim", 1)
        node.environment["CHAOS_CLOCK_FILE"] = str(self._shared.path)
        _preload(node, "shifted_clock")

    def set_ahead(self, seconds: int) -> None:
        """With 0 the clock is right again."""
        self._shared[0] = seconds


class HangMode(IntEnum):
    """Says which calls on the data directory hang. The numbers match `hanging_disk.c`."""

    NONE = 0
    BACKGROUND_SYNCS = 1  # Those on the main thread, which runs the event loop, are only slow.
    ALL_CALLS = 2


class HangingDisk:
    """Controls whether one node's disk answers, from the node's next start on."""

    def __init__(self, node: ProcessNode) -> None:
        self._node = node
        self._shared = _SharedIntegers(node.directory / "disk-shim", 3)
        node.environment["CHAOS_DISK_FILE"] = str(self._shared.path)
        node.environment["CHAOS_DISK_DIRECTORY"] = str(node.data_directory.resolve())
        _preload(node, "hanging_disk")

    def hang(self, what: HangMode) -> None:
        self._shared[0] = what

    def recover(self) -> None:
        """The hanging calls return. A process that was trying to exit can now do so."""
        self._shared[0] = HangMode.NONE
        self._node.thaw()

    def holds_event_loop(self) -> bool:
        return self._shared[1] > 0

    def holds_background_thread(self) -> bool:
        return self._shared[2] > 0
