"""The delayed exchange, and delayed retry."""

import pytest
import trio

from chaos.history import Delivered
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.story import story
from chaos.workloads.queue_features import NotDueBefore, nothing_comes_early
from tests.broker.queues.fifo.support import declare_exchange, refusal, to, without_majority

DELAYED = "x-delayed-message"


async def declare_later(node, queue="jobs"):
    await node.declare(queue)
    async with node.client() as client:
        await declare_exchange(client, "later", DELAYED, [queue], x_delayed_type="direct")
    return node.parts.catalog.now.vhosts["/"].exchanges["later"].record.group


async def postpone(node, delay, *bodies, key="key", **headers):
    await node.publish(key, *bodies, exchange="later", headers={"x-delay": delay, **headers})


@story()
async def test_delayed_messages_come_when_due_and_outlive_their_leader(cluster):
    n1, *_ = await cluster.start(3)
    delay_group = await declare_later(n1)
    await postpone(n1, 40_000, b"last")
    await postpone(n1, "20000", b"second")
    await postpone(n1, -5, b"at once")
    assert await n1.drain("jobs") == [b"at once"]

    leader = await cluster.leader(delay_group)
    leader.crash()
    survivor = await cluster.leader(delay_group, but=leader)
    await trio.sleep(15)
    assert await survivor.drain("jobs") == []
    async with survivor.client() as client:
        consumer = await Consumer.on(client, "jobs")
        await consumer.received(2)
    found = [(each.body, each.properties.headers) for each in consumer.deliveries]
    assert found == [(b"second", {"x-delay": -20_000}), (b"last", {"x-delay": -40_000})]


@story()
async def test_a_delayed_message_survives_a_restart_and_follows_the_bindings_of_its_day(cluster):
    (node,) = await cluster.start(1)
    await declare_later(node)
    await postpone(node, 9000, b"hidden", key="nowhere", BCC=["new"])
    await postpone(node, 9000, b"unroutable", key="nowhere")
    node.restart()
    await cluster.ready()
    async with node.client() as client:
        await client.call(client.channel.queue_bind, "jobs", "later", "new")
        consumer = await Consumer.on(client, "jobs")
        await client.pause(12)
    [delivery] = consumer.deliveries
    assert (delivery.body, delivery.properties.headers) == (b"hidden", {"x-delay": -9000})


@story()
async def test_a_large_batch_keeps_its_order_and_leaves_nothing_behind(cluster):
    (node,) = await cluster.start(1)
    delay_group = await declare_later(node)
    bodies = [b"%0200d" % number for number in range(1500)]
    await postpone(node, 500, *bodies)
    async with node.client() as client:
        consumer = await Consumer.on(client, "jobs")
        await consumer.received(len(bodies))
        await client.pause(1)
    assert consumer.bodies == bodies
    assert not node.groups[delay_group].machine.snapshot()[1]


@story()
async def test_a_healthy_queue_gets_its_delayed_message(cluster):
    (node,) = await cluster.start(1)
    await declare_later(node, "healthy")
    await node.declare("full", max_length=1, overflow="reject-publish")
    async with node.client() as client:
        await client.call(client.channel.queue_bind, "full", "later", "full")
    bodies = [b"%d" % number for number in range(2600)]
    await postpone(node, 100, *bodies, key="full")
    await trio.sleep(2)
    await postpone(node, 100, b"due")
    await trio.sleep(1)
    assert await node.drain("healthy") == [b"due"]

    async with node.client() as client:
        consumer = await Consumer.on(client, "full")
        await consumer.received(len(bodies))
        await client.pause(3)
    assert consumer.bodies == bodies


@story()
async def test_a_due_message_outlives_a_target_that_is_deleted_without_storing_it(cluster):
    n1, n2, n3 = await without_majority(cluster, "jobs")
    async with n1.client() as client:
        await declare_exchange(client, "later", DELAYED, ["jobs"], x_delayed_type="direct")
    await postpone(n1, 100, b"a", b"b")
    await trio.sleep(10)
    await n2.delete("jobs")
    await trio.sleep(10)
    await declare_later(n3)
    await trio.sleep(5)
    assert await n1.drain("jobs") == [b"a", b"b"]


