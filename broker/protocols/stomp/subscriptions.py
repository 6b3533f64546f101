"""SUBSCRIBE, UNSUBSCRIBE, ACK and NACK, and the temporary queues for replies."""

from contextlib import suppress

from broker.catalog import records
from broker.core.deliveries import DeliveryTracker
from broker.core.session import Session
from broker.formats.tables import Table, Timestamp
from broker.model.errors import BrokerError, InvalidRequestError, NotFoundError
from broker.model.message import Outcome
from broker.model.option_values import NAME
from broker.protocols.stomp.deliveries import ACK_MODES, AUTO, MessageSender, Subscription
from broker.protocols.stomp.destinations import (
    Destination,
    Kind,
    invalid_destination,
    parse_destination,
)
from broker.protocols.stomp.errors import IgnoredFrameError, StompError
from broker.protocols.stomp.frames import Frame, invalid_header, whole_number
from broker.protocols.stomp.options import StompOptions
from broker.protocols.stomp.queues import QueueDeclarer, asks_for_durable
from broker.queues.base import ConsumerOptions

MOST_PREFETCH = 65_535


class Subscriptions:
    """Starts and ends one connection's consumers, and settles what they were sent."""

    def __init__(
        self,
        session: Session,
        deliveries: DeliveryTracker,
        sender: MessageSender,
        queues: QueueDeclarer,
        options: StompOptions,
    ) -> None:
        self._session, self._deliveries, self._sender = session, deliveries, sender
        self._queues, self._options = queues, options
        self._active = sender.subscriptions

    async def subscribe(self, frame: Frame) -> None:
        text = frame.required("destination", "Missing destination")
        destination, tag = parse_destination(text, self._options.topic_exchange), _tag_of(frame)
        if destination.kind is Kind.TEMP_QUEUE:
            raise invalid_destination(text, "a SEND with it as reply-to subscribes to it")
        if tag in self._active:
            detail = f"a subscription identified by '{tag[2:]}' already exists"
            raise StompError("Duplicated subscription identifier", detail)
        if (mode := frame.headers.get("ack", AUTO)) not in ACK_MODES:
            raise invalid_header("ack", " or ".join(ACK_MODES))
        prefetch = frame.number("prefetch-count", MOST_PREFETCH) or 0
        options = ConsumerOptions(tag, mode == AUTO, False, prefetch, consumer_arguments(frame))
        subscription = Subscription(frame.headers.get("id"), mode)
        if destination.exchange:
            await self._subscribe_to_exchange(destination, frame, subscription, options)
            return
        if destination.kind is Kind.QUEUE:
            await self._queues.declare_named(destination.key, frame)
        await self._consume(destination.key, subscription, options)

    async def _subscribe_to_exchange(
        self,
        destination: Destination,
        frame: Frame,
        subscription: Subscription,
        options: ConsumerOptions,
    ) -> None:
        session = self._session
        queue, is_new, _ = await self._queues.declare_for_subscription(destination, frame)
        end = records.Destination(True, queue.name)
        try:
            await session.bind(
                records.Binding(session.vhost, destination.exchange, end, destination.key, b"")
            )
            await self._consume(queue.name, subscription._replace(own_queue=queue.name), options)
        except BrokerError:
            if is_new:
                with suppress(BrokerError):
                    await session.delete_queue(queue.name, if_unused=True, if_empty=False)
            raise

    async def _consume(
        self, name: str, subscription: Subscription, options: ConsumerOptions
    ) -> None:
        queue = await self._session.open_for_reading(name)
        self._active[options.tag] = subscription
        await self._deliveries.consume(queue, options, lambda: None)

    async def reply_queue(self, reply_to: str) -> str:
        """The queue that stands for a /temp-queue/ on this connection. It is made at first use."""
        tag = _checked_tag(f"T_{reply_to}", "reply-to")
        if (known := self._active.get(tag)) and known.own_queue:
            return known.own_queue
        name = await self._queues.declare_for_replies()
        options = ConsumerOptions(tag, True, False, 0, {})
        await self._consume(name, Subscription(reply_to, AUTO, name), options)
        return name

    async def unsubscribe(self, frame: Frame) -> None:
        tag, is_durable = _tag_of(frame), asks_for_durable(frame)
        if (subscription := self._active.get(tag)) is None:
            raise IgnoredFrameError(
                "No subscription found", f"there is no subscription '{tag[2:]}'"
            )
        await self._deliveries.wait_submitted()
        await self._deliveries.cancel(tag)
        self._active.pop(tag, None)
        if is_durable and subscription.own_queue:
            with suppress(NotFoundError):  # It may have deleted itself.
                await self._session.delete_queue(subscription.own_queue, False, False)

    def settle(self, frame: Frame, version: str) -> None:
        """An ACK or a NACK."""
        header = "id" if version == "1.2" else "message-id"
        number, is_cumulative = self._sender.read_id(header, frame.required(header))
        if frame.command == "ACK":
            outcome = Outcome.DONE
        else:
            requeues = frame.switch("requeue", self._options.nack_requeues)
            outcome = Outcome.RETURN if requeues else Outcome.REJECT
        try:
            if is_cumulative:
                self._deliveries.settle_for_consumer(outcome, number)
            else:
                self._deliveries.settle(outcome, number, multiple=False)
        except InvalidRequestError:
            detail = "that message is settled already, or needs no acknowledgement"
            raise IgnoredFrameError("Message not found", detail) from None


def _tag_of(frame: Frame) -> str:
    """The consumer's tag, in RabbitMQ's form."""
    if "id" not in frame.headers and not asks_for_durable(frame):
        destination = frame.required("destination", "Missing destination or id")
        return _checked_tag(f"Q_{destination}", "destination")
    if frame.required("id").startswith(Kind.TEMP_QUEUE.value):
        raise invalid_header("id", f"one that does not begin with {Kind.TEMP_QUEUE.value}")
    return _checked_tag(f"T_{frame.headers['id']}", "id")


def _checked_tag(tag: str, header: str) -> str:
    if not NAME.accepts(tag):
        raise invalid_header(header, "UTF-8 of at most 253 bytes")
    return tag


def consumer_arguments(frame: Frame) -> Table:
    headers = frame.headers
    arguments: Table = {}
    for name in ("x-priority", "x-consumer-timeout"):
        if name in headers:
            if (number := whole_number(headers[name])) is None or abs(number) >= 1 << 63:
                raise invalid_header(name, "a whole number")
            arguments[name] = number
    for name in ("x-stream-match-unfiltered", "x-stream-automatic-offset-tracking"):
        if name in headers:
            arguments[name] = frame.switch(name, False)
    if "x-stream-filter" in headers:
        arguments["x-stream-filter"] = headers["x-stream-filter"].split(",")
    if "x-stream-offset" in headers:
        arguments["x-stream-offset"] = _stream_offset(headers["x-stream-offset"])
    return arguments


def _stream_offset(text: str) -> int | str:
    kind, equals, rest = text.partition("=")
    if not equals and whole_number(text) is None:
        return text  # The stream checks its words and intervals.
    if (number := whole_number(rest)) is not None and abs(number) < 1 << 63:
        if kind == "offset":
            return number
        if kind == "timestamp" and number >= 0:
            return Timestamp(number)
    raise invalid_header("x-stream-offset", "first, last, next, offset=N or timestamp=SECONDS")
