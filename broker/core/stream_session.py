"""A session's requests that only streams offer: offsets, named producers and super streams."""

from collections.abc import Sequence
from typing import Any

import trio

from broker.auth.access import AccessControl
from broker.auth.rights import Right
from broker.catalog.records import QueueRecord, not_found
from broker.catalog.vhost import Exchange
from broker.catalog.view import CatalogView
from broker.core import super_streams
from broker.core.client_reporter import ClientReporter
from broker.core.counters import STREAM, ClientCounters
from broker.core.flow_control import PublishWindow
from broker.core.guard import Guard
from broker.core.memory import CHANNEL_COST_BYTES, MemoryBudget, Reservation, consumer_cost_bytes
from broker.core.move_destinations import SENDER_PREFIXES
from broker.core.stream_consumer import ChunkSink, StreamConsumer
from broker.core.stream_publisher import StreamPublisher
from broker.core.super_streams import Partition, is_stream, partitions_of, stream_declaration
from broker.core.topology import Topology
from broker.formats.properties import NO_PROPERTIES
from broker.formats.tables import Table
from broker.model.actor import acts_for_user
from broker.model.errors import InvalidRequestError, QueueUnavailableError
from broker.queues.base import ConsumerOptions
from broker.queues.directory import QueueDirectory
from broker.queues.stream import operations as op
from broker.queues.stream.handle import StreamHandle
from broker.queues.stream.types import StreamType

MAX_NAME_BYTES = 255  # Of a producer, a stored offset or a group.
MAX_STORES_UNDER_WAY = 10_000
STORE_COST_BYTES = 600  # The memory that an uncommitted `StoreOffset` holds.


