"""The wall clock of one node runs 30 days ahead for a while, and is then put right."""

import time
from functools import partial

import requests
import trio
from prometheus_client.parser import text_string_to_metric_families
from trio.to_thread import run_sync

from chaos.clusters.base import Cluster, Node
from chaos.clusters.shims import ShiftedClock
from chaos.drills.drill import Drill, describe, planned_nodes
from chaos.drills.probe import publish

DAY_S = 86_400
DAY_MS = 1000 * DAY_S
AHEAD_S = 30 * DAY_S
TOLERANCE_S = 60
TIMER_WAIT_S = 3  # For timers to act on the wrong time, if they are going to.

EXPIRING, SOLE_COPY, UNUSED, STREAM, DELAYED = "expiring", "sole-copy", "unused", "aging", "delayed"
# A client cannot choose an exchange's leader. With three exchanges, each node leads one.
EXCHANGES = ("later-1", "later-2", "later-3")
BRIEF = "brief"  # Its messages expire almost at once, so it shows whether time still passes.


def _skewed(observer: Node) -> dict[str, float]:
    """The nodes that have the alarm, with their skew in seconds."""
    alarmed = [node for node in observer.api("GET", "nodes") if node.get("clock_skew_alarm")]
    return {node["name"]: node["clock_skew_ms"] / 1000 for node in alarmed}


def _is_reported(observer: Node, victim: Node) -> bool:
    skews = _skewed(observer)
    return list(skews) == [victim.name] and abs(skews[victim.name] - AHEAD_S) < TOLERANCE_S


def _has_skew_metric(victim: Node) -> bool:
    with requests.Session() as session:
        session.trust_env = False
        text = session.get(f"{victim.http_url}/metrics", timeout=10).text
    return any(
        sample.name == "leveret_clock_skew_seconds" and abs(sample.value - AHEAD_S) < TOLERANCE_S
        for family in text_string_to_metric_families(text)
        for sample in family.samples
    )


class _ExpiringData:
    """Creates data that expires after a day or a week, and checks that none expires early.

    One node leads all of its queues.
    """

    def __init__(self, drill: Drill, leader: Node, observer: Node) -> None:
        self._drill, self._leader, self._observer = drill, leader, observer
        self._rounds = 0

    async def declare(self) -> None:
        api = partial(self._drill.api, self._leader)
        kind = {"type": "x-delayed-message", "arguments": {"x-delayed-type": "fanout"}}
        for exchange in EXCHANGES:  # These come first, while leaders are still balanced.
            await api("PUT", f"exchanges/%2F/{exchange}", {"durable": True, **kind})
        declare = partial(self._drill.declare, self._leader)
        await declare(EXPIRING, "quorum", message_ttl=DAY_MS)
        await declare(SOLE_COPY, "classic", message_ttl=DAY_MS)
        await declare(UNUSED, "quorum", expires=DAY_MS)
        await declare(STREAM, "stream", max_age="7D", stream_max_segment_size_bytes=1)
        await declare(BRIEF, "quorum", message_ttl=200)
        await declare(DELAYED, "quorum")
        for exchange in EXCHANGES:
            await api("POST", f"bindings/%2F/e/{exchange}/q/{DELAYED}", {})

    async def add(self) -> None:
        """Add a message to each queue and exchange, which puts the leader's time into its log."""
        self._rounds += 1
        for queue in (EXPIRING, SOLE_COPY, UNUSED, STREAM, BRIEF):
            await publish(self._leader, queue, b"fresh")
        for exchange in EXCHANGES:
            await publish(self._leader, "", b"due", exchange=exchange, headers={"x-delay": DAY_MS})

    async def expect_intact(self, when: str) -> None:
        wanted = dict.fromkeys((EXPIRING, SOLE_COPY, UNUSED, STREAM), self._rounds) | {DELAYED: 0}

        def counts() -> dict[str, int] | None:
            listed = {queue["name"]: queue for queue in self._observer.api("GET", "queues")}
            if any(queue["state"] != "running" for queue in listed.values()):
                return None
            return {name: listed[name]["messages"] for name in wanted if name in listed}

        found = await self._drill.until("every queue to have a leader", counts)
        self._drill.expect(
            f"nothing expired or was released early {when}: {found}", found == wanted
        )


def wrong_clock(drill: Drill) -> None:
    """The clock jumps under a running leader. Later the node also starts with the wrong time."""
    nodes = planned_nodes(drill.stack, 3)
    victim, observer, _ = nodes
    clock = ShiftedClock(victim)
    drill.start(nodes)
    expiring_data = _ExpiringData(drill, victim, observer)

    async def live_with_wrong_clock(when: str) -> None:
        await expiring_data.add()
        await drill.eventually("only its skew is reported", partial(_is_reported, observer, victim))
        await trio.sleep(TIMER_WAIT_S)
        await expiring_data.add()
        await expiring_data.expect_intact(when)

    async def act() -> None:
        await expiring_data.declare()
        await drill.probe(victim)
        await expiring_data.add()

        clock.set_ahead(AHEAD_S)
        await live_with_wrong_clock("after the jump")
        await drill.eventually("its metrics show the skew", partial(_has_skew_metric, victim))
        await run_sync(victim.kill)
        victim.start()
        await run_sync(Cluster(nodes).wait_ready)
        await drill.api(observer, "POST", "rebalance/queues")
        await live_with_wrong_clock("after a start with the wrong time")

        clock.set_ahead(0)
        await drill.eventually("the alarm cleared", lambda: not _skewed(observer))
        await expiring_data.add()
        await expiring_data.expect_intact("once the clock was right")
        await drill.eventually(
            "a short TTL still ends", lambda: describe(observer, BRIEF).get("messages") == 0
        )
        segments = await drill.api(observer, "GET", f"stream/segments/%2F/{STREAM}")
        off_s = abs(segments[-1]["last_timestamp_ms"] / 1000 - time.time())
        drill.expect(f"the stream's time is off by {off_s:.0f} s", off_s < TOLERANCE_S)

    drill.under_load(nodes, act)
