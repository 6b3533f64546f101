"""One channel. Its methods take effect in order, and a slow one holds up no other channel."""

from collections import deque
from collections.abc import Coroutine
from typing import Any, Protocol

import trio

from broker.amqp import methods as m
from broker.amqp.errors import AmqpError, Reply
from broker.amqp.events import Acks, Command, Event, Fault, Publishes
from broker.amqp.properties import DIRECT_REPLY_TO
from broker.queues.operations import Outcome
from broker.session import declaring
from broker.session.consuming import Consuming
from broker.session.link import ClientLink
from broker.session.publishing import Publishing, View

CLOSE_TIMEOUT_S = 5  # How long a closing channel waits for its queues to answer.
EVENT_COST_BYTES = 200

Work = Coroutine[Any, Any, None]


class Parent(Protocol):
    nursery: trio.Nursery
    backlog_bytes: int

    def fail(self, error: AmqpError, cause: tuple[int, int]) -> None: ...
    def forget_channel(self, number: int) -> None: ...
    def on_backlog_shrunk(self) -> None: ...


def _cause(event: Event) -> tuple[int, int]:
    """The class and method that an error about `event` names."""
    if isinstance(event, Fault):
        return event.class_id, event.method_id
    if isinstance(event, Command):
        return event.method.CLASS_ID, event.method.METHOD_ID
    method = m.BasicAck if isinstance(event, Acks) else m.BasicPublish
    return method.CLASS_ID, method.METHOD_ID


def _cost_bytes(event: Event) -> int:
    if isinstance(event, Publishes):
        return event.size_bytes + EVENT_COST_BYTES * len(event.messages)
    if isinstance(event, Command):
        return EVENT_COST_BYTES + len(repr(event.method))
    return EVENT_COST_BYTES * (len(event.tags) if isinstance(event, Acks) else 1)


