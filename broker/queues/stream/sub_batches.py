"""Unpacks sub-batches within the memory budget, once for all who use them at about the same time.

A small sub-batch is unpacked at once. A large one waits for memory and is unpacked on a thread. It
is evicted after a while if another is waiting, so that no reader can hold up the others.
"""

from collections.abc import Awaitable, Callable, Hashable
from contextlib import closing
from functools import partial

import trio

from broker.formats.stream_entries import Unpacked, unpacked_bytes
from broker.queues.stream.read_ahead import IDLE_S, Charge, ReadAheadPool, Trim
from raft.scheduler import BatchScheduler, Job
from storage.disk import Worker

LARGE_BYTES = 1 << 20
# While others wait for its memory, a large one stays for MAX_STAY_S, or until unused for PAUSE_S.
MAX_STAY_S = 1.0
PAUSE_S = 0.1

Entry = bytes | memoryview
ReadEntry = Callable[[], Awaitable[Entry | None]]  # Gives None if it cannot be read now.


class LargeSubBatch:
    """Holds a large sub-batch from its request until its eviction.

    Once `has_ended` is set, readers must ask the cache for it again.
    """

    def __init__(self) -> None:
        self.unpacked: Unpacked | None = None
        self.has_ended = False
        self.used_at = 0.0
        self.waiting: dict[Job, None] = {}

    def use(self, on_ready: Job) -> Unpacked | None:
        """Return the unpacked messages, or None and call `on_ready` when it is time to ask again.

        Do not keep the result, or eviction could not free its memory.
        """
        self.used_at = trio.current_time()
        if self.unpacked is None:
            self.waiting[on_ready] = None
        return self.unpacked


class SubBatchCache:
    """Holds a node's unpacked sub-batches, each under a key that its users agree on."""

    def __init__(
        self,
        small_pool: ReadAheadPool,
        new_charge: Callable[[], Charge],
        largest_message_bytes: int,
        new_worker: Callable[[], Worker],
        scheduler: BatchScheduler,
        nursery: trio.Nursery,
    ) -> None:
        self.largest_message_bytes = largest_message_bytes
        self._pool, self._new_charge, self._new_worker = small_pool, new_charge, new_worker
        self._scheduler, self._nursery = scheduler, nursery
        self._small: dict[Hashable, tuple[Unpacked, Trim]] = {}
        self._large: dict[Hashable, LargeSubBatch] = {}
        self._waiting_for_memory = 0

    def small(self, key: Hashable, entry: Entry) -> Unpacked:
        """Return a small sub-batch unpacked. Do not keep it, or eviction could not free it."""
        unpacked, drop = self._small.get(key) or (None, partial(self._drop_small, key))
        self._pool.keep(drop, unpacked_bytes(entry))
        unpacked = unpacked or Unpacked(entry)
        self._small[key] = unpacked, drop
        return unpacked

    def _drop_small(self, key: Hashable, _max_bytes: int) -> int:
        self._small.pop(key, None)
        return 0

    def large(self, key: Hashable, size_bytes: int, read: ReadEntry) -> LargeSubBatch:
        """The entry is read only once there is memory, so that those who wait hold none."""
        if key not in self._large:
            self._large[key] = LargeSubBatch()
            self._nursery.start_soon(self._run_stay, key, size_bytes, read)
        return self._large[key]

    async def unpack(self, key: Hashable, entry: Entry) -> Unpacked:
        """For a task that has the entry. Do not keep the result across an await."""

        async def read() -> Entry:
            return entry

        if (size_bytes := unpacked_bytes(entry)) <= LARGE_BYTES:
            return self.small(key, entry)
        while True:
            ready = trio.Event()
            if unpacked := self.large(key, size_bytes, read).use(ready.set):
                return unpacked
            await ready.wait()

    async def _run_stay(self, key: Hashable, size_bytes: int, read: ReadEntry) -> None:
        sub_batch, charge = self._large[key], self._new_charge()
        try:
            self._waiting_for_memory += 1
            await charge.resize(size_bytes)
            self._waiting_for_memory -= 1
            if sub_batch.waiting and await self._load(sub_batch, read):
                await self._let_use(sub_batch)
        finally:
            del self._large[key]
            sub_batch.unpacked, sub_batch.has_ended = None, True
            charge.release()
        self._wake(sub_batch)

    async def _load(self, sub_batch: LargeSubBatch, read: ReadEntry) -> bool:
        if entry := await read():
            # The result is passed through a list, because the worker might keep a return value
            # alive.
            unpacked: list[Unpacked] = []
            with closing(self._new_worker()) as worker:
                await worker.run(lambda: unpacked.append(Unpacked(entry)))
            sub_batch.unpacked = unpacked.pop()
        return sub_batch.unpacked is not None

    async def _let_use(self, sub_batch: LargeSubBatch) -> None:
        """Wake the waiting readers, and return when the sub-batch should be evicted.

        Each of those readers gets to use it at least once.
        """
        self._wake(sub_batch)
        have_run = trio.Event()
        self._scheduler.soon(have_run.set)
        await have_run.wait()
        since = sub_batch.used_at = trio.current_time()
        while True:
            await trio.sleep(PAUSE_S)
            now = trio.current_time()
            unused_s = now - sub_batch.used_at
            may_give_way = unused_s >= PAUSE_S or now - since >= MAX_STAY_S
            if unused_s >= IDLE_S or (may_give_way and self._waiting_for_memory):
                return

    def _wake(self, sub_batch: LargeSubBatch) -> None:
        waiting, sub_batch.waiting = sub_batch.waiting, {}
        for on_ready in waiting:
            self._scheduler.soon(on_ready)
