"""SEND: gathers a client's messages into batches, and answers each receipt once it is safe."""

from collections import deque
from collections.abc import Awaitable, Callable
from functools import partial

from broker.core.publisher import CatalogCheck, Publisher
from broker.core.run_splitter import PublishBatch
from broker.formats.address import address
from broker.model.errors import BrokerError
from broker.protocols.stomp.destinations import Kind, invalid_destination, parse_destination
from broker.protocols.stomp.errors import StompError
from broker.protocols.stomp.frames import Frame, Headers
from broker.protocols.stomp.properties import OF_SEND, properties_of
from broker.protocols.stomp.queues import QueueDeclarer
from broker.protocols.stomp.replies import Replies
from broker.protocols.stomp.subscriptions import Subscriptions


class Receipts:
    """Sends the RECEIPT of each SEND that its queues confirm, and fails on one that they refuse."""

    def __init__(self, replies: Replies, fail: Callable[[BrokerError, str], None]) -> None:
        self.waiting: deque[str] = deque()  # Of the messages that are not yet on their way.
        self.unconfirmed = 0
        self._replies, self._fail = replies, fail

    def expect(self, count: int) -> Callable[[int], None]:
        self.unconfirmed += count
        return partial(self._answer, [self.waiting.popleft() for _ in range(count)])

    def _answer(self, receipt_ids: list[str], accepted: int) -> None:
        self.unconfirmed -= len(receipt_ids)
        for receipt_id in receipt_ids[:accepted]:
            self._replies.receipt(receipt_id)
        if accepted < len(receipt_ids):
            detail = "a queue is full or unavailable, so the message may not have been stored"
            self._fail(StompError("Message refused", detail), receipt_ids[accepted])


class MessageBatcher:
    """Turns SEND frames into messages, and publishes those with one destination together."""

    def __init__(
        self,
        publisher: Publisher,
        receipts: Receipts,
        queues: QueueDeclarer,
        subscriptions: Subscriptions,
        topic_exchange: str,
        wait_for_room: Callable[[int], Awaitable[None]],
    ) -> None:
        self._publisher, self._receipts, self._wait_for_room = publisher, receipts, wait_for_room
        self._queues, self._subscriptions = queues, subscriptions
        self._topic_exchange = topic_exchange
        self._batch: PublishBatch | None = None
        self._destination = ""  # The batch's, as the client wrote it.
        # The last message's headers and properties, since the next one often has the same.
        self._last: tuple[Headers, bytes] | None = None

    @property
    def held_bytes(self) -> int:
        return self._batch.size_bytes if self._batch else 0

    async def add(self, frame: Frame, receipt_id: str | None) -> None:
        destination = frame.required("destination", "Missing destination")
        properties = await self._properties(frame)
        is_alike = destination == self._destination
        if not (is_alike and bool(self._receipts.waiting) == (receipt_id is not None)):
            await self.flush()
        if self._batch is None:
            self._batch = PublishBatch(False, await self._address(destination, frame), [], 0)
            self._destination = destination
        self._batch.messages.append((self._batch.address, properties, frame.body))
        self._batch.size_bytes += len(properties) + len(frame.body)
        if receipt_id is not None:
            self._receipts.waiting.append(receipt_id)

    async def flush(self) -> None:
        """Returns once the batch is on its way to its queues."""
        if batch := self._batch:
            await self._wait_for_room(batch.size_bytes)
            self._batch = None
            self._publisher.confirms = self._receipts if self._receipts.waiting else None
            if rest := self._publisher.publish(batch, CatalogCheck.NOT_MADE, is_admitted=True):
                await rest
            self._publisher.confirms = None

    def forget_last(self) -> None:
        """An idle connection must not keep large headers alive."""
        self._last = None

    def close(self) -> None:
        self._batch = self._last = None

    async def _address(self, text: str, frame: Frame) -> bytes:
        destination = parse_destination(text, self._topic_exchange)
        if destination.kind is Kind.TEMP_QUEUE:
            raise invalid_destination(text, "only a reply-to header may name a temporary queue")
        if destination.kind is Kind.QUEUE:
            await self._queues.declare_named(destination.key, frame)
        return address(destination.exchange, destination.key)

    async def _properties(self, frame: Frame) -> bytes:
        headers = {name: value for name, value in frame.headers.items() if name not in OF_SEND}
        if headers.get("reply-to", "").startswith(Kind.TEMP_QUEUE.value):
            headers["reply-to"] = await self._subscriptions.reply_queue(headers["reply-to"])
        if self._last is None or self._last[0] != headers:
            self._last = headers, properties_of(frame._replace(headers=headers))
        return self._last[1]
