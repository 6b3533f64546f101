"""The queue machine's operations and notices. Tags and field order are stored on disk."""

from enum import IntEnum

from msgspec import Struct, field

from broker.model.actor import Actor
from broker.model.message import IdRange, Message, Outcome
from broker.model.restore_mark import RestoreMark
from broker.queues.fifo.rules import QueueRules
from raft.machine import MachineCodec

# The machine versions that the cluster must have before the operations named are sent.
BCC_VERSION = 2  # `EnqueueWithBcc` and `GetWithBcc`.
FORWARDING_BACKLOGS_VERSION = 2  # `AddToForwardingBacklogs` and `MoveFromForwardingBacklog`.
RELOCATION_VERSION = 2  # `Relocate`.
TRANSFERS_VERSION = 2  # `Identify`, `ClaimTransfer`, `EnqueueOnce` and `ForgetTransferred`.
MOVES_VERSION = 2  # Each `MoveOperation`, and `CountTransferred`.
# From this version, one entry makes a limited number of deliveries and sends few `Available`.
BOUNDED_CHECKOUT_VERSION = 2
DEAD_LETTER_COUNT_VERSION = 2  # `CountDeadLetters`.
STRICT_CLOSE_VERSION = 2  # `Close.is_strict`.
ALTERATION_VERSION = 2  # From this version, `Configure` may change the type and the priorities.


class DeadLetterReason(IntEnum):
    """Why a message is a dead letter. The names, in lower case, are those of x-death."""

    REJECTED = 1
    EXPIRED = 2
    MAXLEN = 3
    DELIVERY_LIMIT = 4
    DUE = 5  # A delayed exchange's message is due. It is forwarded like a dead letter.


class _Packed(Struct, array_like=True, gc=False):
    """The base of operations and notices, which are encoded as arrays."""


# Operations. A holder is a number that the sending node chose, and never uses again.


class Enqueue(_Packed, tag=1):
    """Adds a batch of messages with the same priority, TTL and persistence.

    The machine never decodes them.
    """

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
    """Adds a consumer, which has no credit yet."""

    holder: int
    priority: int
    exclusive: bool


class Credit(_Packed, tag=3):
    """Lets the queue deliver more messages and bytes to a consumer."""

    holder: int
    messages: int
    size_bytes: int
    # If true, unused credit is dropped, and `Available` is sent once a message is ready.
    at_once: bool = False


class Settle(_Packed, tag=4):
    """Acknowledges, rejects or requeues messages that a holder has."""

    holder: int
    outcome: Outcome
    ranges: list[tuple[int, int]]  # First message id and count, each within one delivery.


class Cancel(_Packed, tag=5):
    """Stops deliveries to a consumer, which keeps its unsettled messages."""

    holder: int


class Release(_Packed, tag=6):
    """Removes a holder, and requeues its unsettled messages."""

    holder: int
    has_failed: bool = True


class Get(_Packed, tag=7):
    """Checks out one ready message, for a `basic.get`."""

    holder: int


class TakeDeadLetters(_Packed, tag=8):
    """Checks out a batch of dead letters, for the leader to forward."""

    holder: int


class Count(_Packed, tag=9):
    """Asks for the queue's `Counts`, as a declare does. It also resets the queue's expiry."""


class Purge(_Packed, tag=10):
    """Discards the messages and dead letters that no holder has, and the de-duplication keys."""


class Close(_Packed, tag=11):
    """Checks a deletion's conditions and closes the queue, so they hold until it is deleted."""

    if_unused: bool
    if_empty: bool
    actor: Actor | None = None  # For the audit log. It has no effect on the replicated state.
    is_strict: bool = False  # Then any message counts against `if_empty`, ready or not.


class Configure(_Packed, tag=12):
    """Replaces the queue's rules, which come from its arguments and policies."""

    rules: QueueRules
    metadata_index: int  # So that a leader with an old view cannot undo newer rules.


class DropTransient(_Packed, tag=13):
    """Drops transient messages, after a classic queue's only replica has restarted."""


