"""Only its queue's commit confirms a routed message. Any other ending is a nack or an error."""

import pytest
import trio

from broker.queues.fifo.operations import Close
from chaos.sim.clients import Publisher
from chaos.sim.story import story
from cluster.metadata import MarkGroupLost
from tests.broker.http.support import Api
from tests.broker.protocols.stream.support import numbered
from tests.broker.queues.fifo.support import declare_exchange, without_majority


def lose(cluster, node, queue):
    node.parts.cluster.metadata.submit(MarkGroupLost(cluster.group_id(queue), "its disk is gone"))


@pytest.mark.parametrize("kind", ["quorum", "stream"])
@story()
async def test_publishes_that_no_disk_ever_held_are_not_acked(cluster, kind):
    n1, n2, _ = await without_majority(cluster, "target", kind)
    async with n1.client(stall_s=120) as client:
        publisher = await Publisher.on(client)
        publisher.send("target", b"a", b"b", b"c")
        await client.pause(60)
        assert publisher.unanswered
        await n2.delete("target")
        await publisher.answered()
    assert (publisher.acked, publisher.nacked) == ([], [1, 2, 3])


@story()
async def test_a_publish_that_follows_the_closing_of_its_queue_is_nacked(cluster):
    n1, *_ = await cluster.start(3)
    await n1.declare("jobs")
    leader = await cluster.leader("jobs")
    catalog = leader.parts.catalog
    catalog.submit = lambda change: None  # The deletion's second half is slow to come.
    await leader.parts.queues.open(catalog.now.vhosts["/"].queues["jobs"]).call(
        Close(if_unused=False, if_empty=False)
    )
    async with n1.client() as client:
        (publisher := await Publisher.on(client)).send("jobs", b"late")
        await publisher.answered()
    assert publisher.nacked == [1]


@story()
async def test_a_delayed_publish_is_nacked_when_its_exchange_is_deleted_without_a_majority(cluster):
    n1, n2, n3, n4, n5 = await cluster.start(5)
    async with n1.client(stall_s=120) as client:
        await declare_exchange(client, "later", "x-delayed-message", x_delayed_type="direct")
        delay_group = n1.parts.catalog.now.vhosts["/"].exchanges["later"].record.group
        cluster.move(delay_group, [n3, n4, n5], 3)
        await client.pause(10)
        n4.crash()
        n5.crash()
        publisher = await Publisher.on(client)
        publisher.send("key", b"m", exchange="later", headers={"x-delay": 1000})
        await client.pause(10)
        async with n2.client() as other:
            await other.call(other.channel.exchange_delete, "later")
        await publisher.answered()
    assert publisher.nacked == [1]


@pytest.mark.parametrize("kind", ["quorum", "stream"])
@story()
async def test_a_lost_queue_confirms_nothing_however_many_nodes_it_lists(cluster, kind):
    n1, n2, n3 = await without_majority(cluster, "target", kind)
    async with n1.client() as client:
        (waiting := await Publisher.on(client)).send("target", b"before")
        await client.pause(5)
        lose(cluster, n2, "target")
        await waiting.answered()
    assert waiting.nacked == [1]
    for node in (n1, n2, n3):  # Only n1 has had the queue in use.
        async with node.client() as client:
            (publisher := await Publisher.on(client)).send("target", b"after")
            await publisher.answered()
        assert publisher.nacked == [1]


@pytest.mark.parametrize("ending", ["deleted", "lost"])
@story()
async def test_a_stream_protocol_publisher_is_dropped_without_a_confirm(cluster, ending):
    n1, n2, _ = await without_majority(cluster, "log", "stream")
    async with n1.stream_client() as client:
        await client.declare_publisher(0, "log")
        client.send(numbered(1, 2))
        await client.pause(5)
        if ending == "deleted":
            await n2.delete("log")
        else:
            lose(cluster, n2, "log")
        await client.until(lambda: client.dropped, "a metadata update")
    assert not client.confirmed


@story()
async def test_an_http_publish_to_a_queue_that_is_deleted_meanwhile_is_an_error(cluster):
    n1, n2, _ = await without_majority(cluster, "target")
    cluster.nursery.start_soon(n2.delete, "target")
    message = {"routing_key": "target", "payload": "x"}
    answer = await Api(n1)("POST", "exchanges/%2F//publish", message)
    assert answer.status == 400 and answer.reason.startswith("Unable to publish message")


@story()
async def test_a_move_to_a_queue_that_is_deleted_meanwhile_leaves_the_messages_in_place(cluster):
    n1, n2, _ = await without_majority(cluster, "target")
    await n1.declare("source")
    await n1.publish("source", b"a", b"b")
    cluster.nursery.start_soon(n2.delete, "target")
    result = await Api(n1).ok("POST", "queues/%2F/source/move", {"destination": "target"})
    assert (result["moved"], result["remaining"]) == (0, 2)
    assert await n1.drain("source") == [b"a", b"b"]


@story()
async def test_unroutable_messages_and_direct_replies_are_confirmed(cluster):
    (node,) = await cluster.start(1)
    await node.publish("nowhere", b"m")
    await node.publish("amq.rabbitmq.reply-to.gone", b"m")
    await trio.sleep(1)
    assert node.parts.flow.unconfirmed_bytes == 0
