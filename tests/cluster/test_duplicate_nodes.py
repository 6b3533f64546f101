"""Two machines claim one name: one that was replaced boots again, or a copy runs."""

from copy import deepcopy

import pytest
import trio

from chaos.sim.clients import Publisher
from chaos.sim.cluster import CLUSTER_PORT
from chaos.sim.story import story
from cluster.network import Address
from tests.sim.support import healed, record_of


async def replace_n1(cluster, **settings):
    old, n2, _ = await cluster.start(3, **settings)
    await n2.declare("jobs")
    old.cut_power()
    await trio.sleep(10)
    new = cluster.add(name="n1", join=Address(n2.ip, CLUSTER_PORT), **settings)
    new.start()
    await cluster.ready(new)
    await trio.sleep(20)
    return old, new, n2


@pytest.mark.parametrize("replaced_in_version", [1, 2])
@pytest.mark.parametrize("successor", ["running", "down"])
@story(errors=["has been replaced"])
async def test_a_replaced_machine_stays_refused(cluster, successor, replaced_in_version):
    old, new, n2 = await replace_n1(cluster, hold_upgrade=replaced_in_version == 1)
    await n2.parts.cluster.admin.finalize_upgrade()
    await new.declare("orders", "classic")
    await new.publish("orders", b"paid")
    if successor == "down":
        new.crash()
    for attempt in (1, 2):
        old.start()
        await trio.sleep(10)
        assert len(old.exits) == attempt
        assert "n1 has been replaced" in str(old.exits[-1])
    new.start()
    await trio.sleep(30)
    assert not new.exits
    assert not record_of(cluster, "orders").lost
    assert await n2.drain("orders") == [b"paid"]


@story(errors=["has been replaced"])
async def test_the_new_node_works_while_the_old_one_keeps_dialling(cluster):
    old, new, _ = await replace_n1(cluster)
    await new.publish("jobs", b"1")
    link_losses = len(cluster.timeline.find("the peer made a new link"))
    old.start()
    async with new.client() as client:
        await client.call(client.channel.queue_declare, "another", durable=True)
        publisher = await Publisher.on(client)
        for _ in range(20):
            publisher.send("jobs", b"2")
            await publisher.confirmed()
            await client.pause(0.5)
    assert new.is_running, new.exits
    assert len(cluster.timeline.find("the peer made a new link")) == link_losses


@pytest.mark.parametrize("name", ["n1", "n3"])  # One dials its peers, and one is dialled.
@pytest.mark.parametrize("starts", ["connected", "cut off"])
@story(errors=["is a copy", "older copy", "already named"])
async def test_a_copy_of_a_data_directory_never_displaces_its_original(cluster, name, starts):
    _, n2, _ = await cluster.start(3)
    original = cluster[name]
    await original.declare("orders", "classic")
    await trio.sleep(3)
    copy = cluster.add(name=name)
    copy.disk._root = deepcopy(original.disk._root)
    await original.publish("orders", b"paid")
    if starts == "cut off":
        cluster.isolate(copy)
        copy.start()
        await trio.sleep(20)
        cluster.heal()
        await cluster.until(lambda: copy.exits)
    copy.start()
    await cluster.until(lambda: not copy.is_running)
    assert f"is a copy of the data directory of {name}" in str(copy.exits[-1])

    original.crash()
    copy.start()
    await trio.sleep(30)
    assert not copy.is_running
    original.start()
    await cluster.ready(original)
    assert not original.exits
    assert await n2.drain("orders") == [b"paid"]


@story()
async def test_a_node_may_move_to_another_machine(cluster):
    n1, n2, n3 = await cluster.start(3)
    await n3.declare("orders", "classic")
    await n1.publish("orders", b"paid")
    n3.cut_power()
    moved = cluster.add(name="n3")
    moved.disk._root = deepcopy(n3.disk._root)
    moved.start()
    await cluster.ready(moved)
    await trio.sleep(5)
    assert await n2.drain("orders") == [b"paid"]


@story()
async def test_a_node_whose_flags_name_a_replaced_machine_still_finds_its_successor(cluster):
    n1, old, n3 = await cluster.start(3)
    await n1.declare("orders")
    old.cut_power()
    await trio.sleep(3)
    cluster.replace(old, join=n1).start()
    await healed(cluster)
    await n1.publish("orders", b"paid")
    n3.crash()
    n1.restart()  # Its --peers has the old address, and it is the end that dials.
    await cluster.until(lambda: cluster.leader_of("orders"))
    assert await n1.drain("orders") == [b"paid"]
