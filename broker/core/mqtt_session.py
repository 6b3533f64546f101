"""What an MQTT client that has logged in can do with the session of its client id."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple, Protocol

from broker.core.guard import Guard
from broker.core.mqtt_publisher import MqttPublisher, MqttRouting, QuotaExceededError
from broker.core.session import Session
from broker.formats.mqtt import Publication
from broker.model.errors import AccessRefusedError, BrokerError, MemoryLimitError, UnavailableError
from broker.queues.mqtt import operations as op
from broker.queues.mqtt.direct import Encodings
from broker.queues.mqtt.directory import MqttDirectory
from broker.queues.mqtt.handle import SIZE_WEIGHT, MqttStoreHandle
from broker.queues.mqtt.operations import Subscription
from broker.queues.mqtt.reader import MessageReader, StoredMessage
from broker.queues.mqtt.subscriptions import SubscriptionIndex
from broker.routing.mqtt_filters import SHARE_PREFIX, has_wildcards, split_shared
from raft.client import REQUEST_BYTES
from raft.scheduler import Job

# A filter with wildcards may be compared with all retained topics, so an entry holds few of them.
WILDCARD_WEIGHT_BYTES = REQUEST_BYTES // 16
PACKET_ID_WEIGHT_BYTES = 16


class MqttSink(Protocol):
    """The front end's half of a session: it sends deliveries to the client."""

    def on_delivery(self, delivery: op.Delivery) -> None: ...
    def offer(self, publication: Publication, options: Subscription, shared: Encodings) -> None: ...


class SessionRequest(NamedTuple):
    """What a client asks of its session when it connects."""

    client_id: str
    clean_start: bool
    expiry_ms: int | None
    receive_maximum: int
    will: Publication | None
    will_delay_ms: int


class SubscribeRequest(NamedTuple):
    """One filter of a SUBSCRIBE packet."""

    filter: str
    subscription: Subscription
    retain_handling: int


class MqttServices(NamedTuple):
    """The parts of a worker that all of its MQTT sessions use."""

    directory: MqttDirectory
    reader: MessageReader
    routing: MqttRouting


