"""Adds the history's samples to an answer, as RabbitMQ's `*_age` and `*_incr` parameters ask."""

import re
from collections.abc import Mapping

from broker.history.sampler import QUEUE_LEVELS
from broker.history.series import STEPS_BY_AGE_S, SeriesTable
from broker.history.tables import HistoryTables
from broker.http import activity
from broker.http.calls import ApiRequest, Json, bad_request
from broker.http.node_status import NODE_LEVELS
from broker.http.statistics import COUNTERS, NO_RATE
from broker.pacing import paced
from raft.replica import WallClock

MOST_STEPS = 500  # As in RabbitMQ.
RETENTION = {"global": [*STEPS_BY_AGE_S], "basic": [*STEPS_BY_AGE_S], "detailed": []}

_DEPTHS = {name: name for name in QUEUE_LEVELS}


class SampleReader:
    """Gives each request the samples that its query asks for."""

    def __init__(self, tables: HistoryTables, clock: WallClock) -> None:
        self._tables, self._clock = tables, clock

    def wanted_by(self, call: ApiRequest) -> "Samples":
        return Samples(self._tables, call, self._clock() // 1000)


class Samples:
    """Adds samples to the `_details` of the figures in one answer."""

    def __init__(self, tables: HistoryTables, call: ApiRequest, now_s: int) -> None:
        """Raises ApiError for a range that RabbitMQ refuses too."""
        self._tables = tables
        self._lengths, self._rates, self._node_stats = (
            _times(call, prefix, now_s) for prefix in ("lengths", "msg_rates", "node_stats")
        )

    def add_to_queue(self, queue: Json, group: int) -> Json:
        """As in RabbitMQ, a queue's newest length is the present one, at the next step's time."""
        tables, lengths = self._tables, self._lengths
        for name in QUEUE_LEVELS if lengths else ():
            times = range(lengths.start - lengths.step, lengths.stop - lengths.step, lengths.step)
            samples = tables.read_queue(group, name, times)
            _attach(queue, name, samples | {times[0]: queue[name]} if name in queue else samples)
        for name, figure in COUNTERS.items() if self._rates else ():
            samples = tables.read_queue(group, figure, self._rates)
            _attach(queue.setdefault("message_stats", {}), name, samples)
        return queue

    async def add_to_vhost(self, vhost: Json) -> None:
        await self.add_to_totals(vhost, vhost["message_stats"], [vhost["name"]])

    async def add_to_totals(self, depths: Json, message_stats: Json, vhosts: list[str]) -> None:
        table = self._tables.vhosts
        await self._add_sums(depths, _DEPTHS, self._lengths, table, vhosts)
        await self._add_sums(message_stats, COUNTERS, self._rates, table, vhosts)

    async def add_to_activity(self, message_stats: Json, churn: Json) -> None:
        """Add what the nodes count, summed over all of them."""
        table = self._tables.nodes
        for target, names, times in (
            (message_stats, activity.MESSAGE_STATS, self._rates),
            (churn, activity.CHURN, self._node_stats),
        ):
            await self._add_sums(target, {name: name for name in names}, times, table, list(table))

    def add_to_node(self, node: Json) -> Json:
        for name in (*NODE_LEVELS, *activity.CHURN) if self._node_stats else ():
            _attach(node, name, self._tables.nodes.read(node["name"], name, self._node_stats))
        return node

    async def _add_sums(
        self,
        target: Json,
        figures: Mapping[str, str],
        times: range,
        table: SeriesTable[str],
        keys: list[str],
    ) -> None:
        for name, figure in figures.items() if times else ():
            sums = self._tables.zeros(times)
            async for key in paced(keys):
                for at, value in table.read(key, figure, list(sums)).items():
                    sums[at] += value
            _attach(target, name, sums)


def _times(call: ApiRequest, prefix: str, now_s: int) -> range:
    """The times that one pair of parameters asks for, the newest first."""
    texts = [call.request.query_params.get(f"{prefix}_{part}") for part in ("age", "incr")]
    numbers = [int(text) for text in texts if text and re.fullmatch("[-+]?[0-9]{1,12}", text)]
    if len(numbers) < len(texts):
        if any(texts):
            call.note_ignored(f"{prefix}_age and {prefix}_incr must both be whole numbers")
        return range(0)
    age_s, step_s = numbers
    if age_s <= 0 or step_s <= 0 or age_s // step_s > MOST_STEPS:
        raise bad_request(
            f"Invalid range parameters: age {age_s}, incr {step_s}; "
            f"{prefix}_age and {prefix}_incr must be positive, and give at most {MOST_STEPS} steps"
        )
    last_s = now_s - now_s % step_s
    return range(last_s, last_s - age_s - 1, -step_s)


def _attach(target: Json, name: str, values: Mapping[int, int]) -> None:
    """`values` are by time in seconds."""
    times = sorted(values, reverse=True)
    details = {**target.get(f"{name}_details", NO_RATE)}
    details["samples"] = [{"sample": values[at], "timestamp": at * 1000} for at in times]
    if len(times) > 1:
        details["avg_rate"] = (values[times[0]] - values[times[-1]]) / (times[0] - times[-1])
        details["avg"] = sum(values.values()) / len(times)
    target[f"{name}_details"] = details
