"""Publish frames: reading them, and making one stored batch of several."""

import struct
from collections.abc import Iterator
from functools import lru_cache
from itertools import chain, compress, groupby
from operator import lt

from msgspec import Struct

from broker.formats.convert import as_amqp091
from broker.formats.stream_entries import (
    CODECS,
    MAX_UNPACKED_BYTES,
    SIZE_BYTES,
    SUB_BATCH,
    SUB_BATCH_FLAG,
    codec_of,
)
from broker.model.message import LARGEST_MESSAGE_RULE, MessageFormat
from broker.protocols.stream.wire import FrameError, ResponseCode, malformed
from broker.queues.stream.batches import KEY_OVERHEAD_BYTES, entry_batch, key_of
from broker.queues.stream.machine import ID_BYTES
from broker.queues.stream.operations import Batch

# What the sub-batches of one frame may unpack to.
MAX_UNPACKED_MESSAGES = 1 << 17

_START = struct.Struct(">4xBI")  # After the key and the version: the publisher, and the entries.
_read_entry_start = struct.Struct(">8sI").unpack_from
_read_value_start = struct.Struct(">8sh").unpack_from
_SUB_BATCH_SIZES = SUB_BATCH_FLAG << 24  # A size field of at least this value marks a sub-batch.
_SAME_SIZE_COUNTS = range(16, 1025)  # Fewer gain nothing, and more would need a large layout.


class Publish(Struct, gc=False):
    """A Publish frame. Its lists have an item for each entry, unless they are empty."""

    publisher: int
    ids: list[bytes]
    entries: list[bytes]
    filter_values: list[bytes]
    counts: list[int]  # The messages in each entry. Empty if there is no sub-batch.
    weight_bytes: int  # The frame's size, and what is stored for each message of its sub-batches.


def read_publish(frame: bytes, has_filter_values: bool) -> Publish:
    try:
        publisher, count = _START.unpack_from(frame)
        if not has_filter_values and (
            plain := _read_same_size(frame, count) or _read_plain(frame, count)
        ):
            return Publish(publisher, *plain, [], [], len(frame))
        return _read_any(frame, publisher, count, has_filter_values)
    except (struct.error, IndexError):
        raise malformed("a publish has fewer entries than it says") from None


def _read_same_size(frame: bytes, count: int) -> tuple[list[bytes], list[bytes]] | None:
    """Read a frame of many plain entries that all have one size, without a loop over them."""
    if count not in _SAME_SIZE_COUNTS:
        return None
    step, rest = divmod(len(frame) - _START.size, count)
    size = step - ID_BYTES - SIZE_BYTES
    if rest or not 0 <= size < _SUB_BATCH_SIZES:
        return None
    for at, byte in enumerate(size.to_bytes(SIZE_BYTES), _START.size + ID_BYTES):
        if frame[at::step].count(byte) != count:  # That byte of every entry's size.
            return None
    fields = _same_size_layout(size, count).unpack_from(frame, _START.size)
    return list(fields[::2]), list(fields[1::2])


@lru_cache(maxsize=16)
def _same_size_layout(size: int, count: int) -> struct.Struct:
    return struct.Struct(f"{ID_BYTES}s{SIZE_BYTES + size}s" * count)


def _read_plain(frame: bytes, count: int) -> tuple[list[bytes], list[bytes]] | None:
    """Read a frame without sub-batches, or return None. This is the hot path, so it is unrolled."""
    ids, entries, at = [], [], _START.size
    for _ in range(count):
        publishing_id, size = _read_entry_start(frame, at)
        if size >= _SUB_BATCH_SIZES:
            return None
        ids.append(publishing_id)
        entries.append(frame[at + 8 : (at := at + 12 + size)])
    return (ids, entries) if at == len(frame) else None


def _read_any(frame: bytes, publisher: int, count: int, has_filter_values: bool) -> Publish:
    publish, at = Publish(publisher, [], [], [], [], len(frame)), _START.size
    total_bytes = len(frame)  # With its sub-batches unpacked.
    for _ in range(count):
        publishing_id, value_bytes = _read_value_start(frame, at)
        at += ID_BYTES
        if has_filter_values:
            publish.filter_values.append(frame[at + 2 : (at := at + 2 + max(0, value_bytes))])
        if frame[at] < SUB_BATCH_FLAG:
            messages, size = 1, SIZE_BYTES + int.from_bytes(frame[at : at + SIZE_BYTES])
        else:
            flags, messages, unpacked_bytes, packed_bytes = SUB_BATCH.unpack_from(frame, at)
            if codec_of(flags) not in CODECS or not 0 < SIZE_BYTES * messages <= unpacked_bytes:
                raise malformed("a sub-batch has an unknown compression or an impossible count")
            size = SUB_BATCH.size + packed_bytes
            # Each of its messages gets a copy of the filter value.
            value_bytes = max(0, value_bytes) if has_filter_values else 0
            total_bytes += unpacked_bytes + messages * value_bytes
            publish.weight_bytes += messages * (SIZE_BYTES + value_bytes)
        publish.ids.append(publishing_id)
        publish.counts.append(messages)
        publish.entries.append(frame[at : (at := at + size)])
    if at != len(frame):
        raise malformed("the entries of a publish do not end with its frame")
    if sum(publish.counts) > MAX_UNPACKED_MESSAGES or total_bytes > MAX_UNPACKED_BYTES:
        limits = f"{MAX_UNPACKED_MESSAGES} messages or {MAX_UNPACKED_BYTES} bytes"
        raise FrameError(ResponseCode.FRAME_TOO_LARGE, f"a publish unpacks to more than {limits}")
    if publish.weight_bytes == len(frame):
        publish.counts = []
    return publish


