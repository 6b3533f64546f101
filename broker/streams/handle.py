"""The stream queue type, and one node's use of a stream."""

from collections.abc import Callable
from itertools import count
from typing import Any

import trio

from broker.amqp.errors import AmqpError, Reply
from broker.amqp.fields import decode_table
from broker.amqp.message import Message
from broker.amqp.properties import Traits
from broker.catalog.changes import Siting
from broker.catalog.records import QueueRecord
from broker.queues.arguments import require_lasting
from broker.queues.base import (
    CALL_TIMEOUT_S,
    ConsumerOptions,
    Depth,
    Fetched,
    Outlet,
    Queue,
    QueueClosedError,
)
from broker.queues.operations import AMQP_0_9_1
from broker.streams import operations as op
from broker.streams import rules
from broker.streams.batches import batch_of, in_pieces, messages_of
from broker.streams.reader import read_until
from broker.streams.replicas import Replicas
from broker.streams.subscriber import Subscriber
from broker.streams.subscription import StreamSubscription
from broker.streams.wishes import wishes_of
from raft.client import GONE, OnResult

KIND = "stream"
DEFAULT_VOTERS = 3
CANCEL_TIMEOUT_S = 2


class Stream(Queue):
    """Sends this node's operations to a stream, and passes its news to consumers."""

    codec = op.CODEC
    closed_result = op.Closed

    def __init__(self, record: QueueRecord, replicas: Replicas) -> None:
        super().__init__(record, replicas.services)
        self.replicas = replicas
        self.subscriptions: dict[int, Subscriber] = {}
        self.on_turn: dict[int, Callable[[bool], None]] = {}  # For members of groups, by number.
        self.consumer_numbers = count(1)
        self.key_header: str | None = decode_table(record.arguments).get(rules.COMPACTION_KEY)
        self._dialect: rules.Dialect | None = None

    def on_news(self, news: Any) -> None:
        if isinstance(news, op.Turn):
            if listener := self.on_turn.get(news.consumer):
                listener(news.is_active)
            return
        for subscription in list(self.subscriptions.values()):
            if news is GONE:
                subscription.end()
            else:
                subscription.renew()

    def enqueue_operation(self, messages: list[Message], traits: Traits) -> tuple[Any, int]:
        batch = batch_of(messages, self.key_header)
        return op.Append(batch), len(batch.payload)

    def append(
        self, operation: op.Append | op.AppendOnce, on_result: OnResult, size_bytes: int
    ) -> None:
        """For a batch that is sealed already."""
        self._client.submit(operation, on_result, size_bytes)

    async def depth(self) -> Depth:
        description: op.Description = await self.call(op.Describe())
        return Depth(description.messages, description.consumers)

    async def close(self, if_unused: bool, if_empty: bool) -> int:
        result: op.Description | op.Denied = await self.call(op.Close(if_unused, if_empty))
        if isinstance(result, op.Denied):
            raise AmqpError(Reply.PRECONDITION_FAILED, f"{self.record} {result.reason}")
        return result.messages

    async def purge(self) -> int:
        raise self._unsupported("queue.purge", "only retention removes its messages")

    async def get(self) -> Fetched | None:
        raise self._unsupported("basic.get", "consume from an x-stream-offset instead")

    def _unsupported(self, what: str, reason: str) -> AmqpError:
        detail = f"{what} not supported by stream {self.record}: {reason}"
        return AmqpError(Reply.NOT_IMPLEMENTED, detail)

    def closed_error(self) -> AmqpError:
        return QueueClosedError(self.record)

    async def browse(self, offset: int, count: int, max_bytes: int) -> list[tuple[int, Message]]:
        """Messages with their offsets, up to the one that reaches `max_bytes`.

        A negative offset counts back from the end.
        """
        stream: op.Description = await self.call(op.Describe())
        base, end = rules.offset_base(stream.dialect), stream.next_offset
        offset = max(0, end + offset if offset < 0 else offset - base)
        found: list[tuple[int, Message]] = []
        with trio.move_on_after(CALL_TIMEOUT_S):
            while chunks := await read_until(
                self.replicas, self.record.group, op.Position(offset, 0, stream.index), end
            ):
                for chunk in in_pieces(chunks, AMQP_0_9_1):
                    messages = messages_of(chunk, self.record.name)
                    for at, message in zip(chunk.offsets, messages, strict=True):
                        if len(found) >= count or max_bytes <= 0:
                            return found
                        found.append((base + at, message))
                        max_bytes -= sum(map(len, message))
                offset = chunks[-1].offsets[-1] + 1
                await trio.lowlevel.checkpoint()
            return found
        raise AmqpError(Reply.INTERNAL_ERROR, f"no replica of {self.record} answered in time")

    # Consumers

    async def subscribe(self, options: ConsumerOptions, outlet: Outlet) -> StreamSubscription:
        if options.no_ack:
            raise self._unsupported("automatic acknowledgement", "acknowledgements pace a reader")
        if not options.prefetch and not outlet.shares_prefetch:
            detail = f"consumer prefetch count is not set for stream {self.record}: use basic.qos"
            raise AmqpError(Reply.PRECONDITION_FAILED, detail)
        wishes = wishes_of(options, await self.dialect(), self.record)
        subscription = StreamSubscription(self, options, wishes, outlet)
        await subscription.start()
        return subscription

    async def dialect(self) -> rules.Dialect:
        """It never changes, so any replica that has been configured knows it."""
        if self._dialect is None:
            replica = self.replicas.find(self.record.group)
            if replica and replica.machine.state.metadata_index:
                return replica.machine.state.rules.dialect
            description: op.Description = await self.call(op.Describe())
            self._dialect = description.dialect
        return self._dialect

    def position_without_leader(self, subscribe: op.Subscribe) -> op.Position | None:
        """Where to start while there is no leader, if this node's replica cannot be wrong."""
        replica, start = self.replicas.find(self.record.group), subscribe.start
        if replica is None or self.services.cluster.leader_of(self.record.group):
            return None
        if subscribe.exclusive or subscribe.membership or subscribe.tracked_as is not None:
            return None
        is_held = start.origin is op.Origin.OFFSET and replica.has_from(start.number - 1)
        if is_held or start.origin is op.Origin.FIRST:
            return replica.machine.resolve(start, self.services.clock())
        return None

    async def wait_for(self, submit: Callable[[OnResult], None]) -> None:
        """Give an operation a moment to apply. Reading needs no leader, so nor does stopping."""
        applied = trio.Event()
        submit(lambda _: applied.set())
        with trio.move_on_after(CANCEL_TIMEOUT_S):
            await applied.wait()


class StreamType:
    name = "stream"
    significant_arguments = tuple(rules.CHECKS)

    def __init__(self, replicas: Replicas) -> None:
        self._replicas = replicas

    def site(self, record: QueueRecord) -> Siting:
        table, cluster = decode_table(record.arguments), self._replicas.services.cluster
        require_lasting(record)
        rules.check_arguments(table, record)
        first = cluster.name if table.get("x-queue-leader-locator") == "client-local" else None
        voters = table.get("x-initial-cluster-size", DEFAULT_VOTERS)
        return Siting(KIND, voters, cluster.working_nodes(), first)

    def open(self, record: QueueRecord) -> Queue:
        return Stream(record, self._replicas)
