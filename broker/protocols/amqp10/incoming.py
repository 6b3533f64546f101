"""Links on which a client sends: what they share, and the kind that publishes."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable
from functools import partial
from typing import NamedTuple

from broker.core.clients import Json
from broker.core.counters import AMQP10
from broker.core.publisher import CatalogCheck, Publisher
from broker.core.run_splitter import PublishBatch
from broker.formats.amqp10_mapping import queue_address
from broker.formats.amqp10_message import MessageParser
from broker.model.errors import BrokerError, NotFoundError
from broker.model.message import Message
from broker.pacing import pace
from broker.protocols.amqp10 import addresses
from broker.protocols.amqp10 import performatives as p
from broker.protocols.amqp10.assembly import MessageAssembly
from broker.protocols.amqp10.errors import Condition, ConditionError, error_of
from broker.protocols.amqp10.frames import settlement_frame
from broker.protocols.amqp10.links import Link, LinkOwner, Work
from broker.protocols.amqp10.scanner import Frame, Transfers

# A link's credit is for about this much, going by the size of its last messages.
CREDIT_BYTES = 2 << 20
FIRST_CREDIT, LEAST_CREDIT, MOST_CREDIT = 128, 2, 2048
UNSETTLED_BYTES = 4 << 20  # With this much that its queues have not stored, it gets no credit.
MESSAGE_COST_BYTES = 200
BULK_MESSAGES = 8  # Learning a message's layout pays only on a link that sends so many at once.

ACCEPTED, RELEASED = p.Accepted().encode(), p.Released().encode()
_REFUSED = p.Rejected(
    p.Error(Condition.RESOURCE_LIMIT_EXCEEDED, "a queue is full, or cannot be reached")
).encode()
_SETTLE_MODES = ("unsettled", "settled", "mixed")


class IncomingLink(Link):
    """Grants a sending client credit, and joins its frames into messages."""

    def __init__(self, owner: LinkOwner, attach: p.Attach, handle: int) -> None:
        super().__init__(owner, attach, handle)
        self.credit = self.unsettled = 0
        self._arrived_count = 0  # Whole messages. The delivery count also has aborted ones.
        self.is_listening = True
        self.delivery_count = attach.initial_delivery_count or 0
        self._settle_mode = _SETTLE_MODES[min(attach.snd_settle_mode, p.MIXED)]
        self._assembly = MessageAssembly(self._require_size)

    @abstractmethod
    def _take(self, transfers: Transfers) -> Work | None:
        """Act on whole messages, and grant more credit in due course."""

    @abstractmethod
    def _require_size(self, size_bytes: int) -> None:
        """Raise BrokerError if a message of this size is too large."""

    def _grant(self, credit: int) -> None:
        if self.is_open:
            self.credit = credit
            self._output.send_flow(self.handle, self.delivery_count, credit)

    def _settle(self, first_id: int, count: int, outcome: bytes) -> None:
        if count:
            last_id = first_id + count - 1
            self._output.write(settlement_frame(self._output.channel, first_id, last_id, outcome))

    def on_flow(self, flow: p.Flow) -> None:
        skipped = 0
        if flow.delivery_count is not None:  # A sender may give up credit by counting ahead.
            skipped = p.serial_difference(flow.delivery_count, self.delivery_count)
            skipped = max(0, skipped - self._assembly.is_open)
            self.delivery_count += skipped
        if flow.echo or skipped:
            self.submit(lambda: self._grant(self.credit))

    def on_transfers(self, event: Transfers | Frame) -> None:
        """Raises BrokerError, which must detach the link."""
        assembly, held_bytes = self._assembly, self._assembly.held_bytes
        try:
            if isinstance(event, Transfers):
                batches = assembly.finish(event)
            else:
                batches = [whole] if (whole := assembly.add(event)) else []
                if not (whole or assembly.is_open):  # It was aborted.
                    self._spend_credit(1)
                    self.submit(lambda: self._grant(self.credit + 1))
        finally:
            self._held.arriving_bytes += assembly.held_bytes - held_bytes
        if self._held.arriving_bytes > (most_bytes := 2 * self._session.max_message_bytes):
            detail = f"a connection's unfinished messages may take {most_bytes} bytes"
            raise ConditionError(Condition.RESOURCE_LIMIT_EXCEEDED, detail)
        for batch in batches:
            self._spend_credit(len(batch.spans))
            self._arrived_count += len(batch.spans)
            if self._is_busy:
                batch = _without_other_frames(batch)
            size_bytes = batch.spans[-1][1] - batch.spans[0][0]
            self.submit(partial(self._take, batch), size_bytes)

    def fail_after_earlier_frames(self, error: BrokerError) -> None:
        """Detach once the messages before a bad frame are published, and ignore those after it."""
        self.is_listening = False
        self.submit(partial(self.fail, error))

    def _spend_credit(self, count: int) -> None:
        self.delivery_count += count
        if count > self.credit:
            detail = "a message was sent without link credit"
            raise ConditionError(Condition.TRANSFER_LIMIT_EXCEEDED, detail)
        self.credit -= count

    def _release(self) -> None:
        self._held.arriving_bytes -= self._assembly.held_bytes
        self._assembly.discard()

    def describe(self) -> Json:
        return {
            "target_address": self.address,
            "snd_settle_mode": self._settle_mode,
            "max_message_size": self._session.max_message_bytes,
            "credit": self.credit,
            "unconfirmed_messages": self.unsettled,
        }


def _without_other_frames(transfers: Transfers) -> Transfers:
    """Messages that wait must not keep the whole of their read in memory."""
    first, last = transfers.spans[0][0], transfers.spans[-1][1]
    spans = [(start - first, end - first) for start, end in transfers.spans]
    return transfers._replace(data=transfers.data[first:last], spans=spans)


class _Part(NamedTuple):
    """Consecutive messages that go to one address, or one message that has no usable address."""

    first_id: int
    is_settled: bool
    batch: PublishBatch | BrokerError


class PublishingLink(IncomingLink):
    """Publishes a link's messages, and settles each with the outcome that its queues give."""

    _publisher: Publisher

    def __init__(self, owner: LinkOwner, attach: p.Attach, handle: int) -> None:
        super().__init__(owner, attach, handle)
        self._place: addresses.Place | None = None  # None for the anonymous relay.
        self._fixed_address: bytes | None = None
        self._parser, self._has_publisher = MessageParser(), False
        self._next_id = 0  # Of the next message that the publisher will take.
        self._is_unroutable = False  # Whether those messages have no route.
        self._message_bytes = CREDIT_BYTES // FIRST_CREDIT
        # The last check of the catalog, and how many of the link's messages it holds for.
        self._check, self._checked_count, self._taken_count = CatalogCheck.NOT_MADE, 0, 0

    async def _open(self, attach: p.Attach) -> None:
        target, session = attach.target, self._session
        assert isinstance(target, p.Target)
        if target.dynamic:
            await session.require_destination("")
            self._temporary_queue = await addresses.declare_temporary(session)
            target = p.Target(queue_address(self._temporary_queue), 0, "link-detach", 0, True)
            target.capabilities = ("temporary-queue",)
        if target.address is not None:
            place = self._place = addresses.parse_address(target.address)
            self._fixed_address = None if place.key is None else place.address_for(None)
            if place.declares and place.queue:
                await addresses.declare_if_missing(session, place.queue, target.durable > 0)
            await session.require_destination(place.exchange, place.queue)
        self._publisher = session.open_independent_publisher(self._on_unroutable, AMQP10)
        self.address, self._has_publisher = target.address, True
        size_bytes = session.max_message_bytes
        self._answer(
            attach, target=target, rcv_settle_mode=p.SETTLES_FIRST, max_message_size=size_bytes
        )
        self._grant(FIRST_CREDIT)

    def _require_size(self, size_bytes: int) -> None:
        self._session.require_message_size(size_bytes)

    # Publishing

    def _take(self, transfers: Transfers) -> Work | None:
        parts, error = self._parse(transfers)
        self._taken_count += len(transfers.spans)
        for position, part in enumerate(parts):
            if rest := self._publish(part):
                return self._publish_rest(rest, parts[position + 1 :], error)
        if error:
            raise error
        return None

    async def _publish_rest(
        self, work: Work, parts: list[_Part], error: BrokerError | None
    ) -> None:
        await work
        for part in parts:
            await pace()
            if rest := self._publish(part):
                await rest
        if error:
            raise error

    def _parse(self, transfers: Transfers) -> tuple[list[_Part], BrokerError | None]:
        """Return the messages up to the first bad one, and what is wrong with that one."""
        _, _, first_id, is_settled, data, spans = transfers
        parse, where = self._parser.parse, self._fixed_address
        all_bytes, most_bytes = spans[-1][1] - spans[0][0], self._session.max_message_bytes
        self._message_bytes = all_bytes // len(spans)
        parts: list[_Part] = []
        batch = PublishBatch(False, b"", [], 0)
        is_bulk = len(spans) >= BULK_MESSAGES and all_bytes <= most_bytes
        if where and is_bulk and (alike := self._parser.parse_alike(where, data, spans)):
            size_bytes = sum([len(properties) + len(body) for _, properties, body in alike])
            batch = PublishBatch(not is_settled, where, alike, size_bytes)
            parts.append(_Part(first_id, is_settled, batch))
            first_id, spans = first_id + len(alike), spans[len(alike) :]
        try:
            for delivery_id, (start, end) in enumerate(spans, first_id):
                if end - start > most_bytes:
                    self._require_size(end - start)
                properties, body = parse(data, start, end)
                if not isinstance(address := where or self._address_of_last(), bytes):
                    parts.append(_Part(delivery_id, is_settled, address))
                    batch = PublishBatch(False, b"", [], 0)
                    continue
                if address != batch.address:
                    batch = PublishBatch(not is_settled, address, [], 0)
                    parts.append(_Part(delivery_id, is_settled, batch))
                batch.messages.append((address, properties, body))
                batch.size_bytes += len(properties) + len(body)
        except ValueError as error:
            detail = f"a message cannot be decoded: {error}"
            return parts, ConditionError(Condition.DECODE_ERROR, detail)
        except BrokerError as error:
            return parts, error
        return parts, None

    def _address_of_last(self) -> bytes | BrokerError:
        to, subject = self._parser.addressing()
        try:
            if self._place is not None:
                return self._place.address_for(subject)
            if isinstance(to, str) and (place := addresses.parse_v2(to)):
                return place.address_for(None)
        except BrokerError as error:
            return ConditionError(Condition.PRECONDITION_FAILED, error.detail)
        detail = (
            "a link without a target needs /queues/... or /exchanges/... in each message's 'to'"
        )
        return ConditionError(Condition.PRECONDITION_FAILED, detail)

    def _publish(self, part: _Part) -> Work | None:
        batch, publisher = part.batch, self._publisher
        self._next_id = part.first_id
        if not isinstance(batch, PublishBatch):
            self._refuse(part, 1, batch)
            return None
        publisher.confirms = None if part.is_settled else self
        if publisher.window.obstacle(batch.size_bytes):
            return self._publish_later(part, batch)
        return self._publish_now(part, batch)

    async def _publish_later(self, part: _Part, batch: PublishBatch) -> None:
        is_blocked = False

        def on_blocked(reason: str | None) -> None:
            nonlocal is_blocked
            if is_blocked != bool(reason):
                is_blocked = bool(reason)
                self._owner.connection.note_blocked_link(reason)

        try:
            await self._publisher.window.wait_until_open(batch.size_bytes, on_blocked)
        finally:
            on_blocked(None)
        if rest := self._publish_now(part, batch):
            await rest

    def _publish_now(self, part: _Part, batch: PublishBatch) -> Work | None:
        is_checked = self._taken_count <= self._checked_count
        check = self._check if is_checked else CatalogCheck.NOT_MADE
        try:
            rest = self._publisher.publish(batch, check, is_admitted=True)
        except NotFoundError as error:
            self._refuse(part, len(batch.messages), error)
            return None
        return self._finish_publishing(rest, part, batch, check) if rest else None

    async def _finish_publishing(
        self, rest: Awaitable[CatalogCheck], part: _Part, batch: PublishBatch, check: CatalogCheck
    ) -> None:
        """A check of the catalog also holds for the messages that have arrived before it."""
        arrived_count = self._arrived_count
        try:
            if (made := await rest) is not check:
                self._check, self._checked_count = made, arrived_count
        except NotFoundError as error:
            self._refuse(part, len(batch.messages), error)

    def _refuse(self, part: _Part, count: int, error: BrokerError) -> None:
        """Only on the anonymous relay can the next message have a better address."""
        if part.is_settled:
            raise error
        if self._place is not None:
            self._settle(self._next_id, count, RELEASED)
            raise error
        self._settle(self._next_id, count, p.Rejected(error_of(error)).encode())

    # Outcomes and credit

    def _on_unroutable(self, messages: list[Message]) -> None:
        self._is_unroutable = True

    def expect(self, count: int) -> Callable[[int], None]:
        """The publisher has taken the next messages. The result is called with their answer."""
        outcome = RELEASED if self._is_unroutable else ACCEPTED
        first_id, self._next_id, self._is_unroutable = self._next_id, self._next_id + count, False
        self.unsettled += count
        return partial(self._on_answer, first_id, count, outcome)

    def _on_answer(self, first_id: int, count: int, outcome: bytes, stored: int) -> None:
        self.unsettled -= count
        if not self._has_publisher:
            return
        self._settle(first_id, stored, outcome)
        self._settle(first_id + stored, count - stored, _REFUSED)
        if outcome is RELEASED and self._place and (queue := self._place.queue):
            self.fail(ConditionError(Condition.RESOURCE_DELETED, f"queue '{queue}' was deleted"))
        elif not self._is_busy:
            self._replenish()

    def _become_idle(self) -> None:
        super()._become_idle()
        self._replenish()

    def _replenish(self) -> None:
        cost_bytes = self._message_bytes + MESSAGE_COST_BYTES
        credit = min(max(CREDIT_BYTES // cost_bytes, LEAST_CREDIT), MOST_CREDIT)
        if self.credit <= credit // 2 and self.unsettled * cost_bytes < UNSETTLED_BYTES:
            self._grant(credit)

    async def _settle_up(self) -> None:
        if self._has_publisher:
            await self._publisher.wait_settled()

    def _release(self) -> None:
        super()._release()
        if self._has_publisher:
            self._has_publisher = False
            self._session.close_publisher(self._publisher)
