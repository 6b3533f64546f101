"""Links on which a client receives: what they share, and the kinds that consume."""

from abc import abstractmethod
from functools import partial

import trio
from msgspec.structs import replace

from broker.core.clients import Json
from broker.core.consumer import Consumer
from broker.formats.amqp10 import decode
from broker.formats.amqp10_mapping import queue_address
from broker.formats.amqp10_message import MessageEncoder
from broker.model.errors import BrokerError
from broker.model.message import Message
from broker.protocols.amqp10 import addresses
from broker.protocols.amqp10 import performatives as p
from broker.protocols.amqp10.errors import Condition, ConditionError
from broker.protocols.amqp10.filters import SourceFilters
from broker.protocols.amqp10.frames import Payload, TransferEncoder
from broker.protocols.amqp10.links import Link, LinkOwner, Work
from broker.queues.base import GENERATED_TAG_PREFIX, ConsumerOptions

TEMPORARY_QUEUE, VOLATILE_QUEUE = "temporary-queue", "rabbitmq:volatile-queue"
PRIORITY_PROPERTY = "rabbitmq:priority"
OUTCOMES = tuple(f"amqp:{name}:list" for name in ("accepted", "rejected", "released", "modified"))
STREAM_CAPABILITIES = ("AMQP_FILTEX_SQL_V1_0", "AMQP_FILTEX_PROP_V1_0")
NO_FILTER = "this source does not know it"


class OutgoingLink(Link):
    """Sends messages to a receiving client, as far as its credit goes."""

    def __init__(self, owner: LinkOwner, attach: p.Attach, handle: int, is_settled: bool) -> None:
        super().__init__(owner, attach, handle)
        self.is_settled, self.queue, self.credit = is_settled, "", 0
        self._max_message_bytes = attach.max_message_size or 0  # 0 is no limit.
        output = owner.output
        self._transfers = TransferEncoder(output.channel, handle, is_settled, output.frame_max)
        self._encoder = MessageEncoder()

    @abstractmethod
    def _apply(self, credit: int, flow: p.Flow) -> Work | None:
        """Adopt the client's new credit, and answer if the flow asks for a drain or an echo."""

    def on_flow(self, flow: p.Flow) -> None:
        self.submit(partial(self._take_flow, flow))

    def _take_flow(self, flow: p.Flow) -> Work | None:
        credit = self.credit
        if flow.link_credit is not None:
            unseen = p.serial_difference(self.delivery_count, flow.delivery_count or 0)
            credit = max(0, flow.link_credit - max(0, unseen))
        return self._apply(credit, flow)

    def _report(self, flow: p.Flow, available: int | None = None) -> None:
        """Tell the client of the link's state. A drain uses up what is left of the credit."""
        if flow.drain:
            self.delivery_count, self.credit = self.delivery_count + self.credit, 0
        state = self.handle, self.delivery_count, self.credit, available, flow.drain
        self._output.after_transfers(self._transfers, partial(self._output.send_flow, *state))

    def deliver(self, first_number: int, redelivered: bool, messages: list[Message]) -> None:
        head = self._encoder.head
        payloads = [(head(to, properties, redelivered), body) for to, properties, body in messages]
        self._send(first_number, payloads)

    def _send(self, first_number: int, payloads: list[Payload]) -> None:
        if most_bytes := self._max_message_bytes:
            sizes = [len(head) + len(body) for head, body in payloads]
            if max(sizes) > most_bytes:
                detail = f"a message has {max(sizes)} bytes, and max-message-size is {most_bytes}"
                self.fail(ConditionError(Condition.MESSAGE_SIZE_EXCEEDED, detail))
                for position, size_bytes in enumerate(sizes if self.is_settled else ()):
                    if size_bytes <= most_bytes:  # The queue has let go of these.
                        self._send(first_number + position, [payloads[position]])
                return
        if self.is_open or self.is_settled:
            self.delivery_count += len(payloads)
            self.credit -= len(payloads)
            self._output.transfer(self._transfers, first_number, payloads)

    def _answer_source(self, attach: p.Attach, source: p.Source, **changes: object) -> None:
        self.address = source.address
        mode = p.SETTLED if self.is_settled else p.UNSETTLED
        self._answer(attach, source=source, snd_settle_mode=mode, **changes)

    async def _settle_up(self) -> None:
        """Nothing is to be settled unless the link consumes from a queue."""

    def _release(self) -> None:
        self._output.drop_transfers(self._transfers)

    def describe(self) -> Json:
        return {
            "source_address": self.address,
            "queue_name": self.queue,
            "send_settled": self.is_settled,
            "max_message_size": self._max_message_bytes or "unlimited",
            "credit": self.credit,
        }


def _dynamic_source(queue: str, capability: str) -> p.Source:
    source = p.Source(queue_address(queue), 0, "link-detach", 0, True, distribution_mode="move")
    return replace(source, capabilities=(capability,))


