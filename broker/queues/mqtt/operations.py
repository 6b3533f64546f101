"""The MQTT store's operations and notices. Tags and field order are stored on disk."""

from msgspec import Struct

from broker.formats.mqtt import Publication
from broker.model.mqtt_options import StoreLimits
from broker.model.restore_mark import RestoreMark
from raft.machine import MachineCodec

MQTT_VERSION = 2  # The machine version from which a cluster has MQTT stores.


class _Packed(Struct, array_like=True, gc=False):
    """The base of operations, notices and their parts, which are encoded as arrays."""


class Subscription(Struct, array_like=True, frozen=True, gc=False):
    """The options with which a session subscribes to one filter, or to all that match a topic."""

    qos: int
    no_local: bool = False
    retain_as_published: bool = False
    identifiers: tuple[int, ...] = ()

    def merged_with(self, other: "Subscription") -> "Subscription":
        return Subscription(
            max(self.qos, other.qos),
            retain_as_published=self.retain_as_published or other.retain_as_published,
            identifiers=self.identifiers + other.identifiers,
        )


class StoredRun(_Packed):
    """Stored messages with consecutive ids."""

    first_id: int
    publication: Publication


# The parts of a backup, which `docs/backup-format.md` describes. Their copies have the saved ids.


class SavedMessages(_Packed, tag=1):
    """Messages that later parts refer to."""

    first_id: int
    publication: Publication
    expires_ms: int | None


class SavedRetained(_Packed, tag=2):
    """Some retained messages."""

    copies: dict[str, int]  # By topic.


class SavedSession(_Packed, tag=3):
    """A persistent session, apart from its queue."""

    client_id: str
    expiry_ms: int | None
    subscriptions: dict[str, Subscription]
    in_flight: dict[int, int]
    shared_from: dict[int, str]
    last_packet_id: int


class SavedQueue(_Packed, tag=4):
    """The next copies in the queue of a session or a shared subscription."""

    owner: str
    is_shared: bool
    copies: list[int]


class SavedEnd(_Packed, tag=5):
    """The last part."""


SavedPart = SavedMessages | SavedRetained | SavedSession | SavedQueue | SavedEnd


# Operations. A connection is a number that the sending worker chose, and never uses again. An
# operation of a connection that has ended, or was taken over, is answered with `Fenced`.


class Connect(_Packed, tag=1):
    """Gives a client id's session to a connection, and ends the connection that had it."""

    connection: int
    client_id: str
    clean_start: bool
    expiry_ms: int | None  # How long the session outlives the connection. None is for ever.
    receive_maximum: int
    will: Publication | None = None
    will_delay_ms: int = 0
    # Otherwise it may neither resume nor discard a persistent session that collects messages.
    may_consume: bool = True


class Disconnect(_Packed, tag=2):
    """Ends a connection."""

    connection: int
    keeps_will: bool
    expiry_ms: int | None
    first_unsent: int  # The packet id from which on the client has seen no delivery, or 0.


class Subscribe(_Packed, tag=3):
    """Adds or replaces a subscription, and queues the retained messages that it asks for."""

    connection: int
    filter: str
    subscription: Subscription
    retain_handling: int


class Unsubscribe(_Packed, tag=4):
    """Removes subscriptions."""

    connection: int
    filters: list[str]


class Publish(_Packed, tag=5):
    """Queues messages for their subscribers, retains the last, and records QoS 2 packet ids.

    Doing all three in one step is what makes QoS 2 exactly once.
    """

    publication: Publication
    connection: int = 0  # 0 for a publisher of another protocol.
    packet_ids: list[int] = []


class RefusePublish(_Packed, tag=6):
    """Stands for an operation with messages that the leader's disk had no room for."""


class Release(_Packed, tag=7):
    """Forgets the packet ids of QoS 2 publishes, after the client's PUBREL."""

    connection: int
    packet_ids: list[int]


class Acknowledge(_Packed, tag=8):
    """Records a subscriber's answers to its deliveries."""

    connection: int
    received: list[int]  # By PUBREC. The message is dropped, and its packet id stays in use.
    completed: list[int]  # By PUBACK or PUBCOMP, or because no answer is due.


