"""Queues' figures, under RabbitMQ's names."""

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


def _with_rates(traffic: MessageStatistics, names: dict[str, str]) -> Json:
    shown: Json = {}
    for name, figure in names.items():
        shown[name] = traffic.figures.get(figure, 0)
        shown[f"{name}_details"] = {"rate": traffic.rates.get(figure, 0.0)}
    return shown


def depths_json(traffic: MessageStatistics) -> Json:
    return _with_rates(traffic, {name: name for name in DEPTHS})


def message_stats_json(traffic: MessageStatistics) -> Json:
    return _with_rates(traffic, COUNTERS)


def queue_figures_json(traffic: MessageStatistics) -> Json:
    levels = {name: n for name, n in traffic.figures.items() if not name.startswith(COUNTER_PREFIX)}
    return {**levels, **depths_json(traffic), "message_stats": message_stats_json(traffic)}
