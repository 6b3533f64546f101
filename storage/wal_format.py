"""The layout of a WAL file: a header, then batches of records, then perhaps zeros or old data."""

import struct
from collections.abc import Iterable
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from xxhash import xxh3_64
from xxhash import xxh3_64_intdigest as checksum

from storage import formats
from storage.errors import DamageError
from storage.reading import PIECE_BYTES, Read

_FILE_HEADER = struct.Struct("<QQ")  # File number, sequence of its first batch.
FIRST_BATCH_OFFSET = formats.ENVELOPE_BYTES + _FILE_HEADER.size

BATCH_MAGIC = b"LVRB"
_BATCH_FIELDS = struct.Struct("<4sBQQQ")  # Magic, kind, sequence, body size, body checksum.
_BATCH_HEADER = struct.Struct(_BATCH_FIELDS.format + "Q")  # And a checksum of those.
BATCH_HEADER_BYTES = _BATCH_HEADER.size

END_MARK = b"LVRT.END"  # In a reused file, what follows this mark is old data.

RECORD_HEADER = struct.Struct("<BQI")  # Kind, group, size of what follows.
ENTRY_RECORD = 0
CHANGE_RECORD = 1

_OFFSET_BITS = 36


class BatchKind(IntEnum):
    """Says whether a batch is an ordinary one, ends its file, or marks a clean stop."""

    PLAIN = 0
    SEAL = 1  # The last of its file. The next file already exists.
    STOP = 2  # The node stopped cleanly here.


class BatchHeader(NamedTuple):
    """The decoded header of one WAL batch."""

    kind: int
    sequence: int
    body_bytes: int
    body_checksum: int


def position_of(file_number: int, offset: int) -> int:
    """One integer for a place in the WAL. It is kept only in memory."""
    return (file_number << _OFFSET_BITS) + offset


def split_position(position: int) -> tuple[int, int]:
    return divmod(position, 1 << _OFFSET_BITS)


def encode_file_header(number: int, first_sequence: int) -> bytes:
    return formats.wrap(formats.WAL_MAGIC, _FILE_HEADER.pack(number, first_sequence))


def decode_file_header(data: bytes, number: int, path: Path) -> int:
    """Verify the header, and return the sequence of the file's first batch."""
    payload = formats.unwrap(formats.WAL_MAGIC, data, path)
    if len(payload) != _FILE_HEADER.size or _FILE_HEADER.unpack(payload)[0] != number:
        raise DamageError(path, 0, "it is not the WAL file that was written under this name")
    return int(_FILE_HEADER.unpack(payload)[1])


def encode_batch_header(
    number: int, offset: int, kind: int, sequence: int, body: list[bytes]
) -> bytes:
    fields = _BATCH_FIELDS.pack(BATCH_MAGIC, kind, sequence, sum(map(len, body)), checksum_of(body))
    return fields + checksum(fields, _seed(number, offset)).to_bytes(8, "little")


def decode_batch_header(data: bytes, number: int, offset: int) -> BatchHeader | None:
    """The header that starts `data`, if it is intact and was written for this very place."""
    if len(data) < BATCH_HEADER_BYTES:
        return None
    _, kind, sequence, size, body_checksum, expected = _BATCH_HEADER.unpack_from(data)
    if checksum(data[: _BATCH_FIELDS.size], _seed(number, offset)) != expected:
        return None
    return BatchHeader(kind, sequence, size, body_checksum)


def has_later_batch(read: Read, number: int, offset: int, sequence: int) -> bool:
    """Whether a batch after `sequence` was begun, which proves that `sequence` was synced."""
    while data := read(offset, PIECE_BYTES + BATCH_HEADER_BYTES):  # A header may span two pieces.
        at = 0
        while (at := data.find(BATCH_MAGIC, at + 1)) >= 0:
            header = decode_batch_header(data[at : at + BATCH_HEADER_BYTES], number, offset + at)
            if header and header.sequence > sequence:
                return True
        offset += PIECE_BYTES
    return False


def checksum_of(parts: Iterable[bytes]) -> int:
    hashed = xxh3_64()
    for part in parts:
        hashed.update(part)
    return hashed.intdigest()


def _seed(number: int, offset: int) -> int:
    # The checksum depends on the position, so that neither stale blocks nor a WAL file inside a
    # message body can pass for a batch.
    return ((number << 32) + offset) & 0xFFFF_FFFF_FFFF_FFFF