class StreamSession:
    """Carries out one client's requests on streams. Every method checks the user's rights first."""

    def __init__(
        self,
        access: AccessControl,
        catalog: CatalogView,
        topology: Topology,
        queues: QueueDirectory,
        window: PublishWindow,
        memory: MemoryBudget,
        guard: Guard,
        counters: ClientCounters,
        reporter: ClientReporter,
    ) -> None:
        self.actor, self._reporter = access.principal.actor, reporter
        self._counters, self._deliveries = counters, counters.deliveries[STREAM][StreamType.name]
        self._memory, self._reserved = memory, Reservation(memory.channels)
        self._access, self._catalog, self._topology = access, catalog, topology
        self._queues, self._window, self._guard = queues, window, guard
        self._consumers: dict[StreamConsumer[Any], int] = {}  # With the bytes that each costs.
        self._publishers: list[StreamPublisher] = []
        self._stores_under_way = 0
        self._stored = trio.lowlevel.ParkingLot()

    def close(self) -> None:
        for consumer in list(self._consumers):
            self.cancel(consumer)

    # Finding streams

    def _record_of(self, name: str) -> QueueRecord | None:
        vhost = self._catalog.now.vhosts.get(self._access.vhost)
        record = vhost.queues.get(name) if vhost else None
        return record if record and record.type == StreamType.name else None

    async def open(self, name: str, right: Right) -> StreamHandle:
        await self._access.check(right, "queue", name)
        if self._record_of(name) is None:
            await self._catalog.require_current()
        record = self._record_of(name)
        if not (record and isinstance(stream := self._queues.open(record), StreamHandle)):
            raise not_found("stream", name, self._access.vhost)
        return stream

    async def look_for(self, names: Sequence[str]) -> tuple[list[QueueRecord], bool]:
        """The streams that exist, and whether it is certain that the others do not."""
        is_certain = all(map(self._record_of, names)) or await self._catalog.catch_up()
        return [record for name in names if (record := self._record_of(name))], is_certain

    async def inspect(self, name: str) -> QueueRecord | None:
        """As this node knows it now."""
        await self._access.check_any("queue", name)
        return self._record_of(name)

    def may_still_use(self, stream: StreamHandle, right: Right) -> bool:
        """False once the stream has been deleted, or the user has lost that right."""
        exists = stream.record.group in self._catalog.now.queues
        return exists and not self._access.denies(right, "queue", stream.record.name)

    def rights_in_use(self) -> list[tuple[Right, str]]:
        """The streams that the client's publishers write and its consumers read."""
        written = [each.stream.record.name for each in self._publishers if not each.is_closed]
        read = [each.stream.record.name for each in self._consumers]
        return [*(("write", name) for name in written), *(("read", name) for name in read)]

    # Creating and deleting

    @acts_for_user
    async def create(self, name: str, arguments: Table) -> bool:
        """Returns whether it is new. One that exists with other arguments is an error."""
        await self._access.check("configure", "queue", name)
        if self._record_of(name) is None:
            self._memory.require_room("streams")
        declaration = stream_declaration(self._access.vhost, name, arguments)
        self._counters.churn.queues_declared += 1
        return (await self._topology.declare_queue(declaration)).is_new

    @acts_for_user
    async def delete(self, name: str) -> None:
        # A stale catalog may still map the name to an earlier, deleted stream.
        await self._catalog.refresh()
        stream = await self.open(name, "configure")
        await self._topology.delete_queue(stream, if_unused=False, if_empty=False)

    # Super streams

    @acts_for_user
    async def create_super_stream(
        self, name: str, partitions: Sequence[Partition], arguments: Table
    ) -> bool:
        """Returns False if its name or a partition's is taken."""
        if name not in self._catalog.now.vhost(self._access.vhost).exchanges:
            self._memory.require_room("streams")
        return await super_streams.create(
            self._catalog, self._topology, self._access, name, partitions, arguments
        )

    @acts_for_user
    async def delete_super_stream(self, name: str) -> bool:
        return await super_streams.delete(self._catalog, self._access, name)

    async def partitions(self, super_stream: str) -> list[str]:
        exchange = await self._find_super_stream(super_stream)
        return partitions_of(self._catalog.now.vhost(self._access.vhost), exchange)

    async def route(self, super_stream: str, routing_key: str) -> list[str]:
        exchange = await self._find_super_stream(super_stream)
        vhost = self._catalog.now.vhost(self._access.vhost)
        destinations = exchange.matcher.match([routing_key], NO_PROPERTIES)
        return [each.name for each in destinations if is_stream(vhost, each)]

    async def _find_super_stream(self, name: str) -> Exchange:
        await self._access.check_any("exchange", name)
        if exchange := await super_streams.find(self._catalog, self._access.vhost, name):
            return exchange
        raise not_found("super stream", name, self._access.vhost)

    # Publishing

    async def publisher(self, stream: StreamHandle, producer: str) -> StreamPublisher:
        """With a producer's name it drops duplicates, and fences earlier users of that name."""
        await self._access.check("write", "queue", stream.record.name)
        self._memory.require_room("publishers")
        claim = 0
        if outage := stream.outage():
            raise QueueUnavailableError(outage)
        if producer:
            _require_name(producer, "a producer")
            if producer.startswith(SENDER_PREFIXES):
                raise InvalidRequestError(f"the producer name '{producer}' is reserved for moves")
            claim = (await stream.call(op.ClaimProducerName(producer))).value
        counts = self._counters.publishes[STREAM]
        publisher = StreamPublisher(stream, producer, claim, self._window, self._guard, counts)
        self._publishers = [each for each in self._publishers if not each.is_closed] + [publisher]
        return publisher

    async def last_sequence(self, name: str, producer: str) -> int:
        stream = await self.open(name, "read")
        _require_name(producer, "a producer")
        sequence: op.NumberResult = await stream.call(op.QuerySequence(producer))
        return sequence.value or 0

    # Consuming

    def group_membership(self, name: str, group: str, super_stream: str) -> op.GroupMembership:
        """A group's partitions of a super stream are spread over its members by their number."""
        _require_name(group, "a single active consumer's group")
        vhost = self._catalog.now.vhost(self._access.vhost)
        exchange = vhost.exchanges.get(super_stream)
        partitions = partitions_of(vhost, exchange) if exchange else []
        return op.GroupMembership(group, partitions.index(name) if name in partitions else 0)

    async def consumer(
        self,
        stream: StreamHandle,
        start: op.StartPoint,
        membership: op.GroupMembership | None,
        properties: Table,
        sink: ChunkSink[Any],
    ) -> StreamConsumer[Any]:
        """It reads nothing before its `start` method is called."""
        await self._access.check("read", "queue", stream.record.name)
        cost_bytes = consumer_cost_bytes(properties)
        is_free = not self._consumers and cost_bytes <= CHANNEL_COST_BYTES
        self._memory.require_room("consumers", 0 if is_free else cost_bytes)
        consumer = StreamConsumer(stream, start, membership, sink, self._guard, self._deliveries)
        self._deliveries.consumers += 1
        self._consumers[consumer] = cost_bytes
        self._reserved.force(self._reserved.size_bytes + cost_bytes)
        options = ConsumerOptions(sink.tag, True, False, 0, properties)
        self._reporter.consumer_started(stream.record, options)
        return consumer

    def cancel(self, consumer: StreamConsumer[Any]) -> None:
        self._reserved.force(self._reserved.size_bytes - self._consumers.pop(consumer))
        self._deliveries.consumers -= 1
        self._reporter.consumer_ended(consumer.stream.record, consumer.tag)
        consumer.release()

    async def store_offset(self, name: str, reference: str, offset: int) -> None:
        """Submit an offset without waiting for its commit.

        This waits only while too many offsets are uncommitted, or the node has no memory for more.
        """
        stream = await self.open(name, "read")
        _require_name(reference, "a stored offset")
        await self._window.wait_for_room(STORE_COST_BYTES)
        self._window.charge(0, STORE_COST_BYTES)
        self._stores_under_way += 1
        stream.submit(op.StoreOffset(reference, offset), self._on_stored)
        while self._stores_under_way >= MAX_STORES_UNDER_WAY:
            await self._stored.park()

    def _on_stored(self, _: object) -> None:
        self._stores_under_way -= 1
        self._window.release(0, STORE_COST_BYTES)
        self._stored.unpark()

    async def stored_offset(self, name: str, reference: str) -> int | None:
        stream = await self.open(name, "read")
        _require_name(reference, "a stored offset")
        offset: op.NumberResult = await stream.call(op.QueryOffset(reference))
        return offset.value

    async def describe(self, name: str) -> op.Description:
        description: op.Description = await (await self.open(name, "read")).call(op.Describe())
        return description


def _require_name(name: str, what: str) -> None:
    if not 0 < len(name.encode()) <= MAX_NAME_BYTES:
        raise InvalidRequestError(f"the name of {what} must have 1 to {MAX_NAME_BYTES} bytes")
