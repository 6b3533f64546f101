"""One channel of the client: its requests, its consumer and its publishes."""

from collections.abc import Sequence
from typing import NoReturn, Protocol, TypeVar

import trio

from broker.bridges.amqp091.confirms import PendingConfirms
from broker.bridges.amqp091.wire import ContentFrames, publish_frames
from broker.bridges.ends import Confirmation, Deliveries, cost_of
from broker.bridges.errors import RemoteError
from broker.formats.tables import Table
from broker.model.message import Message
from broker.protocols.amqp091 import methods as m
from broker.protocols.amqp091.events import AckFrames, MethodFrame

M = TypeVar("M", bound=m.Method)


class ChannelOwner(Protocol):
    """What a channel needs of its connection."""

    frame_max: int

    def write(self, frames: bytes) -> None: ...
    def retain(self, size_bytes: int) -> None: ...
    def forget_channel(self, number: int) -> None: ...
    def failure(self, cause: str, code: int = 0) -> RemoteError: ...


class ClientChannel:
    """Makes requests, consumes from one queue and publishes with confirms.

    Once it has ended, its methods raise the RemoteError that says why.
    """

    def __init__(self, number: int, connection: ChannelOwner) -> None:
        self.number, self._connection = number, connection
        self.error: RemoteError | None = None
        self._changed = trio.lowlevel.ParkingLot()
        self._calling = trio.StrictFIFOLock()
        self._is_reply_due = False
        self._reply: MethodFrame | None = None
        self._confirms: PendingConfirms | None = None
        self._consumer_tag: str | None = None
        self._is_consuming = self._is_closing = False
        self._next_tag = 1
        self._next_id: int | None = None
        self._inbox: list[Deliveries] = []

    # Requests

    def send(self, method: m.Method) -> None:
        """Send a method that has no reply, such as an ack."""
        self.require_open()
        self._connection.write(m.method_frame(self.number, method))

    async def call(self, request: m.Method, reply_type: type[M]) -> M:
        """Send a request and return its reply. After a cancellation, the reply is skipped."""
        if isinstance(reply := (await self._exchange(request)).method, reply_type):
            return reply
        raise self._wrong_answer_to(request)

    async def _exchange(self, request: m.Method) -> MethodFrame:
        async with self._calling:
            await self._wait_for_reply()
            self.send(request)
            self._is_reply_due = True
            await self._wait_for_reply()
            frame, self._reply = self._reply, None
        if frame is None:
            raise self._wrong_answer_to(request)
        return frame

    def _wrong_answer_to(self, request: m.Method) -> RemoteError:
        return self._connection.failure(f"it did not answer {request.NAME} as it should")

    async def _wait_for_reply(self) -> None:
        while self._is_reply_due:
            self.require_open()
            await self._changed.park()

    def require_open(self) -> None:
        if self.error:
            raise RemoteError(self.error.detail, self.error.code)

    async def watch(self) -> NoReturn:
        """Raise as soon as the channel ends."""
        while True:
            self.require_open()
            await self._changed.park()

    async def close(self) -> None:
        """The broker requeues what is unacknowledged. It does nothing if the channel has ended."""
        if self.error is None:
            self._is_closing = True
            self._take_inbox()
            await self.call(m.ChannelClose(), m.ChannelCloseOk)
            self.end(self._connection.failure("the channel is closed"))

    def end(self, error: RemoteError) -> None:
        if self.error is None:
            self.error = error
            self._take_inbox()
            if self._confirms:
                self._confirms.fail(error)
            self._changed.unpark_all()

    # Consuming

    async def consume(
        self,
        queue: str,
        prefetch: int,
        arguments: Table | None = None,
        no_ack: bool = False,
        tag: str = "",
    ) -> None:
        await self.call(m.BasicQos(prefetch_count=prefetch), m.BasicQosOk)
        self._is_consuming = True
        request = m.BasicConsume(queue, tag, no_ack=no_ack, arguments=arguments or {})
        self._consumer_tag = (await self.call(request, m.BasicConsumeOk)).consumer_tag

    async def get(self, queue: str) -> Deliveries | None:
        """Take one message, which must be acknowledged. Only for a channel without a consumer."""
        frame = await self._exchange(request := m.BasicGet(queue))
        if isinstance(reply := frame.method, m.BasicGetOk) and isinstance(frame, ContentFrames):
            return Deliveries(
                reply.delivery_tag, reply.redelivered, frame.messages, frame.size_bytes
            )
        if not isinstance(reply, m.BasicGetEmpty):
            raise self._wrong_answer_to(request)
        return None

    async def receive(self) -> list[Deliveries]:
        """Wait for deliveries, and return all that have come. None are left after `cancel`."""
        await trio.lowlevel.checkpoint_if_cancelled()
        while not self._inbox:
            self.require_open()
            if not self._is_consuming:
                break
            await self._changed.park()
        return self._take_inbox()

    def _take_inbox(self) -> list[Deliveries]:
        runs, self._inbox = self._inbox, []
        self._connection.retain(-cost_of(runs))
        return runs

    async def cancel(self) -> None:
        """Some task must go on calling `receive`, because the reply waits behind the deliveries."""
        if (tag := self._consumer_tag) is not None:
            self._consumer_tag = None
            await self.call(m.BasicCancel(tag), m.BasicCancelOk)

    # Publishing

    async def select_confirms(self) -> None:
        await self.call(m.ConfirmSelect(), m.ConfirmSelectOk)
        self._confirms = PendingConfirms()

    def publish(self, messages: Sequence[Message], mandatory: bool = False) -> Confirmation:
        """Without confirms, the result is complete at once. A returned message ends the channel."""
        self.require_open()
        connection = self._connection
        connection.write(publish_frames(self.number, messages, mandatory, connection.frame_max))
        return self._confirms.expect(len(messages)) if self._confirms else Confirmation(0)

    # What the broker sends

    def handle(self, event: MethodFrame | AckFrames) -> None:
        """Raises RemoteError if the broker breaks the protocol."""
        if isinstance(event, AckFrames):
            for tag in event.tags:
                self._on_confirm(tag, False, True)
            return
        match method := event.method:
            case m.ChannelClose():
                self._connection.write(m.method_frame(self.number, m.ChannelCloseOk()))
                self._connection.forget_channel(self.number)
                self.end(self._connection.failure(method.reply_text, method.reply_code))
            case _ if self.error:
                pass  # It was on its way when the channel ended.
            case m.BasicDeliver() if isinstance(event, ContentFrames):
                if not self._is_closing:
                    self._on_deliveries(method, event)
            case m.BasicAck() | m.BasicNack():
                is_ack = isinstance(method, m.BasicAck)
                self._on_confirm(method.delivery_tag, method.multiple, is_ack)
            case m.BasicReturn():
                cause = f"it has no queue for the routing key '{method.routing_key}'"
                self.end(self._connection.failure(cause, method.reply_code))
            case m.BasicCancel():
                cause = "it has cancelled the consumer, as when the queue is deleted"
                self.end(self._connection.failure(cause))
            case m.ShovelOrigin():
                self._next_id = method.first_id
            case _ if self._is_reply_due:
                self._on_reply(event)
            case _:
                raise RemoteError(f"it has sent {method.NAME} unasked")

    def _on_reply(self, reply: MethodFrame) -> None:
        if isinstance(reply.method, m.BasicCancelOk):
            self._is_consuming = False
        elif isinstance(reply.method, m.ChannelCloseOk):
            self._connection.forget_channel(self.number)
        self._reply, self._is_reply_due = reply, False
        self._changed.unpark_all()

    def _on_confirm(self, tag: int, multiple: bool, is_ack: bool) -> None:
        if self._confirms is None:
            raise RemoteError("it has sent a confirm unasked")
        self._confirms.answer(tag, multiple, is_ack)

    def _on_deliveries(self, first: m.BasicDeliver, frames: ContentFrames) -> None:
        if not self._is_consuming or first.delivery_tag != self._next_tag:
            raise RemoteError(f"it has sent delivery {first.delivery_tag} unasked or out of order")
        run = Deliveries(
            first.delivery_tag, first.redelivered, frames.messages, frames.size_bytes, self._next_id
        )
        self._next_tag += len(run.messages)
        if self._next_id is not None:
            self._next_id += len(run.messages)
        self._inbox.append(run)
        self._connection.retain(cost_of([run]))
        self._changed.unpark_all()
