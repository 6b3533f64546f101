"""The queue machine's vocabulary. Tags and field order are part of the on-disk format."""

from enum import IntEnum

from msgspec import Struct

from broker.model.message import Message, Outcome
from broker.queues.fifo.rules import QueueRules
from raft.machine import MachineCodec

# The machine versions that the cluster must have before the operations named are sent.
BCC_VERSION = 2  # `EnqueueWithBcc` and `GetWithBcc`.
PARKING_VERSION = 2  # `Park` and `Unpark`.


class DeadLetterReason(IntEnum):
    """Why a message is a dead letter. The names, in lower case, are those of x-death."""

    REJECTED = 1
    EXPIRED = 2
    MAXLEN = 3
    DELIVERY_LIMIT = 4
    DUE = 5  # No death, but it leaves the same way: its wait in a delayed exchange is over.


class _Packed(Struct, array_like=True, gc=False): ...


# Operations. A holder is a number that the sending node chose, and never uses again.


class Enqueue(_Packed, tag=1):
    """Messages that the machine treats alike. It never looks inside them."""

    wire_format: int
    messages: memoryview
    sizes: bytes  # Of each body, as little-endian u32.
    overhead_bytes: int  # The mean size of a message besides its body.
    persistent: bool
    priority: int | None
    ttl_ms: int | None
    keys: bytes = b""  # For de-duplication, if any: 16 bytes a message.
    delays: bytes = b""  # In a delayed exchange: milliseconds, as little-endian u64.


class Subscribe(_Packed, tag=2):
    holder: int
    priority: int
    exclusive: bool


class Credit(_Packed, tag=3):
    holder: int
    messages: int
    size_bytes: int
    at_once: bool = False  # Keep no credit for later: send `Available` when there is a use for it.


class Settle(_Packed, tag=4):
    holder: int
    outcome: Outcome
    ranges: list[tuple[int, int]]  # First message id and count, each within one delivery.


class Cancel(_Packed, tag=5):
    """Stop delivering. The holder keeps what it has."""

    holder: int


class Release(_Packed, tag=6):
    """Stop delivering, and take back what the holder has."""

    holder: int
    has_failed: bool = True


class Get(_Packed, tag=7):
    holder: int


class TakeDeadLetters(_Packed, tag=8):
    holder: int


class Count(_Packed, tag=9):
    """A declare, which also counts as a use of the queue."""


class Purge(_Packed, tag=10): ...


class Close(_Packed, tag=11):
    """The first half of a deletion, so that its conditions hold until the second."""

    if_unused: bool
    if_empty: bool


class Configure(_Packed, tag=12):
    rules: QueueRules
    metadata_index: int  # So that a leader with an old view cannot undo newer rules.


class DropTransient(_Packed, tag=13):
    """The only replica has restarted."""


class Tick(_Packed, tag=14):
    """Carries nothing but its entry's time."""


class EnqueueWithBcc(Enqueue, tag=15):
    """Messages that were published with the same BCC header, which their properties now lack."""

    bcc: bytes = b""


class GetWithBcc(Get, tag=16):
    """For a move to another queue, where the message is to keep its BCC keys."""


class Park(_Packed, tag=17):
    """Put dead letters that a holder has into the lines of the targets that lack them."""

    holder: int
    letters: list[tuple[int, list[int], tuple[int, ...]]]  # Id, lines, and the groups that have it.


class Unpark(_Packed, tag=18):
    """Take letters out of a line, and put each into any others."""

    line: int
    start: int  # The position from which to look for them.
    letters: list[tuple[int, list[int]]]  # Id and new lines.


Operation = (
    Enqueue
    | Subscribe
    | Credit
    | Settle
    | Cancel
    | Release
    | Get
    | TakeDeadLetters
    | Count
    | Purge
    | Close
    | Configure
    | DropTransient
    | Tick
    | EnqueueWithBcc
    | GetWithBcc
    | Park
    | Unpark
)


# Results and news


class Delivery(_Packed, tag=1):
    holder: int
    first: int  # Message ids are consecutive from here.
    count: int
    size_bytes: int  # As charged to the holder's credit.
    returns: int  # How often these messages came back before.
    failures: int  # How many of those deliveries had failed.
    remaining: int  # Ready in the queue afterwards.
    death: DeadLetterReason | None = None
    messages: list[Message] = []  # Read from the log only by the replica that serves it.


class Available(_Packed, tag=2):
    holder: int


class Revoked(_Packed, tag=3):
    """The node was given up on: all of its holders are gone, and their messages taken back."""


class Counts(_Packed, tag=4):
    messages: int
    consumers: int


class Overflowed(_Packed, tag=5):
    accepted: int  # The messages after these were refused.


class Denied(_Packed, tag=6):
    reason: str


class Closed(_Packed, tag=7):
    """The queue is being deleted."""


class DeadLetters(_Packed, tag=8):
    deliveries: list[Delivery]


class DeliveryWithBcc(_Packed, tag=9):
    """The result of `GetWithBcc`. Its message has that header back."""

    delivery: Delivery


Notice = (
    Delivery
    | Available
    | Revoked
    | Counts
    | Overflowed
    | Denied
    | Closed
    | DeadLetters
    | DeliveryWithBcc
)

CODEC = MachineCodec(Operation, Notice)
