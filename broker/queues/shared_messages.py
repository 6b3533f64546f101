"""Lets many queues share one encoded copy of the same messages."""

from typing import cast

from broker.formats.convert import pack_amqp091
from broker.model.message import Message
from raft.shared_payloads import SharedPayload

# A shared payload needs a request of its own for each queue, which costs more than a small copy.
MIN_SHARED_BYTES = 4 << 10
MIN_SAVED_BYTES = 128 << 10


def is_worth_sharing(size_bytes: int, queues: int) -> bool:
    return size_bytes >= MIN_SHARED_BYTES and size_bytes * (queues - 1) >= MIN_SAVED_BYTES


class SharedMessages(list[Message]):
    """Messages that are encoded once, and sent to each node once, however many queues get them.

    Retain `payload` until the last queue has been given them, or it may be sent again.
    """

    def __init__(self, messages: list[Message]) -> None:
        super().__init__(messages)
        self.payload = SharedPayload(cast(bytes, pack_amqp091(messages).obj))


def payload_of(messages: list[Message]) -> memoryview:
    """The payload to put in an operation for these messages.

    For shared messages it is a placeholder, so the caller may only take its length.
    """
    if isinstance(messages, SharedMessages):
        return cast(memoryview, messages.payload)  # The group's client puts the bytes in.
    return pack_amqp091(messages)
