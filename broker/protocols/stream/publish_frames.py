"""Publish frames: reading them, and making one stored batch of several."""

import struct
from itertools import chain, compress
from operator import lt

from msgspec import Struct

from broker.formats import stream_entries as entry_format
from broker.formats.convert import as_amqp091
from broker.formats.stream_entries import CODECS, SIZE_BYTES, SUB_BATCH, SUB_BATCH_FLAG, codec_of
from broker.model.message import MessageFormat
from broker.protocols.stream.wire import FrameError, ResponseCode, malformed
from broker.queues.stream.batches import KEY_OVERHEAD_BYTES, entry_batch, key_of
from broker.queues.stream.machine import ID_BYTES
from broker.queues.stream.operations import Batch

# What the sub-batches of one frame may unpack to.
MAX_UNPACKED_MESSAGES = 1 << 17
MAX_UNPACKED_BYTES = 64 << 20

_START = struct.Struct(">4xBI")  # After the key and the version: the publisher, and the entries.
_read_entry_start = struct.Struct(">8sI").unpack_from
_read_value_start = struct.Struct(">8sh").unpack_from
_SUB_BATCH_SIZES = SUB_BATCH_FLAG << 24  # A size field of at least this value marks a sub-batch.


class Publish(Struct, gc=False):
    """A Publish frame. Its lists have an item for each entry, unless they are empty."""

    publisher: int
    ids: list[bytes]
    entries: list[bytes]
    filter_values: list[bytes]
    counts: list[int]  # The messages in each entry. Empty if there is no sub-batch.
    weight_bytes: int  # The frame's size with its sub-batches unpacked.


def read_publish(frame: bytes, has_filter_values: bool) -> Publish:
    try:
        publisher, count = _START.unpack_from(frame)
        if not has_filter_values and (plain := _read_plain(frame, count)):
            return Publish(publisher, *plain, [], [], len(frame))
        return _read_any(frame, publisher, count, has_filter_values)
    except (struct.error, IndexError):
        raise malformed("a publish has fewer entries than it says") from None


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
            publish.weight_bytes += unpacked_bytes + messages * value_bytes
        publish.ids.append(publishing_id)
        publish.counts.append(messages)
        publish.entries.append(frame[at : (at := at + size)])
    if at != len(frame):
        raise malformed("the entries of a publish do not end with its frame")
    if sum(publish.counts) > MAX_UNPACKED_MESSAGES or publish.weight_bytes > MAX_UNPACKED_BYTES:
        limits = f"{MAX_UNPACKED_MESSAGES} messages or {MAX_UNPACKED_BYTES} bytes"
        raise FrameError(ResponseCode.FRAME_TOO_LARGE, f"a publish unpacks to more than {limits}")
    if publish.weight_bytes == len(frame):
        publish.counts = []
    return publish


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


def batch_of(publish: Publish, is_named: bool, key_header: str | None) -> Batch:
    """Build the batch to store.

    Compaction drops single messages, so sub-batches are unpacked for a stream with a key header.
    """
    values = per_message(publish, publish.filter_values) if any(publish.filter_values) else []
    parts, keys = publish.entries, []
    overhead_bytes = SIZE_BYTES + (ID_BYTES if is_named else 0)
    if key_header is not None:
        messages = [message for entry in parts for message in entry_format.unpack(entry)]
        parts = list(map(entry_format.entry_of, messages))
        payload = memoryview(b"".join(parts))
        converted = as_amqp091(MessageFormat.STREAM_ENTRIES, payload, filter_values=values)
        keys = [key_of(properties, key_header) for _, properties, _ in converted]
        overhead_bytes += KEY_OVERHEAD_BYTES
    if publish.counts and key_header is None:
        sizes = []
        for entry, count in zip(parts, publish.counts, strict=True):
            sizes += [len(entry) + overhead_bytes] + [overhead_bytes] * (count - 1)
    else:
        sizes = [len(entry) + overhead_bytes for entry in parts]
    if values:
        sizes = [size + len(value) + 2 for size, value in zip(sizes, values, strict=True)]
    return entry_batch(parts, sizes, keys, values)