class Tick(_Packed, tag=14):
    """Advances the machine's time, so that it handles expiry, delays and leftover work."""


class EnqueueWithBcc(Enqueue, tag=15):
    """Adds messages that share a BCC header, which is stored here and not in their properties."""

    bcc: bytes = b""


class GetWithBcc(Get, tag=16):
    """Checks out one message with its BCC header, for a move to another queue."""


class AddToForwardingBacklogs(_Packed, tag=17):
    """Makes a holder's dead letters wait for the targets that have not confirmed them."""

    holder: int
    # For each: its id, its backlogs, and the groups that have confirmed it.
    dead_letters: list[tuple[int, list[int], tuple[int, ...]]]


class MoveFromForwardingBacklog(_Packed, tag=18):
    """Removes dead letters from one backlog, and adds each to any others that are named."""

    backlog: int
    start: int  # The position from which to look for them.
    dead_letters: list[tuple[int, list[int]]]  # For each: its id and its new backlogs.


class Relocate(_Packed, tag=19):
    """Stores the remaining messages of older entries again, so that those can leave the disk.

    It must carry every message that remains of each entry that it names. It may carry more.
    """

    ids: list[int]  # Ascending. Messages keep their ids.
    wire_format: int
    messages: memoryview
    bcc: dict[bytes, list[int]]  # For each header, the ids that were published with it.


class Annotate(_Packed, tag=30):
    """Adds AMQP 1.0 annotations to messages that a holder has. It needs machine version 2."""

    holder: int
    first: int
    count: int
    annotations: dict[str, bytes]


class CountDeadLetters(_Packed, tag=21):
    """Asks how many dead letters have not been forwarded yet."""


class RefuseEnqueue(_Packed, tag=20):
    """Stands for an `Enqueue` that the leader's disk had no room for, and refuses all of it."""


class Identify(_Packed, tag=60):
    """Asks for the queue's identity, and proposes one in case it has none yet."""

    proposed: int


class ClaimTransfer(_Packed, tag=61):
    """Begins a sender's transfer, and ends its earlier ones. `transfers.py` has the rules."""

    sender: str


class EnqueueOnce(EnqueueWithBcc, tag=62):
    """Adds a sender's messages, except those that it has stored before."""

    sender: str = ""
    claim: int = 0
    ids: list[IdRange] = []


class ForgetTransferred(_Packed, tag=63):
    """Drops the ids of messages that their source will not deliver again."""

    sender: str
    claim: int
    ranges: list[tuple[int, int]]  # The first id and the count.


class CountTransferred(_Packed, tag=77):
    """Asks how many of the first of these ids of a sender are stored."""

    sender: str
    first: int
    count: int


# The operations of moves, which `moves.py` explains.

IdSpan = tuple[int, int]  # The first message id and the count.
Epoch = tuple[int, int]  # The group and the term of a leader.


class MessagePosition(_Packed):
    """Names a ready message by its distance from the head, and perhaps by its id too."""

    offset: int
    message_id: int | None = None


class DeadLetterFilter(_Packed):
    """Says which dead letters a replay takes. Their age counts from their arrival in this queue."""

    reason: str | None = None
    queue: str | None = None
    headers: dict[str, str] = {}
    older_than_ms: int | None = None
    newer_than_ms: int | None = None


class StartMove(_Packed, tag=70):
    """Starts to move the messages that are ready now. With no destination, it is a replay."""

    destination: str | None
    count: int
    position: MessagePosition | None = None
    filter: DeadLetterFilter = field(default_factory=DeadLetterFilter)


class RemoveMessage(_Packed, tag=71):
    """Discards one ready message."""

    position: MessagePosition


class CancelMove(_Packed, tag=72):
    """Ends a move, once its batch is finished."""

    move: int


class DescribeMoves(_Packed, tag=73):
    """Asks for the queue's `MoveReports`."""


class LeadMove(_Packed, tag=74):
    """Checks that no newer leader has taken a move over, and fences the older ones."""

    move: int
    epoch: Epoch


