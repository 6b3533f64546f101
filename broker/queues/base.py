"""The interface that every queue type offers to the core, and the publish path that they share."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable
from math import inf
from typing import Any, ClassVar, NamedTuple, Protocol

import trio
from msgspec.structs import replace

from broker.catalog.changes import PlacementRequest
from broker.catalog.policy_keys import Definition
from broker.catalog.records import QueueRecord, not_found
from broker.formats.tables import Table
from broker.model.actor import Actor, current_actor
from broker.model.errors import NotFoundError, QueueUnavailableError
from broker.model.message import Message, MessageFormat, MessageMetadata, Outcome
from broker.queues.shared_messages import SharedMessages
from cluster.interface import RaftGroups, ReplicaCounts
from raft.client import GONE, REQUEST_BYTES, OnResult
from raft.machine import MachineCodec
from raft.scheduler import Job

CALL_TIMEOUT_S = 15
GENERATED_TAG_PREFIX = "amq.ctag-"
MESSAGE_OVERHEAD_BYTES = 64


class PublishReceipt:
    """Collects the queues' answers for consecutive messages, and calls back after the last one."""

    __slots__ = ("_on_done", "_waiting", "accepted", "count")

    def __init__(
        self, count: int, queues: int, on_done: Callable[["PublishReceipt"], None]
    ) -> None:
        self.count = count
        self.accepted = count  # This many of the first messages are stored in every queue.
        self._waiting, self._on_done = queues, on_done

    def resolve(self, accepted: int, queues: int = 1) -> None:
        self.accepted = max(0, min(self.accepted, accepted))
        self._waiting -= queues
        if not self._waiting:
            self._on_done(self)


class RouteTarget(Protocol):
    """Receives routed messages: a queue, a delayed exchange, or a client that awaits a reply."""

    record: QueueRecord

    def publish(
        self,
        messages: list[Message],
        size_bytes: int,
        metadata: MessageMetadata,
        receipt: PublishReceipt,
    ) -> None: ...


class DeliveryHolder(Protocol):
    """Settles or releases the deliveries that it holds. Message ids are specific to the holder."""

    def settle(self, outcome: Outcome, ranges: list[tuple[int, int]]) -> None: ...

    def annotate(self, first: int, count: int, annotations: dict[str, bytes]) -> None:
        """Add encoded AMQP 1.0 annotations to messages, for their later deliveries."""

    def release(self, on_done: OnResult | None = None) -> None:
        """Requeue everything unsettled, and deliver no more."""


class TransactionalHolder(ABC):
    """Lets a transaction find out whether a holder's settlements took effect."""

    @property
    @abstractmethod
    def is_taken_back(self) -> bool:
        """Whether its deliveries are known to be requeued, so that settling them does nothing."""

    @abstractmethod
    def commit(self, on_done: Callable[[bool], None]) -> None:
        """Report whether all that was settled so far took effect, once the queue has said so."""


class OutputRoom(Protocol):
    """Says when there is memory for messages that are on their way to a client."""

    @property
    def room_bytes(self) -> int:
        """How much may be read and sent now, without asking `has_room_for`."""

    def has_room_for(self, size_bytes: int, on_room: Job) -> bool:
        """Whether that much may be read and sent now.

        If not, `on_room` is called later, and must then ask again.
        """

    def stop_waiting(self, on_room: Job) -> None: ...

    def set_aside(self, size_bytes: int) -> None:
        """Keep room that was just granted, for bytes that come later."""

    def give_back(self, size_bytes: int) -> None: ...


class ConsumerOutput(OutputRoom, Protocol):
    """Takes a consumer's deliveries, and tells the queue how many more the channel can accept."""

    @property
    def credit(self) -> int:
        """How many more messages a consumer that uses credit may be given."""

    @property
    def is_congested(self) -> bool: ...

    @property
    def shares_prefetch(self) -> bool: ...

    @property
    def message_format(self) -> MessageFormat | None:
        """The format that it converts messages to, if any."""

    @property
    def channel(self) -> Hashable:
        """Identifies the consumers that would share one prefetch."""

    def reserve(self, count: int) -> int:
        """Take up to `count` of the prefetch that the channel's consumers share."""

    def reserve_anyway(self, count: int) -> None:
        """Count messages that are already checked out against the shared prefetch."""

    def guarded(self, job: Job) -> Job:
        """Wrap `job`, so that an exception in it closes only this consumer's connection."""

    def unreserve(self, count: int) -> None: ...
    def on_subscribed(self) -> None: ...
    def on_queue_gone(self) -> None: ...

    def deliver(
        self, holder: DeliveryHolder, first_id: int, redelivered: bool, messages: list[Message]
    ) -> None: ...


