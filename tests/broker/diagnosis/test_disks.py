"""Disks that are slow, or fill up."""

import trio

from broker.diagnosis.disks import steady_fall
from chaos.sim.story import story
from tests.broker.diagnosis.support import findings, the_finding
from tests.broker.http.support import start

GIB = 1 << 30


@story()
async def test_a_slow_disk_is_named_until_it_recovers(cluster):
    (api, *_), (n1, n2, _) = await start(cluster, 3), cluster.nodes
    await n1.declare("events", "stream")
    usual_s, n2.disk.sync_latency_s = n2.disk.sync_latency_s, 0.3
    for _ in range(10):
        await n1.publish("events", b"event")
        await trio.sleep(2)
    finding = await the_finding(api, "disk_slow")
    assert finding["node"] == "n2" and "ms on average" in finding["what"]
    n2.disk.sync_latency_s = usual_s
    await trio.sleep(35)
    assert await findings(api) == []


@story()
async def test_a_disk_that_will_be_full_within_hours(cluster):
    [api], [node] = await start(cluster), cluster.nodes

    async def lose(bytes_an_hour):
        for _ in range(62):
            node.disk.capacity_bytes -= bytes_an_hour // 720
            await trio.sleep(5)

    node.disk.capacity_bytes = 100 * GIB
    await lose(10 * GIB)
    assert await findings(api) == []
    await lose(30 * GIB)
    finding = await the_finding(api, "disk_filling")
    assert "node 'n1' will be full in about 3 hours" in finding["what"]
    assert "lost 30.0 GiB an hour" in finding["why"]


def test_neither_swings_nor_a_single_drop_are_a_trend():
    swings = [1000 - step % 7 * 50 for step in range(60)]
    assert steady_fall(swings) == 0
    assert steady_fall([1000] * 30 + [10] * 30) == 0
    assert 1 < steady_fall([value - 2 * step for step, value in enumerate(swings)]) <= 2
