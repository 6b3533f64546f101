"""Permissions and limits, and connections that lose their right to exist."""

from random import Random

import pika
import pytest
import trio

from broker.auth.passwords import PasswordHasher
from broker.catalog import changes
from broker.catalog.records import Permission, TopicPermission
from chaos.client import ConnectionLost, Login, connect
from chaos.sim.clients import Consumer
from chaos.sim.node import CLIENTS_IP
from chaos.sim.story import story
from tests.broker.queues.fifo.support import change, declare_exchange, fetch, refusal


async def add_ann(cluster, tags=(), configure="^ann", write="^ann", read="^ann"):
    """Returns a way to connect as her."""
    node = cluster.nodes[0]
    await change(node, changes.PutUser(PasswordHasher(Random(0)).new_user("ann", "secret", tags)))
    await change(node, changes.PutPermission(Permission("/", "ann", configure, write, read)))
    network = cluster.network.host(CLIENTS_IP)
    return lambda node=node: connect(network, node.amqp_address, Login("ann", "secret"))


def call(method, *arguments, **keywords):
    return lambda client: client.call(getattr(client.channel, method), *arguments, **keywords)


def publish(exchange, key, **properties):
    async def act(client):
        client.channel.basic_publish(exchange, key, b"m", pika.BasicProperties(**properties))

    return act


@story()
async def test_each_operation_needs_the_right_that_rabbitmq_asks_for(cluster):
    (node,) = await cluster.start(1)
    as_ann = await add_ann(cluster)
    async with node.client() as client:
        for name in ("ann", "bob"):
            await node.declare(name)
            await declare_exchange(client, name, "topic", [name])
    dead_letters, alternate = {"x-dead-letter-exchange": "bob"}, {"alternate-exchange": "bob"}
    for act, missing in [
        (call("queue_declare", "bob2"), "configure access to queue 'bob2'"),
        (call("queue_declare", ""), "configure access to queue 'amq.gen-"),
        (call("queue_declare", "bob", passive=True), "configure access to queue 'bob'"),
        (call("queue_declare", "ann2", arguments=dead_letters), "write access to exchange 'bob'"),
        (call("queue_delete", "bob"), "configure access to queue 'bob'"),
        (call("queue_purge", "bob"), "read access to queue 'bob'"),
        (call("queue_bind", "bob", "ann"), "write access to queue 'bob'"),
        (call("queue_unbind", "ann", "bob"), "read access to exchange 'bob'"),
        (call("exchange_declare", "bob2"), "configure access to exchange 'bob2'"),
        (call("exchange_declare", "ann2", arguments=alternate), "write access to exchange 'bob'"),
        (call("exchange_delete", "bob"), "configure access to exchange 'bob'"),
        (call("exchange_bind", "bob", "ann"), "write access to exchange 'bob'"),
        (call("exchange_unbind", "ann", "bob"), "read access to exchange 'bob'"),
        (lambda client: Consumer.on(client, "bob"), "read access to queue 'bob'"),
        (lambda client: fetch(client, "bob"), "read access to queue 'bob'"),
        (publish("bob", "key"), "write access to exchange 'bob'"),
        (publish("", "ann"), "write access to exchange 'amq.default'"),
    ]:
        assert (await refusal(as_ann(), act)).startswith(f"403 ACCESS_REFUSED - {missing}")
    for act in (
        publish("ann", "key"),
        call("queue_declare", "ann2"),
        call("queue_bind", "ann2", "ann"),
    ):
        assert await refusal(as_ann(), act) is None
    assert (await node.drain("ann"), await node.drain("bob")) == ([b"m"], [])


@story()
async def test_topic_permissions_cover_copies_too(cluster):
    (node,) = await cluster.start(1)
    as_ann = await add_ann(cluster, write=".*")
    topics = TopicPermission("/", "ann", "amq.topic", r"^{username}\.", "")
    await change(node, changes.PutTopicPermission(topics))
    assert await refusal(as_ann(), publish("amq.topic", "ann.news")) is None
    for act in (
        publish("amq.topic", "bob.news"),
        publish("amq.topic", "ann.news", headers={"BCC": ["bob.news"]}),
    ):
        assert "write access to topic 'bob.news'" in await refusal(as_ann(), act)


@story()
async def test_only_an_impersonator_may_publish_in_another_name(cluster):
    await cluster.start(1)
    as_ann, forged = await add_ann(cluster, write=".*"), publish("", "q", user_id="bob")
    assert "user_id property set to 'bob'" in await refusal(as_ann(), forged)
    await add_ann(cluster, ("impersonator",), write=".*")
    assert await refusal(as_ann(), forged) is None


@story()
async def test_a_withdrawn_right_stops_a_publisher_that_is_already_at_work(cluster):
    await cluster.start(1)
    as_ann = await add_ann(cluster, write=".*")

    async def act(client):
        await publish("", "q")(client)
        await client.pause(1)
        await add_ann(cluster, write="")
        await publish("", "q")(client)

    assert (await refusal(as_ann(), act)).startswith("403")


@pytest.mark.parametrize(
    ("deletion", "reason"),
    [
        (changes.DeleteUser("ann"), "user 'ann' is deleted"),
        (changes.DeleteVHost("/"), "vhost '/' is deleted"),
        (changes.DeletePermission("/", "ann"), "user 'ann' has lost access to vhost '/'"),
    ],
)
@story()
async def test_a_connection_ends_with_its_user_or_vhost(cluster, deletion, reason):
    _, n2, _ = await cluster.start(3)
    as_ann = await add_ann(cluster)
    found = await refusal(as_ann(), lambda client: change(n2, deletion))
    assert found == f"320 CONNECTION_FORCED - {reason}"
    assert await refusal(as_ann(), lambda client: client.pause(0)) is not None


@story()
async def test_a_connection_limit_counts_the_whole_cluster(cluster):
    n1, n2, _ = await cluster.start(3)
    await change(n1, changes.SetLimit("vhost", "/", "max-connections", 1))
    async with n1.client():
        found = await refusal(n2.client(), lambda client: client.pause(0))
        assert "connection limit (1) is reached" in found
    await trio.sleep(1)
    assert await refusal(n2.client(), lambda client: client.pause(0)) is None


@story()
async def test_a_connection_whose_exclusive_queue_was_revoked_is_closed_and_no_other(cluster):
    n1, *_ = await cluster.start(3, partition_handling="autoheal")
    async with n1.client() as owner, n1.client() as bystander:
        await owner.call(owner.channel.queue_declare, "mine", exclusive=True)
        cluster.isolate(n1)
        await owner.pause(15)
        cluster.heal()
        with pytest.raises(ConnectionLost, match=r"320 CONNECTION_FORCED - .* exclusive queues"):
            await owner.pause(15)
        await bystander.call(bystander.channel.queue_declare, "mine", exclusive=True)