class MqttSession:
    """Holds one connection's claim on a session in the MQTT store. It checks the user's rights.

    As in RabbitMQ, subscribing needs the rights to a queue named after the client id, although no
    such queue exists here.
    """

    def __init__(
        self,
        services: MqttServices,
        session: Session,
        store: MqttStoreHandle,
        request: SessionRequest,
        sink: MqttSink,
        close_with: Callable[[BrokerError], None],
        guard: Guard,
        protocol: str,
    ) -> None:
        """`close` must follow, even if `connect` fails."""
        self.client_id, self.expiry_ms = request.client_id, request.expiry_ms
        self.subscriptions: dict[str, Subscription] = {}
        self._identified: SubscriptionIndex | None = None  # Those with identifiers, by their names.
        self.traced_vhosts = session.reporter.tracer.vhosts
        publishes, self.counts = session.counters.of_mqtt(protocol)
        self._session, self._store, self._reader = session, store, services.reader
        self._direct, self._topics = services.routing.direct, services.routing.topics
        self._close_with, self._guard, self._connection = close_with, guard, store.new_connection()
        self._will_topic = request.will.topic if request.will else None
        self._is_connected = self._is_closed = False
        self.publisher = MqttPublisher(
            session, store, services.routing, self._connection, request.client_id, publishes
        )
        self.on_delivery, self.offer = guard(sink.on_delivery), guard(sink.offer)

    async def connect(self, request: SessionRequest) -> op.Connected:
        """Take the session over, or start it. The sink may get deliveries before this returns."""
        if request.will:
            self._session.require_message_size(len(request.will.payloads[0]))
            await self.publisher.check_topic(request.will.topic)
        weight_bytes = SIZE_WEIGHT * request.will.size_bytes if request.will else 0
        refusal = await self._refusal_to_consume()
        connect = op.Connect(self._connection, *request, may_consume=refusal is None)
        result = await self._store.call(connect, self._on_connected, weight_bytes)
        if isinstance(result, op.Refused):
            raise QuotaExceededError(result.reason)
        if refusal and isinstance(result, op.Fenced):
            raise refusal
        connected: op.Connected = result
        # They may have been made by another user, or with rights that have since been withdrawn.
        for name, subscription in connected.subscriptions.items():
            await self._check_subscription(name, subscription)
        return connected

    async def _refusal_to_consume(self) -> AccessRefusedError | None:
        """Why the user could not have subscribed under this client id, at any QoS."""
        refusal = None
        for qos in (0, 1):
            try:
                await self._check_queue(qos)
            except AccessRefusedError as error:
                refusal = error
            else:
                return None
        return refusal

    async def _check_queue(self, qos: int) -> None:
        await self._session.access.check("configure", "queue", self._queue_name(qos))
        await self._session.access.check("read", "queue", self._queue_name(qos))

    def _on_connected(self, result: Any) -> None:
        if isinstance(result, op.Connected) and not self._is_closed:
            self._is_connected = True
            self._store.listen(self._connection, self)
            for name, subscription in result.subscriptions.items():
                self._set_subscription(name, subscription)
            if result.repeated:
                self.on_delivery(result.repeated)

    def on_ended(self, error: BrokerError) -> None:
        self._leave()
        self._close_with(error)

    def _leave(self) -> None:
        """At once, since the connection that has taken over may be on this worker too."""
        if self._is_connected:
            for name in list(self.subscriptions):
                self._set_subscription(name, None)
            self._is_connected = False
            self._direct.forget(self._session.vhost, self.client_id)
            self._store.forget(self._connection)

    def close(self, keeps_will: bool, first_unsent: int) -> None:
        """`first_unsent` is the packet id of the first delivery that was never sent, or 0."""
        self._is_closed = True
        self._leave()
        self.publisher.close()
        keeps_will = keeps_will and self._may_publish_will()
        self._store.submit(
            op.Disconnect(self._connection, keeps_will, self.expiry_ms, first_unsent)
        )

    def _may_publish_will(self) -> bool:
        """The right was checked when the client connected, and may have been withdrawn since."""
        return self._will_topic is not None and not self.publisher.is_refused(self._will_topic)

    # Subscribing

    async def subscribe(self, requests: list[SubscribeRequest]) -> list[BrokerError | None]:
        """Returns the refusal of each, or None once every node routes to it."""
        refusals: list[BrokerError | None] = []
        version = 0
        for request in requests:
            try:
                version = await self._subscribe(request)
                refusals.append(None)
            except (AccessRefusedError, QuotaExceededError, MemoryLimitError) as error:
                refusals.append(error)
        await self._store.wait_until_routed(version)
        return refusals

    async def _subscribe(self, request: SubscribeRequest) -> int:
        name, former = request.filter, self.subscriptions.get(request.filter)
        await self._check_subscription(name, request.subscription)
        if former is None:
            self._session.memory.require_room("subscriptions")
        # This comes first, so that a message which the store retains afterwards finds it.
        self._set_subscription(name, request.subscription)
        weight_bytes = WILDCARD_WEIGHT_BYTES if has_wildcards(name) else 0
        result = await self._call(op.Subscribe(self._connection, *request), weight_bytes)
        if isinstance(result, op.Refused):
            self._set_subscription(name, former)
            raise QuotaExceededError(result.reason)
        subscribed: op.Subscribed = result
        return subscribed.routes_version

    def _queue_name(self, qos: int) -> str:
        return f"mqtt-subscription-{self.client_id}qos{min(qos, 1)}"

    async def _check_subscription(self, name: str, subscription: Subscription) -> None:
        access, queue = self._session.access, self._queue_name(subscription.qos)
        key = self._topics.key_of(split_shared(name)[1])
        await self._check_queue(subscription.qos)
        await access.check_binding(self._store.exchange, "queue", queue, key)

    async def unsubscribe(self, names: list[str]) -> list[bool]:
        """Returns whether each existed."""
        existed = [name in self.subscriptions for name in names]
        if known := [name for name in dict.fromkeys(names) if name in self.subscriptions]:
            await self._call(op.Unsubscribe(self._connection, known))
        for name in known:
            self._set_subscription(name, None)
        return existed

    def _set_subscription(self, name: str, subscription: Subscription | None) -> None:
        if not self._is_connected:
            return
        group, topic_filter = split_shared(name)
        vhost, is_direct = self._session.vhost, group is None
        if subscription and subscription.identifiers:
            self._identified = self._identified or SubscriptionIndex()
            self._identified.put(topic_filter, name, subscription)
        elif self._identified:
            self._identified.put(topic_filter, name, None)
        self.counts.consumers -= bool(self.subscriptions)
        if subscription:
            self.subscriptions[name] = subscription
            if is_direct:
                self._direct.subscribe(vhost, self.client_id, self, name, subscription)
        elif self.subscriptions.pop(name, None) and is_direct:
            self._direct.unsubscribe(vhost, self.client_id, name)
        self.counts.consumers += bool(self.subscriptions)

    async def _call(self, operation: op.Operation, weight_bytes: int = 0) -> Any:
        result = await self._store.call(operation, weight_bytes=weight_bytes)
        if isinstance(result, op.Fenced):
            raise UnavailableError("this connection has lost its session")
        return result

    # Deliveries

    def identifiers_for(self, topic: str, is_shared: bool) -> tuple[int, ...]:
        """Those of the matching subscriptions, either the shared ones or the others."""
        if self._identified is None:
            return ()
        return tuple(
            identifier
            for name, subscription in self._identified.match(topic, None)[0].items()
            if name.startswith(SHARE_PREFIX) == is_shared
            for identifier in subscription.identifiers
        )

    def message(self, message_id: int) -> StoredMessage | None:
        """A delivered message, or None if it must be fetched."""
        return self._reader.get(self._store.group, message_id)

    def fetch(self, message_ids: list[int], on_tried: Job) -> None:
        self._reader.fetch(self._store.group, message_ids, on_tried)

    def trace_delivery(self, publication: Publication, qos: int, is_repeated: bool) -> None:
        if (reporter := self._session.reporter).is_traced:
            messages = self.publisher.as_messages(publication)
            reporter.trace_deliveries(self._queue_name(qos), is_repeated, messages)

    def note_dropped(self, count: int) -> None:
        self._direct.note_dropped(count)

    def acknowledge(
        self, received: list[int], completed: list[int], on_stored: Job | None = None
    ) -> None:
        """Call back once `received` is committed, which must precede each PUBREL."""
        operation = op.Acknowledge(self._connection, received, completed)
        self._submit(operation, len(received) + len(completed), on_stored)

    def release(self, packet_ids: list[int], on_stored: Job) -> None:
        """Call back once QoS 2 packet ids may be used again, which must precede each PUBCOMP."""
        self._submit(op.Release(self._connection, packet_ids), len(packet_ids), on_stored)

    def _submit(self, operation: op.Operation, count: int, on_stored: Job | None) -> None:
        on_result = partial(_if_applied, self._guard(on_stored)) if on_stored else None
        self._store.submit(operation, on_result, PACKET_ID_WEIGHT_BYTES * count)


def _if_applied(on_stored: Callable[[], None], result: Any) -> None:
    """Any other result means that the connection is being closed."""
    if result is None:
        on_stored()
