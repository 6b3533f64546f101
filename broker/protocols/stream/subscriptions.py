"""A connection's subscriptions, and its queries about offsets."""

from collections.abc import Callable
from itertools import count

import trio

from broker.core.clients import Json
from broker.core.stream_session import StreamSession
from broker.model.errors import BrokerError
from broker.protocols.stream import commands as c
from broker.protocols.stream import wire
from broker.protocols.stream.mapping import start_of
from broker.protocols.stream.subscription import Subscription
from broker.protocols.stream.wire import (
    RESPONSE,
    CommandKey,
    FrameError,
    OffsetType,
    RefusalError,
    ResponseCode,
)
from broker.queues.stream.handle import StreamHandle
from broker.queues.stream.operations import GroupMembership
from broker.queues.stream.rules import offset_base
from broker.transport.output import SocketOutput

ANSWER_TIMEOUT_S = 60  # A member that keeps its group waiting for longer is disconnected.

_UNANSWERED = FrameError(
    ResponseCode.PRECONDITION_FAILED, "a consumer update was not answered in time"
)


class SubscriptionCommands:
    """Starts and ends a connection's subscriptions, and answers its queries about offsets."""

    def __init__(
        self,
        streams: StreamSession,
        output: SocketOutput,
        frame_max: int,
        connection_details: Json,
        drop: Callable[[StreamHandle], None],
        close: Callable[[FrameError], None],
    ) -> None:
        self.by_id: dict[int, Subscription] = {}
        self.output, self.frame_max, self.connection_details = output, frame_max, connection_details
        self.deliver_version = 1
        self._streams, self._drop, self._close = streams, drop, close
        self._correlations = count(1)
        self._pending_updates: dict[int, trio.MemorySendChannel[c.OffsetSpec]] = {}

    def of(self, stream: StreamHandle) -> list[Subscription]:
        return [each for each in self.by_id.values() if each.consumer.stream is stream]

    def drop(self, stream: StreamHandle) -> None:
        self._drop(stream)

    def end_all(self, stream: StreamHandle | None = None) -> bool:
        """End the subscriptions of one stream or of all, and return whether there were any."""
        ending = self.of(stream) if stream else list(self.by_id.values())
        for subscription in ending:
            self._end(subscription.id)
        return bool(ending)

    def _end(self, subscription: int) -> None:
        self._streams.cancel(self.by_id.pop(subscription).consumer)

    # Subscriptions

    async def subscribe(self, request: c.Subscribe, nursery: trio.Nursery) -> StreamHandle:
        stream = await self._streams.open(request.stream, "read")
        if request.subscription in self.by_id:
            raise RefusalError(ResponseCode.SUBSCRIPTION_ID_ALREADY_EXISTS)
        membership, base = self._membership_of(request), offset_base(await stream.dialect())
        subscription, start = Subscription(self, request, base), start_of(request.start, base)
        consumer = await self._streams.consumer(
            stream, start, membership, request.properties, subscription
        )
        subscription.consumer, consumer.credit = consumer, request.credit
        self.by_id[subscription.id] = subscription
        try:
            await consumer.start()
        except BrokerError:
            if subscription.id in self.by_id:
                self._end(subscription.id)
            raise
        if membership:
            nursery.start_soon(consumer.follow_group, membership.group)
        return stream

    def _membership_of(self, request: c.Subscribe) -> GroupMembership | None:
        get = request.properties.get
        if get("single-active-consumer") != "true":
            return None
        return self._streams.group_membership(
            request.stream, get("name", ""), get("super-stream", "")
        )

    def unsubscribe(self, request: c.Unsubscribe) -> None:
        if request.subscription not in self.by_id:
            raise RefusalError(ResponseCode.SUBSCRIPTION_ID_DOES_NOT_EXIST)
        self._end(request.subscription)

    def credit(self, command: c.Credit) -> None:
        if subscription := self.by_id.get(command.subscription):
            subscription.consumer.grant(command.credit)
        else:
            code = ResponseCode.SUBSCRIPTION_ID_DOES_NOT_EXIST.to_bytes(2)
            self.output.write(
                wire.frame(RESPONSE | CommandKey.CREDIT, code, bytes([command.subscription]))
            )

    async def ask(self, subscription: int, is_active: bool) -> c.OffsetSpec:
        """Tell a member of a group whether it is active, and learn where it wants to start."""
        correlation = next(self._correlations)
        self._pending_updates[correlation], answers = trio.open_memory_channel[c.OffsetSpec](1)
        update = correlation.to_bytes(4), bytes([subscription, is_active])
        self.output.write(wire.frame(CommandKey.CONSUMER_UPDATE, *update))
        try:
            with trio.move_on_after(ANSWER_TIMEOUT_S):
                return await answers.receive()
            self._close(_UNANSWERED)
            return await answers.receive()  # Closing cancels this.
        finally:
            self._pending_updates.pop(correlation, None)

    def on_answer(self, answer: c.ConsumerUpdateResponse) -> None:
        if waiter := self._pending_updates.pop(answer.correlation, None):
            waiter.send_nowait(answer.start)

    # Offsets

    async def query_offset(self, request: c.QueryOffset) -> bytes:
        if (offset := await self._streams.stored_offset(request.stream, request.name)) is None:
            raise RefusalError(ResponseCode.NO_OFFSET)
        return offset.to_bytes(8)

    async def resolve_offset(self, request: c.ResolveOffset) -> bytes:
        stream = await self._streams.open(request.stream, "read")
        base = offset_base(await stream.dialect())
        offset = await stream.resolve_offset(start_of(request.start, base))
        return OffsetType.OFFSET.to_bytes(2) + (base + offset).to_bytes(8)

    async def stats(self, request: c.StreamStats) -> bytes:
        found = await self._streams.describe(request.stream)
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
