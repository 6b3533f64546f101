"""What real clients do without thinking twice."""

import pika.data

from chaos.sim.clients import Consumer
from chaos.sim.story import story
from tests.broker.queues.fifo.support import refusal


@story()
async def test_closing_right_after_publishing_without_confirms_loses_nothing(cluster):
    n1, n2, n3 = await cluster.start(3)
    await n1.declare("jobs")
    bodies = [b"%d" % number for number in range(50)]
    async with n2.client() as client:
        for body in bodies:
            client.channel.basic_publish("", "jobs", body)
        await client.close()
    assert await n3.drain("jobs") == bodies


@story()
async def test_an_exclusive_queue_is_gone_from_every_node_by_close_ok(cluster):
    nodes = await cluster.start(3)
    async with nodes[1].client() as client:
        await client.call(client.channel.queue_declare, "mine", exclusive=True)
        await client.close()
        assert not any(node.parts.catalog.now.queues for node in nodes)


@story()
async def test_a_client_may_choose_a_tag_that_looks_like_the_brokers(cluster):
    (node,) = await cluster.start(1)
    await node.declare("jobs")
    await node.publish("jobs", b"m")
    async with node.client() as client:
        consumer = await Consumer.on(client, "jobs", consumer_tag="amq.ctag-mine")
        await consumer.received(1)
    assert consumer.bodies == [b"m"]


@story()
async def test_a_redeclare_may_differ_in_form_but_not_in_meaning(cluster):
    (node,) = await cluster.start(1)
    await node.declare("jobs", max_length=5, message_ttl=9, dead_letter_exchange="")
    wide = pika.data.LongLong
    await node.declare("jobs", dead_letter_exchange="", message_ttl=wide(9), max_length=wide(5))

    async def redeclare(client):
        arguments = {"x-queue-type": "quorum", "x-message-ttl": 8}
        await client.call(client.channel.queue_declare, "jobs", durable=True, arguments=arguments)

    assert (await refusal(node.client(), redeclare)).startswith(
        "406 PRECONDITION_FAILED - inequivalent arg 'x-message-ttl' for queue 'jobs' in vhost '/'"
    )


@story()
async def test_a_refusal_before_a_transaction_does_not_spoil_it(cluster):
    (node,) = await cluster.start(1)
    await node.declare("full", max_length=0, overflow="reject-publish")
    await node.declare("jobs")
    async with node.client() as client:
        client.channel.basic_publish("", "full", b"refused")
        await client.pause(1)
        await client.call(client.channel.tx_select)
        client.channel.basic_publish("", "jobs", b"m")
        await client.call(client.channel.tx_commit)
    assert await node.drain("jobs") == [b"m"]
