"""The figures that RabbitMQ's monitors read have true values."""

import pytest
import trio

from broker.model.node_limits import NodeLimits
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.story import story
from tests.broker.http.support import start


@pytest.mark.parametrize("workers", [1, 3])
@story()
async def test_the_head_timestamp_is_that_of_the_oldest_message_even_if_delivered(cluster, workers):
    api, _ = await start(cluster, 2, workers=workers)
    _, n2 = cluster.nodes
    await n2.declare("orders", "classic")

    async def head():
        [listed] = await api.get("queues")
        single = await api.get("queues/%2F/orders")
        assert single["head_message_timestamp"] == listed["head_message_timestamp"]
        return listed["head_message_timestamp"]

    assert await head() is None
    await n2.publish("orders", b"first", timestamp=10)
    await n2.publish("orders", b"second", timestamp=20)
    await n2.publish("orders", b"undated")
    async with n2.client() as client:
        consumer = await Consumer.on(client, "orders", prefetch=1)
        for count, expected in enumerate([10, 20, None], 1):
            await consumer.received(count)
            assert await head() == expected
            await consumer.ack_all()


@story()
async def test_a_queue_shows_what_is_persistent_and_whether_its_consumers_keep_up(cluster):
    [api], [n1] = await start(cluster), cluster.nodes
    await n1.declare("orders", "classic")
    await n1.publish("orders", b"transient", delivery_mode=1)
    await n1.publish("orders", b"kept", delivery_mode=2)

    async def shown(*fields):
        queue = await api.get("queues/%2F/orders")
        return [queue[field] for field in fields]

    assert await shown("messages_persistent", "message_bytes_persistent") == [1, 4]
    assert await shown("consumer_utilisation", "exclusive_consumer_tag") == [0, None]
    async with n1.client() as client:
        consumer = await Consumer.on(client, "orders", 1, exclusive=True, consumer_tag="only")
        await consumer.received(1)
        assert await shown("consumer_utilisation", "messages_persistent") == [0, 1]
        await consumer.ack_all()
        await consumer.received(2)
        assert await shown("consumer_utilisation", "exclusive_consumer_tag") == [1, "only"]


@story()
async def test_a_channel_counts_what_is_unconfirmed_and_uncommitted(cluster):
    [api], [n1] = await start(cluster), cluster.nodes
    await n1.declare("orders", "quorum", consumer_timeout=90_000)
    await n1.publish("orders", b"1", b"2")
    async with n1.client() as client:
        await client.call(client.channel.tx_select)
        consumer = await Consumer.on(client, "orders")
        await consumer.received(2)
        await consumer.ack_all()
        await client.pause(0.1)
        [channel], [shown] = await api.get("channels"), await api.get("consumers")
        assert (channel["acks_uncommitted"], shown["consumer_timeout"]) == (2, 90_000)
    async with n1.client() as client:
        publisher = await Publisher.on(client)
        n1.hang_disk()
        publisher.send("orders", b"3", b"4", b"5")
        await client.pause(0.5)
        assert await api.get("channels", columns="messages_unconfirmed") == [
            {"messages_unconfirmed": 3}
        ]
        n1.release_disk()
        await publisher.confirmed()
        assert (await api.get("channels"))[0]["messages_unconfirmed"] == 0


@story()
async def test_churn_and_unroutable_messages_are_summed_over_the_nodes(cluster):
    api, _ = await start(cluster, 2)
    await api.get("overview")
    for node in cluster.nodes:
        await node.publish("nowhere", b"m", b"m")
    await trio.sleep(10)
    overview = await api.get("overview")
    churn, messages = overview["churn_rates"], overview["message_stats"]
    assert (churn["connection_created"], churn["channel_closed"]) == (2, 2)
    assert churn["connection_created_details"]["rate"] == pytest.approx(0.2, abs=0.03)
    assert messages["drop_unroutable"] + messages["return_unroutable"] == messages["confirm"] == 4

    ann = await api.add_user("ann", "management")
    assert "confirm" not in (await api.get("overview", auth=ann))["message_stats"]
    assert (await api("GET", "whoami", auth=("ann", "wrong"))).status == 401
    failed = {r["protocol"]: r["auth_attempts_failed"] for r in await api.get("auth/attempts/n1")}
    assert failed == {"http": 1, "amqp091": 0}


@story()
async def test_checks_fail_for_a_missing_node_and_a_queue_without_a_leader(cluster):
    api, *_ = await start(cluster, 3)
    n1, n2, n3 = cluster.nodes
    await n1.declare("orders", "quorum")
    leaderless = "quorum-queues-without-elected-leaders"
    checks = [
        "reached-target-cluster-size",
        f"{leaderless}/all-vhosts",
        f"{leaderless}/vhost/%2F/pattern/^ord",
        f"{leaderless}/all-vhosts/pattern/other",
    ]

    async def statuses():
        return [(await api("GET", f"health/checks/{check}")).status for check in checks]

    assert await statuses() == [200, 200, 200, 200]
    n2.crash()
    n3.crash()
    await trio.sleep(10)
    assert await statuses() == [503, 503, 503, 200]
    assert await api.get("nodes/n2/memory") == {"memory": "not_available"}


@story()
async def test_a_check_fails_while_the_node_has_all_the_connections_that_it_may(cluster):
    [api] = await start(cluster, node_limits=NodeLimits(connections=1))
    check = "health/checks/below-node-connection-limit"
    assert (await api("GET", check)).status == 200
    async with cluster.nodes[0].client():
        assert (await api("GET", check)).status == 503


@story()
async def test_the_product_can_be_renamed(cluster):
    [api] = await start(cluster, product_name="RabbitMQ")
    assert (await api.get("overview"))["product_name"] == "RabbitMQ"
    assert cluster.nodes[0].parts.broker.server_properties()["product"] == "RabbitMQ"
