"""What a client that has logged in can do in one virtual host, whatever its protocol."""

from base64 import urlsafe_b64encode
from collections.abc import Callable
from functools import partial
from random import Random

import trio
from structlog.typing import FilteringBoundLogger

from broker.auth.access import AccessControl
from broker.auth.credentials import Principal
from broker.auth.rights import ResourceKind
from broker.catalog.changes import AlterQueue
from broker.catalog.events import event_about
from broker.catalog.records import (
    EVENT_EXCHANGE,
    Binding,
    ConnectionId,
    ExchangeRecord,
    QueueRecord,
    not_found,
)
from broker.catalog.vhost import VHost
from broker.catalog.view import CatalogView
from broker.core import fetching
from broker.core.alterations import QueueAlteration
from broker.core.channel import SessionChannel
from broker.core.client_reporter import ClientReporter
from broker.core.connection_limits import ConnectionLimits
from broker.core.consumer import Consumer, DeliverySink
from broker.core.counters import AMQP, AMQP10, ClientCounters, PublishCounts
from broker.core.deliveries import DeliveryTracker
from broker.core.event_exchange import EventExchange
from broker.core.flow_control import FlowControl, PublishWindow
from broker.core.guard import Guard
from broker.core.login_timer import LoginTimer
from broker.core.memory import CHANNEL_COST_BYTES, MemoryBudget, Reservation
from broker.core.moving import QueueMoves
from broker.core.publisher import Publisher, publish_and_wait
from broker.core.run_splitter import PublishBatch, RunSplitter
from broker.core.stream_session import StreamSession
from broker.core.topology import DeclaredQueue, QueueDeclaration, Topology
from broker.core.tracing import Tracer
from broker.core.transfer_session import TransferSession
from broker.formats.address import address
from broker.formats.properties import DIRECT_REPLY_TO, NO_PROPERTIES
from broker.formats.tables import decode_table
from broker.model.actor import acts_for_user
from broker.model.errors import InvalidRequestError, MessageTooLargeError, NotSupportedError
from broker.model.message import (
    NATIVE_FORMATS_VERSION,
    Message,
    MessageFormat,
)
from broker.pacing import paced
from broker.queues.base import QueueHandle
from broker.queues.direct_reply_to import DirectReplyTo
from broker.queues.directory import QueueDirectory
from broker.queues.fifo.handle import FifoQueueHandle
from broker.queues.router import Router, require_public
from broker.timers import Timers
from raft.scheduler import BatchScheduler

ALIVENESS_QUEUE = "aliveness-test"
# The protocols that have a message format of their own. The others get AMQP 0-9-1 messages.
FORMAT_OF = {AMQP10: MessageFormat.AMQP_1_0}


