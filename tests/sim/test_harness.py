"""The simulated machines do what stories rely on."""

import pytest
import trio

from chaos.sim.admin import SimulatedAdmin
from chaos.sim.clients import Publisher
from chaos.sim.invariants import RaftInvariantChecker
from chaos.sim.nemesis import Nemesis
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


@story()
@pytest.mark.parametrize("every_call", [False, True])
async def test_a_hung_disk_holds_a_confirm_until_it_answers(cluster, every_call):
    (node,) = await cluster.start(1)
    await node.declare("orders")
    async with node.client() as client:
        publisher = await Publisher.on(client)
        node.hang_disk(every_call)
        publisher.send("orders", b"paid")
        await client.pause(5)
        node.resume()  # The end of a pause does not free a process that is stuck in a file call.
        assert publisher.unanswered
        assert node.is_paused == every_call

        node.release_disk()
        await publisher.confirmed()


@story()
async def test_a_node_does_not_boot_while_its_disk_hangs(cluster):
    (node,) = await cluster.start(1)
    node.hang_disk()
    node.restart()
    assert not node.is_running

    node.release_disk()
    node.start()
    await cluster.ready(node)


@story()
async def test_an_image_holds_what_was_synced_when_it_was_taken(cluster):
    (node,) = await cluster.start(1)
    await node.declare("orders")
    await node.publish("orders", b"before")
    image = node.disk.image()
    await node.publish("orders", b"after")

    node.restore(image)
    node.start()
    await cluster.ready(node)

    assert await node.drain("orders") == [b"before"]


@story()
async def test_a_clone_has_the_same_name_and_files_at_another_address(cluster):
    (original,) = await cluster.start(1)
    await original.declare("orders")
    await original.publish("orders", b"paid")

    clone = cluster.clone(original)
    clone.start()
    await cluster.ready(clone)

    assert (clone.name, clone.ip != original.ip) == (original.name, True)
    assert await clone.drain("orders") == await original.drain("orders") == [b"paid"]


@story()
async def test_a_fault_that_asks_to_be_alone_overlaps_no_other(cluster):
    await cluster.start(3)
    in_force, overlaps = [], []

    async def ordinary(nemesis):
        in_force.append(None)
        await trio.sleep(3)
        in_force.pop()

    async def solitary(nemesis):
        async with nemesis.alone() as is_whole:
            assert is_whole
            for _ in range(30):
                overlaps.append(len(in_force))
                await trio.sleep(0.1)

    await Nemesis(cluster, RaftInvariantChecker()).run(
        {"ordinary": ordinary, "solitary": solitary}, 12
    )

    assert set(overlaps) == {0}


@story()
async def test_the_simulated_admin_knows_only_of_commits_that_stored_a_message(cluster):
    n1, _, _ = await cluster.start(3)
    admin = SimulatedAdmin(cluster)
    await n1.declare("orders")
    await admin.set_policy("orders", "queues", {"max-length": 1, "overflow": "reject-publish"})
    async with n1.client() as client:
        publisher = await Publisher.on(client)
        publisher.send("orders", b"stored", b"refused")
        await publisher.answered()
    await n1.delete("orders")

    assert admin.queues_that_committed("stored") == ["orders"]
    assert admin.queues_that_committed("refused") == []
