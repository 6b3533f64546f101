"""The MQTT store's replicated state, which is also the content of its snapshots."""

from msgspec import Struct, field

from broker.model.mqtt_options import StoreLimits
from broker.model.restore_mark import RestoreMark
from broker.queues.mqtt.operations import Subscription

ConnectionKey = tuple[str, int]  # A worker, and its number for the connection.


class Will(Struct, array_like=True, gc=False):
    """What is needed to publish a will, whose payload and properties stay in the log."""

    message_id: int
    topic: str
    qos: int
    retain: bool
    is_empty: bool
    expiry_ms: int | None
    delay_ms: int


class MqttSessionState(Struct, array_like=True, gc=False):
    """All that is kept for one client id."""

    client_id: str
    expiry_ms: int | None = 0
    connection: ConnectionKey | None = None
    receive_maximum: int = 0
    disconnected_ms: int = 0
    will: Will | None = None
    subscriptions: dict[str, Subscription] = {}
    queue: list[int] = []  # Copies that have no packet id yet.
    in_flight: dict[int, int] = {}  # Copies by packet id, oldest first.
    last_packet_id: int = 0
    shared_from: dict[int, str] = {}  # By packet id, the shared subscription that a copy came from.
    unreleased: dict[int, None] = {}  # The packet ids of QoS 2 publishes that await their PUBREL.

    def __str__(self) -> str:
        return f"the session '{self.client_id}'"

    @property
    def is_persistent(self) -> bool:
        return self.expiry_ms != 0

    @property
    def ends_ms(self) -> int | None:
        if self.connection or self.expiry_ms is None:
            return None
        return self.disconnected_ms + self.expiry_ms

    @property
    def deadline_ms(self) -> int | None:
        """When its will is due or it expires, whichever comes first."""
        ends_ms = self.ends_ms
        if self.connection or self.will is None:
            return ends_ms
        will_ms = self.disconnected_ms + self.will.delay_ms
        return will_ms if ends_ms is None else min(will_ms, ends_ms)


class SharedQueue(Struct, array_like=True, gc=False):
    """A shared subscription, with the copies that none of its members has taken yet."""

    name: str  # As in $share/GROUP/FILTER.
    members: list[str] = []
    turn: int = 0  # The position of the member that was last offered a copy.
    queue: list[int] = []

    def __str__(self) -> str:
        return f"the shared subscription '{self.name}'"


class Block(Struct, array_like=True, gc=False):
    """Says where the messages that arrived in one log entry are now, and how many remain."""

    location: int  # The index of the entry that holds them.
    stored_ms: int
    size_bytes: int = 0  # Of all messages at that location.
    live_bytes: int = 0


class StoreState(Struct):
    """Holds everything that replicas must agree on. Indexes over it are rebuilt on restore."""

    limits: StoreLimits = field(default_factory=StoreLimits)
    sessions: dict[str, MqttSessionState] = {}
    shared: dict[str, SharedQueue] = {}
    retained: dict[str, int] = {}  # A copy, by topic.
    blocks: dict[int, Block] = {}
    messages: dict[int, int] = {}  # By id, the number of copies and the size, packed together.
    expires_ms: dict[int, int] = {}  # By message id.
    copy_count: int = 0
    # The sessions and shared subscriptions that may have copies to deliver, in order of waiting.
    ready_sessions: dict[str, None] = {}
    ready_shared: dict[str, None] = {}
    wills_to_forward: dict[int, None] = {}  # Message ids.
    routes_version: int = 0  # Grows whenever the catalog's summary of the filters must change.
    dropped: int = 0  # Copies that a full queue has lost.
    restore_mark: RestoreMark | None = None
    restored_ids: dict[int, int] = {}  # By their ids in the backup, during a restore.
    ids_to_release: list[int] = []  # Messages of which an ended restore still holds a copy.
