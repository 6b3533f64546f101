"""This node's client of a stream."""

from contextlib import closing
from typing import Any

import trio

from broker.catalog.records import QueueRecord
from broker.formats.tables import decode_table
from broker.model.errors import (
    BrokerError,
    InvalidRequestError,
    NotSupportedError,
    QueueUnavailableError,
    UnavailableError,
)
from broker.model.message import Message, MessageFormat, MessageMetadata
from broker.model.queue_options import Dialect
from broker.queues.base import (
    CALL_TIMEOUT_S,
    ConsumerOptions,
    ConsumerOutput,
    FetchedMessage,
    OutputRoom,
    QueueDepth,
    QueueHandle,
)
from broker.queues.stream import operations as op
from broker.queues.stream import rules
from broker.queues.stream.batches import batch_of
from broker.queues.stream.consumer_arguments import parse_consumer_arguments
from broker.queues.stream.reader import Waker, first_chunk
from broker.queues.stream.replicas import StreamReplicas
from broker.queues.stream.sub_batches import SubBatchCache
from broker.queues.stream.subscriber import LocalSubscribers
from broker.queues.stream.subscription import StreamSubscription
from broker.timers import Timers
from cluster.interface import RaftGroups
from raft.client import OnResult


class StreamHandle(QueueHandle):
    """Sends this node's operations to a stream, and passes its notices to consumers."""

    codec = op.CODEC
    closed_result = op.Closed

    def __init__(
        self,
        record: QueueRecord,
        groups: RaftGroups,
        replicas: StreamReplicas,
        sub_batches: SubBatchCache,
        timers: Timers,
    ) -> None:
        super().__init__(record, groups)
        self.subscribers = LocalSubscribers(self, replicas, sub_batches)
        self.sub_batches = sub_batches
        self._replicas, self._timers = replicas, timers
        self.key_header: str | None = decode_table(record.arguments).get(rules.COMPACTION_KEY)
        self._dialect: Dialect | None = None

    @property
    def takes_copies(self) -> bool:
        return self._groups.machine_version >= op.COPY_VERSION

    def on_notice(self, notice: Any) -> None:
        self.subscribers.on_notice(notice)

    def enqueue_operation(
        self, messages: list[Message], metadata: MessageMetadata
    ) -> tuple[Any, int]:
        batch = batch_of(messages, self.key_header)
        return op.Append(batch), len(batch.payload)

    def append(
        self,
        operation: op.Append | op.AppendDeduplicated | op.AppendAt,
        on_result: OnResult,
        size_bytes: int,
    ) -> None:
        """Submit a batch that the caller has already built."""
        self._client.submit(operation, on_result, size_bytes)

    async def depth(self) -> QueueDepth:
        description: op.Description = await self.call(op.Describe())
        return QueueDepth(description.messages, description.consumers)

    async def close(self, if_unused: bool, if_empty: bool, is_strict: bool = False) -> int:
        result: op.Description | op.Denied = await self.call(
            op.Close(if_unused, if_empty, self._actor)
        )
        if isinstance(result, op.Denied):
            raise InvalidRequestError(f"{self.record} {result.reason}")
        return result.messages

    async def purge(self) -> int:
        raise self._unsupported("queue.purge", "only retention removes its messages")

    async def get(self, room: OutputRoom) -> FetchedMessage | None:
        raise self._unsupported("basic.get", "consume from an x-stream-offset instead")

    def _unsupported(self, what: str, reason: str) -> BrokerError:
        detail = f"{what} not supported by stream {self.record}: {reason}"
        return NotSupportedError(detail)

    async def browse(self, offset: int, count: int, max_bytes: int) -> list[tuple[int, Message]]:
        """Messages with their offsets, up to the one that reaches `max_bytes`.

        A negative offset counts back from the end.
        """
        stream: op.Description = await self.call(op.Describe())
        base, end = rules.offset_base(stream.dialect), stream.next_offset
        offset = max(0, end + offset if offset < 0 else offset - base)
        found: list[tuple[int, Message]] = []
        ready = Waker()
        reader = self.subscribers.message_reader(op.Position(offset, 0, stream.index), ready.wake)
        with trio.move_on_after(CALL_TIMEOUT_S), closing(reader):
            while reader.next_offset < end and len(found) < count and max_bytes > 0:
                if reader.fill() is None:
                    await ready.wait()
                    continue
                messages, offsets = reader.peek(count - len(found), max_bytes)
                reader.skip(len(messages))
                reader.keep()
                found += [(base + at, each) for at, each in zip(offsets, messages, strict=True)]
                max_bytes -= sum([len(part) for message in messages for part in message])
                await trio.lowlevel.checkpoint()
            return found
        raise UnavailableError(f"no replica of {self.record} answered in time")

    async def resolve_offset(self, start: op.StartPoint) -> int:
        """The offset of the first message that a consumer would get from there."""
        position: op.Position = await self.call(op.ResolveOffset(start))
        if not position.not_before_ms:
            return position.offset
        # For a time, the machine names only the block in which to look.
        end: int = (await self.call(op.Describe())).next_offset
        with trio.move_on_after(CALL_TIMEOUT_S):
            group, any_format = self.record.group, MessageFormat.STREAM_ENTRIES
            chunk = await first_chunk(self._replicas, group, position, end, any_format)
            return chunk.offsets[0] if chunk else end
        raise QueueUnavailableError(f"{self.record} was not read in time")

    def last_batch_offset(self) -> int:
        return self._replicas.last_batch_offset(self.record.group)

    # Consumers

    async def subscribe(
        self, options: ConsumerOptions, output: ConsumerOutput
    ) -> StreamSubscription:
        if options.no_ack and not options.uses_credit:
            raise self._unsupported("automatic acknowledgement", "acknowledgements pace a reader")
        if not (options.prefetch or options.uses_credit or output.shares_prefetch):
            detail = f"consumer prefetch count is not set for stream {self.record}: use basic.qos"
            raise InvalidRequestError(detail)
        arguments = parse_consumer_arguments(options, await self.dialect(), self.record)
        subscription = StreamSubscription(
            self.subscribers, self._timers, options, arguments, output
        )
        await subscription.start()
        return subscription

    async def dialect(self) -> Dialect:
        """Return the stream's dialect. It never changes, so any configured replica knows it."""
        if self._dialect is None:
            self._dialect = await self._replicas.dialect_on_this_node(self.record.group)
        if self._dialect is None:
            description: op.Description = await self.call(op.Describe())
            self._dialect = description.dialect
        return self._dialect
