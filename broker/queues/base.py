"""What channels and the HTTP API know of a queue, whatever its type."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from math import inf
from random import Random
from typing import Any, ClassVar, NamedTuple, Protocol

import trio
from structlog.typing import FilteringBoundLogger

from broker.amqp.errors import AmqpError, Reply
from broker.amqp.fields import Table
from broker.amqp.message import Message
from broker.amqp.properties import Traits
from broker.catalog.catalog import Catalog
from broker.catalog.changes import Siting
from broker.catalog.records import QueueRecord, not_found
from broker.catalog.view import CatalogView
from broker.queues.operations import Outcome
from broker.settings import Settings
from broker.timers import Timers
from cluster.alarms import DISK_HUNG
from cluster.cluster import Cluster
from raft.client import GONE, REQUEST_BYTES, OnResult
from raft.group import WallClock
from raft.host import ABANDON_AFTER_S
from raft.machine import Codec

CALL_TIMEOUT_S = 15
GENERATED_TAG_PREFIX = "amq.ctag-"
MESSAGE_OVERHEAD_BYTES = 64


@dataclass(frozen=True)
class Services:
    """The parts of a node that its queues work with."""

    settings: Settings
    cluster: Cluster[Catalog]
    catalog: CatalogView
    timers: Timers
    nursery: trio.Nursery
    clock: WallClock
    random: Random
    log: FilteringBoundLogger


class Receipt:
    """The fate of consecutive messages, known once each queue that they go to has answered."""

    __slots__ = ("_on_done", "_waiting", "accepted", "count")

    def __init__(self, count: int, queues: int, on_done: Callable[["Receipt"], None]) -> None:
        self.count = count
        self.accepted = count  # So many of the first are safe in every queue.
        self._waiting, self._on_done = queues, on_done

    def resolve(self, accepted: int) -> None:
        self.accepted = max(0, min(self.accepted, accepted))
        self._waiting -= 1
        if not self._waiting:
            self._on_done(self)


class Target(Protocol):
    """Where routing can end: a queue, a delayed exchange, or a caller that awaits a reply."""

    record: QueueRecord

    def publish(
        self, messages: list[Message], size_bytes: int, traits: Traits, receipt: Receipt
    ) -> None: ...


class Holding(Protocol):
    """Whatever a delivery is settled with. Message ids are its own."""

    def settle(self, outcome: Outcome, ranges: list[tuple[int, int]]) -> None: ...

    def release(self, on_done: OnResult | None = None) -> None:
        """Give back everything unsettled, and deliver no more."""


class Transactional(ABC):
    """What a transaction needs of a `Holding`: to know whether settling took effect."""

    @property
    @abstractmethod
    def is_taken_back(self) -> bool:
        """Whether its deliveries are known to be requeued, so that settling them does nothing."""

    @abstractmethod
    def commit(self, on_done: Callable[[bool], None]) -> None:
        """Report whether all that was settled so far took effect, once the queue has said so."""


class Outlet(Protocol):
    """A consumer's end of its channel."""

    @property
    def is_congested(self) -> bool: ...

    @property
    def shares_prefetch(self) -> bool: ...

    def reserve(self, count: int) -> int:
        """Take up to `count` of the prefetch that the channel's consumers share."""

    def unreserve(self, count: int) -> None: ...
    def on_subscribed(self) -> None: ...
    def on_queue_gone(self) -> None: ...

    def deliver(
        self, holding: Holding, first_id: int, redelivered: bool, messages: list[Message]
    ) -> None: ...


class ConsumerOptions(NamedTuple):
    tag: str
    no_ack: bool
    exclusive: bool
    prefetch: int
    arguments: Table


class Subscription(Protocol):
    def replenish(self) -> None:
        """There may be room for more deliveries."""

    async def cancel(self) -> None:
        """Nothing is delivered after this returns. What was delivered can still be settled."""

    def release(self, on_done: OnResult | None = None) -> None: ...


class Fetched(NamedTuple):
    holding: Holding
    message_id: int
    redelivered: bool
    message: Message
    remaining: int


class Depth(NamedTuple):
    messages: int = 0
    consumers: int = 0


class QueueClosedError(AmqpError):
    """The queue is being deleted, or just was."""

    def __init__(self, record: QueueRecord) -> None:
        super().__init__(Reply.NOT_FOUND, not_found("queue", record.name, record.vhost).detail)


class _Gathering:
    """Publishes of this turn that will be one operation."""

    def __init__(self, traits: Traits) -> None:
        self.traits = traits
        self.messages: list[Message] = []
        self.size_bytes = 0
        self.receipts: list[tuple[Receipt, int]] = []  # Each with the position of its first.

    def resolve(self, accepted: int) -> None:
        receipts, self.receipts = self.receipts, []
        for receipt, position in receipts:
            receipt.resolve(accepted - position)


