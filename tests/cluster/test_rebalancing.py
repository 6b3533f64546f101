"""Leaders spread out by themselves after a node has returned."""

from collections import Counter
from math import inf

import trio

from chaos.sim.clients import Publisher
from chaos.sim.story import story
from cluster.rebalancing import MOVES_PER_STEP, STEP_S

QUEUES = [f"q{number}" for number in range(21)]


def leaders(cluster):
    return Counter(map(cluster.leader_of, QUEUES))


async def restart_one(cluster, queues, **settings):
    n1, _, n3 = await cluster.start(3, **settings)
    for queue in queues:
        await n1.declare(queue)
    await trio.sleep(1)
    await n3.stop()
    await trio.sleep(2)
    n3.start()
    await cluster.ready()
    return n1, n3


@story()
async def test_a_returned_node_gets_its_share_a_few_at_a_time_and_no_publish_is_refused(cluster):
    n1, n3 = await restart_one(cluster, QUEUES, rebalance_after=8)
    await trio.sleep(5)
    n3.restart()  # The wait begins again.
    await trio.sleep(7)
    assert leaders(cluster)[n3] == 0

    async with n1.client() as client:
        publisher = await Publisher.on(client)
        while not leaders(cluster)[n3]:
            for queue in QUEUES:
                publisher.send(queue, b"m")
            await client.pause(0.2)
        await client.pause(STEP_S / 2)
        assert leaders(cluster)[n3] == MOVES_PER_STEP
        await publisher.confirmed()
    await trio.sleep(20)

    assert list(leaders(cluster).values()) == [7, 7, 7]
    assert len(cluster.timeline.find("rebalancing leaders")) == 1


@story()
async def test_the_setting_turns_it_off(cluster):
    _, n3 = await restart_one(cluster, QUEUES[:3], rebalance_after=inf)
    await trio.sleep(90)
    assert n3 not in map(cluster.leader_of, QUEUES[:3])