class Configure(_Packed, tag=9):
    """Replaces the store's limits."""

    limits: StoreLimits


class Tick(_Packed, tag=10):
    """Advances the machine's time, so that it handles expiry, wills and leftover deliveries."""


class RaiseRoutesVersion(_Packed, tag=11):
    """Makes the version of the filters newer than the catalog's, so that all are compared."""

    above: int


class Relocate(_Packed, tag=12):
    """Stores the remaining messages of an older entry again, so that it can leave the disk."""

    block: int
    runs: list[StoredRun]


class ForgetWills(_Packed, tag=13):
    """Drops wills that the leader has forwarded to the queues of other protocols."""

    message_ids: list[int]


class DeleteSession(_Packed, tag=14):
    """Ends a session and its connection, for an operator."""

    client_id: str


class BeginRestore(_Packed, tag=15):
    """Makes the store accept the parts of one backup, or asks how many of them it has."""

    source: int
    may_merge: bool
    is_trial: bool


class Restore(_Packed, tag=16):
    """Loads one part of a backup, if it is the next."""

    mark: RestoreMark
    part: SavedPart


class CheckRestore(_Packed, tag=17):
    """Asks how far a restore has come."""

    source: int


Operation = (
    Connect
    | Disconnect
    | Subscribe
    | Unsubscribe
    | Publish
    | RefusePublish
    | Release
    | Acknowledge
    | Configure
    | Tick
    | RaiseRoutesVersion
    | Relocate
    | ForgetWills
    | DeleteSession
    | BeginRestore
    | Restore
    | CheckRestore
)


def publication_in(operation: Operation) -> Publication | None:
    """The new messages that an operation brings into the log."""
    if isinstance(operation, Publish):
        return operation.publication
    if isinstance(operation, Restore) and isinstance(operation.part, SavedMessages):
        return operation.part.publication
    return operation.will if isinstance(operation, Connect) else None


# Notices


class Delivery(_Packed):
    """Gives a connection copies of messages to send. It reads their bodies when it has room."""

    connection: int
    is_repeated: bool  # An earlier connection may have sent them.
    packet_ids: list[int]
    copies: list[int]  # As `copies.py` describes them.
    expires_ms: dict[int, int]  # By message id, for those that expire.


class Connected(_Packed, tag=1):
    """Answers `Connect` with what the connection must know of its session."""

    is_resumed: bool
    subscriptions: dict[str, Subscription]
    unreleased: list[int]  # The packet ids of QoS 2 publishes that still await their PUBREL.
    # A notice of its own could arrive after the client's answers to these. A PUBREC would then get
    # its PUBREL before the repeat, which the client would take for a new message.
    repeated: Delivery | None = None


class Subscribed(_Packed, tag=2):
    """Answers `Subscribe` with the version of the filters that the catalog must reach."""

    routes_version: int


class Refused(_Packed, tag=3):
    """Reports that a limit refused an operation, or the end of a `Publish`."""

    reason: str
    accepted: int = 0  # The messages after these were refused.


class Fenced(_Packed, tag=4):
    """Reports that the operation's connection is gone, or that it cannot have its session."""


class Deliveries(_Packed, tag=5):
    """Carries one entry's deliveries to the connections of one worker."""

    deliveries: list[Delivery]


class ConnectionEnded(_Packed, tag=6):
    """Tells a worker that one of its connections has lost its session."""

    connection: int
    is_taken_over: bool  # Otherwise an operator has deleted or restored it.


class ConnectionsDropped(_Packed, tag=7):
    """Tells a worker that the store gave up on it, and has ended all of its connections."""


class Restored(_Packed, tag=8):
    """Says how many parts of a backup the store has."""

    position: int
    routes_version: int


Notice = (
    Connected
    | Restored
    | Subscribed
    | Refused
    | Fenced
    | Deliveries
    | ConnectionEnded
    | ConnectionsDropped
)

CODEC = MachineCodec(Operation, Notice)
