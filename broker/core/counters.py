"""What the clients of one worker have done since it started.

Messages are counted once for each run, so that counting adds no work for each message.
"""

from bisect import bisect_left

from msgspec import Struct, field

from broker.catalog.catalog import Catalog
from broker.catalog.mqtt_routes import MQTT_STORE
from cluster.interface import MetadataView

AMQP, STREAM = "amqp091", "stream"  # The protocols, as RabbitMQ's metrics name them.
AMQP10 = "amqp10"
STOMP = "stomp"
MQTT_3_1, MQTT_3_1_1, MQTT_5 = "mqtt310", "mqtt311", "mqtt50"
HTTP = "http"
QUEUE_TYPES = {AMQP: ("classic", "quorum", "stream"), STREAM: ("stream",)}
QUEUE_TYPES[AMQP10] = QUEUE_TYPES[STOMP] = QUEUE_TYPES[AMQP]
SIZE_BOUNDS_BYTES = (*(10**power for power in range(2, 8)), 50_000_000, 100_000_000)


class PublishCounts(Struct):
    """Counts the messages that publishers have sent in one protocol."""

    publishers: int = 0  # Those that are open now.
    received_confirm: int = 0  # From publishers that asked for confirms.
    routed: int = 0  # Once for each queue.
    confirmed: int = 0
    unroutable_dropped: int = 0
    unroutable_returned: int = 0
    body_bytes: int = 0
    by_size: list[int] = field(default_factory=lambda: [0] * (len(SIZE_BOUNDS_BYTES) + 1))

    @property
    def received(self) -> int:
        return sum(self.by_size)

    def note_received(self, count: int, body_bytes: int) -> None:
        """Messages that arrive together are taken to be of their average size."""
        self.body_bytes += body_bytes
        self.by_size[bisect_left(SIZE_BOUNDS_BYTES, body_bytes / count)] += count


class DeliveryCounts(Struct):
    """Counts the messages that clients of one protocol have taken from one type of queue."""

    consumers: int = 0  # Those that are open now.
    consume_manual_ack: int = 0
    consume_auto_ack: int = 0
    get_manual_ack: int = 0
    get_auto_ack: int = 0
    get_empty: int = 0
    redelivered: int = 0
    acknowledged: int = 0

    @property
    def delivered(self) -> int:
        consumed = self.consume_manual_ack + self.consume_auto_ack
        return consumed + self.get_manual_ack + self.get_auto_ack


class ChurnCounts(Struct):
    """Counts the connections, channels and queues that have come and gone."""

    connections_opened: int = 0
    connections_closed: int = 0
    channels_opened: int = 0
    channels_closed: int = 0
    queues_declared: int = 0
    queues_created: int = 0
    queues_deleted: int = 0


class LoginCounts(Struct):
    """Counts the logins in one protocol."""

    succeeded: int = 0
    failed: int = 0


class ClientCounters(Struct):
    """Holds all counts of one worker, or their sums over a node."""

    publishes: dict[str, PublishCounts] = field(
        default_factory=lambda: {protocol: PublishCounts() for protocol in QUEUE_TYPES}
    )
    deliveries: dict[str, dict[str, DeliveryCounts]] = field(  # By protocol, then by queue type.
        default_factory=lambda: {
            protocol: {kind: DeliveryCounts() for kind in kinds}
            for protocol, kinds in QUEUE_TYPES.items()
        }
    )
    churn: ChurnCounts = field(default_factory=ChurnCounts)
    stream_errors: dict[str, int] = {}  # By the name of the response code, in lower case.
    logins: dict[str, LoginCounts] = {}  # By protocol.
    mqtt_dropped: int = 0  # Messages that MQTT's subscribers have lost on their way.

    def of_mqtt(self, protocol: str) -> tuple[PublishCounts, DeliveryCounts]:
        """A version of MQTT is listed only from its first client on."""
        if protocol not in self.publishes:
            self.publishes[protocol] = PublishCounts()
            self.deliveries[protocol] = {MQTT_STORE: DeliveryCounts()}
        return self.publishes[protocol], self.deliveries[protocol][MQTT_STORE]

    def note_mqtt_dropped(self, count: int) -> None:
        self.mqtt_dropped += count

    def note_stream_error(self, name: str) -> None:
        self.stream_errors[name] = self.stream_errors.get(name, 0) + 1


class QueueChurnCounter:
    """Counts the queues that are created and deleted, by whatever means.

    Every node learns of every queue. Only the first of a queue's nodes counts it, so that the sum
    over the cluster is right.
    """

    def __init__(self, node: str, metadata: MetadataView[Catalog], counts: ChurnCounts) -> None:
        self._node, self._metadata, self._counts = node, metadata, counts
        self._own: set[int] = set()
        self._next_group = 0

    def start(self) -> None:
        """Call this once the node has caught up, so that older queues do not count as new."""
        metadata = self._metadata
        self._own = set(filter(self._is_own, metadata.catalog.queues))
        self._next_group = metadata.registry.state.next_group
        metadata.on_group_changed.append(self._on_changed)
        metadata.on_group_deleted.append(self._on_deleted)

    def _is_own(self, group: int) -> bool:
        record = self._metadata.registry.groups.get(group)
        is_queue = group in self._metadata.catalog.queues
        return is_queue and record is not None and record.nodes[:1] == [self._node]

    def _on_changed(self, group: int) -> None:
        is_new, self._next_group = group >= self._next_group, max(self._next_group, group + 1)
        if self._is_own(group):
            self._own.add(group)
            self._counts.queues_created += is_new
        else:
            self._own.discard(group)

    def _on_deleted(self, group: int) -> None:
        if group in self._own:
            self._own.remove(group)
            self._counts.queues_deleted += 1
