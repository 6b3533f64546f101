"""The byte layouts that all files share: the envelope and the entry frame.

docs/on-disk-format.md describes them. Nothing here may change without a new version.
"""

import struct
import sys
from array import array
from collections.abc import Iterator
from pathlib import Path
from typing import TypeVar

from xxhash import xxh3_64
from xxhash import xxh3_64_intdigest as checksum

from storage.disk import Buffer
from storage.entry import Entry
from storage.errors import DamageError, StorageError

VERSION = 1  # Of every file that needs no later one, so that an older release can read it.
LINKED_SEGMENTS_VERSION = 2
NEWEST_VERSION = 2

AnyBuffer = TypeVar("AnyBuffer", bytes, memoryview)

DIRECTORY_MAGIC = b"LVRT.DIR"
RECORD_MAGIC = b"LVRT.REC"
MANIFEST_MAGIC = b"LVRT.MAN"
WAL_MAGIC = b"LVRT.WAL"
SEGMENT_MAGIC = b"LVRT.SEG"
INDEX_MAGIC = b"LVRT.IDX"
SNAPSHOT_MAGIC = b"LVRT.SNP"

_ENVELOPE = struct.Struct("<8sIQQ")  # Magic, version, payload size, checksum.
ENVELOPE_BYTES = _ENVELOPE.size

_FRAME_CHECKSUM = struct.Struct("<Q")
FRAME_FIELDS = struct.Struct("<QQq?")  # Index, term, time, marked.
FRAME_FIELDS_OFFSET = _FRAME_CHECKSUM.size
FRAME_BYTES = FRAME_FIELDS_OFFSET + FRAME_FIELDS.size


def wrap(magic: bytes, payload: bytes, version: int = VERSION) -> bytes:
    return envelope(magic, payload, version) + payload


def envelope(magic: bytes, payload: bytes, version: int = VERSION) -> bytes:
    """The header that precedes `payload`, for a payload that is too large to copy."""
    return _ENVELOPE.pack(magic, version, len(payload), checksum(payload, version))


def unwrap(magic: bytes, data: AnyBuffer, path: Path, offset: int = 0) -> AnyBuffer:
    """The payload of the envelope that starts `data`, which was read from `path` at `offset`."""
    if len(data) < ENVELOPE_BYTES:
        raise DamageError(path, offset, "the file is cut short")
    found_magic, version, size, expected = _ENVELOPE.unpack_from(data)
    if found_magic != magic:
        raise DamageError(path, offset, f"the signature {magic.decode()} is missing")
    payload = data[ENVELOPE_BYTES : ENVELOPE_BYTES + size]
    # The checksum comes first, so that a flipped bit cannot pass for a newer version.
    if len(payload) != size or checksum(payload, version) != expected:
        raise DamageError(path, offset, "the checksum does not match")
    if not VERSION <= version <= NEWEST_VERSION:
        raise StorageError(
            f"{path} has format version {version}, but this Leveret reads only versions up to "
            f"{NEWEST_VERSION}. Run the newer Leveret that wrote it."
        )
    return payload


def encode_frame(group: int, entry: Entry) -> tuple[bytes, bytes]:
    """The frame in two parts, so that the data is not copied."""
    fields = FRAME_FIELDS.pack(entry.index, entry.term, entry.time_ms, entry.marked)
    return frame_prefix(group, fields, entry.data), entry.data


def frame_prefix(group: int, fields: bytes, data: bytes) -> bytes:
    """What precedes `data` in its frame."""
    return _FRAME_CHECKSUM.pack(checksum(data, checksum(fields, group))) + fields


def decode_frame(
    group: int, index: int, prefix: bytes, data: bytes, path: Path, offset: int
) -> Entry:
    """Verify that a frame, read from `path` at `offset`, is this entry of this group."""
    if len(prefix) == FRAME_BYTES:
        fields = prefix[FRAME_FIELDS_OFFSET:]
        found_index, term, time_ms, marked = FRAME_FIELDS.unpack(fields)
        if found_index == index and frame_prefix(group, fields, data) == prefix:
            return Entry(index, term, time_ms, data, marked)
    raise _damaged_frame(group, index, path, offset)


def verify_frame(
    group: int, index: int, size: int, pieces: Iterator[Buffer], path: Path, offset: int
) -> Iterator[Buffer]:
    """Pass on the pieces that make up the next frame, and then raise if it was damaged."""
    first = memoryview(next(pieces))
    if len(first) < FRAME_BYTES or FRAME_FIELDS.unpack_from(first, FRAME_FIELDS_OFFSET)[0] != index:
        raise _damaged_frame(group, index, path, offset)
    hashed = xxh3_64(first[FRAME_BYTES:], checksum(first[FRAME_FIELDS_OFFSET:FRAME_BYTES], group))
    size -= len(first)
    yield first
    while size:
        hashed.update(piece := next(pieces))
        size -= len(piece)
        yield piece
    if (hashed.intdigest(),) != _FRAME_CHECKSUM.unpack_from(first):
        raise _damaged_frame(group, index, path, offset)


def _damaged_frame(group: int, index: int, path: Path, offset: int) -> DamageError:
    return DamageError(path, offset, f"entry {index} of group {group} fails its checksum")


def pack_numbers(numbers: "array[int]") -> bytes:
    if sys.byteorder != "little":
        numbers = numbers[:]
        numbers.byteswap()
    return numbers.tobytes()


def unpack_numbers(packed: bytes) -> "array[int]":
    numbers = array("Q", packed)
    if sys.byteorder != "little":
        numbers.byteswap()
    return numbers
