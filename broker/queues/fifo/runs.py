"""Messages as the machine knows them: runs of consecutive ids, and packed lanes of runs."""

import struct
from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate, chain, repeat, takewhile
from operator import itemgetter, rshift

from msgspec import Struct
from msgspec.structs import replace

from broker.queues.fifo.operations import DeadLetterReason

POSITION_BITS = 20  # A message's id is its entry's index, then its position in that entry.
_SIZE_BYTES = 4
_SIZES_PER_STEP = 256


def entry_of(message_id: int) -> int:
    return message_id >> POSITION_BITS


def position_of(message_id: int) -> int:
    return message_id & ((1 << POSITION_BITS) - 1)


def pack_sizes(sizes: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(sizes)}I", *sizes)


def unpack_sizes(packed: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(packed) // _SIZE_BYTES}I", packed)


def pack_delays(delays_ms: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(delays_ms)}Q", *delays_ms)


def unpack_delays(packed: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(packed) // 8}Q", packed)


class MessageRun(Struct, array_like=True, gc=False):
    """Describes consecutive messages that were enqueued together, without their bodies."""

    first: int
    sizes: bytes
    overhead_bytes: int
    enqueued_ms: int
    ttl_ms: int | None
    persistent: bool
    priority: int
    death: DeadLetterReason | None = None
    returns: int = 0
    failures: int = 0

    @property
    def count(self) -> int:
        return len(self.sizes) // _SIZE_BYTES

    @property
    def body_bytes(self) -> int:
        if len(self.sizes) == _SIZE_BYTES:  # Far cheaper, and common under light load.
            return int.from_bytes(self.sizes, "little")
        return sum(unpack_sizes(self.sizes))

    def each_size(self) -> tuple[int, ...]:
        return unpack_sizes(self.sizes)

    def count_within(self, max_count: int, max_bytes: int, overhead_bytes: int = 0) -> int:
        """How many of its first messages fit both limits."""
        count = 0
        while True:  # In steps, so that the cost follows the answer and not the length of the run.
            stop = min(max_count, count + _SIZES_PER_STEP)
            sizes = unpack_sizes(self.sizes[count * _SIZE_BYTES : stop * _SIZE_BYTES])
            step_bytes = sum(sizes) + overhead_bytes * len(sizes)
            if step_bytes > max_bytes:
                totals = [*accumulate(size + overhead_bytes for size in sizes)]
                return count + bisect_right(totals, max_bytes)
            count, max_bytes = count + len(sizes), max_bytes - step_bytes
            if len(sizes) < _SIZES_PER_STEP:
                return count

    def split_off(self, count: int) -> "MessageRun":
        """Remove its first `count` messages, and return them."""
        cut = count * _SIZE_BYTES
        front = replace(self, sizes=self.sizes[:cut])
        self.first, self.sizes = self.first + count, self.sizes[cut:]
        return front

    def runs(self, skip: int = 0) -> Iterator["MessageRun"]:
        """Yield a copy of it without its first `skip` messages, as a lane would."""
        yield replace(self, first=self.first + skip, sizes=self.sizes[skip * _SIZE_BYTES :])

    def part(self, first: int, stop: int) -> "MessageRun":
        """A copy with only its messages from one id up to another."""
        start, end = (max(0, each - self.first) * _SIZE_BYTES for each in (first, stop))
        return replace(self, first=max(first, self.first), sizes=self.sizes[start:end])

    def deadline_ms(self, queue_ttl_ms: int | None) -> int | None:
        """The last moment at which it may be delivered."""
        ttl_ms = self.ttl_ms
        if ttl_ms is None or (queue_ttl_ms is not None and queue_ttl_ms < ttl_ms):
            ttl_ms = queue_ttl_ms
        return None if ttl_ms is None else self.enqueued_ms + ttl_ms


_HEADER = struct.Struct("<QIIqq?")  # First id, count, overhead, enqueued, TTL or -1, persistent.
_HEADER_FIRST, _HEADER_COUNT = struct.Struct("<Q25x"), struct.Struct("<8xI21x")
_HEADER_OUTLINE = struct.Struct("<QI4xq8x?")


class PriorityLane(Struct, array_like=True):
    """Holds the runs of one priority, or of one dead-letter reason, in FIFO order.

    Only the head is an object. The rest is packed, at 33 bytes a run and 4 a message.
    """

    priority: int = 0
    death: DeadLetterReason | None = None
    head: MessageRun | None = None
    headers: bytearray = bytearray()
    sizes: bytearray = bytearray()

    @property
    def count(self) -> int:
        return self.head.count + len(self.sizes) // _SIZE_BYTES if self.head else 0

    def push(self, run: MessageRun) -> None:
        if self.head is None:
            self.head = run
            return
        ttl_ms = -1 if run.ttl_ms is None else run.ttl_ms
        self.headers += _HEADER.pack(
            run.first, run.count, run.overhead_bytes, run.enqueued_ms, ttl_ms, run.persistent
        )
        self.sizes += run.sizes

    def take(self, count: int) -> MessageRun:
        """The first `count` messages of the head."""
        head = self.head
        assert head is not None
        if count < head.count:
            return head.split_off(count)
        self.head = self._unpack() if self.headers else None
        return head

    def _unpack(self) -> MessageRun:
        run = self._run_at(0, 0)
        del self.headers[: _HEADER.size], self.sizes[: len(run.sizes)]
        return run

    def _run_at(self, header_at: int, sizes_at: int) -> MessageRun:
        header = _HEADER.unpack_from(self.headers, header_at)
        first, count, overhead, enqueued_ms, ttl_ms, persistent = header
        sizes = bytes(self.sizes[sizes_at : sizes_at + count * _SIZE_BYTES])
        ttl_ms = None if ttl_ms < 0 else ttl_ms
        return MessageRun(
            first, sizes, overhead, enqueued_ms, ttl_ms, persistent, self.priority, self.death
        )

    def runs(self, skip: int = 0) -> Iterator[MessageRun]:
        """Yield copies of its runs, without the first `skip` messages."""
        if self.head is None:
            return
        if skip < self.head.count:
            yield from self.head.runs(skip)
        skip = max(0, skip - self.head.count)
        start = skipped = 0
        for (count,) in _HEADER_COUNT.iter_unpack(self.headers):
            if skipped + count > skip:
                break
            start, skipped = start + _HEADER.size, skipped + count
        skip -= skipped
        for run in self._packed_from(start, skipped * _SIZE_BYTES):
            if skip:
                run.split_off(skip)
                skip = 0
            yield run

    # In the middle of the lane. Its ids ascend, so places are found by bisection.

    def _place_of(self, message_id: int) -> tuple[int, int]:
        """Where the header and the sizes are of the first packed run that ends after this id."""
        headers = self.headers

        def last_id(at: int) -> int:
            first, count, *_ = _HEADER.unpack_from(headers, at)
            return int(first + count - 1)

        starts = range(0, len(headers), _HEADER.size)
        end = bisect_left(starts, message_id, key=last_id) * _HEADER.size
        # Adding up each byte of the counts by itself is much faster than unpacking them.
        before = sum(sum(headers[8 + n : end : _HEADER.size]) << 8 * n for n in range(4))
        return end, before * _SIZE_BYTES

    def _packed_from(self, start: int, sizes_at: int) -> Iterator[MessageRun]:
        for header_at in range(start, len(self.headers), _HEADER.size):
            run = self._run_at(header_at, sizes_at)
            sizes_at += len(run.sizes)
            yield run

    def runs_between(self, first: int, stop: int) -> Iterator[MessageRun]:
        """Yield copies of its runs, with only the messages from one id up to another."""
        head = [self.head] if self.head else []
        runs = chain(head, self._packed_from(*self._place_of(first)))
        parts = (run.part(first, stop) for run in takewhile(lambda run: run.first < stop, runs))
        return (part for part in parts if part.count)

    def cut(self, first: int, stop: int) -> list[MessageRun]:
        """Remove and return each whole run that has an id from `first` up to `stop`."""
        start, sizes_at = self._place_of(first)
        runs = [*takewhile(lambda run: run.first < stop, self._packed_from(start, sizes_at))]
        del self.headers[start : start + len(runs) * _HEADER.size]
        del self.sizes[sizes_at : sizes_at + sum(len(run.sizes) for run in runs)]
        if (head := self.head) and first < head.first + head.count and head.first < stop:
            runs.insert(0, self.take(head.count))
        return runs

    def paste(self, runs: list[MessageRun]) -> None:
        """Insert ascending runs, between which the lane has none."""
        if runs and (self.head is None or runs[0].first < self.head.first):
            self.head, runs = runs[0], [*runs[1:], *([self.head] if self.head else [])]
        if runs:
            packed = PriorityLane(head=self.head)
            for run in runs:
                packed.push(run)
            start, sizes_at = self._place_of(runs[0].first)
            self.headers[start:start], self.sizes[sizes_at:sizes_at] = packed.headers, packed.sizes

    def copy(self) -> "PriorityLane":
        head = replace(self.head) if self.head else None
        return replace(self, head=head, headers=self.headers[:], sizes=self.sizes[:])

    def outline(self) -> Iterator[tuple[int, int, int, bool]]:
        """Each run's first id, count, time and persistence, as they are now, without the sizes."""
        head = self.head
        first = [(head.first, head.count, head.enqueued_ms, head.persistent)] if head else []
        return chain(first, _HEADER_OUTLINE.iter_unpack(bytes(self.headers)))

    def entries(self) -> Iterator[int]:
        """Yield each run's entry. The lane cannot change until this is exhausted."""
        firsts = map(itemgetter(0), _HEADER_FIRST.iter_unpack(self.headers))
        head = [self.head.first] if self.head else []
        return map(rshift, chain(head, firsts), repeat(POSITION_BITS))

    @property
    def _persistence(self) -> bytearray:
        """A byte for each packed run: 1 if it is persistent."""
        return self.headers[_HEADER.size - 1 :: _HEADER.size]

    @property
    def has_transient(self) -> bool:
        return self.head is not None and (not self.head.persistent or 0 in self._persistence)

    def drop_transient(self) -> tuple[int, int]:
        """Remove the transient messages, and return their number and the bytes of their bodies."""
        if self.head is None or not self.has_transient:
            return 0, 0
        count, body_bytes, flags = self.count, self._body_bytes(), self._persistence
        headers, sizes, sizes_at = bytearray(), bytearray(), 0
        if 1 in flags:
            ends = accumulate(map(itemgetter(0), _HEADER_COUNT.iter_unpack(self.headers)))
            for header_at, end in zip(range(0, len(self.headers), _HEADER.size), ends, strict=True):
                if flags[header_at // _HEADER.size]:
                    headers += self.headers[header_at : header_at + _HEADER.size]
                    sizes += self.sizes[sizes_at : end * _SIZE_BYTES]
                sizes_at = end * _SIZE_BYTES
        self.headers, self.sizes = headers, sizes
        if not self.head.persistent:
            self.take(self.head.count)
        return count - self.count, body_bytes - self._body_bytes()

    def _body_bytes(self) -> int:
        packed_bytes = sum(map(itemgetter(0), struct.iter_unpack("<I", self.sizes)))
        return self.head.body_bytes + packed_bytes if self.head else 0