def require_storable(size_bytes: int, limit_bytes: int) -> None:
    if size_bytes > limit_bytes:
        detail = (
            f"a publish would store {size_bytes} bytes at once, and the limit is {limit_bytes}, "
            f"{LARGEST_MESSAGE_RULE}"
        )
        raise FrameError(ResponseCode.FRAME_TOO_LARGE, detail)


def parts_of(publish: Publish, most_entries: int) -> Iterator[Publish]:
    """Cut a publish into single sub-batches, and runs of at most so many other entries."""
    entries, start = publish.entries, 0
    for is_plain, run in groupby([entry[0] < SUB_BATCH_FLAG for entry in entries]):
        stop, step = start + len(list(run)), most_entries if is_plain else 1
        for at in range(start, stop, step):
            part = slice(at, min(at + step, stop))
            ids, own, values = publish.ids[part], entries[part], publish.filter_values[part]
            counts, size_bytes = (
                [] if is_plain else publish.counts[part],
                sum(map(len, own + values)),
            )
            yield Publish(publish.publisher, ids, own, values, counts, size_bytes)
        start = stop


def join_publishes(publishes: list[Publish]) -> Publish:
    """Join publishes into one. A publish with sub-batches must be passed alone."""
    if len(publishes) == 1:
        return publishes[0]
    whole = Publish(publishes[0].publisher, [], [], [], [], 0)
    has_values = any(each.filter_values for each in publishes)
    for each in publishes:
        whole.ids += each.ids
        whole.entries += each.entries
        whole.weight_bytes += each.weight_bytes
        if has_values:
            whole.filter_values += each.filter_values or [b""] * len(each.ids)
    return whole


def with_rising_ids(publish: Publish) -> Publish:
    """Drop each entry whose id is not above all earlier ids in the publish.

    Any duplicates of stored messages are then at the start, where the stream looks for them.
    """
    if all(map(lt, publish.ids, publish.ids[1:])):
        return publish
    highest, kept = b"", []
    for publishing_id in publish.ids:
        kept.append(publishing_id > highest)
        highest = max(highest, publishing_id)
    return Publish(
        publish.publisher,
        list(compress(publish.ids, kept)),
        list(compress(publish.entries, kept)),
        list(compress(publish.filter_values, kept)),
        list(compress(publish.counts, kept)),
        publish.weight_bytes,
    )


def per_message(publish: Publish, items: list[bytes]) -> list[bytes]:
    """Each entry's item, once for each of its messages."""
    if not (publish.counts and items):
        return items
    return list(chain.from_iterable([i] * n for i, n in zip(items, publish.counts, strict=True)))


def keys_of(entries: list[bytes], filter_values: list[bytes], key_header: str) -> list[bytes]:
    """The compaction keys of entries that are no sub-batches."""
    payload = memoryview(b"".join(entries))
    converted = as_amqp091(MessageFormat.STREAM_ENTRIES, payload, filter_values=filter_values)
    return [key_of(properties, key_header) for _, properties, _ in converted]


def batch_of(publish: Publish, is_named: bool, keys: list[bytes]) -> Batch:
    """Build the batch to store. Only a compacted stream has `keys`, and it has no sub-batches."""
    values = per_message(publish, publish.filter_values) if any(publish.filter_values) else []
    parts = publish.entries
    overhead_bytes = (
        SIZE_BYTES + (ID_BYTES if is_named else 0) + (KEY_OVERHEAD_BYTES if keys else 0)
    )
    if publish.counts:
        sizes = []
        for entry, count in zip(parts, publish.counts, strict=True):
            sizes += [len(entry) + overhead_bytes] + [overhead_bytes] * (count - 1)
    else:
        sizes = [len(entry) + overhead_bytes for entry in parts]
    if values:
        sizes = [size + len(value) + 2 for size, value in zip(sizes, values, strict=True)]
    return entry_batch(parts, sizes, keys, values)
