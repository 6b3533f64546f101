"""tx.commit-ok follows the commit of all that the transaction did. Any other ending is an error."""

import pytest
import trio

from chaos.client import ConnectionLost
from chaos.sim.clients import Consumer
from chaos.sim.story import story
from tests.broker.queues.fifo.support import fetch, to


async def commit(client):
    """The broker's error, or None after tx.commit-ok."""
    try:
        await client.call(client.channel.tx_commit)
    except ConnectionLost as loss:
        assert loss.reply_code, f"the broker never answered: {loss}"
        return str(loss)
    return None


async def take(client, queue, how="consume"):
    """Start a transaction, and return the tag of one delivery."""
    await client.call(client.channel.tx_select)
    if how == "get":
        return (await fetch(client, queue)).tag
    consumer = await Consumer.on(client, queue, prefetch=1)
    await consumer.received(1)
    return consumer.deliveries[0].tag


async def follower_with_a_job(cluster, handling="autoheal"):
    """With `autoheal`, a node that is cut off keeps its clients."""
    n1, *_ = await cluster.start(3, partition_handling=handling)
    await n1.declare("jobs")
    await n1.publish("jobs", b"charge the card")
    leader = await cluster.leader("jobs")
    return leader, cluster.others(leader)[0]


@pytest.mark.parametrize("handling", ["autoheal", "pause-minority"])
@pytest.mark.parametrize("how", ["consume", "get"])
@pytest.mark.parametrize(("commit_at_s", "heal_at_s"), [(2, 7), (0, 7), (0, 0.5), (0, 2.5)])
@story()
async def test_a_committed_ack_is_not_redelivered(cluster, handling, how, commit_at_s, heal_at_s):
    async def heal_later():
        await trio.sleep(heal_at_s)
        cluster.heal()

    leader, node = await follower_with_a_job(cluster, handling)
    async with trio.open_nursery() as nursery, node.client() as client:
        tag = await take(client, "jobs", how)
        cluster.isolate(node)
        nursery.start_soon(heal_later)
        await trio.sleep(commit_at_s)
        client.channel.basic_ack(tag)
        error = await commit(client)
    await trio.sleep(10)
    assert await leader.drain("jobs") == ([b"charge the card"] if error else [])
    assert bool(error) == (heal_at_s == 7)


@story()
async def test_commit_ok_waits_for_the_queue_and_survives_a_power_cut(cluster):
    _, node = await follower_with_a_job(cluster)
    async with node.client() as client:
        client.channel.basic_ack(await take(client, "jobs"))
        assert await commit(client) is None
        for each in cluster.nodes:
            each.cut_power()
    for each in cluster.nodes:
        each.start()
    await cluster.ready()
    await trio.sleep(10)
    assert await node.drain("jobs") == []


@story()
async def test_acks_for_a_queue_without_a_majority_fail_in_bounded_time(cluster):
    n1, _, n3, n4, n5 = await cluster.start(5)
    await n1.declare("jobs")
    cluster.move("jobs", [n3, n4, n5], 3)
    await trio.sleep(10)
    await n1.publish("jobs", b"m")
    async with n1.client() as client:
        client.channel.basic_ack(await take(client, "jobs"))
        n4.crash()
        n5.crash()
        assert "406 PRECONDITION_FAILED - partial tx completion" in await commit(client)


@pytest.mark.parametrize("settled_first", [False, True])
@story()
async def test_an_ack_that_a_consumer_timeout_overtook_fails_before_anything_is_published(
    cluster, settled_first
):
    (node,) = await cluster.start(1)
    await node.declare("jobs", consumer_timeout=2000)
    await node.declare("results")
    await node.publish("jobs", b"first", b"second")
    async with node.client() as client:
        await client.call(client.channel.tx_select)
        client.channel.callbacks.remove(client.channel.channel_number, "Basic.Cancel")
        await (await Consumer.on(client, "jobs")).received(2)
        await client.pause(0 if settled_first else 5)
        client.channel.basic_ack(1)
        client.channel.basic_publish("", "results", b"done")
        await client.pause(5)
        assert "already requeued" in await commit(client)
    assert await node.drain("jobs") == [b"first", b"second"]
    assert await node.drain("results") == []


@story()
async def test_requeueing_a_message_that_timed_out_is_no_error(cluster):
    (node,) = await cluster.start(1)
    await node.declare("jobs", consumer_timeout=2000)
    await node.publish("jobs", b"m")
    async with node.client() as client:
        tag = await take(client, "jobs", "get")
        await client.pause(5)
        client.channel.basic_nack(tag, requeue=True)
        assert await commit(client) is None
    assert await node.drain("jobs") == [b"m"]


@story()
async def test_a_consumer_commits_again_after_its_node_was_given_up_on(cluster):
    leader, node = await follower_with_a_job(cluster)
    async with node.client() as client:
        await client.call(client.channel.tx_select)
        consumer = await Consumer.on(client, "jobs")
        await consumer.received(1)
        cluster.isolate(node)
        await client.pause(7)
        cluster.heal()
        await consumer.received(2)
        client.channel.basic_ack(consumer.deliveries[1].tag)
        assert await commit(client) is None
    assert await leader.drain("jobs") == []


@story()
async def test_a_publish_to_a_deleted_queue_fails_the_commit_and_acks_nothing(cluster):
    (node,) = await cluster.start(1)
    await node.declare("jobs")
    await node.declare("results")
    await node.publish("jobs", b"m")
    async with node.client() as client:
        client.channel.basic_ack(await take(client, "jobs"))
        client.channel.basic_publish("", "results", b"done")
        await client.pause(1)
        await node.delete("results")
        assert "partial tx completion" in await commit(client)
    assert await node.drain("jobs") == [b"m"]


@story()
async def test_a_rejection_that_a_deleted_queue_never_dead_lettered_fails_the_commit(cluster):
    (node,) = await cluster.start(1)
    await node.declare("jobs", **to("failed"))
    await node.publish("jobs", b"m")
    async with node.client() as client:
        client.channel.basic_reject(await take(client, "jobs", "get"), requeue=False)
        await node.delete("jobs")
        assert "partial tx completion" in await commit(client)


@story()
async def test_a_commit_stores_the_position_of_a_tracked_stream_consumer(cluster):
    async def first_delivery(client):
        tracked = {"x-stream-automatic-offset-tracking": True, "x-stream-offset": "first"}
        consumer = await Consumer.on(client, "log", prefetch=1, arguments=tracked)
        await consumer.received(1)
        return consumer.deliveries[0]

    (node,) = await cluster.start(1)
    await node.declare("log", "stream")
    await node.publish("log", b"first", b"second")
    async with node.client() as client:
        await client.call(client.channel.tx_select)
        client.channel.basic_ack((await first_delivery(client)).tag)
        assert await commit(client) is None
        node.cut_power()
    node.start()
    await cluster.ready()
    async with node.client() as client:
        assert (await first_delivery(client)).body == b"second"
