"""The simulated machines do what stories rely on."""

import pytest
import trio

from chaos.sim.story import story


@story()
@pytest.mark.parametrize("harm", ["crash", "cut_power", "wipe"])
async def test_a_confirmed_message_outlives_its_leader(cluster, harm):
    n1, _, _ = await cluster.start(3)
    await n1.declare("orders")
    await n1.publish("orders", b"paid")

    leader = await cluster.leader("orders")
    getattr(leader, harm)()
    await cluster.leader("orders", but=leader)
    leader.start()
    await cluster.ready()

    assert await leader.drain("orders") == [b"paid"]


@story()
async def test_a_paused_node_does_nothing_until_it_resumes(cluster):
    n1, _, _ = await cluster.start(3)
    await n1.declare("orders")
    leader = await cluster.leader("orders")
    replica = cluster.replicas("orders")[leader]

    leader.pause()
    successor = await cluster.leader("orders")
    await successor.publish("orders", b"paid")
    await trio.sleep(30)
    assert replica.core.leadership

    leader.resume()
    assert await leader.drain("orders") == [b"paid"]
    assert not replica.core.leadership