class ConsumerOptions(NamedTuple):
    """What a client asked for when it started a consumer."""

    tag: str
    no_ack: bool
    exclusive: bool
    prefetch: int
    arguments: Table
    # Whether what it leaves unacknowledged counts as failed. No message is to blame for a bridge.
    counts_failures: bool = True
    uses_credit: bool = False  # If so, it gets only as many messages as its output has credit for.
    selector: Callable[[Message], bool] | None = None  # Which of a stream's messages it wants.


class Subscription(Protocol):
    """Controls one running consumer of a queue or stream."""

    @property
    def unsettled(self) -> int:
        """How many messages count against its prefetch."""

    def replenish(self) -> None:
        """Resume deliveries, if the consumer has capacity for more."""

    async def cancel(self) -> None:
        """Nothing is delivered after this returns. What was delivered can still be settled."""

    async def drain(self) -> None:
        """Return once the consumer has used up its credit, or has all that there is for it."""

    def release(self, on_done: OnResult | None = None) -> None: ...

    def withdraw(self, on_done: OnResult | None = None) -> None:
        """As `release`, but its deliveries do not count as failed."""


class FetchedMessage(NamedTuple):
    """The result of a `basic.get`: a message, and the holder with which to settle it."""

    holder: DeliveryHolder
    message_id: int
    redelivered: bool
    message: Message
    remaining: int


class QueueDepth(NamedTuple):
    """A queue's numbers of ready messages and of consumers."""

    messages: int = 0
    consumers: int = 0


class QueueClosedError(NotFoundError):
    """The queue is being deleted, or just was."""

    def __init__(self, record: QueueRecord) -> None:
        super().__init__(not_found("queue", record.name, record.vhost).detail)


async def results_in_time(
    submit: Callable[[OnResult], None], on_result: OnResult | None
) -> list[Any]:
    """Submit an operation and wait for its result. The list is empty if none came in time."""
    answered, results = trio.Event(), []

    def take(result: Any) -> None:
        results.append(result)
        answered.set()
        if on_result:
            on_result(result)

    submit(take)
    with trio.move_on_after(CALL_TIMEOUT_S):
        await answered.wait()
    return results


class _PendingBatch:
    """Collects the publishes of one scheduler round, which become one operation."""

    def __init__(self, metadata: MessageMetadata) -> None:
        self.metadata = metadata
        self.messages: list[Message] = []
        self.size_bytes = 0
        # Each receipt comes with the position of its first message.
        self.receipts: list[tuple[PublishReceipt, int]] = []

    def resolve(self, accepted: int) -> None:
        receipts, self.receipts = self.receipts, []
        for receipt, position in receipts:
            receipt.resolve(accepted - position)


