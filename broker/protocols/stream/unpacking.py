"""Stores a sub-batch in a compacted stream, which needs each message and its key by itself."""

from collections.abc import Awaitable, Callable
from typing import NamedTuple

from broker.core.stream_publisher import StreamPublisher
from broker.formats.convert import CONVERTED_BYTES
from broker.formats.stream_entries import Unpacked
from broker.pacing import paced
from broker.protocols.stream.publish_frames import (
    Publish,
    batch_of,
    keys_of,
    require_storable,
)
from broker.queues.stream.operations import Batch

PART_MESSAGES = 1024
PART_BYTES = 4 * CONVERTED_BYTES
KEYS_PER_STEP = 32

Admit = Callable[[int], Awaitable[None]]  # Waits until that many bytes may be published.


class StoredPart(NamedTuple):
    """Some messages of a sub-batch as they are stored, and whether they are its last."""

    batch: Batch
    is_last: bool


class SubBatchUnpacker:
    """Turns a publish of one sub-batch into batches of plain messages, as memory allows.

    A named producer's sub-batch becomes one batch. Its messages share an id, so after a failure
    the stream could not tell which parts of it are repeats.
    """

    def __init__(self, publish: Publish, publisher: StreamPublisher, admit: Admit) -> None:
        self._publish, self._publisher = publish, publisher
        self._key_header, self._admit = publisher.stream.key_header or "", admit
        self._cache, self._key = publisher.stream.sub_batches, object()
        self._start = 0

    async def next_part(self) -> StoredPart:
        """Return the next part, which the caller must append before it next awaits.

        Raises FrameError if the part is too large for this node.
        """
        publish, start = self._publish, self._start
        stop, size_bytes = self._measure(await self._unpacked())
        require_storable(size_bytes, self._cache.largest_message_bytes)
        await self._admit(size_bytes)
        with self._publisher.preparing(size_bytes):
            entries = (await self._unpacked()).each_entry(start, stop)
            values, keys = publish.filter_values * len(entries), []
            async for at in paced(range(0, len(entries), KEYS_PER_STEP)):
                step = slice(at, at + KEYS_PER_STEP)
                keys += keys_of(entries[step], values[step], self._key_header)
        self._start = stop
        plain = Publish(publish.publisher, [], entries, values, [], size_bytes)
        batch = batch_of(plain, bool(self._publisher.producer), keys)
        return StoredPart(batch, stop == publish.counts[0])

    async def _unpacked(self) -> Unpacked:
        return await self._cache.unpack(self._key, self._publish.entries[0])

    def _measure(self, unpacked: Unpacked) -> tuple[int, int]:
        """Where the next part ends, and its size."""
        stop = unpacked.count
        if not self._publisher.producer:
            stop = unpacked.stop_within(self._start, PART_MESSAGES, PART_BYTES)
        value_bytes = (stop - self._start) * sum(map(len, self._publish.filter_values))
        return stop, len(unpacked.entries(self._start, stop)) + value_bytes
