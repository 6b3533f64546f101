"""A queue's type and arguments change in place."""

import pytest
import trio

from broker.core.alterations import MAX_FORMER_DECLARATIONS
from chaos.client import ConnectionLost
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.story import story
from tests.broker.http.support import Api, start
from tests.sim.support import healed, numbered

QUEUE = "queues/%2F/orders"


async def alter(api, kind=None, **arguments):
    table = {f"x-{key.replace('_', '-')}": value for key, value in arguments.items()}
    await api.ok("PATCH", QUEUE, {"type": kind, "arguments": table})
    await trio.sleep(0.5)


async def refusal(api, body, status=400, **options):
    answer = await api("PATCH", QUEUE, body, **options)
    assert answer.status == status, answer
    return answer.reason


@story()
async def test_a_classic_queue_becomes_a_quorum_queue_and_outlives_its_node(cluster):
    n1, n2, n3 = await cluster.start(3, workers=2)
    bodies = numbered(6)
    await n1.declare("orders", "classic")
    await n1.publish("orders", *bodies[:4], delivery_mode=1)
    async with n2.client() as client:
        consumer = await Consumer.on(client, "orders", prefetch=1)
        await consumer.received(1)

        await alter(Api(n3), "quorum")
        await cluster.until(lambda: len(cluster.replicas("orders")) == 3)
        await trio.sleep(1)
        await n3.publish("orders", *bodies[4:])
        n1.crash()

        client.channel.basic_nack(consumer.deliveries[0].tag)
        for count in range(2, 8):
            await consumer.received(count)
            await consumer.ack_all()
    assert consumer.bodies == [bodies[0], *bodies]
    assert consumer.deliveries[1].properties.headers["x-acquired-count"] == 1
    queue = await Api(n2).get(QUEUE)
    assert (queue["type"], sorted(queue["voters"])) == ("quorum", ["n1", "n2", "n3"])
    assert queue["former_declarations"] == [
        {"type": "classic", "arguments": {"x-queue-type": "classic"}}
    ]
    [entry] = await Api(n2).get("audit", action="queue.altered")
    assert (entry["user"], entry["name"], entry["node"]) == ("admin", "orders", "n3")
    assert (entry["details"]["former_type"], entry["details"]["type"]) == ("classic", "quorum")


@story()
async def test_a_quorum_queue_becomes_classic_with_one_replica_and_its_order(cluster):
    n1, *_ = await cluster.start(3)
    await n1.declare("orders", "quorum", quorum_initial_group_size=1)
    for node in cluster.others(await cluster.leader("orders")):
        await Api(n1).ok("POST", "queues/quorum/%2F/orders/replicas/add", {"node": node.name})
    await n1.publish("orders", b"usual", delivery_mode=1)
    await n1.publish("orders", b"urgent", priority=9)

    await alter(Api(n1), "classic")
    await n1.publish("orders", b"later", priority=9)
    await healed(cluster)

    assert len(cluster.replicas("orders")) == 1
    assert (await Api(n1).get(QUEUE))["messages_persistent"] == 2
    assert await n1.drain("orders") == [b"urgent", b"usual", b"later"]


@story()
async def test_the_one_replica_of_a_new_classic_queue_is_on_a_running_node(cluster):
    n1, n2, n3 = await cluster.start(3)
    await n1.declare("orders", "quorum", quorum_initial_group_size=1)
    for node in (n2, n3):
        await Api(n1).ok("POST", "queues/quorum/%2F/orders/replicas/add", {"node": node.name})
    await n1.publish("orders", b"paid")
    await trio.sleep(2)
    n1.crash()
    await trio.sleep(4)

    await alter(Api(n2), "classic")
    await trio.sleep(5)

    assert (await Api(n2).get(QUEUE))["planned_members"] in (["n2"], ["n3"])
    assert await n2.drain("orders") == [b"paid"]


@story()
async def test_old_and_new_declarations_work_until_the_old_are_forgotten(cluster):
    [api] = await start(cluster)
    [node] = cluster.nodes
    await api.ok("PUT", QUEUE, {"arguments": {"x-max-length": 5}})
    await alter(api, "quorum", max_length=None, message_ttl=9000)
    node.restart()
    await cluster.ready()
    api = Api(node)

    await node.declare("orders", "classic", max_length=5)
    await node.declare("orders", "quorum", message_ttl=9000)
    for arguments in ({"x-max-length": 5}, {"x-message-ttl": 9000}):
        await api.ok("PUT", QUEUE, {"arguments": arguments})
    with pytest.raises(ConnectionLost, match="inequivalent arg 'x-message-ttl'"):
        await node.declare("orders", "quorum", message_ttl=1)
    assert (await api.get(QUEUE))["arguments"] == {"x-queue-type": "quorum", "x-message-ttl": 9000}

    await api.ok("PATCH", QUEUE, {"forget_former": True})
    with pytest.raises(ConnectionLost, match="inequivalent arg 'x-queue-type'"):
        await node.declare("orders", "classic", max_length=5)
    for limit in [*range(10, 12 + MAX_FORMER_DECLARATIONS), 12, 12]:
        await alter(api, max_length=limit)
    former = (await api.get(QUEUE))["former_declarations"]
    assert [each["arguments"]["x-max-length"] for each in former] == [*range(19, 12, -1), 11]


