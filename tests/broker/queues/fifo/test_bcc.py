"""BCC keys route a message whenever it is routed again, and nobody is shown them."""

import pytest
import trio

from broker.queues.fifo.operations import EnqueueWithBcc
from chaos.sim.story import story
from tests.broker.http.support import Api
from tests.broker.queues.fifo.support import declare_exchange, fetch, to

HEADERS = {"CC": ["copy"], "BCC": ["secret"]}


async def declare_bound(node, exchange, kind="direct", **arguments):
    """Queues named `EXCHANGE.KEY`, one for each key of a message."""
    async with node.client() as client:
        await declare_exchange(client, exchange, kind, **arguments)
        for key in ("source", "copy", "secret"):
            await node.declare(f"{exchange}.{key}")
            await client.call(client.channel.queue_bind, f"{exchange}.{key}", exchange, key)


async def take_unseen(node, queue):
    """Reject its one message, after checking that no view of it gives the keys away."""
    api = Api(node)
    [browsed] = await api.get(f"queues/%2F/{queue}/messages")
    [got] = await api.ok("POST", f"queues/%2F/{queue}/get", {"ackmode": "ack_requeue_true"})
    async with node.client() as client:
        delivery = await fetch(client, queue)
        client.channel.basic_reject(delivery.tag, requeue=False)
        await client.pause(2)
    shown = repr([browsed, got, delivery.properties.headers])
    assert "BCC" not in shown and "'secret'" not in shown
    return delivery.properties.headers


@pytest.mark.parametrize("kind", ["classic", "quorum"])
@story()
async def test_a_dead_letter_is_routed_by_its_bcc_keys_after_a_restart(cluster, kind):
    n1, n2, _ = await cluster.start(3)
    await declare_bound(n1, "dlx")
    await n1.declare("source", kind, dead_letter_exchange="dlx")
    await n2.publish("source", b"m", headers=HEADERS)
    await n2.publish("source", b"plain")
    n1.restart()
    await cluster.ready()
    for node in cluster.nodes:
        Api(node)  # A queue's leader answers for browsing only if it serves the API.
    async with n2.client() as client:
        for _ in range(2):
            delivery = await fetch(client, "source")
            assert "BCC" not in (delivery.properties.headers or {})
            client.channel.basic_reject(delivery.tag, requeue=False)
        await client.pause(2)
    assert await n2.drain("dlx.source") == [b"m", b"plain"]
    for queue in ("dlx.copy", "dlx.secret"):
        [death] = (await take_unseen(n2, queue))["x-death"]
        assert death["routing-keys"] == ["source", "copy"]


@story()
async def test_the_keys_outlast_several_deaths_and_a_wait_for_a_target(cluster):
    (node,) = await cluster.start(1)
    await node.declare("source", dead_letter_exchange="first")
    await node.declare("second", dead_letter_exchange="dlx", dead_letter_strategy="at-least-once")
    async with node.client() as client:
        await declare_exchange(client, "first", "direct", ["second"], key="secret")
    await node.publish("source", b"m", headers=HEADERS)
    await take_unseen(node, "source")
    await take_unseen(node, "second")
    await node.declare("last")
    async with node.client() as client:
        await declare_exchange(client, "dlx", "direct", ["last"], key="secret")
    await trio.sleep(2)
    assert len((await take_unseen(node, "last"))["x-death"]) == 2


@story()
async def test_a_dead_letter_routing_key_replaces_the_bcc_keys(cluster):
    (node,) = await cluster.start(1)
    await declare_bound(node, "dlx")
    await node.declare("source", **to("source") | {"dead_letter_exchange": "dlx"})
    await node.publish("source", b"m", headers=HEADERS)
    await take_unseen(node, "source")
    await take_unseen(node, "dlx.source")
    assert await node.drain("dlx.secret") == []


@pytest.mark.parametrize("held", [False, True], ids=["version 2", "version 1"])
@story()
async def test_a_message_for_a_queue_and_a_delayed_exchange_keeps_its_keys(cluster, held):
    (node,) = await cluster.start(1, hold_upgrade=held)
    await declare_bound(node, "later", "x-delayed-message", x_delayed_type="direct")
    await node.declare("now")
    async with node.client() as client:
        await declare_exchange(client, "both", "fanout", ["now"])
        await client.call(client.channel.exchange_bind, "later", "both")
    await node.publish("source", b"m", exchange="both", headers={**HEADERS, "x-delay": 500})
    await take_unseen(node, "now")
    await take_unseen(node, "later.secret")
    replica = cluster.replicas("now")[node]
    stored = [each for at in range(replica.state.index) for each in replica.operations_at(at + 1)]
    assert any(isinstance(each, EnqueueWithBcc) for each in stored) != held


@story()
async def test_the_keys_survive_an_http_publish_a_delay_and_a_move(cluster):
    (node,) = await cluster.start(1)
    await declare_bound(node, "later", "x-delayed-message", x_delayed_type="direct")
    await declare_bound(node, "dlx")
    await node.declare("moved", dead_letter_exchange="dlx")
    api, properties = Api(node), {"headers": {**HEADERS, "x-delay": 500}}
    message = {"routing_key": "source", "payload": "m", "properties": properties}
    await api.ok("POST", "exchanges/%2F/later/publish", message)
    await trio.sleep(1)
    await api.ok("POST", "queues/%2F/later.source/move", {"destination": "moved"})
    await take_unseen(node, "moved")
    await take_unseen(node, "dlx.secret")