class QueueHandle(ABC):
    """Sends one node's publishes and other operations to one queue, in order.

    All of the node's channels share one handle for each queue.
    """

    codec: ClassVar[MachineCodec]
    closed_result: ClassVar[type]  # What the machine answers while it is being deleted.
    batch_bytes: ClassVar[int] = REQUEST_BYTES

    def __init__(self, record: QueueRecord, groups: RaftGroups) -> None:
        self.record, self._groups = record, groups
        self._client = groups.client(record.group, self.codec)
        self._client.on_notice = self.on_notice
        self._batch: _PendingBatch | None = None
        self._unconfirmed: dict[_PendingBatch, None] = {}

    @abstractmethod
    def on_notice(self, notice: Any) -> None: ...

    @abstractmethod
    def enqueue_operation(
        self, messages: list[Message], metadata: MessageMetadata
    ) -> tuple[Any, int]:
        """The operation, which holds `payload_of(messages)`, and its size in bytes."""

    def accepted_count(self, result: Any, count: int) -> int:
        """How many of an operation's messages were stored, by its result."""
        return count

    def consumer_timeout_s(self, arguments: Table) -> float:
        """How long a consumer with these arguments may keep a delivery unsettled."""
        return inf

    @abstractmethod
    async def depth(self) -> QueueDepth: ...

    @abstractmethod
    async def purge(self) -> int: ...

    @abstractmethod
    async def close(self, if_unused: bool, if_empty: bool, is_strict: bool = False) -> int:
        """Close the queue for deletion, if the conditions hold.

        As in RabbitMQ, `if_empty` overlooks unacknowledged messages and waiting dead letters,
        unless `is_strict`. Returns how many messages it had.
        """

    @abstractmethod
    async def get(self, room: OutputRoom) -> FetchedMessage | None:
        """Take one message, once there is room for it."""

    async def get_to_move(self, room: OutputRoom) -> FetchedMessage | None:
        """As `get`, but the message has its BCC header, so it is not for a consumer."""
        return await self.get(room)

    @abstractmethod
    async def subscribe(self, options: ConsumerOptions, output: ConsumerOutput) -> Subscription:
        """Calls `output.on_subscribed` before its first delivery."""

    # Publishing

    def publish(
        self,
        messages: list[Message],
        size_bytes: int,
        metadata: MessageMetadata,
        receipt: PublishReceipt,
    ) -> None:
        if isinstance(messages, SharedMessages):  # They cannot be joined with others.
            self._submit_batch()
            self._batch = alone = _PendingBatch(metadata)
            alone.messages, alone.receipts = messages, [(receipt, 0)]
            self._submit_batch()
            return
        batch = self._batch
        if batch is None or batch.metadata != metadata or batch.size_bytes > self.batch_bytes:
            self._submit_batch()
            batch = self._batch = _PendingBatch(metadata)
            self._groups.scheduler.soon(self._submit_batch)
        batch.receipts.append((receipt, len(batch.messages)))
        batch.messages += messages
        batch.size_bytes += size_bytes + MESSAGE_OVERHEAD_BYTES * len(messages)

    def _submit_batch(self) -> None:
        batch, self._batch = self._batch, None
        if batch is None:
            return
        if self.outage():
            batch.resolve(0)
            return
        count = len(batch.messages)
        operation, size_bytes = self.enqueue_operation(batch.messages, batch.metadata)
        shared = batch.messages.payload if isinstance(batch.messages, SharedMessages) else None
        batch.messages = []
        self._unconfirmed[batch] = None

        def on_result(result: Any) -> None:
            self._unconfirmed.pop(batch, None)
            batch.resolve(self._stored_count(result, count))

        size_bytes += MESSAGE_OVERHEAD_BYTES * count
        self._client.submit(operation, on_result, size_bytes, shared)

    def _stored_count(self, result: Any, count: int) -> int:
        """Count the committed messages. A queue that was deleted, closed or lost stored none."""
        if result is GONE or isinstance(result, self.closed_result):
            return 0
        return self.accepted_count(result, count)

    # Availability

    @property
    def leader(self) -> str | None:
        return self._groups.leader_of(self.record.group)

    @property
    def is_gone(self) -> bool:
        return self._client.is_gone

    @property
    def location(self) -> tuple[str | None, list[str]]:
        """The nodes of its leader and of its replicas."""
        placed = self._groups.record_of(self.record.group)
        return self.leader, list(placed.nodes) if placed else []

    def outage(self) -> str | None:
        """Return why the queue is unavailable, or None if it is worth waiting for."""
        return self._groups.outage(self.record.group, self.record)

    def give_up_if_down(self) -> None:
        """Nack the unconfirmed publishes if the queue is unavailable.

        They may still be stored, which a nack allows.
        """
        if self._unconfirmed and self.outage():
            unconfirmed, self._unconfirmed = self._unconfirmed, {}
            for batch in unconfirmed:
                batch.resolve(0)

    # Other operations

    @property
    def _actor(self) -> Actor:
        return replace(current_actor.get(), node=self._groups.node)

    def submit(
        self, operation: Any, on_result: OnResult | None = None, size_bytes: int = 0
    ) -> None:
        self._submit_batch()
        self._client.submit(operation, on_result, size_bytes)

    async def call(self, operation: Any, on_result: OnResult | None = None) -> Any:
        """Submit an operation and return its result.

        `on_result` sees it before any later notice.
        """
        if outage := self.outage():
            raise QueueUnavailableError(outage)
        results = await results_in_time(lambda take: self.submit(operation, take), on_result)
        if not results:
            cause = f"failed to perform operation on {self.record} due to timeout"
            raise QueueUnavailableError(self.outage() or cause)
        if results[0] is GONE or isinstance(results[0], self.closed_result):
            raise QueueClosedError(self.record)
        return results[0]


class QueueType(Protocol):
    """Validates declarations of one type of queue, places its replicas and opens its handles."""

    name: str
    significant_arguments: tuple[str, ...]  # A redeclare must repeat these.

    def placement_for(self, record: QueueRecord) -> PlacementRequest:
        """Check a declaration, and say where its replicas should go. Raises BrokerError."""

    def replica_counts_for(self, record: QueueRecord, policy: Definition) -> ReplicaCounts: ...
    def open(self, record: QueueRecord) -> QueueHandle: ...
