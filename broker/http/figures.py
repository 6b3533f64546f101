"""Queues' figures, under RabbitMQ's names."""

from broker.http.calls import Json
from broker.status import COUNTER_PREFIX, Traffic

DEPTHS = ("messages", "messages_ready", "messages_unacknowledged")
COUNTERS = {
    "publish": "total_published",
    "deliver_get": "total_delivered",
    "deliver": "total_delivered",
    "redeliver": "total_redelivered",
    "ack": "total_acknowledged",
}


def _with_rates(traffic: Traffic, names: dict[str, str]) -> Json:
    shown: Json = {}
    for name, figure in names.items():
        shown[name] = traffic.figures.get(figure, 0)
        shown[f"{name}_details"] = {"rate": traffic.rates.get(figure, 0.0)}
    return shown


def depths_json(traffic: Traffic) -> Json:
    return _with_rates(traffic, {name: name for name in DEPTHS})


def message_stats_json(traffic: Traffic) -> Json:
    return _with_rates(traffic, COUNTERS)


def queue_figures_json(traffic: Traffic) -> Json:
    levels = {name: n for name, n in traffic.figures.items() if not name.startswith(COUNTER_PREFIX)}
    return {**levels, **depths_json(traffic), "message_stats": message_stats_json(traffic)}
