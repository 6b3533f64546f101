"""A node's storage on a simulated disk, with limits so small that everything happens soon."""

from contextlib import asynccontextmanager
from pathlib import Path
from random import Random

import structlog
import trio
from structlog.testing import CapturingLogger

from chaos.sim.disk import SimulatedDisk
from storage.directory import DataDirectory
from storage.entry import Entry, Snapshot
from storage.limits import StorageLimits
from storage.ranges import IndexRanges

DATA = Path("/var/data")
STORE = DATA / "store"
TINY = StorageLimits(
    wal_file_bytes=8000,
    wal_padding_bytes=2000,
    segment_bytes=2000,
    segment_entries=20,
    inline_snapshot_bytes=100,
    reclaim_bytes=2000,
    compaction_bytes=4000,
    reserve_bytes=4000,
    block_bytes=16,
    entry_cache_bytes=2000,
    index_cache_bytes=1000,
    open_files=3,
)


def entry(index, term=1, size=100, marked=False):
    data = (b"<%d/%d>" % (index, term)).ljust(size, b".")
    return Entry(index, term, 1000 + index, data, marked)


def entries(first, last, term=1, size=100):
    return [entry(index, term, size) for index in range(first, last + 1)]


def snapshot(index, live=(), term=1, state=b"state"):
    return Snapshot(index, term, state, IndexRanges.from_sorted(live))


def read_all(log):
    return [log.entry(index) for index in range(log.base_index + 1, log.last_index + 1)]


class Node:
    """Starts, stops and damages one node's store on a simulated disk."""

    def __init__(self, seed=0, limits=TINY, may_link=False):
        self.may_link = may_link
        self.disk = SimulatedDisk(Random(seed), sector_bytes=64)
        self.limits = limits
        self.logged = CapturingLogger()
        self.log = structlog.wrap_logger(self.logged, processors=[lambda _, __, event: event])
        self.damage = []

    def start(self):
        self.directory = DataDirectory.open(self.disk, DATA)
        self.store = self.directory.open_store(self.log, self.limits)
        self.store.link_segments_when(lambda: self.may_link)
        self.store.on_damage = lambda log, error: self.damage.append((log.group, error.path))
        return self.store

    def cut_power_and_start(self):
        self.disk.power_cut()
        return self.start()

    async def stop(self):
        await self.store.close()
        self.directory.close()

    @asynccontextmanager
    async def running(self):
        """Leaving the block cancels the store, without a clean stop."""
        async with trio.open_nursery() as nursery:
            nursery.start_soon(self.store.run)
            yield self.store
            nursery.cancel_scope.cancel()

    def paths(self, suffix):
        return [path for path in self.disk.files(STORE) if path.suffix == suffix]

    def contents(self):
        return {path: self.read(path) for path in self.disk.files()}

    def read(self, path):
        file = self.disk.open(path)
        data = file.read(0, file.size())
        file.close()
        return data

    def flip(self, path, marker):
        """Damage the first place in the file where `marker` is."""
        return self.disk.flip_bit(path, self.read(path).index(marker))

    def events(self):
        return [call.kwargs["event"] for call in self.logged.calls]
