"""The consumers that one stream has on this node, whatever their protocol."""

from collections.abc import Callable
from itertools import count
from typing import Any, Protocol

from msgspec import Struct

from broker.queues.base import QueueHandle
from broker.queues.stream import operations as op
from broker.queues.stream.reader import StreamReader
from broker.queues.stream.replicas import StreamReplicas
from raft.client import GONE
from raft.replica import WallClock
from raft.scheduler import Job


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

    def __init__(self, stream: QueueHandle, replicas: StreamReplicas, clock: WallClock) -> None:
        self.stream, self.node, self.scheduler = stream, replicas.node, replicas.scheduler
        self.by_number: dict[int, Subscriber] = {}
        self.on_activation: dict[int, Callable[[bool], None]] = {}  # For members of groups.
        self._replicas, self._clock = replicas, clock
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
        for subscriber in list(self.by_number.values()):
            if notice is GONE:
                subscriber.end()
            else:
                subscriber.renew()

    def reader_from(self, position: op.Position, on_ready: Job) -> StreamReader:
        return StreamReader(self._replicas, self.stream.record.group, position, on_ready)

    def position_without_leader(self, subscribe: op.Subscribe) -> op.Position | None:
        """Resolve a start point on the local replica while there is no leader.

        Returns None if the answer could differ from the leader's.
        """
        local, start = self._replicas.find(self.stream.record.group), subscribe.start
        if local is None or self.stream.leader:
            return None
        if subscribe.exclusive or subscribe.membership or subscribe.tracked_as is not None:
            return None
        is_held = start.origin is op.StartKind.OFFSET and local.has_from(start.number - 1)
        if is_held or start.origin is op.StartKind.FIRST:
            return local.machine.resolve(start, self._clock())
        return None
