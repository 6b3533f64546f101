"""Queues' figures, under RabbitMQ's names."""

from collections.abc import Mapping
from functools import cache

from broker.catalog.records import QueueRecord
from broker.core.statistics import COUNTER_PREFIX, MessageStatistics
from broker.http.calls import Json

DEPTHS = ("messages", "messages_ready", "messages_unacknowledged")
COUNTERS = {
    "publish": "total_published",
    "deliver_get": "total_delivered",
    "deliver": "total_delivered",
    "redeliver": "total_redelivered",
    "ack": "total_acknowledged",
}
NO_RATE = {"rate": 0.0}
NONE_PERSISTENT = {"messages_persistent": 0, "message_bytes_persistent": 0}

# Each item names a field, its `_details` field, and the figure that they show.
Names = list[tuple[str, str, str]]
_DEPTH_NAMES: Names = [(name, f"{name}_details", name) for name in DEPTHS]
_COUNTER_NAMES: Names = [(name, f"{name}_details", figure) for name, figure in COUNTERS.items()]


def _shown(traffic: MessageStatistics, names: Names) -> Json:
    figures, rates = traffic.figures, traffic.rates
    shown: Json = {}
    for name, details, figure in names:
        shown[name] = figures.get(figure, 0)
        shown[details] = {"rate": rates[figure]} if figure in rates else NO_RATE
    return shown


def with_rates(figures: Json, rates: Mapping[str, float]) -> Json:
    details = {f"{name}_details": {"rate": rates.get(name, 0.0)} for name in figures}
    return figures | details


def depths_json(traffic: MessageStatistics) -> Json:
    return _shown(traffic, _DEPTH_NAMES)


def message_stats_json(traffic: MessageStatistics) -> Json:
    return _shown(traffic, _COUNTER_NAMES)


@cache
def _levels(names: tuple[str, ...]) -> list[str]:
    """The names that are not counters. Each queue type has fixed names, so this is cached."""
    return [name for name in names if not name.startswith(COUNTER_PREFIX)]


def queue_figures_json(traffic: MessageStatistics) -> Json:
    levels = {name: traffic.figures[name] for name in _levels(tuple(traffic.figures))}
    return {**levels, **depths_json(traffic), "message_stats": message_stats_json(traffic)}


def shown_figures(record: QueueRecord, figures: dict[str, int]) -> dict[str, int]:
    """No message is persistent in a queue that ends with its node."""
    return figures if record.survives_restart else figures | NONE_PERSISTENT


def consumer_capacity(record: QueueRecord, figures: dict[str, int]) -> float:
    """Whatever is ready waits only because no consumer has room for it."""
    is_keeping_up = record.type == "stream" or not figures["messages_ready"]
    return 1.0 if figures["consumers"] and is_keeping_up else 0.0
