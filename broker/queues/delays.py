"""How a delayed exchange's messages are recognised, and the queue in which they wait."""

from broker.catalog.catalog import Catalog
from broker.catalog.records import ExchangeRecord, QueueRecord
from broker.formats.convert import as_plain
from broker.formats.properties import read_headers
from broker.model.errors import BrokerError
from broker.model.option_values import MAX_MILLISECONDS
from broker.routing import DELAYED_TYPE


def delay_queue_record(exchange: ExchangeRecord) -> QueueRecord:
    return QueueRecord(exchange.vhost, exchange.name, DELAYED_TYPE, group=exchange.group)


def record_of(catalog: Catalog, group: int) -> QueueRecord | None:
    """Of a queue, or of the queue that holds a delayed exchange's messages."""
    exchange = catalog.delayed_exchanges.get(group)
    return delay_queue_record(exchange) if exchange else catalog.queues.get(group)


def delay_ms_of(properties: bytes) -> int:
    """0 unless x-delay is a positive number, which some clients send as text."""
    try:
        delay_ms = int(read_headers(as_plain(properties)).get("x-delay", 0))
    except (BrokerError, TypeError, ValueError, OverflowError):
        return 0
    return max(0, min(delay_ms, MAX_MILLISECONDS))
