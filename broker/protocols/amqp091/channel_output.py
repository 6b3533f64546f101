"""Encodes what the broker sends on one channel."""

from collections.abc import Callable

from broker.model.message import Message
from broker.protocols.amqp091 import methods as m
from broker.protocols.amqp091.errors import AmqpError, ReplyCode
from broker.protocols.amqp091.frames import deliver_frames, get_ok_frames, return_frames
from broker.queues.base import FetchedMessage
from broker.transport.client_info import ClientInfo
from broker.transport.output import SocketOutput
from raft.scheduler import Job


class ChannelOutput:
    """Encodes the methods, deliveries and returns that a channel sends, and writes them out."""

    def __init__(
        self,
        channel: int,
        client: ClientInfo,
        output: SocketOutput,
        close_channel: Callable[[AmqpError], None],
    ) -> None:
        self._channel, self._client, self._output = channel, client, output
        self._frame_max, self._close_channel = client.frame_max, close_channel

    @property
    def unsent_bytes(self) -> int:
        return self._output.unsent_bytes

    @property
    def room_bytes(self) -> int:
        return self._output.room_bytes

    def has_room_for(self, size_bytes: int, on_room: Job) -> bool:
        return self._output.has_room_for(size_bytes, on_room)

    def is_congested(self, on_drained: Job) -> bool:
        return self._output.is_congested(on_drained)

    def send(self, method: m.Method) -> None:
        self._output.write(m.method_frame(self._channel, method))

    def deliver(
        self, tag: str, first_number: int, redelivered: bool, messages: list[Message]
    ) -> None:
        self._output.write(
            deliver_frames(self._channel, tag, first_number, redelivered, messages, self._frame_max)
        )

    def send_fetched(self, number: int, fetched: FetchedMessage) -> None:
        _, _, redelivered, message, remaining = fetched
        self._output.write(
            get_ok_frames(self._channel, number, redelivered, message, remaining, self._frame_max)
        )

    def return_unroutable(self, messages: list[Message]) -> None:
        for message in messages:
            frames = return_frames(self._channel, ReplyCode.NO_ROUTE, message, self._frame_max)
            self._output.write(frames)

    def on_cancelled(self, tag: str) -> None:
        if self._client.supports("consumer_cancel_notify"):
            self.send(m.BasicCancel(tag, no_wait=True))

    def on_timed_out(self, timeout_s: float) -> None:
        # Such a client cannot be told of a cancel, and would wait for ever.
        if not self._client.supports("consumer_cancel_notify"):
            detail = (
                f"delivery acknowledgement on channel {self._channel} timed out. "
                f"Timeout value used: {round(timeout_s * 1000)} ms"
            )
            self._close_channel(AmqpError(ReplyCode.PRECONDITION_FAILED, detail))
