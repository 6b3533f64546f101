"""The simulated disk's files and directories, and what a power cut leaves of them."""

from collections.abc import Iterator
from random import Random


class Inode:
    """Holds one file's cached and durable bytes, and decides which survive a power cut."""

    def __init__(self) -> None:
        self.cache = bytearray()
        self.durable = bytearray()
        self.dirty: list[tuple[int, int]] = []  # Byte ranges written since the last sync.
        self.allocated_bytes = 0  # Space reserved without data, to spare the simulator's memory.
        self._truncated_to: int | None = None  # The lowest since the last sync.

    @property
    def size(self) -> int:
        return max(len(self.cache), self.allocated_bytes)

    def write(self, offset: int, data: bytes) -> None:
        if data:
            _resize(self.cache, max(len(self.cache), offset))
            self.cache[offset : offset + len(data)] = data
            self.dirty.append((offset, offset + len(data)))

    def truncate(self, size: int) -> None:
        _resize(self.cache, size)
        self.allocated_bytes = 0
        self._truncated_to = size if self._truncated_to is None else min(self._truncated_to, size)

    def flip(self, offset: int, mask: int) -> None:
        self.cache[offset] ^= mask
        if offset < len(self.durable):
            self.durable[offset] ^= mask

    def sync(self) -> None:
        if self._truncated_to is not None:
            del self.durable[self._truncated_to :]
        _resize(self.durable, len(self.cache))
        for start, stop in self.dirty:
            self.durable[start:stop] = self.cache[start:stop]
        self.dirty, self._truncated_to = [], None

    def lose_power(self, random: Random, sector_bytes: int) -> None:
        """Keep or lose each unsynced sector as a whole. New sectors may hold random bytes."""
        if self.dirty or self._truncated_to is not None:
            chance = random.choice((0.0, 0.5, 0.9, 1.0))
            if self._truncated_to is not None and random.random() < chance:
                del self.durable[self._truncated_to :]
            growth = max(0, len(self.cache) - len(self.durable))
            growth = random.choice((0, growth, growth, random.randint(0, growth)))
            self.durable += random.randbytes(growth) if random.random() < 0.25 else bytes(growth)
            size = min(len(self.durable), len(self.cache))
            for first, last in self.dirty:
                for start in range(first - first % sector_bytes, min(last, size), sector_bytes):
                    if random.random() < chance:
                        stop = min(start + sector_bytes, size)
                        self.durable[start:stop] = self.cache[start:stop]
        self.cache, self.dirty, self._truncated_to = self.durable.copy(), [], None


class Directory:
    """Holds one directory's cached and durable entries."""

    def __init__(self) -> None:
        self.cache: dict[str, Inode | Directory] = {}
        self.durable: dict[str, Inode | Directory] = {}

    def inodes(self) -> Iterator[Inode]:
        for node in self.cache.values():
            if isinstance(node, Inode):
                yield node
            else:
                yield from node.inodes()

    def lose_power(self, random: Random, sector_bytes: int) -> None:
        self.cache = dict(self.durable)
        for node in self.cache.values():
            node.lose_power(random, sector_bytes)


Node = Inode | Directory
NameChange = tuple[tuple[Directory, str, Node | None], ...]  # Becomes durable atomically.


def assign(names: dict[str, Node], name: str, node: Node | None) -> None:
    if node is None:
        names.pop(name, None)
    else:
        names[name] = node


def make_durable(change: NameChange) -> None:
    for directory, name, node in change:
        assign(directory.durable, name, node)


def _resize(data: bytearray, size: int) -> None:
    del data[size:]
    data += bytes(size - len(data))
