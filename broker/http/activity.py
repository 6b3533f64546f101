"""What a node's clients have done, under the API's names, and how fast that changes."""

from collections.abc import Mapping
from typing import NamedTuple

import trio

from broker.core.counters import ClientCounters

SHORTEST_INTERVAL_S = 2.0

CHURN = {
    "connection_created": "connections_opened",
    "connection_closed": "connections_closed",
    "channel_created": "channels_opened",
    "channel_closed": "channels_closed",
    "queue_declared": "queues_declared",
    "queue_created": "queues_created",
    "queue_deleted": "queues_deleted",
}
_PUBLISHES = {
    "confirm": "confirmed",
    "drop_unroutable": "unroutable_dropped",
    "return_unroutable": "unroutable_returned",
}
_DELIVERIES = {
    "deliver_no_ack": "consume_auto_ack",
    "get": "get_manual_ack",
    "get_no_ack": "get_auto_ack",
    "get_empty": "get_empty",
}
MESSAGE_STATS = (*_PUBLISHES, *_DELIVERIES)  # Those that queues do not count.


def activity_of(counters: ClientCounters) -> dict[str, int]:
    deliveries = [each for by_type in counters.deliveries.values() for each in by_type.values()]
    sources: list[tuple[dict[str, str], list[object]]] = [
        (CHURN, [counters.churn]),
        (_PUBLISHES, [*counters.publishes.values()]),
        (_DELIVERIES, [*deliveries]),
    ]
    return {
        name: sum(getattr(each, attribute) for each in counts)
        for names, counts in sources
        for name, attribute in names.items()
    }


class _Reading(NamedTuple):
    """Some figures, and when they were read."""

    time: float
    figures: Mapping[str, int]


class RateMeter:
    """Gives the rates since an earlier request, so that no timer has to sample the figures."""

    def __init__(self) -> None:
        self._older: _Reading | None = None
        self._newer: _Reading | None = None

    def rates(self, figures: Mapping[str, int]) -> dict[str, float]:
        now = trio.current_time()
        if self._newer is None or now - self._newer.time >= SHORTEST_INTERVAL_S:
            self._older, self._newer = self._newer, _Reading(now, figures)
        if (older := self._older) is None:
            return {}
        return {
            name: round((figure - older.figures[name]) / (now - older.time), 2)
            for name, figure in figures.items()
        }
