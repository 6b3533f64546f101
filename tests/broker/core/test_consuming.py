"""Prefetch, the consumer timeout and direct reply-to."""

import pika
import pytest
import trio

from chaos.client import ConnectionLost
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.story import story
from tests.broker.queues.fifo.support import fetch, refusal, set_policy

REPLY_TO = "amq.rabbitmq.reply-to"
TEN = [b"%d" % number for number in range(10)]


@story()
async def test_global_prefetch_is_shared_and_can_be_raised_while_consuming(cluster):
    n1, n2, _ = await cluster.start(3)
    for queue in ("idle", "a", "b"):
        await n1.declare(queue)
    await n1.publish("a", *TEN)
    await n1.publish("b", *TEN)
    async with n2.client() as client:

        async def delivered():
            await client.pause(1)
            return [len(consumer.deliveries) for consumer in consumers]

        await client.call(client.channel.basic_qos, prefetch_count=3, global_qos=True)
        consumers = [await Consumer.on(client, queue) for queue in ("idle", "a", "b")]
        assert sum(await delivered()) == 3
        await client.call(client.channel.basic_qos, prefetch_count=5, global_qos=True)
        assert sum(await delivered()) == 5
        client.channel.basic_ack(4, multiple=True)
        assert sum(await delivered()) == 9
        await client.call(client.channel.basic_qos, prefetch_count=0, global_qos=True)
        assert await delivered() == [0, 10, 10]


async def watch_cancels(client):
    """The test's client would otherwise take a cancel for the end of its channel."""
    cancelled = []
    channel = client._connection.channel()
    await client.until(lambda: channel.is_open, "a channel")
    channel.add_on_cancel_callback(lambda frame: cancelled.append(frame.method.consumer_tag))
    client.channel = channel
    return cancelled


@pytest.mark.parametrize("source", ["setting", "queue", "policy", "consumer"])
@story()
async def test_a_consumer_that_times_out_is_cancelled_and_its_channel_lives_on(cluster, source):
    (node,) = await cluster.start(1, consumer_timeout_s=10 if source == "setting" else 1800)
    own = {"consumer_timeout": 10_000} if source == "queue" else {}
    await node.declare("jobs", delivery_limit=0, **own)
    await node.declare("other")
    await node.publish("jobs", b"a", b"b")
    async with node.client() as client:
        cancelled = await watch_cancels(client)
        await client.call(client.channel.basic_qos, prefetch_count=2, global_qos=True)
        arguments = {"x-consumer-timeout": 10_000} if source == "consumer" else {}
        await (await Consumer.on(client, "jobs", arguments=arguments)).received(2)
        other = await Consumer.on(client, "other")
        await node.publish("other", b"waits for prefetch")
        if source == "policy":
            await set_policy(node, "jobs", consumer_timeout=10_000)
        await client.pause(8)
        assert (cancelled, other.bodies) == ([], [])
        await client.pause(4)
        assert (cancelled, other.bodies) == (["jobs"], [b"waits for prefetch"])

        client.channel.basic_ack(1)
        client.channel.basic_reject(2, requeue=False)
        again = [await fetch(client, "jobs"), await fetch(client, "jobs")]
        assert [(each.body, each.redelivered) for each in again] == [(b"a", True), (b"b", True)]


@story()
async def test_only_what_is_kept_too_long_times_out(cluster):
    (node,) = await cluster.start(1, consumer_timeout_s=5)
    await node.declare("jobs", "classic")
    await node.publish("jobs", b"forgotten", *TEN[:4])
    async with node.client() as client:
        await fetch(client, "jobs")
        steady = await Consumer.on(client, "jobs", prefetch=1)
        for _ in range(5):
            await client.pause(3)
            client.channel.basic_ack(steady.deliveries[-1].tag)
    assert sorted(steady.bodies) == [*TEN[:4], b"forgotten"]


@story()
async def test_a_client_that_cannot_hear_a_cancel_has_its_channel_closed(cluster, monkeypatch):
    monkeypatch.setattr(pika.connection.Connection, "_client_properties", {"capabilities": {}})
    (node,) = await cluster.start(1, consumer_timeout_s=0.5)
    await node.declare("jobs")
    await node.publish("jobs", b"m")

    async def dawdle(client):
        await Consumer.on(client, "jobs")
        await client.pause(5)

    assert "406 PRECONDITION_FAILED - delivery ack" in await refusal(node.client(), dawdle)
    assert await node.drain("jobs") == [b"m"]


@story()
async def test_a_responder_can_ask_whether_its_caller_still_waits(cluster):
    n1, n2, _ = await cluster.start(3)
    await n1.declare("calls")
    async with n1.client() as caller, n2.client() as responder:
        replies = await Consumer.on(caller, REPLY_TO, auto_ack=True)
        (publisher := await Publisher.on(caller)).send("calls", b"ping", reply_to=REPLY_TO)
        await publisher.confirmed()
        name = (await fetch(responder, "calls")).properties.reply_to
        found = await responder.call(responder.channel.queue_declare, name, passive=True)
        assert (found.message_count, found.consumer_count) == (0, 1)
        for node in (n1, n2):
            await node.publish(name, node.name.encode())
        await replies.received(2)
        await caller.call(caller.channel.basic_cancel, REPLY_TO)

        await n2.publish(name, b"confirmed, and dropped")
        await trio.sleep(1)
        assert replies.bodies == [b"n1", b"n2"]
        with pytest.raises(ConnectionLost, match="404 NOT_FOUND - no queue"):
            await responder.call(responder.channel.queue_declare, name)


@story()
async def test_what_is_wrong_with_a_consumer_is_named(cluster):
    (node,) = await cluster.start(1)
    await node.declare("jobs")

    async def two_reply_consumers(client):
        for tag in ("first", "second"):
            await Consumer.on(client, REPLY_TO, auto_ack=True, consumer_tag=tag)

    async def bad_timeout(client):
        await Consumer.on(client, "jobs", arguments={"x-consumer-timeout": "soon"})

    assert "reply consumer already set" in await refusal(node.client(), two_reply_consumers)
    # RabbitMQ takes any value here, so this one is named in the log instead.
    assert await refusal(node.client(), bad_timeout) is None
    assert any("'x-consumer-timeout' is not an integer" in str(x) for x in cluster.timeline.lines)
