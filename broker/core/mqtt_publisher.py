"""Publishes an MQTT client's messages to the bound queues, the MQTT store and QoS 0 subscribers."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import trio

from broker.auth.access import UnansweredError
from broker.catalog.mqtt_routes import UNUSED
from broker.catalog.view import CatalogView
from broker.core.counters import PublishCounts
from broker.core.fan_out import OPERATION_COST_BYTES
from broker.core.publisher import CatalogCheck, Publisher
from broker.core.run_splitter import PublishBatch
from broker.core.session import Session
from broker.formats.address import address, shortened_address
from broker.formats.mqtt import Publication
from broker.formats.mqtt_mapping import TopicMapping, stored_properties
from broker.formats.primitives import SHORT_STRING_MAX_BYTES
from broker.formats.properties import NO_PROPERTIES
from broker.model.errors import (
    AccessRefusedError,
    BrokerError,
    InvalidRequestError,
    UnavailableError,
)
from broker.model.message import Message
from broker.queues.mqtt import operations as op
from broker.queues.mqtt.direct import DirectDelivery, DirectRun
from broker.queues.mqtt.handle import MqttStoreHandle, weight_of
from broker.queues.mqtt.target import is_for_direct_delivery, is_for_store, stored_count
from broker.queues.router import Router


class QuotaExceededError(InvalidRequestError):
    """A limit of the MQTT store, or of a queue, has refused a request."""


class TopicTooLongError(InvalidRequestError):
    """A queue is bound to a topic that does not fit into a routing key."""


class PublishResult(NamedTuple):
    """What became of consecutive messages."""

    accepted: int  # This many of the first are as safe as a confirm would make them.
    has_subscribers: bool
    error: BrokerError | None  # Why the others were refused.


OnPublished = Callable[[PublishResult], None]


class MqttRouting(NamedTuple):
    """What all of a worker's MQTT publishers route with."""

    catalog: CatalogView
    router: Router  # It leaves out MQTT's own subscribers.
    direct: DirectDelivery
    topics: TopicMapping


class _Run:
    """Follows one publication through the bound queues and then the store."""

    def __init__(self, publish: op.Publish, on_done: OnPublished | None) -> None:
        self.publish, self.on_done = publish, on_done
        self.count = self.accepted = len(publish.publication.payloads)
        self.use, self.queues = UNUSED, 0
        self.error: BrokerError | None = None
        self.handed_over = self.unconfirmed = 0  # Messages, to and by the bound queues.
        self.is_storing = False
        self.work_bytes = self.memory_bytes = 0
        self.started_at = trio.current_time()

    def refuse_from(self, position: int, error: BrokerError) -> None:
        if position < self.accepted:
            self.accepted, self.error = position, error


