"""Sends a connection's MESSAGE frames, and reads their ids back from ACK and NACK."""

from collections.abc import Callable
from typing import NamedTuple

from broker.model.errors import BrokerError, InvalidRequestError
from broker.model.message import Message
from broker.protocols.stomp.destinations import format_destination
from broker.protocols.stomp.frames import FRAME_END, encode_headers, invalid_header, whole_number
from broker.protocols.stomp.properties import headers_of
from broker.protocols.stomp.replies import Replies

AUTO, CUMULATIVE, INDIVIDUAL = ACK_MODES = "auto", "client", "client-individual"
UNCOPIED_BYTES = 1 << 20  # A larger body is not copied into its frame.


class Subscription(NamedTuple):
    """What a client's SUBSCRIBE has set up."""

    id: str | None  # Version 1.0 needs none.
    ack_mode: str
    own_queue: str | None = None  # The queue that was declared for a topic or an exchange.


class MessageSender:
    """Encodes the deliveries of a connection's subscriptions, and writes them out."""

    def __init__(
        self,
        replies: Replies,
        session_id: str,
        topic_exchange: str,
        close_with: Callable[[BrokerError], None],
    ) -> None:
        self.output = replies.output
        self.subscriptions: dict[str, Subscription] = {}  # By consumer tag.
        self._replies, self._session_id = replies, session_id
        self._topic_exchange, self._close_with = topic_exchange, close_with

    def deliver(
        self, tag: str, first_number: int, redelivered: bool, messages: list[Message]
    ) -> None:
        subscription, version = self.subscriptions[tag], self._replies.version
        common = {} if subscription.id is None else {"subscription": subscription.id}
        common["redelivered"] = str(redelivered).lower()
        # The id holds the mode, because a message can be acknowledged after its subscription ends.
        prefix = f"{self._session_id}@@{subscription.ack_mode}@@".encode()
        has_ack = version == "1.2" and subscription.ack_mode != AUTO
        head, described = b"", None
        for number, (address, properties, body) in enumerate(messages, first_number):
            if described != (address, properties):
                described = address, properties
                destination = format_destination(address, self._topic_exchange)
                headers = {"destination": destination, **common, **headers_of(properties)}
                head = b"MESSAGE\n" + encode_headers(headers, version)
            message_id = b"%s%d" % (prefix, number)
            ack = b"ack:%s\n" % message_id if has_ack else b""
            rest = b"message-id:%s\n%scontent-length:%d\n\n" % (message_id, ack, len(body))
            if len(body) > UNCOPIED_BYTES:
                self.output.write_uncopied([head + rest, body, FRAME_END])
            else:
                self.output.write(b"".join((head, rest, body, FRAME_END)))

    def read_id(self, header: str, message_id: str) -> tuple[int, bool]:
        """The delivery's number, and whether to settle those of its subscription before it too."""
        match message_id.split("@@"):
            case [self._session_id, mode, text] if (number := whole_number(text)) is not None:
                return number, mode == CUMULATIVE
        raise invalid_header(header, "that of a MESSAGE on this connection")

    def on_cancelled(self, tag: str) -> None:
        subscription = self.subscriptions.pop(tag)
        detail = "its queue is gone, or it kept a message for too long; no more will be delivered"
        headers = {"subscription": subscription.id or tag[2:]}
        self._replies.error("Server cancelled subscription", detail, headers)

    def on_timed_out(self, timeout_s: float) -> None:
        detail = f"a message was not acknowledged within {round(timeout_s * 1000)} ms"
        self._close_with(InvalidRequestError(detail))
