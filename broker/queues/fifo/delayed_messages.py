"""Stores the messages of a delayed exchange in a replicated queue that has no name.

Its machine keeps them in a `DelayIndex`, and its leader forwards them like dead letters.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from broker.formats.address import split_address
from broker.formats.bcc import BCC, keys_in, pack_bcc, with_bcc
from broker.formats.properties import edit_headers, read_headers
from broker.model.message import Message, MessageMetadata
from broker.queues.base import MESSAGE_OVERHEAD_BYTES, PublishReceipt
from broker.queues.delays import delay_ms_of
from broker.queues.fifo.handle import FifoQueueHandle
from broker.queues.fifo.runs import pack_delays
from broker.queues.fifo.x_death import RepublishedMessage
from raft.client import REQUEST_BYTES

# Messages fall due in any order, and reading one decodes its whole entry. So entries stay small.
ENTRY_BYTES = 32 << 10


def due_message(message: Message) -> RepublishedMessage:
    """Prepare a due message.

    As in RabbitMQ's plugin, x-delay is negated so it does not wait again.
    """
    address, properties, body = message
    headers = read_headers(properties)
    blind_keys = keys_in(headers, BCC)
    keys = [split_address(address)[1], *keys_in(headers, "CC"), *blind_keys]
    properties = edit_headers(properties, {"x-delay": -delay_ms_of(properties)}, remove=[BCC])
    return RepublishedMessage((address, properties, body), keys, [], pack_bcc(blind_keys))


class DelayedMessages(FifoQueueHandle):
    """Sends this node's publishes to the group that stores a delayed exchange's messages."""

    batch_bytes = ENTRY_BYTES

    def publish(
        self,
        messages: list[Message],
        size_bytes: int,
        metadata: MessageMetadata,
        receipt: PublishReceipt,
    ) -> None:
        count, publish = len(messages), super().publish
        # No consumer reads from here, so the BCC header can stay in the properties.
        if metadata.bcc:
            messages = [(to, with_bcc(stored, metadata.bcc), body) for to, stored, body in messages]
            metadata = metadata._replace(bcc=b"")
        step = max(1, ENTRY_BYTES // (size_bytes // count + MESSAGE_OVERHEAD_BYTES))
        starts = range(0, count, step)
        whole = PublishReceipt(count, len(starts), lambda whole: receipt.resolve(whole.accepted))

        def on_done(start: int, part: PublishReceipt) -> None:
            whole.resolve(count if part.accepted == part.count else start + part.accepted)

        for start in starts:
            part = messages[start : start + step]
            part_receipt = PublishReceipt(len(part), 1, partial(on_done, start))
            publish(part, size_bytes * len(part) // count, metadata, part_receipt)

    def enqueue_operation(
        self, messages: list[Message], metadata: MessageMetadata
    ) -> tuple[Any, int]:
        enqueue, size_bytes = super().enqueue_operation(messages, metadata)
        # Overstating the size keeps requests, and so log entries, small.
        share_bytes = size_bytes * REQUEST_BYTES // ENTRY_BYTES
        return replace(enqueue, delays=pack_delays(_delays_ms(messages))), share_bytes


def _delays_ms(messages: Sequence[Message]) -> list[int]:
    known = dict.fromkeys([properties for _, properties, _ in messages])
    delays_ms = {properties: delay_ms_of(properties) for properties in known}
    return [delays_ms[properties] for _, properties, _ in messages]
