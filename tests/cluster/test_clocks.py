"""A minority's wall clock is wrong."""

from datetime import UTC, datetime

import pytest
import trio

from chaos.sim.node import EPOCH_MS
from chaos.sim.story import story
from cluster.alarms import CLOCK_SKEW
from cluster.clock import TRUSTED_DOWNTIME_MS, majority_range
from tests.sim.support import read_stream

DAY_MS = 86_400_000


def error_ms(node):
    return node.parts.cluster.clock.now_ms() - EPOCH_MS - int(trio.current_time() * 1000)


async def blip(cluster, name, lasts_s):
    leader = await cluster.leader(name)
    leader.clock_offset_ms = 30 * DAY_MS
    await trio.sleep(lasts_s)
    await leader.publish(name, b"during")
    leader.clock_offset_ms = 0


both_lengths = pytest.mark.parametrize("lasts_s", [0, 30])


@both_lengths
@story()
async def test_a_stream_keeps_what_is_younger_than_its_max_age(cluster, lasts_s):
    n1, *_ = await cluster.start(3)
    await n1.declare("events", "stream", max_age="7D", stream_max_segment_size_bytes=500)
    for _ in range(10):
        await n1.publish("events", bytes(400))
    await blip(cluster, "events", lasts_s)
    assert len(await read_stream(n1, "events")) == 11


@both_lengths
@story()
async def test_a_queue_that_was_just_used_does_not_expire(cluster, lasts_s):
    n1, *_ = await cluster.start(3)
    await n1.declare("orders", expires=7 * DAY_MS, message_ttl=DAY_MS)
    await n1.publish("orders", b"paid")
    await blip(cluster, "orders", lasts_s)
    await trio.sleep(5)
    assert await n1.drain("orders") == [b"paid", b"during"]


@story()
async def test_an_idle_stream_still_drops_old_segments_afterwards(cluster):
    n1, *_ = await cluster.start(3)
    await n1.declare("events", "stream", max_age="60s", stream_max_segment_size_bytes=500)
    await blip(cluster, "events", 0)
    for _ in range(10):
        await n1.publish("events", bytes(400))
    await trio.sleep(180)
    assert cluster.replicas("events")[n1].machine.figures()["segments"] == 1


@story()
async def test_seeking_by_time_works_afterwards(cluster):
    n1, *_ = await cluster.start(3)
    await n1.declare("events", "stream")
    await blip(cluster, "events", 0)
    await n1.publish("events", b"old")
    await trio.sleep(60)
    since = datetime.fromtimestamp(n1.parts.cluster.clock.now_ms() // 1000 - 5, UTC)
    await n1.publish("events", b"new")
    assert await read_stream(n1, "events", since) == [b"new"]


@pytest.mark.parametrize("days", [30, -30])
@story()
async def test_a_wrong_clock_raises_an_alarm_and_is_ignored_even_with_a_node_down(cluster, days):
    n1, n2, n3 = await cluster.start(3)
    n3.crash()
    n1.clock_offset_ms = days * DAY_MS
    for _ in ("running", "restarted"):
        await trio.sleep(15)
        assert abs(error_ms(n1)) < 100 and abs(error_ms(n2)) < 100
        assert n1.parts.cluster.clock.skew_ms == pytest.approx(days * DAY_MS, abs=100)
        alarms = n2.parts.cluster.alarms
        assert (alarms.of("n1"), alarms.of("n2")) == ([CLOCK_SKEW], [])
        n1.restart()
    n1.clock_offset_ms = 0
    await trio.sleep(15)
    assert not alarms.of("n1")


@story()
async def test_a_node_that_starts_cut_off_believes_little_of_its_own_clock(cluster):
    n1, *_ = await cluster.start(3, partition_handling="autoheal")
    await n1.declare("orders", "classic", message_ttl=DAY_MS)
    await n1.publish("orders", b"paid")
    await trio.sleep(5)
    cluster.isolate(n1)
    n1.clock_offset_ms = 30 * DAY_MS
    n1.restart()
    await trio.sleep(30)
    assert 0 < error_ms(n1) <= TRUSTED_DOWNTIME_MS
    assert await n1.drain("orders") == [b"paid"]
    cluster.heal()
    await trio.sleep(5)
    assert abs(error_ms(n1)) < 100


@story()
async def test_two_nodes_that_are_wrong_in_turn_make_no_majority(cluster):
    n1, n2, n3 = await cluster.start(3)
    n1.clock_offset_ms = 30 * DAY_MS
    await trio.sleep(15)
    n1.clock_offset_ms, n2.clock_offset_ms = 0, 30 * DAY_MS
    for _ in range(100):
        await trio.sleep(0.05)
        assert all(abs(error_ms(node)) < 100 for node in (n1, n2, n3))


@pytest.mark.parametrize(("count", "moved"), [(1, 1), (3, 2), (3, 3)])
@story()
async def test_time_follows_the_majority(cluster, count, moved):
    nodes = await cluster.start(count)
    await nodes[0].declare("orders", message_ttl=DAY_MS)
    await nodes[0].publish("orders", b"old")
    for node in nodes[-moved:]:
        node.clock_offset_ms = 2 * DAY_MS
    await trio.sleep(5)
    assert all(abs(error_ms(node) - 2 * DAY_MS) < 100 for node in nodes)
    assert await nodes[0].drain("orders") == []


@pytest.mark.parametrize(
    ("clocks", "node_count", "expected"),
    [
        ([5], 1, (5, 5)),
        ([5], 3, None),
        ([5, 90], 3, (5, 90)),
        ([5, 90, 6], 3, (6, 6)),
        ([5, 90, 6, 7], 4, (6, 7)),
        ([5, 90, 90, 6], 5, (6, 90)),
    ],
)
def test_the_range_that_a_majority_vouches_for(clocks, node_count, expected):
    assert majority_range(clocks, node_count) == expected
