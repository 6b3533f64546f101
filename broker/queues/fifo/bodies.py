"""Reads messages back from the log entries in which they were enqueued, or to which they moved."""

from bisect import bisect_left
from collections import OrderedDict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from broker.formats.bcc import with_bcc
from broker.formats.convert import as_amqp091
from broker.model.message import Message
from broker.queues.fifo.annotations import AddedAnnotations
from broker.queues.fifo.operations import Enqueue, EnqueueWithBcc, Relocate
from broker.queues.fifo.runs import POSITION_BITS, MessageRun, entry_of
from raft.machine import EntryReader
from storage.ranges import IndexRanges

CACHE_BYTES = 8 << 20
LARGEST_CACHED_BYTES = 6 << 20  # Of a larger entry, only the next messages are kept.
MESSAGE_OVERHEAD_BYTES = 200


class DecodedEntry(NamedTuple):
    """The messages of one log entry."""

    ids: Sequence[int]  # Ascending.
    messages: list[Message]
    bcc: dict[int, bytes]  # By id, for those that were published with the header.
    size_bytes: int

    def find(self, first: int, count: int) -> int | None:
        """Return where these consecutive messages start, unless one is missing."""
        ids = self.ids
        start = first - ids.start if isinstance(ids, range) else bisect_left(ids, first)
        has_all = 0 <= start <= len(ids) - count and ids[start + count - 1] == first + count - 1
        return start if has_all and ids[start] == first else None

    def part_from(self, start: int) -> "DecodedEntry":
        """Return as many of the messages from that position on as the cache may keep."""
        stop, size_bytes = start, 0
        for address, properties, body in self.messages[start:]:
            message_bytes = len(address) + len(properties) + len(body) + MESSAGE_OVERHEAD_BYTES
            if size_bytes + message_bytes > LARGEST_CACHED_BYTES:
                break
            stop, size_bytes = stop + 1, size_bytes + message_bytes
        return DecodedEntry(self.ids[start:stop], self.messages[start:stop], self.bcc, size_bytes)


def decode_entry(index: int, operations: list[Any]) -> DecodedEntry:
    first = index << POSITION_BITS
    ids: Sequence[int] = ()
    messages: list[Message] = []
    bcc: dict[int, bytes] = {}
    size_bytes = 0
    for operation in operations:
        if isinstance(operation, Enqueue | Relocate):
            start = first + len(messages)
            messages += as_amqp091(operation.wire_format, operation.messages)
            size_bytes += len(operation.messages)
            if isinstance(operation, EnqueueWithBcc):
                bcc.update(dict.fromkeys(range(start, first + len(messages)), operation.bcc))
                size_bytes += len(operation.bcc)
            elif isinstance(operation, Relocate):  # It has its entry to itself.
                ids = operation.ids
                bcc = {each: header for header, of in operation.bcc.items() for each in of}
    size_bytes += MESSAGE_OVERHEAD_BYTES * len(messages)
    return DecodedEntry(ids or range(first, first + len(messages)), messages, bcc, size_bytes)


class BodyCache:
    """Caches partly delivered log entries, so that the node decodes each only once."""

    def __init__(self) -> None:
        self._entries: OrderedDict[tuple[object, int], DecodedEntry] = OrderedDict()
        self.size_bytes = 0

    def take(self, key: tuple[object, int]) -> DecodedEntry | None:
        if entry := self._entries.pop(key, None):
            self.size_bytes -= entry.size_bytes
        return entry

    def keep(self, key: tuple[object, int], entry: DecodedEntry, next_position: int) -> None:
        if entry.size_bytes > LARGEST_CACHED_BYTES:
            entry = entry.part_from(next_position)
        if entry.messages:
            self._entries[key] = entry
            self.size_bytes += entry.size_bytes
        while self.size_bytes > CACHE_BYTES:
            self.size_bytes -= self._entries.popitem(last=False)[1].size_bytes


class QueueMessageReader:
    """Knows which log entry holds each of one queue's messages, and reads them."""

    def __init__(self, cache: BodyCache, relocated: dict[int, int]) -> None:
        # By the entry in which they were enqueued, the entry to which messages have moved.
        self.relocated = relocated
        self.annotations = AddedAnnotations()
        self._cache, self._cache_key = cache, object()

    def relocate(self, ids: list[int], index: int) -> None:
        self.relocated.update(dict.fromkeys(map(entry_of, ids), index))

    def entries_holding(self, live_entries: Iterator[int]) -> IndexRanges:
        """Return where the messages of these entries are now, and forget all other relocations."""
        if not self.relocated:
            return IndexRanges.from_sorted(live_entries)
        relocated, still_needed = self.relocated, {}

        def in_place() -> Iterator[int]:
            for entry in live_entries:
                if entry in relocated:
                    still_needed[entry] = relocated[entry]
                else:
                    yield entry

        unmoved = IndexRanges.from_sorted(in_place())
        self.relocated = still_needed
        return unmoved.union(IndexRanges.from_sorted(sorted(still_needed.values())))

    def messages(
        self, read: EntryReader, first: int, count: int, show_bcc: bool = False
    ) -> list[Message]:
        """Return consecutive live messages that were enqueued in one entry.

        `show_bcc` restores that header, so never set it for a consumer.
        """
        index = self.relocated.get(enqueued_in := entry_of(first), enqueued_in)
        key = self._cache_key, index
        entry = self._cache.take(key)
        if entry is None or (start := entry.find(first, count)) is None:
            entry = decode_entry(index, read(index))
            if (start := entry.find(first, count)) is None:
                raise LookupError(f"entry {index} lacks some of {count} messages from id {first}")
        if start + count < len(entry.messages):
            self._cache.keep(key, entry, start + count)
        messages = entry.messages[start : start + count]
        if self.annotations.by_entry:
            messages = self.annotations.applied_to(first, messages)
        if show_bcc and entry.bcc:
            return [
                (address, with_bcc(properties, entry.bcc.get(message_id, b"")), body)
                for message_id, (address, properties, body) in enumerate(messages, first)
            ]
        return messages

    def first_of(
        self, runs: Iterable[MessageRun], count: int, max_bytes: int, read: EntryReader
    ) -> list[tuple[Message, bool]]:
        """Return the messages that fit, but at least one, each with whether it is redelivered."""
        found: list[tuple[Message, bool]] = []
        for run in runs:
            if len(found) >= count:
                break
            for message in self.messages(read, run.first, min(run.count, count - len(found))):
                max_bytes -= len(message[1]) + len(message[2])
                if found and max_bytes < 0:
                    return found
                found.append((message, run.returns > 0))
        return found
