"""The stream machine's vocabulary. Tags and field order are part of the on-disk format."""

import struct
from collections.abc import Sequence
from enum import IntEnum

from msgspec import Struct

from broker.queues.stream.rules import Dialect, StreamRules
from raft.machine import MachineCodec

BATCH_OVERHEAD_BYTES = 100  # A log entry's frame and request, which count towards a segment.


class _Packed(Struct, array_like=True, gc=False): ...


class Batch(_Packed):
    """Messages that arrived together. Only readers look inside `payload`."""

    wire_format: int
    payload: memoryview
    sizes: bytes  # What each message takes on disk, as little-endian u32.
    keys: list[bytes] = []  # In a compacted stream, a digest for each message; empty for no key.
    # Only for STREAM_ENTRIES:
    entries: int = 0  # Fewer than the messages, if there are sub-batches.
    checksum: int = 0  # The payload's CRC-32.
    filter_values: list[bytes] = []  # One for each message, if any has one; empty for none.

    @property
    def count(self) -> int:
        return len(self.sizes) // 4

    def unpack_sizes(self) -> Sequence[int]:
        return struct.unpack(f"<{self.count}I", self.sizes)


def pack_sizes(sizes: Sequence[int]) -> bytes:
    return struct.pack(f"<{len(sizes)}I", *sizes)


class StartKind(IntEnum):
    """Where a consumer starts. The last four go with a number."""

    FIRST = 1
    NEXT = 2
    LAST_BATCH = 3
    LAST_SEGMENT = 4
    OFFSET = 5
    BEFORE_END = 6
    TIME_MS = 7
    AGE_MS = 8


class StartPoint(_Packed):
    origin: StartKind
    number: int = 0


# Operations


class Append(_Packed, tag=1):
    batch: Batch


class GroupMembership(_Packed):
    """Of a group in which one consumer is active at a time."""

    group: str
    partition: int


class Subscribe(_Packed, tag=2):
    consumer: int  # A number that the sending node chose, and never uses again.
    start: StartPoint
    exclusive: bool = False
    tracked_as: str | None = None  # A position stored under this name wins over `start`.
    membership: GroupMembership | None = None


class Unsubscribe(_Packed, tag=3):
    consumer: int
    group: str | None = None


class StorePosition(_Packed, tag=4):
    name: str
    offset: int  # The first that has not been dealt with.


class CompactedBatch(_Packed):
    """What compaction has left of one batch."""

    batch: Batch
    time_ms: int
    offsets: list[int]


class Rewrite(_Packed, tag=5):
    """Replaces a block's messages, so that the entries which held them can go."""

    first_offset: int
    first_entry: int  # With the offset, this names the block as the compactor saw it.
    survivors: list[CompactedBatch]


class Compacted(_Packed, tag=6):
    end_offset: int  # No two messages before this one share a key.


class Configure(_Packed, tag=7):
    rules: StreamRules
    metadata_index: int  # So that a leader with an old view cannot undo newer rules.


class Describe(_Packed, tag=8): ...


class Close(_Packed, tag=9):
    """The first half of a deletion, so that its conditions hold until the second."""

    if_unused: bool
    if_empty: bool


class Tick(_Packed, tag=10):
    """Carries nothing but its entry's time."""


class ClaimProducerName(_Packed, tag=11):
    """Takes a producer's name over. What its earlier holders still have under way is denied."""

    producer: str


class AppendDeduplicated(_Packed, tag=12):
    """Stores only the messages whose ids are above the producer's sequence."""

    batch: Batch
    producer: str
    claim: int
    ids: bytes  # For each message, as big-endian u64. They never fall.


class QuerySequence(_Packed, tag=13):
    producer: str


class StoreOffset(_Packed, tag=14):
    """Unlike a position, this means what the client wants it to mean."""

    name: str
    offset: int


class QueryOffset(_Packed, tag=15):
    name: str


class ResolveOffset(_Packed, tag=16):
    start: StartPoint


class ConsumerStopped(_Packed, tag=17):
    """The active member of a group has stopped, as it was asked to."""

    consumer: int
    group: str


Operation = (
    Append
    | Subscribe
    | Unsubscribe
    | StorePosition
    | Rewrite
    | Compacted
    | Configure
    | Describe
    | Close
    | Tick
    | ClaimProducerName
    | AppendDeduplicated
    | QuerySequence
    | StoreOffset
    | QueryOffset
    | ResolveOffset
    | ConsumerStopped
)


# Results and news


class Position(_Packed, tag=1):
    """Read from `offset`, passing over what was stored before `not_before_ms`."""

    offset: int
    not_before_ms: int = 0
    index: int = 0  # A replica that has not applied this entry lags.


class Description(_Packed, tag=2):
    messages: int
    consumers: int
    dialect: Dialect
    next_offset: int
    index: int
    first_offset: int = 0
    last_batch_offset: int = 0


class Denied(_Packed, tag=3):
    reason: str


class Revoked(_Packed, tag=4):
    """The node was given up on, and its consumers are no longer counted."""


class Closed(_Packed, tag=5):
    """The stream is being deleted."""


class Number(_Packed, tag=6):
    """A claim, a sequence or an offset."""

    value: int | None


class ActiveConsumerChanged(_Packed, tag=7):
    """A member of a group may start, or must yield."""

    consumer: int
    is_active: bool


Notice = Position | Description | Denied | Revoked | Closed | Number | ActiveConsumerChanged

CODEC = MachineCodec(Operation, Notice)
