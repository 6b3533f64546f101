"""Where the messages of a delayed exchange wait: a replicated queue that has no name of its own.

Its machine keeps them in a timetable, and its leader forwards them like dead letters.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any

from msgspec.structs import replace

from broker.amqp.bcc import BCC, keys_in, pack_bcc, with_bcc
from broker.amqp.errors import AmqpError
from broker.amqp.message import Message, split_address
from broker.amqp.properties import Traits, edit_headers, read_headers
from broker.catalog.catalog import Catalog
from broker.catalog.records import ExchangeRecord, QueueRecord
from broker.queues.arguments import MAX_MILLISECONDS
from broker.queues.base import MESSAGE_OVERHEAD_BYTES, Receipt
from broker.queues.deaths import DeadLetter
from broker.queues.handle import FifoQueue
from broker.queues.runs import pack_delays
from broker.routing import DELAYED_TYPE
from raft.client import REQUEST_BYTES

# Messages fall due in any order, and reading one decodes its whole entry. So entries stay small.
ENTRY_BYTES = 32 << 10


def room_record(exchange: ExchangeRecord) -> QueueRecord:
    return QueueRecord(exchange.vhost, exchange.name, DELAYED_TYPE, group=exchange.group)


def record_of(catalog: Catalog, group: int) -> QueueRecord | None:
    """Of a queue, or of a waiting room."""
    exchange = catalog.delayed_exchanges.get(group)
    return room_record(exchange) if exchange else catalog.queues.get(group)


def delay_ms_of(properties: bytes) -> int:
    """0 unless x-delay is a positive number, which some clients send as text."""
    try:
        delay_ms = int(read_headers(properties).get("x-delay", 0))
    except (AmqpError, TypeError, ValueError, OverflowError):
        return 0
    return max(0, min(delay_ms, MAX_MILLISECONDS))


def due_letter(message: Message) -> DeadLetter:
    """Its x-delay turns negative, as with RabbitMQ's plugin, so that it does not wait again."""
    address, properties, body = message
    headers = read_headers(properties)
    blind_keys = keys_in(headers, BCC)
    keys = [split_address(address)[1], *keys_in(headers, "CC"), *blind_keys]
    properties = edit_headers(properties, {"x-delay": -delay_ms_of(properties)}, remove=[BCC])
    return DeadLetter((address, properties, body), keys, [], pack_bcc(blind_keys))


class WaitingRoom(FifoQueue):
    """One node's use of the group in which a delayed exchange stores its messages."""

    gathering_bytes = ENTRY_BYTES

    def publish(
        self, messages: list[Message], size_bytes: int, traits: Traits, receipt: Receipt
    ) -> None:
        count, publish = len(messages), super().publish
        if traits.bcc:  # No consumer reads from here, so the header is stored in its place.
            messages = [(to, with_bcc(stored, traits.bcc), body) for to, stored, body in messages]
            traits = traits._replace(bcc=b"")
        step = max(1, ENTRY_BYTES // (size_bytes // count + MESSAGE_OVERHEAD_BYTES))
        starts = range(0, count, step)
        whole = Receipt(count, len(starts), lambda whole: receipt.resolve(whole.accepted))

        def on_done(start: int, part: Receipt) -> None:
            whole.resolve(count if part.accepted == part.count else start + part.accepted)

        for start in starts:
            part = messages[start : start + step]
            part_receipt = Receipt(len(part), 1, partial(on_done, start))
            publish(part, size_bytes * len(part) // count, traits, part_receipt)

    def enqueue_operation(self, messages: list[Message], traits: Traits) -> tuple[Any, int]:
        enqueue, size_bytes = super().enqueue_operation(messages, traits)
        share_bytes = size_bytes * REQUEST_BYTES // ENTRY_BYTES  # So few share a request.
        return replace(enqueue, delays=pack_delays(_delays_ms(messages))), share_bytes


def _delays_ms(messages: Sequence[Message]) -> list[int]:
    known = dict.fromkeys([properties for _, properties, _ in messages])
    delays_ms = {properties: delay_ms_of(properties) for properties in known}
    return [delays_ms[properties] for _, properties, _ in messages]
