"""One channel. Its methods take effect in order, and a slow one holds up no other channel."""

from collections import deque
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Protocol

import trio
from msgspec.structs import astuple
from structlog.typing import FilteringBoundLogger

from broker.core.guard import Parameters
from broker.core.publisher import CatalogCheck
from broker.core.session import Session
from broker.core.weak import weakly
from broker.formats.footprints import footprint_bytes
from broker.formats.properties import DIRECT_REPLY_TO
from broker.model.errors import BrokerError, NotSupportedError
from broker.model.message import Outcome
from broker.protocols.amqp091 import methods as m
from broker.protocols.amqp091 import topology_methods
from broker.protocols.amqp091.channel_output import ChannelOutput
from broker.protocols.amqp091.confirms import ConfirmTracker
from broker.protocols.amqp091.errors import AmqpError, ReplyCode
from broker.protocols.amqp091.events import AckFrames, BadInput, Event, MethodFrame, PublishFrames
from broker.protocols.amqp091.shovel_methods import ShovelMethods
from broker.queues.base import GENERATED_TAG_PREFIX, ConsumerOptions
from broker.transport.client_info import ClientInfo
from broker.transport.output import SocketOutput
from raft.turns import current_turn

CLOSE_TIMEOUT_S = 5  # How long a closing channel waits for its queues to answer.
EVENT_COST_BYTES = 200

Work = Coroutine[Any, Any, None]


class ChannelOwner(Protocol):
    """What a channel needs of its connection."""

    client: ClientInfo
    output: SocketOutput
    nursery: trio.Nursery
    backlog_bytes: int  # Input that was read from the socket and waits on any channel.

    def guard(self, function: Callable[Parameters, None], /) -> Callable[Parameters, None]: ...
    def fail(self, error: AmqpError, cause: tuple[int, int]) -> None: ...
    def forget_channel(self, number: int) -> None: ...
    def on_backlog_shrunk(self) -> None: ...


def _cause(event: Event) -> tuple[int, int]:
    """The class and method that an error about `event` names."""
    if isinstance(event, BadInput):
        return event.class_id, event.method_id
    if isinstance(event, MethodFrame):
        return event.method.CLASS_ID, event.method.METHOD_ID
    method = m.BasicAck if isinstance(event, AckFrames) else m.BasicPublish
    return method.CLASS_ID, method.METHOD_ID


def _cost_bytes(event: Event) -> int:
    if isinstance(event, PublishFrames):
        return event.size_bytes + EVENT_COST_BYTES * len(event.messages)
    if isinstance(event, MethodFrame):
        return EVENT_COST_BYTES + footprint_bytes(*astuple(event.method))
    return EVENT_COST_BYTES * (len(event.tags) if isinstance(event, AckFrames) else 1)