class MqttPublisher:
    """Takes one client's publications through three steps, and reports them in order.

    The queues that are bound to the exchange come first. The store then records a QoS 2 packet id
    only for a message that they have. Subscribers at QoS 0 come last, so that they get no message
    that is refused, and so that a new one gets a retained message one way or the other.
    """

    def __init__(
        self,
        session: Session,
        store: MqttStoreHandle,
        routing: MqttRouting,
        connection: int,
        client_id: str,
        counts: PublishCounts,
    ) -> None:
        self._session, self._store, self._routing = session, store, routing
        self._connection, self._client_id, self._counts = connection, client_id, counts
        self._queues: Publisher | None = None  # Made when it is first needed.
        self._at_queues: deque[_Run] = deque()
        self._at_store: deque[_Run] = deque()
        self._settled: trio.Event | None = None
        self._has_published = False

    @property
    def is_ahead_of_subscribers(self) -> bool:
        """Whether the caller should let a turn pass, in which this worker delivers."""
        return self._routing.direct.is_busy

    def is_refused(self, topic: str) -> bool:
        """Whether the user is known to lack the right to publish there."""
        try:
            self._require_right(self._routing.topics.key_of(topic))
        except AccessRefusedError as error:
            return not isinstance(error, UnansweredError)
        return False

    async def check_topic(self, topic: str) -> None:
        """Require the right to publish there."""
        key = self._routing.topics.key_of(topic)
        await self._session.access.with_answers(partial(self._require_right, key))

    def _require_right(self, key: str) -> None:
        access, exchange = self._session.access, self._store.exchange
        if len(key.encode()) <= SHORT_STRING_MAX_BYTES:
            access.require_publish(address(exchange, key))
        else:
            access.require("write", "exchange", exchange)
            access.require_topic("write", exchange, key)

    async def publish(
        self, publication: Publication, packet_ids: list[int], on_done: OnPublished
    ) -> None:
        """Returns once the messages are on their way. The caller has found room in the window.

        `packet_ids` are those to record for QoS 2. Any refusal is reported to `on_done`.
        """
        run = _Run(op.Publish(publication, self._connection, packet_ids), on_done)
        try:
            await self.check_topic(publication.topic)
            if publication.qos and not await self._routing.catalog.refresh():
                raise UnavailableError("this node cannot reach a majority of the cluster")
            batch = self._route(run, self._routing.topics.key_of(publication.topic))
        except BrokerError as error:
            run.refuse_from(0, error)
            batch = None
        self._begin(run)
        if batch:
            await self._give_to_queues(run, batch)
        self._advance()

    def try_publish(self, publication: Publication, on_done: OnPublished) -> bool:
        """Do as `publish` does below QoS 2, if that needs no wait and no queue is bound.

        Otherwise nothing is done. This saves waking the connection's task for each message.
        """
        if self._queues or not self._routing.catalog.is_current:
            return False
        run = _Run(op.Publish(publication, self._connection), on_done)
        try:
            self._require_right(key := self._routing.topics.key_of(publication.topic))
            if self._route(run, key):
                return False
        except BrokerError:
            return False
        self._begin(run)
        self._advance()
        return True

    def _begin(self, run: _Run) -> None:
        self._count_received(publication := run.publish.publication)
        run.memory_bytes = publication.size_bytes + OPERATION_COST_BYTES
        run.work_bytes = weight_of(run.publish, run.use) + OPERATION_COST_BYTES
        self._session.window.charge(run.work_bytes, run.memory_bytes)
        self._at_queues.append(run)
        if run.accepted and not run.queues and self._session.reporter.is_traced:
            self._session.reporter.trace_publish(self.as_messages(publication), routed_queues=[])

    def as_messages(self, publication: Publication) -> list[Message]:
        """The messages as a queue would have them, for a trace."""
        to = shortened_address(self._store.exchange, self._routing.topics.key_of(publication.topic))
        properties = stored_properties(publication)
        return [(to, properties, payload) for payload in publication.payloads]

    def then(self, on_done: Callable[[], None]) -> None:
        """Call back after all earlier publications have been reported."""
        nothing = op.Publish(Publication("", 0, False, b"", None, []))
        self._at_queues.append(run := _Run(nothing, lambda _: on_done()))
        run.work_bytes = run.memory_bytes = OPERATION_COST_BYTES
        self._session.window.charge(run.work_bytes, run.memory_bytes)
        self._advance()

    def _count_received(self, publication: Publication) -> None:
        counts, count = self._counts, len(publication.payloads)
        counts.publishers += not self._has_published
        self._has_published = True
        counts.note_received(count, sum(map(len, publication.payloads)))
        counts.received_confirm += count if publication.qos else 0

    def _route(self, run: _Run, key: str) -> PublishBatch | None:
        """Find the subscribers. Returns the batch for the bound queues, if there may be any."""
        publication, vhost = run.publish.publication, self._session.vhost
        exchange, router = self._store.exchange, self._routing.router
        self._session.require_message_size(max(map(len, publication.payloads)))
        if routes := self._store.routes:
            run.use = routes.use_of(publication.topic)
        if len(key.encode()) > SHORT_STRING_MAX_BYTES:
            if router.route(vhost, exchange, [key], NO_PROPERTIES).queues:
                limit = f"a routing key has at most {SHORT_STRING_MAX_BYTES} bytes"
                raise TopicTooLongError(f"a queue is bound to this topic, but {limit}")
            return None
        to, properties = address(exchange, key), stored_properties(publication)
        if not (queues := router.route_publish(vhost, to, properties).queues):
            return None
        run.queues = len(queues)
        messages = [(to, properties, payload) for payload in publication.payloads]
        size_bytes = sum(map(len, publication.payloads)) + run.count * len(properties)
        return PublishBatch(False, to, messages, size_bytes)

    # The bound queues

    async def _give_to_queues(self, run: _Run, batch: PublishBatch) -> None:
        if self._queues is None:
            self._queues = self._session.open_publisher(self._routing.router)
            self._queues.confirm_to(self)
        run.unconfirmed = run.count
        error: BrokerError = UnavailableError("the connection ended while it was publishing")
        try:
            if rest := self._queues.publish(batch, CatalogCheck.NOT_MADE, is_admitted=True):
                await rest
        except BrokerError as refusal:
            error = refusal
        finally:
            run.refuse_from(run.handed_over, error)
            run.unconfirmed -= run.count - run.handed_over
            self._advance()

    def expect(self, count: int) -> Callable[[int], None]:
        """The core's `Publisher` is about to hand over that many messages of the latest run."""
        run = self._at_queues[-1]
        position, run.handed_over = run.handed_over, run.handed_over + count
        return partial(self._on_confirmed, run, position, count)

    def _on_confirmed(self, run: _Run, position: int, count: int, stored: int) -> None:
        if stored < count:
            cause = "a queue that is bound to this topic is full or unavailable"
            run.refuse_from(position + stored, QuotaExceededError(cause))
        run.unconfirmed -= count
        self._advance()

    # The store, and subscribers at QoS 0

    def _advance(self) -> None:
        while self._at_queues and not self._at_queues[0].unconfirmed:
            self._at_store.append(run := self._at_queues.popleft())
            self._give_to_store(run)
        while self._at_store and not self._at_store[0].is_storing:
            self._finish(self._at_store.popleft())
        if self._settled is not None and not (self._at_queues or self._at_store):
            self._settled.set()

    def _give_to_store(self, run: _Run) -> None:
        publish, publication = run.publish, run.publish.publication
        if not publication.qos and isinstance(run.error, QuotaExceededError):
            run.accepted, run.error = run.count, None  # Subscribers still get them.
        publish.publication = publication = _first(publication, run.accepted)
        is_wanted = publication.retain or publish.packet_ids
        if run.accepted and (is_wanted or is_for_store(publication.qos, run.use)):
            run.is_storing = True
            self._store.submit(publish, partial(self._on_stored, run), weight_of(publish, run.use))

    def _on_stored(self, run: _Run, result: Any) -> None:
        run.is_storing = False
        if isinstance(result, op.Refused) and not run.publish.publication.qos:
            self._routing.direct.note_dropped(1)  # It was not retained, and nobody can be told.
        elif isinstance(result, op.Refused):
            run.refuse_from(result.accepted, QuotaExceededError(result.reason))
        else:
            unknown = UnavailableError("the MQTT store did not answer")
            run.refuse_from(stored_count(result, run.accepted), unknown)
        self._advance()

    def _finish(self, run: _Run) -> None:
        publication, counts = _first(run.publish.publication, run.accepted), self._counts
        if run.accepted and (
            publication.retain or is_for_direct_delivery(publication.qos, run.use)
        ):
            self._routing.direct.send(DirectRun(self._session.vhost, self._client_id, publication))
        targets = run.queues + (run.use != UNUSED)
        counts.routed += run.accepted * targets
        has_subscribers = targets > 0
        counts.unroutable_dropped += 0 if has_subscribers else run.accepted
        self._session.window.release(run.work_bytes, run.memory_bytes)
        if publication.qos:
            counts.confirmed += run.accepted
            self._session.window.note_confirm(run.started_at, run.count)
        if run.on_done:
            run.on_done(PublishResult(run.accepted, has_subscribers, run.error))

    async def wait_settled(self) -> None:
        if self._at_queues or self._at_store:
            self._settled = trio.Event()
            await self._settled.wait()

    def close(self) -> None:
        """What is under way goes on, without being reported."""
        for run in (*self._at_queues, *self._at_store):
            run.on_done = None
        self._counts.publishers -= self._has_published
        self._has_published = False


def _first(publication: Publication, count: int) -> Publication:
    if count == len(publication.payloads):
        return publication
    return publication.with_payloads(publication.payloads[:count])
