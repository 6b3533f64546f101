"""A connection's subscriptions and stored offsets."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any

import trio

from broker.amqp.errors import AmqpError
from broker.queues.base import CALL_TIMEOUT_S
from broker.session.link import ClientLink
from broker.stream_protocol import commands as c
from broker.stream_protocol import wire
from broker.stream_protocol.feed import Feed
from broker.stream_protocol.lookup import find_stream, require_name, start_of
from broker.stream_protocol.wire import RESPONSE, Code, FrameError, Key, OffsetType, RefusalError
from broker.streams import operations as op
from broker.streams.handle import Stream
from broker.streams.reader import read_until
from broker.streams.rules import offset_base
from broker.streams.super_streams import partitions_of

ANSWER_TIMEOUT_S = 60  # A member that keeps its group waiting for longer is disconnected.
MAX_STORES_UNDER_WAY = 10_000

_UNANSWERED = FrameError(Code.PRECONDITION_FAILED, "a consumer update was not answered in time")


class Consuming:
    def __init__(
        self, link: ClientLink, drop: Callable[[Stream], None], close: Callable[[FrameError], None]
    ) -> None:
        self.link, self._drop, self._close = link, drop, close
        self.feeds: dict[int, Feed] = {}
        self.deliver_version = 1
        self._correlations = count(1)
        self._questions: dict[int, trio.MemorySendChannel[c.OffsetSpec]] = {}
        self._stores_under_way = 0
        self._stored = trio.lowlevel.ParkingLot()

    def of(self, stream: Stream) -> list[Feed]:
        return [feed for feed in self.feeds.values() if feed.stream is stream]

    def drop(self, stream: Stream) -> None:
        self._drop(stream)

    def end_all(self, stream: Stream | None = None) -> bool:
        """Whether there were any."""
        ending = self.of(stream) if stream else list(self.feeds.values())
        for feed in ending:
            self.feeds.pop(feed.id).release()
        return bool(ending)

    # Subscriptions

    async def subscribe(self, request: c.Subscribe, nursery: trio.Nursery) -> Stream:
        stream = await find_stream(self.link, request.stream, "read")
        if request.subscription in self.feeds:
            raise RefusalError(Code.SUBSCRIPTION_ID_ALREADY_EXISTS)
        membership, base = self._membership_of(request), offset_base(await stream.dialect())
        feed = self.feeds[request.subscription] = Feed(self, stream, request, base, membership)
        try:
            await feed.start()
        except (AmqpError, RefusalError):
            if self.feeds.pop(feed.id, None):
                feed.release()
            raise
        if membership:
            nursery.start_soon(feed.take_turns, membership.group)
        return stream

    def _membership_of(self, request: c.Subscribe) -> op.Membership | None:
        properties = request.properties
        if properties.get("single-active-consumer") != "true":
            return None
        require_name(group := properties.get("name", ""), "a single active consumer's group")
        vhost = self.link.broker.services.catalog.now.vhost(self.link.vhost)
        exchange = vhost.exchanges.get(properties.get("super-stream", ""))
        partitions = partitions_of(vhost, exchange) if exchange else []
        partition = partitions.index(request.stream) if request.stream in partitions else 0
        return op.Membership(group, partition)

    def unsubscribe(self, request: c.Unsubscribe) -> None:
        if request.subscription not in self.feeds:
            raise RefusalError(Code.SUBSCRIPTION_ID_DOES_NOT_EXIST)
        self.feeds.pop(request.subscription).release()

    def credit(self, command: c.Credit) -> None:
        if feed := self.feeds.get(command.subscription):
            feed.add_credit(command.credit)
        else:
            code = Code.SUBSCRIPTION_ID_DOES_NOT_EXIST.to_bytes(2)
            self.link.write(wire.frame(RESPONSE | Key.CREDIT, code, bytes([command.subscription])))

    async def ask(self, subscription: int, is_active: bool) -> c.OffsetSpec:
        """Tell a member of a group about its turn, and learn where it wants to start."""
        correlation = next(self._correlations)
        self._questions[correlation], answers = trio.open_memory_channel[c.OffsetSpec](1)
        question = correlation.to_bytes(4), bytes([subscription, is_active])
        self.link.write(wire.frame(Key.CONSUMER_UPDATE, *question))
        timers, key = self.link.broker.services.timers, (self, correlation)
        timers.ring_within(key, ANSWER_TIMEOUT_S, partial(self._close, _UNANSWERED))
        try:
            return await answers.receive()
        finally:
            timers.cancel(key)
            self._questions.pop(correlation, None)

    def on_answer(self, answer: c.ConsumerUpdated) -> None:
        if asker := self._questions.pop(answer.correlation, None):
            asker.send_nowait(answer.start)

    # Offsets

    async def store_offset(self, command: c.StoreOffset) -> None:
        stream = await find_stream(self.link, command.stream, "read")
        require_name(command.name, "a stored offset")
        self._stores_under_way += 1
        stream.submit(op.StoreOffset(command.name, command.offset), self._on_stored)
        while self._stores_under_way >= MAX_STORES_UNDER_WAY:
            await self._stored.park()

    def _on_stored(self, _: Any) -> None:
        self._stores_under_way -= 1
        self._stored.unpark()

    async def query_offset(self, request: c.QueryOffset) -> bytes:
        stream = await find_stream(self.link, request.stream, "read")
        require_name(request.name, "a stored offset")
        offset: op.Number = await stream.call(op.RecallOffset(request.name))
        if offset.value is None:
            raise RefusalError(Code.NO_OFFSET)
        return offset.value.to_bytes(8)

    async def resolve_offset(self, request: c.ResolveOffset) -> bytes:
        stream = await find_stream(self.link, request.stream, "read")
        base = offset_base(await stream.dialect())
        position: op.Position = await stream.call(op.Resolve(start_of(request.start, base)))
        offset = position.offset
        if position.not_before_ms:  # Then it names only the block in which to look.
            end = (await stream.call(op.Describe())).next_offset
            with trio.move_on_after(CALL_TIMEOUT_S) as reading:
                chunks = await read_until(stream.replicas, stream.record.group, position, end)
            if reading.cancelled_caught:
                raise RefusalError(
                    Code.STREAM_NOT_AVAILABLE, f"{stream.record} was not read in time"
                )
            offset = chunks[0].offsets[0] if chunks else end
        return OffsetType.OFFSET.to_bytes(2) + (base + offset).to_bytes(8)

    async def stats(self, request: c.StreamStats) -> bytes:
        stream = await find_stream(self.link, request.stream, "read")
        found: op.Description = await stream.call(op.Describe())
        offsets = {
            "first_chunk_id": found.first_offset,
            "last_chunk_id": found.last_batch_offset,
            "committed_chunk_id": found.last_batch_offset,
            "committed_offset": found.next_offset - 1,
        }
        base = offset_base(found.dialect)
        return wire.array(
            [
                wire.text(name)
                + (base + offset if found.next_offset else -1).to_bytes(8, signed=True)
                for name, offset in offsets.items()
            ]
        )