class ReplyLink(OutgoingLink):
    """Receives direct replies. They are stored nowhere, so those without credit are dropped."""

    async def _open(self, attach: p.Attach) -> None:
        if not self.is_settled:
            detail = f"a source of {VOLATILE_QUEUE} needs the snd-settle-mode settled"
            raise ConditionError(Condition.INVALID_FIELD, detail)
        self._session.memory.require_room("consumers")
        self.queue = self._owner.core.deliveries.open_reply_name(self._on_replies)
        self._answer_source(attach, _dynamic_source(self.queue, VOLATILE_QUEUE))

    def _on_replies(self, messages: list[Message]) -> None:
        if messages := messages[: self.credit]:
            self.deliver(self._owner.core.deliveries.issue_numbers(len(messages)), False, messages)

    def _apply(self, credit: int, flow: p.Flow) -> None:
        self.credit = credit
        if flow.drain or flow.echo:
            self._report(flow, available=0)

    def _release(self) -> None:
        super()._release()
        self._owner.core.deliveries.close_reply_name(self.queue)


class ConsumingLink(OutgoingLink):
    """Consumes from a queue or a stream. Its credit is the core consumer's credit."""

    _consumer: Consumer

    def __init__(self, owner: LinkOwner, attach: p.Attach, handle: int, is_settled: bool) -> None:
        super().__init__(owner, attach, handle, is_settled)
        self.tag = owner.session.generate_name(GENERATED_TAG_PREFIX)
        self._filters: list[Json] = []
        self._answering = trio.CancelScope()  # For a drain or an echo, which may take long.
        self._is_leaving = False

    async def _open(self, attach: p.Attach) -> None:
        assert attach.source is not None
        source = await self._find_queue(attach.source)
        queue = await self._session.open_for_reading(self.queue)
        is_stream = queue.record.type == "stream"
        filters = SourceFilters(source.filter, is_stream, self._session.now_ms)
        for name in filters.ignored:
            self._owner.log.warning(
                "input ignored", subject=f"filter '{name:.80}'", cause=NO_FILTER
            )
        arguments, self._filters = filters.arguments, filters.describe()
        if not is_stream and (priority := attach.properties.get(PRIORITY_PROPERTY)):
            arguments["x-priority"] = decode(priority)
        options = ConsumerOptions(
            self.tag,
            self.is_settled,
            False,
            0,
            arguments,
            uses_credit=True,
            selector=filters.selector,
        )
        outcomes = tuple(each for each in source.outcomes or OUTCOMES if each in OUTCOMES)
        source = replace(
            source, filter=filters.applied, default_outcome=p.Released(), outcomes=outcomes
        )
        offered = STREAM_CAPABILITIES if is_stream else ()
        deliveries = self._owner.core.deliveries

        def on_subscribed() -> None:
            self._consumer = deliveries.consumers[self.tag]
            self._answer_source(attach, source, offered_capabilities=offered)

        await deliveries.consume(queue, options, on_subscribed)

    async def _find_queue(self, source: p.Source) -> p.Source:
        """Set `queue`, which may have to be declared first. Returns the source to answer with."""
        session = self._session
        if source.dynamic:
            self.queue = self._temporary_queue = await addresses.declare_temporary(session)
            return replace(_dynamic_source(self.queue, TEMPORARY_QUEUE), filter=source.filter)
        text = source.address or ""
        place = addresses.parse_address(text)
        if place.queue:
            self.queue = place.queue
            if place.declares:
                await addresses.declare_if_missing(session, place.queue, source.durable > 0)
        elif place.exchange and not text.startswith(addresses.EXCHANGE_PREFIX):
            self.queue = self._temporary_queue = await addresses.declare_temporary(session)
            await addresses.bind_to(session, self.queue, place)
        else:
            detail = f"a source must be a queue, such as /queues/QUEUE, and not '{text[:200]}'"
            raise ConditionError(Condition.INVALID_FIELD, detail)
        return source

    def _apply(self, credit: int, flow: p.Flow) -> Work | None:
        # A drain begins only in a later task, and its credit must hold until then too.
        self.credit = self._consumer.credit = credit
        if not flow.drain:
            self._consumer.replenish()
        return self._answer_flow(flow) if flow.drain or flow.echo else None

    async def _answer_flow(self, flow: p.Flow) -> None:
        if self._is_leaving:
            return
        with trio.CancelScope() as self._answering:
            if flow.drain:
                await self._consumer.drain()
            self._report(flow, await self._available() if flow.echo else None)

    async def _available(self) -> int | None:
        queue = self._consumer.queue
        if queue.record.type == "stream":
            return None
        try:
            return min((await queue.depth()).messages, p.MAX_UINT)
        except BrokerError:
            return None

    def stop_answering(self) -> None:
        """The client is leaving, so a drain must not hold that up."""
        self._is_leaving = True
        self._answering.cancel()

    def on_detach(self, detach: p.Detach) -> None:
        self.stop_answering()
        super().on_detach(detach)

    def fail(self, error: BrokerError) -> None:
        self.stop_answering()
        super().fail(error)

    async def _settle_up(self) -> None:
        await self._owner.core.deliveries.withdraw(self.tag).wait()

    def describe(self) -> Json:
        return super().describe() | {"filter": self._filters}
