"""Dead letters wait for each target by itself, and follow the rules of the queue's leader."""

import pytest
import trio

from chaos.sim.clients import Consumer
from chaos.sim.story import story
from tests.broker.queues.fifo.support import declare_exchange, set_policy, to, without_majority

AT_LEAST_ONCE = {"dead_letter_strategy": "at-least-once", "overflow": "reject-publish"}

both_versions = pytest.mark.parametrize("held", [False, True], ids=["version 2", "version 1"])


def numbers(count, start=0):
    return [b"%d" % number for number in range(start, start + count)]


async def waiting(cluster):
    leader = await cluster.leader("source")
    return cluster.replicas("source")[leader].machine.figures()["messages_dlx"]


async def declare_source(node, kind, targets, **arguments):
    """Its messages expire at once, into an exchange that binds each target by its name."""
    async with node.client() as client:
        await declare_exchange(client, "dlx", kind)
        await declare_exchange(client, "in", "fanout")
        for target in targets:
            await client.call(client.channel.queue_bind, target, "dlx", target)
        await node.declare("source", message_ttl=0, dead_letter_exchange="dlx", **arguments)
        await client.call(client.channel.queue_bind, "source", "in")


async def kill(node, key, bodies):
    await node.publish(key, *bodies, exchange="in")


async def consume_all(node, queue):
    async with node.client() as client:
        consumer = await Consumer.on(client, queue, auto_ack=True)
        await client.pause(10)
    return consumer.bodies


@story()
async def test_dead_letters_wait_for_a_target_that_confirms(cluster):
    n1, *_ = await without_majority(cluster, "target")
    await n1.declare("source", message_ttl=100, **AT_LEAST_ONCE, **to("target"))
    await n1.publish("source", b"a", b"b", b"c")
    await trio.sleep(60)
    assert await waiting(cluster) == 3
    await n1.delete("target")
    await trio.sleep(5)
    assert await waiting(cluster) == 3
    await n1.declare("target")
    await trio.sleep(30)
    assert await n1.drain("target") == [b"a", b"b", b"c"]


@both_versions
@pytest.mark.parametrize("moves", [False, True], ids=["in place", "moved"])
@story()
async def test_a_corrected_policy_releases_the_dead_letters(cluster, moves, held):
    n1, *_ = await cluster.start(4, hold_upgrade=held)
    await n1.declare("source")
    await n1.declare("target")
    await set_policy(n1, "^source$", message_ttl=100, **AT_LEAST_ONCE, **to("tagret"))
    await n1.publish("source", b"a")
    await trio.sleep(10)
    if moves:
        cluster.move("source", cluster.others(await cluster.leader("source")), 3)
        await trio.sleep(10)
    await set_policy(n1, "^source$", message_ttl=100, **AT_LEAST_ONCE, **to("target"))
    await trio.sleep(5)
    assert await n1.drain("target") == [b"a"]
    await trio.sleep(90)
    assert (await n1.drain("target"), await waiting(cluster)) == ([], 0)


@story()
async def test_a_corrected_policy_releases_letters_from_a_target_that_never_answers(cluster):
    n1, *_ = await without_majority(cluster, "stuck")
    await n1.declare("source")
    await n1.declare("target")
    await set_policy(n1, "^source$", message_ttl=0, **AT_LEAST_ONCE, **to("stuck"))
    await n1.publish("source", *numbers(1200))
    await trio.sleep(10)
    await set_policy(n1, "^source$", message_ttl=0, **AT_LEAST_ONCE, **to("target"))
    assert (await consume_all(n1, "target"), await waiting(cluster)) == (numbers(1200), 0)


@pytest.mark.parametrize("strategy", ["at-least-once", "at-most-once"])
@story()
async def test_a_target_without_a_majority_holds_up_no_other_and_gets_each_letter_once(
    cluster, strategy
):
    n1, *_ = await without_majority(cluster, "stuck")
    await n1.declare("healthy")
    await declare_source(n1, "direct", ["stuck", "healthy"], dead_letter_strategy=strategy)
    await kill(n1, "stuck", numbers(4500))
    await kill(n1, "healthy", [b"m"])
    await trio.sleep(2)
    assert await n1.drain("healthy") == [b"m"]
    cluster["n4"].start()
    await trio.sleep(10)
    assert (await consume_all(n1, "stuck"), await waiting(cluster)) == (numbers(4500), 0)