@story()
async def test_new_arguments_act_on_connected_clients(cluster):
    [api] = await start(cluster)
    [node] = cluster.nodes
    await node.declare("orders", "classic", single_active_consumer=True)
    async with node.client() as client, node.client() as other:
        publisher = await Publisher.on(client)
        first = await Consumer.on(client, "orders", prefetch=1)
        second = await Consumer.on(other, "orders")
        publisher.send("orders", b"1", b"2")
        await publisher.confirmed()

        await alter(api, single_active_consumer=None, message_deduplication=True)
        publisher.send("orders", b"3", b"3 again", headers={"x-deduplication-header": "a"})
        await publisher.confirmed()
        await alter(api, deduplication_header="order")
        publisher.send("orders", b"4", b"4 again", headers={"order": "a"})
        await publisher.confirmed()
        await other.pause(1)
    assert (first.bodies, second.bodies) == ([b"1"], [b"2", b"3", b"4"])


@story()
async def test_a_stream_changes_its_retention_and_stops_compacting(cluster):
    [api] = await start(cluster)
    [node] = cluster.nodes
    arguments = {"stream_compaction_key": "k", "stream_max_segment_size_bytes": 1}
    await node.declare("orders", "stream", **arguments)
    await alter(api, stream_compaction_key=None)
    for body in numbered(10):
        await node.publish("orders", body, headers={"k": "same"})
    await trio.sleep(5)
    assert (await api.get(QUEUE))["messages"] == 10

    preview = await api.ok("PATCH", QUEUE, {"arguments": {"x-max-length": 3}}, dry_run="true")
    assert (preview["messages_dropped"], (await api.get(QUEUE))["messages"]) == (7, 10)
    await alter(api, max_length=3)
    assert (await api.get(QUEUE))["messages"] == 3

    for body, reason in [
        ({"type": "quorum"}, "cannot change from stream to quorum"),
        ({"arguments": {"x-stream-dialect": "lavinmq"}}, "decides which offsets"),
        ({"arguments": {"x-stream-compaction-key": "k"}}, "can only be removed"),
        ({"arguments": {"x-message-ttl": 5}}, "use x-max-age"),
    ]:
        assert reason in await refusal(api, body)


@story()
async def test_what_cannot_work_is_refused_with_the_reason(cluster):
    [api] = await start(cluster)
    assert "no queue 'orders'" in await refusal(api, {"type": "quorum"}, 404)
    await api.ok("PUT", QUEUE, {"durable": False})
    for body, reason in [
        ({"type": "quorum"}, "invalid property 'non-durable'"),
        ({"type": "stream"}, "cannot change from classic to stream"),
        ({"type": "fast"}, "unsupported queue type 'fast'"),
        ({"type": "classic", "arguments": {"x-queue-type": "quorum"}}, "different types"),
        ({"durable": True}, "unknown field `durable`"),
        ({"arguments": {"x-max-length": -1}}, "invalid arg 'x-max-length'"),
        ({"arguments": {"max-length": 1}}, "the argument is 'x-max-length'"),
        ({"arguments": {"x-dead-letter-routing-key": "k"}}, "no_dlx_defined"),
        ({"arguments": [1]}, "expected a JSON object"),
        ({}, "name a 'type' or some 'arguments'"),
    ]:
        assert reason in await refusal(api, body)
    ann = await api.add_user("ann", "management", write="^$")
    onward = {"arguments": {"x-dead-letter-exchange": "secrets"}}
    assert "write access to exchange 'secrets'" in await refusal(api, onward, 401, auth=ann)
    assert "former_declarations" not in await api.get(QUEUE)

    async with cluster.nodes[0].client() as client:
        await client.call(client.channel.queue_declare, "own", exclusive=True)
        answer = await api("PATCH", "queues/%2F/own", {"arguments": {"x-max-length": 1}})
    assert "cannot obtain exclusive access" in answer.reason


@story()
async def test_of_two_changes_at_once_neither_is_lost_in_silence(cluster):
    apis = await start(cluster, 3)
    await apis[0].ok("PUT", QUEUE)
    answers = {}

    async def ask(api, key):
        answers[key] = await api("PATCH", QUEUE, {"arguments": {key: 5000}})

    async with trio.open_nursery() as nursery:
        nursery.start_soon(ask, apis[1], "x-max-length")
        nursery.start_soon(ask, apis[2], "x-message-ttl")

    stored = (await apis[0].get(QUEUE))["arguments"]
    [refused] = [key for key in answers if key not in stored]
    assert "has just been changed by another request" in answers[refused].reason


@story()
async def test_a_held_upgrade_refuses_changes_and_forcing(cluster):
    api, *_ = await start(cluster, 2, hold_upgrade=True)
    await api.ok("PUT", QUEUE)
    assert "must wait until every node is upgraded" in await refusal(api, {"type": "quorum"})
    assert "must wait until every node" in (await api("POST", f"{QUEUE}/force-online")).reason
