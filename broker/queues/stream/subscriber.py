"""The consumers that one stream has on this node, whatever their protocol."""

from collections.abc import Callable
from functools import partial
from itertools import count
from typing import Any, Protocol

from msgspec import Struct

from broker.model.message import MessageFormat
from broker.queues.base import QueueHandle
from broker.queues.stream import operations as op
from broker.queues.stream.message_reader import StreamMessageReader
from broker.queues.stream.read_ahead import Trim
from broker.queues.stream.reader import StreamReader
from broker.queues.stream.replicas import StreamReplicas
from broker.queues.stream.sub_batches import SubBatchCache
from raft.client import GONE, OnResult
from raft.scheduler import Job

# The most consumers that may start without a leader. Further ones wait for a leader.
MAX_UNANSWERED = 10_000


class ConsumerProgress(Struct):
    """How far one consumer has read, for operators. Its node is None if it is offline."""

    group: int
    tag: str
    node: str | None
    next_offset: int | None  # None until it has begun.
    is_tracked: bool
    delivered: int = 0
    unsettled: int = 0
    prefetch: int = 0
    details: dict[str, Any] = {}  # What else its protocol has to show, in the API's terms.


class Subscriber(Protocol):
    """A consumer of a stream, as the stream's handle sees it."""

    def progress(self) -> ConsumerProgress: ...

    def end(self) -> None:
        """The stream has been deleted."""

    def renew(self) -> None:
        """Subscribe again, after the stream has dropped this node's consumers."""


class LocalSubscribers:
    """Numbers a stream's consumers on this node, starts them, and passes them its notices."""

    def __init__(
        self, stream: QueueHandle, replicas: StreamReplicas, sub_batches: SubBatchCache
    ) -> None:
        self.stream, self.node, self.scheduler = stream, replicas.node, replicas.scheduler
        self.by_number: dict[int, Subscriber] = {}
        self.on_activation: dict[int, Callable[[bool], None]] = {}  # For members of groups.
        self._replicas, self._sub_batches = replicas, sub_batches
        self._unanswered = 0
        self._numbers = count(1)

    def add(self, subscriber: Subscriber) -> int:
        """Returns the number by which the stream will know it."""
        self.by_number[number := next(self._numbers)] = subscriber
        return number

    def remove(self, number: int) -> None:
        self.by_number.pop(number, None)
        self.on_activation.pop(number, None)

    def on_notice(self, notice: Any) -> None:
        if isinstance(notice, op.ActiveConsumerChanged):
            if listener := self.on_activation.get(notice.consumer):
                listener(notice.is_active)
            return
        for number in list(self.by_number):
            if self.scheduler.turn.is_over():
                self.scheduler.soon(partial(self._end_or_renew, number, notice))
            else:
                self._end_or_renew(number, notice)

    def _end_or_renew(self, number: int, notice: Any) -> None:
        if subscriber := self.by_number.get(number):
            if notice is GONE:
                subscriber.end()
            else:
                subscriber.renew()

    def chunk_reader(self, position: op.Position, on_ready: Job, trim: Trim) -> StreamReader:
        group, wire_format = self.stream.record.group, MessageFormat.STREAM_ENTRIES
        return StreamReader(self._replicas, group, position, wire_format, on_ready, trim)

    def message_reader(self, position: op.Position, on_ready: Job) -> StreamMessageReader:
        record = self.stream.record
        return StreamMessageReader(self._replicas, self._sub_batches, record, position, on_ready)

    async def start_without_leader(
        self, subscribe: op.Subscribe, on_result: OnResult
    ) -> op.Position | None:
        """Resolve the start point on this node's replica, if a leader would give the same answer.

        If this returns a position, it has submitted `subscribe` for the next leader.
        """

        def on_answered(result: Any) -> None:
            self._unanswered -= 1
            on_result(result)

        if self.stream.leader or self._unanswered >= MAX_UNANSWERED:
            return None
        if subscribe.exclusive or subscribe.membership or subscribe.tracked_as is not None:
            return None
        group = self.stream.record.group
        if position := await self._replicas.start_on_this_node(group, subscribe.start):
            self._unanswered += 1
            self.stream.submit(subscribe, on_answered)
        return position