class Queue(ABC):
    """One node's use of one queue. All of its channels share this, and their order is kept."""

    codec: ClassVar[Codec]
    closed_result: ClassVar[type]  # What the machine answers while it is being deleted.
    gathering_bytes: ClassVar[int] = REQUEST_BYTES

    def __init__(self, record: QueueRecord, services: Services) -> None:
        self.record, self.services = record, services
        self._host = services.cluster.host
        self._client = self._host.switchboard.client(record.group, self.codec)
        self._client.on_news = self.on_news
        self._gathering: _Gathering | None = None
        self._unconfirmed: dict[_Gathering, None] = {}

    @abstractmethod
    def on_news(self, news: Any) -> None: ...

    @abstractmethod
    def enqueue_operation(self, messages: list[Message], traits: Traits) -> tuple[Any, int]:
        """The operation, and its size in bytes."""

    def accepted_count(self, result: Any, count: int) -> int:
        """How many of an operation's messages were stored, by its result."""
        return count

    def consumer_timeout_s(self, arguments: Table) -> float:
        """How long a consumer with these arguments may keep a delivery unsettled."""
        return inf

    @abstractmethod
    async def depth(self) -> Depth: ...

    @abstractmethod
    async def purge(self) -> int: ...

    @abstractmethod
    async def close(self, if_unused: bool, if_empty: bool) -> int:
        """Stop it for deletion, if the conditions hold. Returns how many messages it had."""

    @abstractmethod
    async def get(self) -> Fetched | None: ...

    async def get_to_move(self) -> Fetched | None:
        """As `get`, but the message has its BCC header, so it is not for a consumer."""
        return await self.get()

    @abstractmethod
    async def subscribe(self, options: ConsumerOptions, outlet: Outlet) -> Subscription:
        """Calls `outlet.on_subscribed` before its first delivery."""

    # Publishing

    def publish(
        self, messages: list[Message], size_bytes: int, traits: Traits, receipt: Receipt
    ) -> None:
        gathering = self._gathering
        if (
            gathering is None
            or gathering.traits != traits
            or gathering.size_bytes > self.gathering_bytes
        ):
            self._seal()
            gathering = self._gathering = _Gathering(traits)
            self._host.turn.soon(self._seal)
        gathering.receipts.append((receipt, len(gathering.messages)))
        gathering.messages += messages
        gathering.size_bytes += size_bytes + MESSAGE_OVERHEAD_BYTES * len(messages)

    def _seal(self) -> None:
        gathering, self._gathering = self._gathering, None
        if gathering is None:
            return
        if self.outage():
            gathering.resolve(0)
            return
        count = len(gathering.messages)
        operation, size_bytes = self.enqueue_operation(gathering.messages, gathering.traits)
        gathering.messages = []
        self._unconfirmed[gathering] = None

        def on_result(result: Any) -> None:
            self._unconfirmed.pop(gathering, None)
            gathering.resolve(self._stored_count(result, count))

        self._client.submit(operation, on_result, size_bytes + MESSAGE_OVERHEAD_BYTES * count)

    def _stored_count(self, result: Any, count: int) -> int:
        """Only a commit confirms. A queue that was deleted, closed or lost made none."""
        if result is GONE or isinstance(result, self.closed_result):
            return 0
        return self.accepted_count(result, count)

    # Availability

    def outage(self) -> str | None:
        """Why there is no point in waiting for this queue, if so."""
        cluster = self.services.cluster
        group = cluster.metadata.registry.groups.get(self.record.group)
        if group and group.lost:
            return f"{self.record} has lost its only copy; delete it to start over: {group.lost}"
        if cluster.lookout.is_cut_off and cluster.leader_of(self.record.group) is None:
            return f"{self.record} has no quorum on this side of a network partition"
        if group is None:
            return None
        if leader := cluster.unreachable_leaders.leader_of(group.id):
            return f"node '{leader}' leads {self.record}, and this node cannot reach it"
        halted = cluster.reconciler.halted_replicas(group.id)
        if 2 * len(halted) >= group.voters and cluster.leader_of(group.id) is None:
            node, cause = next(iter(halted.items()))
            return f"{self.record} has been stopped by a fault on node '{node}': {cause}"
        if len(group.holders) > 1:
            return None
        if self._host.absent_s(group.nodes[0]) >= ABANDON_AFTER_S:
            return f"home node '{group.nodes[0]}' of {self.record} is down or inaccessible"
        if group.durable and DISK_HUNG in cluster.alarms.of(group.nodes[0]):
            return f"the disk of home node '{group.nodes[0]}' of {self.record} does not answer"
        return None

    def give_up_if_down(self) -> None:
        """A nack leaves open whether a message was stored, and these may yet be."""
        if self._unconfirmed and self.outage():
            unconfirmed, self._unconfirmed = self._unconfirmed, {}
            for gathering in unconfirmed:
                gathering.resolve(0)

    # Other operations

    def submit(self, operation: Any, on_result: OnResult | None = None) -> None:
        self._seal()
        self._client.submit(operation, on_result)

    async def call(self, operation: Any, on_result: OnResult | None = None) -> Any:
        """The operation's result. `on_result` sees it first, before any later news."""
        if outage := self.outage():
            raise AmqpError(Reply.NOT_FOUND, outage)
        answered, results = trio.Event(), []

        def take(result: Any) -> None:
            results.append(result)
            answered.set()
            if on_result:
                on_result(result)

        self.submit(operation, take)
        with trio.move_on_after(CALL_TIMEOUT_S):
            await answered.wait()
        if not results:
            cause = f"failed to perform operation on {self.record} due to timeout"
            raise AmqpError(Reply.NOT_FOUND, self.outage() or cause)
        if results[0] is GONE or isinstance(results[0], self.closed_result):
            raise QueueClosedError(self.record)
        return results[0]


class QueueType(Protocol):
    name: str
    significant_arguments: tuple[str, ...]  # A redeclare must repeat these.

    def site(self, record: QueueRecord) -> Siting:
        """Check a declaration, and say where its replicas should go. Raises AmqpError."""

    def open(self, record: QueueRecord) -> Queue: ...
