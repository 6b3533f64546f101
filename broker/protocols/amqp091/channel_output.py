"""Encodes what the broker sends on one channel."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from broker.model.message import Message
from broker.protocols.amqp091 import methods as m
from broker.protocols.amqp091.errors import AmqpError, ReplyCode
from broker.protocols.amqp091.frames import Parts, deliver_parts, get_ok_parts, return_parts
from broker.queues.base import FetchedMessage
from broker.transport.client_info import ClientInfo
from broker.transport.output import SocketOutput

UNCOPIED_BYTES = 2 << 20  # A larger body is sent in slices, without being copied into its frames.


class ChannelOutput:
    """Encodes the methods, deliveries and returns that a channel sends, and writes them out."""

    def __init__(
        self,
        channel: int,
        client: ClientInfo,
        output: SocketOutput,
        close_channel: Callable[[AmqpError], None],
    ) -> None:
        self._channel, self._client, self.output = channel, client, output
        self._frame_max, self._close_channel = client.frame_max, close_channel
        self._postponed_cancels: list[str] | None = None
        # Gives the method, if any, that precedes the deliveries from this number on.
        self.preface: Callable[[int], m.Method | None] | None = None

    def send(self, method: m.Method) -> None:
        self.output.write(m.method_frame(self._channel, method))

    def deliver(
        self, tag: str, first_number: int, redelivered: bool, messages: list[Message]
    ) -> None:
        if self.preface and (method := self.preface(first_number)):
            self.send(method)
        channel, frame_max = self._channel, self._frame_max
        parts = deliver_parts(channel, tag, first_number, redelivered, messages, frame_max)
        self._write(parts, messages[-1])

    def send_fetched(self, number: int, fetched: FetchedMessage) -> None:
        _, _, redelivered, message, remaining = fetched
        channel, frame_max = self._channel, self._frame_max
        self._write(
            get_ok_parts(channel, number, redelivered, message, remaining, frame_max), message
        )

    def return_unroutable(self, messages: list[Message]) -> None:
        for message in messages:
            parts = return_parts(self._channel, ReplyCode.NO_ROUTE, message, self._frame_max)
            self._write(parts, message)

    def _write(self, parts: Parts, last: Message) -> None:
        """Write the frames, without copying a large body.

        A large message always ends its batch, so only the last message's size is checked.
        """
        if len(last[2]) > UNCOPIED_BYTES:
            self.output.write_uncopied(parts)
        else:
            self.output.write(b"".join(parts))

    @contextmanager
    def postponing_cancels(self) -> Iterator[None]:
        """Tell the client of cancelled consumers only when the block ends."""
        tags: list[str] = []
        self._postponed_cancels = tags
        try:
            yield
        finally:
            self._postponed_cancels = None
            for tag in tags:
                self.on_cancelled(tag)

    def on_cancelled(self, tag: str) -> None:
        if self._postponed_cancels is not None:
            self._postponed_cancels.append(tag)
        elif self._client.supports("consumer_cancel_notify"):
            self.send(m.BasicCancel(tag, no_wait=True))

    def on_timed_out(self, timeout_s: float) -> None:
        # Such a client cannot be told of a cancel, and would wait for ever.
        if not self._client.supports("consumer_cancel_notify"):
            detail = (
                f"delivery acknowledgement on channel {self._channel} timed out. "
                f"Timeout value used: {round(timeout_s * 1000)} ms"
            )
            self._close_channel(AmqpError(ReplyCode.PRECONDITION_FAILED, detail))