@story()
async def test_a_due_message_is_not_dropped_as_unroutable_without_the_metadata_leader(cluster):
    async def unreachable():
        await trio.sleep_forever()

    (node,) = await cluster.start(1)
    delay_group, inside = await declare_later(node), node.parts.cluster.metadata
    await postpone(node, 1000, b"bound late", key="late")
    await postpone(node, 1000, b"never bound", key="never")
    await postpone(node, 2000, b"routed")
    inside.catch_up = unreachable
    await trio.sleep(10)
    assert node.groups[delay_group].machine.figures()["messages_dlx"] == 2
    assert await node.drain("jobs") == [b"routed"]
    async with node.client() as client:
        await client.call(client.channel.queue_bind, "jobs", "later", "late")
    del inside.catch_up
    await trio.sleep(5)
    assert await node.drain("jobs") == [b"bound late"]
    assert node.groups[delay_group].machine.figures()["messages_dlx"] == 0


@story()
async def test_deleting_the_exchange_deletes_what_waits_in_it(cluster):
    (node,) = await cluster.start(1)
    delay_group = await declare_later(node)
    await postpone(node, 5000, b"never")
    async with node.client() as client:
        await client.call(client.channel.exchange_delete, "later")
    await declare_later(node)
    await trio.sleep(10)
    assert (await node.drain("jobs"), delay_group in node.groups) == ([], False)


@story()
async def test_a_dead_letter_may_be_delayed_by_an_exchange_named_like_its_queue(cluster):
    (node,) = await cluster.start(1)
    await declare_later(node)
    await node.declare("later", message_ttl=1, **to("key") | {"dead_letter_exchange": "later"})
    await node.publish("later", b"m", headers={"x-delay": 3000})
    await trio.sleep(2)
    assert await node.drain("jobs") == []
    await trio.sleep(2)
    assert await node.drain("jobs") == [b"m"]


@story()
async def test_a_delayed_exchange_needs_a_type_to_route_by(cluster):
    (node,) = await cluster.start(1)
    for arguments in ({}, {"x_delayed_type": DELAYED}, {"x_delayed_type": 7}):

        async def act(client, arguments=arguments):
            await declare_exchange(client, "later", DELAYED, **arguments)

        assert (await refusal(node.client(), act)).startswith("406 PRECONDITION_FAILED - Invalid")
    assert len(node.groups) == 1


@pytest.mark.parametrize("kind", ["classic", "quorum"])
@pytest.mark.parametrize(
    ("retry_type", "waits_s"),
    [("all", [2, 2, 4, 5, 5]), ("failed", [0, 2, 4, 5, 0]), ("returned", [2, 0, 0, 0, 5])],
)
@story()
async def test_retries_wait_longer_with_each_failure(cluster, kind, retry_type, waits_s):
    (node,) = await cluster.start(1)
    retry = {"delayed_retry_type": retry_type, "delayed_retry_min": 2000, "delayed_retry_max": 5000}
    await node.declare("jobs", kind, **retry)
    async with node.client() as client:
        (await Publisher.on(client)).send("jobs", b"m")
        consumer, waited_s = await Consumer.on(client, "jobs"), []
        await consumer.received(1)
        nack, reject = client.channel.basic_nack, client.channel.basic_reject
        for tag, give_back in enumerate((nack, reject, reject, reject, nack), 1):
            started_s = trio.current_time()
            give_back(tag, requeue=True)
            await consumer.received(tag + 1)
            waited_s.append(round(trio.current_time() - started_s))
    assert waited_s == waits_s
    counts = {"x-acquired-count": 5, "x-delivery-count": 3} if kind == "quorum" else None
    assert consumer.deliveries[-1].properties.headers == counts


@story()
async def test_delays_keep_running_after_a_clock_that_was_a_day_ahead_is_set_right(cluster):
    (node,) = await cluster.start(1)
    await declare_later(node)
    node.clock_offset_ms = 86_400_000
    await postpone(node, 5000, b"before")
    node.clock_offset_ms = 0
    await trio.sleep(60)
    await postpone(node, 5000, b"after")
    await trio.sleep(4)
    assert await node.drain("jobs") == [b"before"]
    await trio.sleep(3)
    assert await node.drain("jobs") == [b"after"]


def test_the_simulators_checker_notices_an_early_message():
    embargo = NotDueBefore("m", wait_s=2, at_s=10)
    early, late = (Delivered("m", "q", "consumer", at_s=at_s) for at_s in (11.5, 12))
    assert [v.what for v in nothing_comes_early([embargo, early, late])] == ["m came 0.500 s early"]
