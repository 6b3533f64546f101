"""Messages as the machine knows them: runs of consecutive ids, and packed lanes of runs."""

import struct
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from itertools import accumulate

from msgspec import Struct
from msgspec.structs import replace

from broker.queues.fifo.operations import DeadLetterReason

POSITION_BITS = 20  # A message's id is its entry's index, then its position in that entry.
_SIZE_BYTES = 4


def entry_of(message_id: int) -> int:
    return message_id >> POSITION_BITS


def position_of(message_id: int) -> int:
    return message_id & ((1 << POSITION_BITS) - 1)


def pack_sizes(sizes: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(sizes)}I", *sizes)


def _unpack_sizes(packed: bytes) -> tuple[int, ...]:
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
        return sum(_unpack_sizes(self.sizes))

    def each_size(self) -> tuple[int, ...]:
        return _unpack_sizes(self.sizes)

    def count_within(self, max_count: int, max_bytes: int, overhead_bytes: int = 0) -> int:
        """How many of its first messages fit both limits."""
        sizes = _unpack_sizes(self.sizes[: max_count * _SIZE_BYTES])
        if sum(sizes) + overhead_bytes * len(sizes) <= max_bytes:
            return len(sizes)
        return bisect_right([*accumulate(size + overhead_bytes for size in sizes)], max_bytes)

    def split_off(self, count: int) -> "MessageRun":
        """Remove its first `count` messages, and return them."""
        cut = count * _SIZE_BYTES
        front = replace(self, sizes=self.sizes[:cut])
        self.first, self.sizes = self.first + count, self.sizes[cut:]
        return front

    def deadline_ms(self, queue_ttl_ms: int | None) -> int | None:
        """The last moment at which it may be delivered."""
        ttl_ms = self.ttl_ms
        if ttl_ms is None or (queue_ttl_ms is not None and queue_ttl_ms < ttl_ms):
            ttl_ms = queue_ttl_ms
        return None if ttl_ms is None else self.enqueued_ms + ttl_ms


_HEADER = struct.Struct("<QIIqq?")  # First id, count, overhead, enqueued, TTL or -1, persistent.


class PriorityLane(Struct, array_like=True):
    """Holds the runs of one priority, or of one dead-letter reason, in FIFO order.

    Only the head is an object. The rest is packed, at 33 bytes a run and 4 a message.
    """

    priority: int = 0
    death: DeadLetterReason | None = None
    head: MessageRun | None = None
    headers: bytearray = bytearray()
    sizes: bytearray = bytearray()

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

    def runs(self) -> Iterator[MessageRun]:
        if self.head:
            yield self.head
        sizes_at = 0
        for header_at in range(0, len(self.headers), _HEADER.size):
            yield (run := self._run_at(header_at, sizes_at))
            sizes_at += len(run.sizes)

    def drain(self) -> Iterator[MessageRun]:
        while self.head:
            yield self.take(self.head.count)

    def entries(self) -> list[int]:
        packed = [header[0] >> POSITION_BITS for header in _HEADER.iter_unpack(self.headers)]
        return [entry_of(self.head.first), *packed] if self.head else []

    def has_transient(self) -> bool:
        flags = self.headers[_HEADER.size - 1 :: _HEADER.size]
        return self.head is not None and (not self.head.persistent or 0 in flags)