class Channel:
    """Carries out one channel's methods in order, and closes the channel on an error."""

    def __init__(self, number: int, link: ClientLink, parent: Parent) -> None:
        self.number = number
        self.publishing = Publishing(link, number)
        self.consuming = Consuming(link, number, self.publishing.sorter, self._on_timed_out)
        self._declaring = declaring.Declaring(link)
        self._link, self._parent = link, parent
        self._is_closing = False  # We sent channel.close, and ignore all but its answer.
        self._is_busy = False
        self._idle = trio.lowlevel.ParkingLot()
        self._backlog: deque[tuple[Event, int]] = deque()  # What arrived while it was busy.
        self._view, self._view_holds_for = View.UNCHECKED, 0

    def handle(self, event: Event) -> None:
        if self._is_busy:
            self._backlog.append((event, cost_bytes := _cost_bytes(event)))
            self._parent.backlog_bytes += cost_bytes
        elif work := self._begin(event):
            self._is_busy = True
            self._parent.nursery.start_soon(self._work_off, event, work)

    async def _work_off(self, event: Event, work: Work | None) -> None:
        while work or self._backlog:
            if work:
                try:
                    await work
                except AmqpError as error:
                    if not self._is_closing:  # A consumer timeout may have closed it meanwhile.
                        self._fail(error, _cause(event))
                work = None
            else:
                event, cost_bytes = self._backlog.popleft()
                self._parent.backlog_bytes -= cost_bytes
                self._parent.on_backlog_shrunk()
                work = self._begin(event)
        self._is_busy = False
        self._idle.unpark_all()

    def _begin(self, event: Event) -> Work | None:
        """Do what can be done at once, and return the rest."""
        view = self._view if self._view_holds_for else View.UNCHECKED
        self._view_holds_for = max(0, self._view_holds_for - 1)
        if self._is_closing:
            self._await_close_ok(event)
            return None
        try:
            if isinstance(event, Publishes):
                return None if self.publishing.publish(event, view) else self._republish(event)
            if isinstance(event, Acks):
                self.consuming.acknowledge_each(event.tags)
                return None
            if isinstance(event, Fault):
                raise event.error
            return self._on_method(event.method)
        except AmqpError as error:
            self._fail(error, _cause(event))
            return None

    async def _republish(self, run: Publishes) -> None:
        """One look at the metadata leader serves every publish that arrived before it."""
        arrived = len(self._backlog)
        is_current = await self._link.broker.services.catalog.catch_up_unless_cut_off()
        self._view, self._view_holds_for = View.CURRENT if is_current else View.CUT_OFF, arrived
        self.publishing.publish(run, self._view)

    def _on_method(self, method: m.Method) -> Work | None:
        consuming = self.consuming
        match method:
            case m.BasicAck():
                consuming.settle(Outcome.DONE, method.delivery_tag, method.multiple)
            case m.BasicNack():  # As in RabbitMQ, only a reject counts as a failed delivery.
                outcome = Outcome.RETURN if method.requeue else Outcome.REJECT
                consuming.settle(outcome, method.delivery_tag, method.multiple)
            case m.BasicReject():
                outcome = Outcome.REQUEUE if method.requeue else Outcome.REJECT
                consuming.settle(outcome, method.delivery_tag, False)
            case m.BasicConsume() if method.queue == DIRECT_REPLY_TO:
                self._reply(method, m.BasicConsumeOk(consuming.consume_replies(method)))
            case m.BasicQos():
                consuming.set_prefetch(method)
                self._reply(method, m.BasicQosOk())
            case m.BasicRecover():
                consuming.recover(method.requeue)
                self._reply(method, m.BasicRecoverOk())
            case m.BasicRecoverAsync():
                consuming.recover(method.requeue)
            case m.BasicCancelOk():
                pass  # Some clients answer the server's basic.cancel.
            case m.ConfirmSelect():
                self.publishing.select_confirms()
                self._reply(method, m.ConfirmSelectOk())
            case m.TxSelect():
                self.publishing.select_transactions()
                consuming.transaction = consuming.transaction or []
                self._reply(method, m.TxSelectOk())
            case m.TxRollback():
                self.publishing.rollback()
                consuming.rollback()
                self._reply(method, m.TxRollbackOk())
            case m.ChannelFlow(active=True):
                self._reply(method, m.ChannelFlowOk(True))
            case m.ChannelFlow():
                raise AmqpError(Reply.NOT_IMPLEMENTED, "active=false")
            case m.AccessRequest():
                self._reply(method, m.AccessRequestOk())
            case _:
                return self._serve(method)
        return None

    async def _serve(self, method: m.Method) -> None:
        """The methods that wait for a queue or for the metadata."""
        find_queue = self._declaring.find_readable
        if isinstance(method, declaring.Request):
            self._reply(method, await self._declaring.serve(method))
            return
        match method:
            case m.BasicGet():
                await self.consuming.get(await find_queue(method.queue), method.no_ack)
            case m.BasicConsume():
                await self.consuming.consume(await find_queue(method.queue), method)
            case m.BasicCancel():
                await self.consuming.cancel(method.consumer_tag)
                self._reply(method, m.BasicCancelOk(method.consumer_tag))
            case m.TxCommit():
                await self._commit(method)
            case m.ChannelClose():
                self._is_closing = True
                await self._wind_down()
                self._parent.forget_channel(self.number)
                self._reply(method, m.ChannelCloseOk())
            case m.ChannelOpen():
                raise AmqpError(Reply.CHANNEL_ERROR, "second 'channel.open' seen")
            case _:
                raise AmqpError(Reply.COMMAND_INVALID, f"unexpected method {method.NAME}")

    async def _commit(self, request: m.TxCommit) -> None:
        """Publishes go first, so that a message is never acknowledged if its result is refused."""
        self.consuming.require_committable()
        await self.publishing.commit()
        await self.consuming.commit()
        if not self._is_closing:  # Closing meanwhile has rolled the acknowledgements back.
            self._reply(request, m.TxCommitOk())

    def _reply(self, request: m.Method, reply: m.Method) -> None:
        if not getattr(request, "no_wait", False):
            self._link.send(self.number, reply)

    # Closing

    def _on_timed_out(self, error: AmqpError) -> None:
        self._fail(error, (0, 0))

    def _fail(self, error: AmqpError, cause: tuple[int, int]) -> None:
        if error.closes_connection:
            self._is_closing = True
            self._parent.fail(error, cause)
            return
        self._link.broker.services.log.info(
            "channel closed", connection=self._link.name, channel=self.number, cause=error.text
        )
        self.abort()
        self._link.send(self.number, m.ChannelClose(error.reply, error.text, *cause))

    def _await_close_ok(self, event: Event) -> None:
        method = event.method if isinstance(event, Command) else None
        if isinstance(method, m.ChannelClose):  # Both sides closed at once.
            self._link.send(self.number, m.ChannelCloseOk())
        elif isinstance(method, m.ChannelCloseOk):
            self._parent.forget_channel(self.number)

    def abort(self) -> None:
        """Give back its deliveries, and send nothing more."""
        self._is_closing = True
        self.consuming.release_all()
        if self.publishing.confirms:
            self.publishing.confirms.close()

    async def _wind_down(self) -> None:
        """Whoever hears that the channel is closed finds its publishes and returns in place."""
        with trio.move_on_after(CLOSE_TIMEOUT_S):
            releases = self.consuming.release_all()
            await self.publishing.wait_settled()
            for released in releases:
                await released.wait()
        self.abort()

    async def finish(self) -> None:
        """Work off what the client has sent, then close. The caller sets a deadline."""
        while self._is_busy:
            await self._idle.park()
        await self._wind_down()