class Channel:
    """Carries out one channel's methods in order, and closes the channel on an error."""

    def __init__(
        self, number: int, session: Session, connection: ChannelOwner, log: FilteringBoundLogger
    ) -> None:
        """Raises NotAllowedError if the user may open no more channels."""
        self.number = number
        self.prefetch = 0  # For each consumer that starts from now on.
        self._session, self._connection, self._log = session, connection, log.bind(channel=number)
        self._output = ChannelOutput(
            number, connection.client, connection.output, weakly(self._fail)
        )
        self.core = session.open_channel(
            self._output, self._output.return_unroutable, self._log, number=number
        )
        self._publisher, self._deliveries = self.core.publisher, self.core.deliveries
        self._topology = topology_methods.TopologyMethods(session)
        self.confirms: ConfirmTracker | None = None
        self._shovel: ShovelMethods | None = None
        self._is_closing = False  # We sent channel.close, and ignore all but its answer.
        self._releases: list[trio.Event] = []
        self._is_busy = False
        self._idle = trio.lowlevel.ParkingLot()
        self._backlog: deque[tuple[Event, int]] = deque()  # What arrived while it was busy.
        # The last check of the catalog, and for how many more events of the backlog it holds.
        self._check, self._check_holds_for = CatalogCheck.NOT_MADE, 0

    def handle(self, event: Event) -> None:
        if self._is_busy:
            self._backlog.append((event, cost_bytes := _cost_bytes(event)))
            self._connection.backlog_bytes += cost_bytes
        elif work := self._begin(event, is_admitted=True):
            self._is_busy = True
            self._connection.backlog_bytes += (cost_bytes := _cost_bytes(event))
            self._connection.nursery.start_soon(self._work_through_backlog, event, cost_bytes, work)

    async def _work_through_backlog(self, event: Event, cost_bytes: int, work: Work | None) -> None:
        turn = current_turn()
        while True:
            try:
                if work:
                    await work
            except BrokerError as error:
                if not self._is_closing:  # A consumer timeout may have closed it meanwhile.
                    self._fail(AmqpError.of(error), _cause(event))
            self._connection.backlog_bytes -= cost_bytes
            self._connection.on_backlog_shrunk()
            if not self._backlog:
                break
            if turn.is_over():
                await turn.wait()
            event, cost_bytes = self._backlog.popleft()
            work = self._begin(event, is_admitted=False)
        self._is_busy = False
        self._idle.unpark_all()

    def _begin(self, event: Event, is_admitted: bool) -> Work | None:
        """Do what can be done at once, and return the rest."""
        check = self._check if self._check_holds_for else CatalogCheck.NOT_MADE
        self._check_holds_for = max(0, self._check_holds_for - 1)
        if self._is_closing:
            self._await_close_ok(event)
            return None
        try:
            if isinstance(event, PublishFrames):
                if event.immediate:
                    raise NotSupportedError("immediate=true")
                rest = self._publisher.publish(event, check, is_admitted)
                return self._finish_publishing(rest, check) if rest else None
            if isinstance(event, AckFrames):
                self._deliveries.acknowledge_each(event.tags)
                return None
            if isinstance(event, BadInput):
                raise event.error
            return self._on_method(event.method)
        except BrokerError as error:
            self._fail(AmqpError.of(error), _cause(event))
            return None

    async def _finish_publishing(self, rest: Awaitable[CatalogCheck], check: CatalogCheck) -> None:
        """A check of the catalog also holds for the publishes that are already in the backlog."""
        arrived = len(self._backlog)
        if (made := await rest) is not check:
            self._check, self._check_holds_for = made, arrived

    def _on_method(self, method: m.Method) -> Work | None:
        deliveries = self._deliveries
        match method:
            case m.BasicAck():
                deliveries.settle(Outcome.DONE, method.delivery_tag, method.multiple)
            case m.BasicNack():  # As in RabbitMQ, only a reject counts as a failed delivery.
                outcome = Outcome.RETURN if method.requeue else Outcome.REJECT
                deliveries.settle(outcome, method.delivery_tag, method.multiple)
            case m.BasicReject():
                outcome = Outcome.REQUEUE if method.requeue else Outcome.REJECT
                deliveries.settle(outcome, method.delivery_tag, False)
            case m.BasicConsume() if method.queue == DIRECT_REPLY_TO:
                deliveries.consume_replies(tag := self._tag_for(method), method.no_ack)
                self._reply(method, m.BasicConsumeOk(tag))
            case m.BasicQos():
                self._set_prefetch(method)
                self._reply(method, m.BasicQosOk())
            case m.BasicRecover() | m.BasicRecoverAsync():
                self._recover(method)
            case m.BasicCancelOk():
                pass  # Some clients answer the server's basic.cancel.
            case m.ConfirmSelect():
                self._select_confirms()
                self._reply(method, m.ConfirmSelectOk())
            case m.TxSelect():
                self.core.begin_transactions()
                self._reply(method, m.TxSelectOk())
            case m.TxRollback():
                self.core.rollback()
                self._reply(method, m.TxRollbackOk())
            case m.ChannelFlow(active=True):
                self._reply(method, m.ChannelFlowOk(True))
            case m.ChannelFlow():
                raise NotSupportedError("active=false")
            case m.AccessRequest():
                self._reply(method, m.AccessRequestOk())
            case m.ShovelExpect() | m.ShovelForget():
                self._shovel_methods().take_ids(method)
            case _:
                return self._serve(method)
        return None

    def _tag_for(self, request: m.BasicConsume) -> str:
        return request.consumer_tag or self._session.generate_name(GENERATED_TAG_PREFIX)

    def _set_prefetch(self, qos: m.BasicQos) -> None:
        if qos.prefetch_size:
            raise NotSupportedError(f"prefetch_size!=0 ({qos.prefetch_size})")
        if qos.global_:
            self._deliveries.share_prefetch(qos.prefetch_count)
        else:
            self.prefetch = qos.prefetch_count

    def _recover(self, request: m.BasicRecover | m.BasicRecoverAsync) -> None:
        if not request.requeue:
            raise NotSupportedError("requeue=false")
        self._deliveries.requeue_all()
        if isinstance(request, m.BasicRecover):
            self._reply(request, m.BasicRecoverOk())

    def _select_confirms(self) -> None:
        output, guard = self._connection.output, self._connection.guard
        confirms = self.confirms or ConfirmTracker(output, self.number, guard)
        self._publisher.confirm_to(confirms)
        self.confirms = confirms

    async def _serve(self, method: m.Method) -> None:
        """Carry out a method that must wait for a queue or for the metadata."""
        await self._deliveries.wait_submitted()
        if self._is_closing:  # A consumer timeout has closed it meanwhile.
            self._await_close_ok(MethodFrame(self.number, method))
            return
        match method:
            case m.QueueDelete():
                with self._output.postponing_cancels():  # AMQPStorm needs RabbitMQ's order.
                    self._reply(method, await self._topology.serve(method))
            case _ if isinstance(method, topology_methods.Request):
                self._reply(method, await self._topology.serve(method))
            case m.BasicGet():
                await self._get(method)
            case m.BasicConsume():
                await self._consume(method)
            case m.BasicCancel():
                await self._deliveries.cancel(method.consumer_tag)
                self._reply(method, m.BasicCancelOk(method.consumer_tag))
            case m.TxCommit():
                await self.core.commit()
                if not self._is_closing:  # Closing meanwhile has rolled the acknowledgements back.
                    self._reply(method, m.TxCommitOk())
            case m.ShovelInspect() | m.ShovelClaim():
                self._reply(method, await self._shovel_methods().serve(method))
            case m.ChannelClose():
                self._is_closing = True
                await self._drain_and_close()
                self._connection.forget_channel(self.number)
                self._reply(method, m.ChannelCloseOk())
            case m.ChannelOpen():
                raise AmqpError(ReplyCode.CHANNEL_ERROR, "second 'channel.open' seen")
            case _:
                raise AmqpError(ReplyCode.COMMAND_INVALID, f"unimplemented method: {method.NAME}")

    def _shovel_methods(self) -> ShovelMethods:
        def end(error: BrokerError) -> None:
            if not self._is_closing:
                self._fail(AmqpError.of(error))

        if self._shovel is None:
            self._shovel = ShovelMethods(self._session, self.core, self._connection.guard(end))
            self._output.preface = self._shovel.origin_of
        return self._shovel

    async def _get(self, request: m.BasicGet) -> None:
        queue = await self._topology.open_for_reading(request.queue)
        if delivery := await self._deliveries.get(queue, request.no_ack):
            self._output.send_fetched(*delivery)
        else:
            self._output.send(m.BasicGetEmpty())

    async def _consume(self, request: m.BasicConsume) -> None:
        queue, tag = await self._topology.open_for_reading(request.queue), self._tag_for(request)
        options = ConsumerOptions(
            tag,
            request.no_ack,
            request.exclusive,
            self.prefetch,
            request.arguments,
            not self._shovel,
        )
        answer = m.BasicConsumeOk(tag)
        await self._deliveries.consume(queue, options, lambda: self._reply(request, answer))

    def _reply(self, request: m.Method, reply: m.Method) -> None:
        if not getattr(request, "no_wait", False):
            self._output.send(reply)

    # Closing

    def _fail(self, error: AmqpError, cause: tuple[int, int] = (0, 0)) -> None:
        if error.closes_connection:
            self._is_closing = True
            self._connection.fail(error, cause)
            return
        self._log.info("channel closed", cause=error.text)
        self.abort()
        self._output.send(m.ChannelClose(error.reply, error.text, *cause))

    def _await_close_ok(self, event: Event) -> None:
        method = event.method if isinstance(event, MethodFrame) else None
        if isinstance(method, m.ChannelClose):  # Both sides closed at once.
            self._output.send(m.ChannelCloseOk())
        elif isinstance(method, m.ChannelCloseOk):
            self._connection.forget_channel(self.number)

    def abort(self) -> None:
        """Requeue the channel's deliveries, and send nothing more."""
        self._is_closing = True
        self.core.close()
        if self.confirms:
            self.confirms.close()

    async def _drain_and_close(self) -> None:
        """Wait for the queues, so that the channel's publishes and requeues precede close-ok."""
        with trio.move_on_after(CLOSE_TIMEOUT_S):
            self._releases += self.core.close()
            await self._publisher.wait_settled()
            for released in self._releases:
                await released.wait()
        self.abort()

    def release_if_idle(self) -> None:
        """Start requeueing before `finish`, so that a connection's channels close concurrently."""
        if not self._is_busy:
            self._releases += self.core.close()

    async def finish(self) -> None:
        """Carry out what the client has sent, then close. The caller sets a deadline."""
        while self._is_busy:
            await self._idle.park()
        await self._drain_and_close()