class TakeMoveBatch(LeadMove, tag=75):
    """Sets ready messages aside as a move's next batch."""

    lane: int | None  # Their priority, or None for requeued messages.
    parts: dict[str, list[IdSpan]]  # By the queue that they go to.


class FinishMoveBatch(LeadMove, tag=76):
    """Drops the messages of a batch that were stored, and puts the others back."""

    stored: dict[int, int]  # By the first number of each part.
    refusals: dict[str, str]
    is_last: bool = False


MoveOperation = (
    StartMove
    | RemoveMessage
    | CancelMove
    | DescribeMoves
    | LeadMove
    | TakeMoveBatch
    | FinishMoveBatch
)


class BeginRestore(_Packed, tag=50):
    """Makes the queue accept the parts of one source, unless it already does."""

    source: int
    may_merge: bool  # Otherwise a queue that holds messages refuses.
    is_trial: bool


class RestoreMessages(EnqueueWithBcc, tag=51):
    """Adds messages with the state that they had when they were saved, if it is the next part."""

    part: RestoreMark = RestoreMark(0)
    stored_ms: int | None = None
    returns: int = 0
    failures: int = 0
    death: DeadLetterReason | None = None
    due_ms: int | None = None


class RestoreKeys(_Packed, tag=52):
    """Adds de-duplication keys with their times, if it is the next part."""

    part: RestoreMark
    records: bytes


class CheckRestore(_Packed, tag=53):
    """Asks how many parts of a source have been loaded."""

    source: int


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
    | AddToForwardingBacklogs
    | MoveFromForwardingBacklog
    | Relocate
    | Annotate
    | RefuseEnqueue
    | BeginRestore
    | RestoreMessages
    | RestoreKeys
    | CheckRestore
    | Identify
    | ClaimTransfer
    | EnqueueOnce
    | ForgetTransferred
    | CountTransferred
    | CountDeadLetters
    | MoveOperation
)


# Notices


class Delivery(_Packed, tag=1):
    """Tells a node that consecutive messages were checked out to one of its holders."""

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
    """Tells a consumer that uses shared prefetch that messages are ready."""

    holder: int


class HoldersDropped(_Packed, tag=3):
    """Tells a node that the queue has dropped its holders and requeued their messages."""


class Counts(_Packed, tag=4):
    """Reports the queue's numbers of messages and consumers."""

    messages: int
    consumers: int


class Overflowed(_Packed, tag=5):
    """Reports that the length limit or a full disk refused all or part of an `Enqueue`."""

    accepted: int  # The messages after these were refused.


class Denied(_Packed, tag=6):
    """Reports why an operation was refused."""

    reason: str


class Closed(_Packed, tag=7):
    """Answers any operation once the queue is being deleted."""


class DeadLetters(_Packed, tag=8):
    """Answers `TakeDeadLetters` with the messages that were checked out."""

    deliveries: list[Delivery]


class DeliveryWithBcc(_Packed, tag=9):
    """The result of `GetWithBcc`. Its message has that header back."""

    delivery: Delivery


class NumberResult(_Packed, tag=60):
    """Answers an operation whose result is one number: an identity or a claim."""

    value: int


class MoveReport(_Packed):
    """Says how far one move has got."""

    id: int
    destination: str | None
    started_ms: int
    ready_at_start: int
    moved: int
    under_way: int
    refusals: dict[str, str]
    is_cancelled: bool
    is_done: bool


class MoveReports(_Packed, tag=70):
    """Lists a queue's running and recent moves, oldest first."""

    reports: list[MoveReport]
    ready: int


Notice = (
    Delivery
    | Available
    | HoldersDropped
    | Counts
    | Overflowed
    | Denied
    | Closed
    | DeadLetters
    | DeliveryWithBcc
    | NumberResult
    | MoveReports
)

CODEC = MachineCodec(Operation, Notice, read_later=(Delivery, DeliveryWithBcc))
