"""The stream machine's operations and notices. Tags and field order are stored on disk."""

import struct
from collections.abc import Sequence
from enum import IntEnum

from msgspec import Struct

from broker.model.actor import Actor
from broker.model.queue_options import Dialect
from broker.model.restore_mark import RestoreMark
from broker.queues.stream.rules import StreamRules
from raft.machine import MachineCodec

BATCH_OVERHEAD_BYTES = 100  # A log entry's frame and request, which count towards a segment.
COPY_VERSION = 2  # The machine version that the cluster must have before `AppendAt` is sent.


class _Packed(Struct, array_like=True, gc=False):
    """The base of operations, notices and their parts, which are encoded as arrays."""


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
    """The kinds of position from which a consumer starts. The last four need a number."""

    FIRST = 1
    NEXT = 2
    LAST_BATCH = 3
    LAST_SEGMENT = 4
    OFFSET = 5
    BEFORE_END = 6
    TIME_MS = 7
    AGE_MS = 8


class StartPoint(_Packed):
    """Says where a consumer starts: a kind of position, and its offset, count or time."""

    origin: StartKind
    number: int = 0


# Operations


class Append(_Packed, tag=1):
    """Adds a batch of messages to the end of the stream."""

    batch: Batch


class GroupMembership(_Packed):
    """Names the single-active-consumer group that a consumer joins, and its partition."""

    group: str
    partition: int


class Subscribe(_Packed, tag=2):
    """Registers a consumer, and asks for the position from which it reads."""

    consumer: int  # A number that the sending node chose, and never uses again.
    start: StartPoint
    exclusive: bool = False
    tracked_as: str | None = None  # A position stored under this name wins over `start`.
    membership: GroupMembership | None = None


class Unsubscribe(_Packed, tag=3):
    """Removes a consumer from the stream and from its group."""

    consumer: int
    group: str | None = None


class StorePosition(_Packed, tag=4):
    """Records where a tracked AMQP consumer will resume."""

    name: str
    offset: int  # The first offset that the consumer has not finished with.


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
    """Records how far a finished compaction pass reached."""

    end_offset: int  # No two messages before this one share a key.


class Configure(_Packed, tag=7):
    """Replaces the stream's rules, which come from its arguments and policies."""

    rules: StreamRules
    metadata_index: int  # So that a leader with an old view cannot undo newer rules.


class Describe(_Packed, tag=8):
    """Asks for the stream's `Description`."""


class Close(_Packed, tag=9):
    """Checks a deletion's conditions and closes the stream, so they hold until it is deleted."""

    if_unused: bool
    if_empty: bool
    actor: Actor | None = None  # For the audit log. It has no effect on the replicated state.


class Tick(_Packed, tag=10):
    """Advances the machine's time, so that retention by age runs."""


class ClaimProducerName(_Packed, tag=11):
    """Takes over a producer's name. Later appends from its earlier owners are denied."""

    producer: str


class AppendDeduplicated(_Packed, tag=12):
    """Stores only the messages whose ids are above the producer's sequence."""

    batch: Batch
    producer: str
    claim: int
    ids: bytes  # For each message, as big-endian u64. They never fall.


class QuerySequence(_Packed, tag=13):
    """Asks for the highest id that a named producer has stored."""

    producer: str


class StoreOffset(_Packed, tag=14):
    """Stores an offset for a stream client. Unlike a position, the broker never interprets it."""

    name: str
    offset: int


class QueryOffset(_Packed, tag=15):
    """Asks for the offset that `StoreOffset` stored under a name."""

    name: str


class ResolveOffset(_Packed, tag=16):
    """Asks which position a start point stands for."""

    start: StartPoint


class ConsumerStopped(_Packed, tag=17):
    """Reports that a group's active member has stopped as asked, so that the next may start."""

    consumer: int
    group: str


class AppendAt(_Packed, tag=50):
    """Adds messages that come from another stream, with the offsets and the time they had there.

    Those that the stream already has are dropped. An empty batch only advances the next offset.
    """

    batch: Batch
    offset: int  # Of the batch's first message, as clients see it.
    gap: int  # So many offsets before the first message are known to have none.
    time_ms: int | None = None  # None for the time of the entry.
    skip: int = 0  # So many first messages are left out, since a sub-batch cannot be cut.

    def stored_ms(self, now_ms: int) -> int:
        return now_ms if self.time_ms is None else min(self.time_ms, now_ms)


class BeginRestore(_Packed, tag=51):
    """Makes an empty stream accept the parts of one source, or asks how many of them it has."""

    source: int
    is_trial: bool


class AdvanceRestore(_Packed, tag=52):
    """Records that at least so many parts of a source are loaded, and asks how many are."""

    mark: RestoreMark
    fingerprint: bytes = b""  # If given, it replaces the one that the stream has of its source.


class RestoreNames(_Packed, tag=53):
    """Raises consumers' positions and stored offsets, and producers' sequences, to these."""

    positions: dict[str, int]  # As clients see them.
    offsets: dict[str, int]
    sequences: dict[str, int]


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
    | AppendAt
    | BeginRestore
    | AdvanceRestore
    | RestoreNames
)


# Notices


class Position(_Packed, tag=1):
    """Stores an offset for a stream client. The broker never acts on it, unlike a position."""

    offset: int
    not_before_ms: int = 0
    index: int = 0  # A replica that has not applied this entry lags.


class Description(_Packed, tag=2):
    """Reports a stream's counts, offsets and dialect."""

    messages: int
    consumers: int
    dialect: Dialect
    next_offset: int
    index: int
    first_offset: int = 0
    last_batch_offset: int = 0


class Denied(_Packed, tag=3):
    """Reports why an operation was refused."""

    reason: str


class ConsumersDropped(_Packed, tag=4):
    """Tells a node that the stream has dropped its consumers, as after a restart or an outage."""


class Closed(_Packed, tag=5):
    """Answers any operation once the stream is being deleted."""


class NumberResult(_Packed, tag=6):
    """Answers an operation whose result is one number: a claim, a sequence or an offset."""

    value: int | None


class ActiveConsumerChanged(_Packed, tag=7):
    """Tells a member of a group that it may start reading, or must stop."""

    consumer: int
    is_active: bool


class RestoreBegun(_Packed, tag=50):
    """Says where a restore continues."""

    position: int
    copied_offset: int  # After the last copied message, even if others were published since.
    fingerprint: bytes = b""


Notice = (
    Position
    | Description
    | Denied
    | ConsumersDropped
    | Closed
    | NumberResult
    | ActiveConsumerChanged
    | RestoreBegun
)

CODEC = MachineCodec(Operation, Notice)