@story()
async def test_unroutable_letters_hold_up_neither_routed_ones_nor_each_other(cluster):
    (node,) = await cluster.start(1)
    await node.declare("target")
    await declare_source(node, "direct", ["target"], **AT_LEAST_ONCE)
    await kill(node, "never", numbers(2600))
    await kill(node, "late", [b"late 1", b"late 2"])
    await kill(node, "target", [b"routed"])
    await trio.sleep(1)
    assert await node.drain("target") == [b"routed"]
    async with node.client() as client:
        await client.call(client.channel.queue_bind, "target", "dlx", "late")
    await trio.sleep(3)
    assert (await node.drain("target"), await waiting(cluster)) == ([b"late 1", b"late 2"], 2600)
    async with node.client() as client:
        await client.call(client.channel.queue_purge, "source")
    assert await waiting(cluster) == 0


@pytest.mark.parametrize("ending", ["unlimited", "deleted"])
@story()
async def test_a_full_queue_of_a_fanout_causes_no_repeats_in_the_others_across_a_failover(
    cluster, ending
):
    n1, *_ = await cluster.start(3)
    await n1.declare("full")
    await set_policy(n1, "^full$", max_length=0, overflow="reject-publish")
    await n1.declare("healthy")
    await declare_source(n1, "fanout", ["full", "healthy"], **AT_LEAST_ONCE)
    await kill(n1, "", numbers(2600))
    await trio.sleep(3)
    (leader := await cluster.leader("source")).crash()
    node = await cluster.leader("source", but=leader)
    await kill(node, "", numbers(10, start=2600))
    await trio.sleep(3)
    assert await waiting(cluster) == 2610
    if ending == "unlimited":
        await set_policy(node, "^full$")
        assert await consume_all(node, "full") == numbers(2610)
    else:
        await node.delete("full")
    assert (await consume_all(node, "healthy"), await waiting(cluster)) == (numbers(2610), 0)


@both_versions
@story()
async def test_new_letters_never_overtake_those_that_a_target_refused(cluster, held):
    (node,) = await cluster.start(1, hold_upgrade=held)
    await node.declare("small", max_length=3, overflow="reject-publish")
    await declare_source(node, "direct", ["small"], **AT_LEAST_ONCE)
    received = []
    for start in range(0, 50, 5):
        await kill(node, "small", numbers(5, start))
        await trio.sleep(0.3)
        received += await node.drain("small")
    assert received + await consume_all(node, "small") == numbers(50)
    assert await waiting(cluster) == 0


@story()
async def test_parked_letters_are_read_from_disk_after_a_snapshot_and_a_restart(cluster):
    (node,) = await cluster.start(1)
    await declare_source(node, "direct", [], **AT_LEAST_ONCE)
    await kill(node, "late", numbers(20))
    await trio.sleep(1)
    cluster.replicas("source")[node].compactor.compact()
    await node.parts.cluster.storage.store.checkpoint()
    node.restart()
    await cluster.ready()
    await node.declare("late")
    async with node.client() as client:
        await client.call(client.channel.queue_bind, "late", "dlx", "late")
    assert await consume_all(node, "late") == numbers(20)


@story()
async def test_letters_are_parked_in_the_log_only_once_the_upgrade_is_finalized(cluster):
    n1, *_ = await cluster.start(3, hold_upgrade=True)
    await n1.declare("full", max_length=1, overflow="reject-publish")
    await n1.declare("healthy")
    await declare_source(n1, "direct", ["full", "healthy"], **AT_LEAST_ONCE)
    await kill(n1, "full", numbers(5000))
    await kill(n1, "healthy", [b"m"])
    await trio.sleep(5)
    replicas = cluster.replicas("source").values()
    assert {(each.state.version, each.machine.forwarding.count) for each in replicas} == {(1, 0)}

    await n1.parts.cluster.admin.finalize_upgrade()
    await trio.sleep(5)
    assert await n1.drain("healthy") == [b"m"]
    assert {(each.state.version, each.machine.forwarding.count) for each in replicas} == {(2, 4999)}
    assert await consume_all(n1, "full") == numbers(5000)