class Session:
    """Carries out one client's requests. Every method checks the user's rights first."""

    def __init__(
        self,
        access: AccessControl,
        connection: ConnectionId,
        guard: Guard,
        *,
        catalog: CatalogView,
        topology: Topology,
        queues: QueueDirectory,
        router: Router,
        replies: DirectReplyTo,
        flow: FlowControl,
        limits: ConnectionLimits,
        memory: MemoryBudget,
        max_message_bytes: int,
        scheduler: BatchScheduler,
        timers: Timers,
        now_ms: Callable[[], int],
        nursery: trio.Nursery,
        random: Random,
        counters: ClientCounters,
        events: EventExchange,
        tracer: Tracer,
    ) -> None:
        self.access, self.connection, self.actor = access, connection, access.principal.actor
        self.user, self.vhost = access.user, access.vhost
        request = f"{self.actor.host} ({self.actor.protocol})"  # A connection puts its name here.
        self.reporter = ClientReporter(events, tracer, self.vhost, self.user, request)
        self.memory, self.counters = memory, counters
        self.max_message_bytes, self.size_limit_origin = memory.message_limit(max_message_bytes)
        self.has_exclusive_queues = False
        self.window = PublishWindow(flow)
        self.streams = StreamSession(
            access, catalog, topology, queues, self.window, memory, guard, counters, self.reporter
        )
        in_use = self.streams.rights_in_use
        self.login_timer = LoginTimer(access, in_use, guard, timers, now_ms, nursery)
        self._catalog, self._topology, self._router = catalog, topology, router
        self._replies, self._limits, self._guard = replies, limits, guard
        self._scheduler, self._timers, self._random = scheduler, timers, random
        self._channels: dict[SessionChannel, None] = {}
        self._publishers: dict[Publisher, Reservation] = {}  # Those that belong to no channel.
        self._flow, self._queues, self.now_ms = flow, queues, now_ms

    @acts_for_user
    async def close(self) -> None:
        """Give back all that the client still holds, whatever state its front end is in."""
        self._limits.release(self.connection)
        self.login_timer.stop()
        while self._channels:
            self._channels.popitem()[0].release()
        for publisher in list(self._publishers):
            self.close_publisher(publisher)
        self.streams.close()
        if self.has_exclusive_queues:
            self.has_exclusive_queues = False
            await self._topology.delete_owned(self.connection)

    async def replace_login(self, principal: Principal) -> None:
        """Raises BrokerError unless the new login allows all that the client is doing now."""
        access = AccessControl(self._catalog, principal, self.vhost)
        await access.check_vhost()
        in_use = self.streams.rights_in_use()
        for channel in self._channels:
            in_use += [("read", c.queue.record.name) for c in channel.deliveries.consumers.values()]
        async for right, queue in paced(in_use):
            await access.check(right, "queue", queue)
        self.access.replace_principal(principal)
        self.login_timer.start()

    @property
    def _vhost(self) -> VHost:
        return self._catalog.now.vhost(self.vhost)

    @property
    def transfers(self) -> TransferSession:
        return TransferSession(self.access, self._topology, self._random)

    def generate_name(self, prefix: str) -> str:
        """For a queue or a consumer that the client has left unnamed."""
        return prefix + urlsafe_b64encode(self._random.randbytes(16))[:22].decode()

    # Exchanges and bindings

    @acts_for_user
    async def declare_exchange(self, exchange: ExchangeRecord) -> bool:
        """Returns whether it is new."""
        name, table = exchange.name, decode_table(exchange.arguments)
        await self.access.check("configure", "exchange", name)
        if self.memory.is_nearly_full and exchange.name not in self._vhost.exchanges:
            self.memory.require_room("exchanges")
        onward = partial(self.access.check_onward, "exchange", name, table)
        return await self._topology.declare_exchange(exchange, onward)

    async def find_exchange(self, name: str) -> ExchangeRecord:
        await self.access.check_any("exchange", name)
        return await self._topology.find_exchange(self.vhost, name)

    @acts_for_user
    async def delete_exchange(self, name: str, if_unused: bool) -> None:
        await self.access.check("configure", "exchange", name)
        await self._topology.delete_exchange(self.vhost, name, if_unused)

    @acts_for_user
    async def bind(self, binding: Binding) -> None:
        await self._check_binding_rights(binding)
        if binding.source == EVENT_EXCHANGE:
            self.reporter.events.require_reader(self.access.principal)
        if self.memory.is_nearly_full:
            source = self._vhost.exchanges.get(binding.source)
            if not (source and binding in source.bindings):
                self.memory.require_room("bindings")
        await self._topology.bind(binding, self.connection)

    @acts_for_user
    async def unbind(self, binding: Binding) -> None:
        await self._check_binding_rights(binding)
        await self._topology.unbind(binding, self.connection)

    async def find_bindings(self, wanted: Binding) -> list[Binding]:
        """The bindings that differ from this one in their arguments at most."""
        await self._check_binding_rights(wanted)
        await self._catalog.refresh()
        bindings = self._vhost.bindings_to(wanted.destination)
        return [each for each in bindings if (each.source, each.key) == (wanted.source, wanted.key)]

    async def _check_binding_rights(self, binding: Binding) -> None:
        kind: ResourceKind = "queue" if binding.destination.is_queue else "exchange"
        await self.access.check_binding(binding.source, kind, binding.destination.name, binding.key)

    # Queues

    @acts_for_user
    async def declare_queue(self, declaration: QueueDeclaration) -> DeclaredQueue:
        await self.access.check("configure", "queue", declaration.name)
        if self.memory.is_nearly_full and declaration.name not in self._vhost.queues:
            self.memory.require_room("queues")
        self.has_exclusive_queues |= declaration.owner is not None
        self.counters.churn.queues_declared += 1
        onward = partial(self.access.check_onward, "queue", declaration.name, declaration.arguments)
        return await self._topology.declare_queue(declaration, onward)

    async def plan_queue(self, declaration: QueueDeclaration) -> QueueRecord:
        """Make the checks of a new queue, and return what it would be, without creating it."""
        await self.access.check("configure", "queue", declaration.name)
        default_type = self._catalog.default_queue_type(self.vhost, declaration.name)
        return self._topology.plan_queue(declaration, default_type).queue

    def knows_queue(self, name: str) -> bool:
        """Whether this node has such a queue in its catalog now. It asks nobody."""
        return name in self._vhost.queues

    async def inspect_queue(self, name: str) -> DeclaredQueue:
        """A passive declaration, which creates nothing."""
        await self.access.check_any("queue", name)
        queue = await self._find_unlocked_queue(name)
        return DeclaredQueue(queue.record, False, await queue.depth())

    async def open_for_reading(self, name: str) -> QueueHandle:
        """A handle with which to consume, get or browse."""
        await self.access.check("read", "queue", name)
        return await self._find_unlocked_queue(name)

    @acts_for_user
    async def purge_queue(self, name: str) -> int:
        """Returns how many messages were discarded."""
        queue, messages = await self.open_for_reading(name), None
        try:
            return (messages := await queue.purge())
        finally:  # A purge that was not answered may still take effect, so it has no count.
            if isinstance(queue, FifoQueueHandle):
                event = event_about(queue.record, "queue.purged", messages=messages)
                await self._catalog.record_event(event)

    @acts_for_user
    async def delete_queue(
        self,
        name: str,
        if_unused: bool,
        if_empty: bool,
        even_if_locked: bool = False,
        is_strict: bool = False,
    ) -> int:
        """Returns how many messages were deleted with it."""
        await self.access.check("configure", "queue", name)
        # A stale catalog may still map the name to an earlier, deleted queue.
        await self._catalog.refresh()
        queue = await self._topology.find_queue(self.vhost, name)
        if not even_if_locked:
            queue.record.require_access(self.connection)
        return await self._topology.delete_queue(queue, if_unused, if_empty, is_strict)

    async def plan_alteration(self, name: str, alteration: QueueAlteration) -> AlterQueue:
        """Make every check of a change in place, without making the change."""
        await self.access.check("configure", "queue", name)
        await self._catalog.require_current()
        record = self._vhost.queue(name)
        record.require_access(self.connection)
        change = self._topology.plan_alteration(record, alteration)
        await self.access.check_onward("queue", name, decode_table(change.after.arguments))
        return change

    @acts_for_user
    async def alter_queue(self, name: str, alteration: QueueAlteration) -> None:
        await self._catalog.change(await self.plan_alteration(name, alteration))

    async def _find_unlocked_queue(self, name: str) -> QueueHandle:
        queue = await self._topology.find_queue(self.vhost, name)
        queue.record.require_access(self.connection)
        return queue

    def locate_queue(self, name: str) -> tuple[str | None, list[str]]:
        """Return the nodes of a queue's leader and of its replicas, as far as this node knows."""
        return self._queues.open(self._vhost.queue(name)).location

    async def require_reply_consumer(self, name: str) -> None:
        """Lets a responder learn whether its caller still waits for a direct reply."""
        if name != DIRECT_REPLY_TO and not await self._replies.is_awaited(self.vhost, name):
            raise not_found("queue", name, self.vhost)

    # Publishing and consuming

    def require_message_size(self, body_bytes: int) -> None:
        """A front end calls this as soon as it knows the size, so that it buffers no more."""
        if body_bytes > self.max_message_bytes:
            raise MessageTooLargeError(body_bytes, self.max_message_bytes, self.size_limit_origin)

    def require_native_formats(self) -> None:
        """A node of the first release would pass a native part on to its AMQP 0-9-1 clients."""
        if self._catalog.machine_version < NATIVE_FORMATS_VERSION:
            raise NotSupportedError("this protocol is available once the upgrade is complete")

    def open_channel(
        self,
        sink: DeliverySink,
        on_unroutable: Callable[[list[Message]], None],
        log: FilteringBoundLogger,
        protocol: str = AMQP,
        keeps_formats: bool = False,
        number: int = 0,
    ) -> SessionChannel:
        """With `keeps_formats`, messages are delivered and published in their own formats."""
        # The first channel is never refused for a full share, so that other clients cannot lock a
        # new one out. Its memory is part of the cost of a connection.
        self.memory.require_room("channels", CHANNEL_COST_BYTES if self._channels else 0)
        self._limits.open_channel(self.connection)
        (reporter := self.reporter.for_channel(number)).channel_opened()
        deliveries = DeliveryTracker(
            reporter,
            sink,
            self._guard,
            self._replies,
            self._scheduler,
            self._timers,
            self.memory,
            log,
            self.counters.deliveries[protocol],
            self._limits.of_node.consumers_per_channel,
            None if keeps_formats else FORMAT_OF.get(protocol, MessageFormat.AMQP_0_9_1),
        )
        publisher = self._new_publisher(
            self.window, on_unroutable, protocol, reporter, deliveries.reply_name, keeps_formats
        )
        self._channels[channel := SessionChannel(publisher, deliveries)] = None
        return channel

    def open_publisher(self, router: Router) -> Publisher:
        """For a client without channels, which counts its messages itself and gets no returns."""
        splitter = RunSplitter(self.access, self._catalog, router, allows_native=True)
        return Publisher(
            splitter,
            self._catalog,
            self.window,
            self._guard,
            lambda _: None,
            PublishCounts(),
            self.reporter,
        )

    def _new_publisher(
        self,
        window: PublishWindow,
        on_unroutable: Callable[[list[Message]], None],
        protocol: str,
        reporter: ClientReporter,
        reply_name: Callable[[], str | None] = lambda: None,
        keeps_formats: bool = False,
    ) -> Publisher:
        allows_native = keeps_formats or protocol in FORMAT_OF
        splitter = RunSplitter(self.access, self._catalog, self._router, reply_name, allows_native)
        counts = self.counters.publishes[protocol]
        return Publisher(
            splitter, self._catalog, window, self._guard, on_unroutable, counts, reporter
        )

    def open_independent_publisher(
        self, on_unroutable: Callable[[list[Message]], None], protocol: str
    ) -> Publisher:
        """A publisher with a window of its own, so that a slow queue holds up no other."""
        self.memory.require_room("publishers", CHANNEL_COST_BYTES if self._publishers else 0)
        window = PublishWindow(self._flow)
        publisher = self._new_publisher(window, on_unroutable, protocol, self.reporter)
        self._publishers[publisher] = reserved = Reservation(self.memory.channels)
        reserved.force(CHANNEL_COST_BYTES)
        return publisher

    def close_publisher(self, publisher: Publisher) -> None:
        if reserved := self._publishers.pop(publisher, None):
            reserved.release()
            publisher.close()

    async def require_destination(self, exchange: str, queue: str | None = None) -> None:
        """Check beforehand that the user may publish to an exchange, and that a queue exists."""
        await self.access.check("write", "exchange", exchange)
        if exchange:
            require_public(await self._topology.find_exchange(self.vhost, exchange))
        if queue is not None and queue.startswith(DIRECT_REPLY_TO):
            await self.require_reply_consumer(queue)
        elif queue is not None:
            await self._topology.find_queue(self.vhost, queue)

    def consumers(self) -> list[Consumer]:
        return [
            each for channel in self._channels for each in channel.deliveries.consumers.values()
        ]

    def close_channel(self, channel: SessionChannel) -> None:
        del self._channels[channel]
        channel.release()
        self._limits.close_channel(self.connection)

    # Single requests, which need no channel

    async def publish(self, message: Message) -> bool:
        """Returns whether the message was routed. If so, it is confirmed."""
        target, properties, body = message
        self.require_message_size(len(body))
        splitter = RunSplitter(self.access, self._catalog, self._router)
        batch = PublishBatch(False, target, [message], len(properties) + len(body))
        if self._catalog.confirms_by_name_at_once:
            is_stale = not self._catalog.is_current
        else:
            is_stale = not await self._catalog.refresh()
        [run] = await self.access.with_answers(lambda: splitter.split(batch, is_stale))
        if not run.queues:
            await self._catalog.require_current()
            [run] = await self.access.with_answers(lambda: splitter.split(batch))
        counts = self.counters.publishes[AMQP]
        counts.note_received(1, len(body))
        counts.routed += len(run.queues)
        self.reporter.trace_publishes([run])
        if not run.queues:
            counts.unroutable_returned += 1
            return False
        if not await publish_and_wait(self.window, run.queues, run.messages, run.metadata):
            raise InvalidRequestError("Unable to publish message. Check queue limits.")
        return True

    async def moves_of(self, name: str) -> QueueMoves:
        queue = await self.open_for_reading(name)
        return QueueMoves(queue, self.access, self._catalog, self._topology, self.window)

    @acts_for_user
    async def check_aliveness(self) -> bool:
        """Send a message through a queue of its own. The right to `aliveness-test` is enough."""
        await self.access.check("configure", "queue", ALIVENESS_QUEUE)
        name = f"{ALIVENESS_QUEUE}-{self.connection.connection:x}"
        message = address("", name), NO_PROPERTIES, b"test_message"
        try:
            declaration = QueueDeclaration(self.vhost, name, False, False, self.connection, {})
            await self._topology.declare_queue(declaration)
            await self.publish(message)
            fetched = await (await self._find_unlocked_queue(name)).get(fetching.ReservedRoom())
        finally:
            await self._topology.delete_owned(self.connection)
        return fetched is not None and fetched.message == message
