"""Browsing, getting and moving messages."""

import pytest
import trio

from chaos.sim.story import story
from tests.broker.http.support import Api, start

BODIES = [b"%d" % number for number in range(30)]
PEEK = {"count": 5, "ackmode": "ack_requeue_true"}


@pytest.mark.parametrize("kind", ["classic", "quorum"])
@story()
async def test_browsing_from_any_node_is_not_a_delivery(cluster, kind):
    apis = await start(cluster, 3)
    await cluster.nodes[0].declare("jobs", kind, delivery_limit=0)
    await cluster.nodes[0].publish("jobs", *BODIES)
    for api in apis:
        seen = await api.get("queues/%2F/jobs/messages", offset=28)
        assert [(each["offset"], each["payload"]) for each in seen] == [(28, "28"), (29, "29")]
    assert (await api.get("queues/%2F/jobs"))["message_stats"]["deliver_get"] == 0
    assert await cluster.nodes[1].drain("jobs") == BODIES


@story()
async def test_a_stream_is_browsed_by_offset_and_text_is_cut_between_characters(cluster):
    [api] = await start(cluster)
    await cluster.nodes[0].declare("log", "stream")
    await cluster.nodes[0].publish("log", *BODIES, "häst".encode())
    [last] = await api.get("queues/%2F/log/messages", offset=-1, truncate=2)
    assert (last["offset"], last["payload"], last["payload_bytes"]) == (30, "h", 5)


@story()
async def test_getting_with_requeue_never_uses_up_the_delivery_limit(cluster):
    [api] = await start(cluster)
    await cluster.nodes[0].declare("jobs", delivery_limit=1)
    await cluster.nodes[0].publish("jobs", *BODIES)
    for _ in range(4):
        got = await api.ok("POST", "queues/%2F/jobs/get", PEEK)
        assert [each["payload"] for each in got] == list("01234")
    assert await cluster.nodes[0].drain("jobs") == BODIES


@story()
async def test_a_move_stops_at_a_full_queue_and_keeps_the_rest_in_order(cluster):
    [api], [node] = await start(cluster), cluster.nodes
    await node.declare("parked", delivery_limit=0)
    await node.declare("jobs", max_length=10, overflow="reject-publish")
    await node.publish("parked", *BODIES)
    result = await api.ok("POST", "queues/%2F/parked/move", {"destination": "jobs"})
    assert (result["moved"], result["remaining"]) == (10, 20)
    assert "refused" in result["refusal"]
    assert await node.drain("jobs") == BODIES[:10]
    result = await api.ok("POST", "queues/%2F/parked/move", {"destination": "jobs", "count": 3})
    assert result == {"moved": 3, "remaining": 17, "refusal": None}
    assert await node.drain("jobs") + await node.drain("parked") == BODIES[10:]


@story()
async def test_a_move_that_could_drop_messages_is_refused(cluster):
    [api], [node] = await start(cluster), cluster.nodes
    await node.declare("parked")
    await node.declare("once", message_deduplication=True)
    await node.declare("log", "stream")
    await api.ok("PUT", "queues/%2F/fleeting", {"durable": False})
    await node.publish("parked", *BODIES)
    for destination, status in [("parked", 400), ("once", 400), ("fleeting", 400), ("gone", 404)]:
        answer = await api("POST", "queues/%2F/parked/move", {"destination": destination})
        assert answer.status == status
    assert await node.drain("parked") == BODIES


@pytest.mark.parametrize("after_s", [0.005, 0.01, 0.015])
@story()
async def test_a_power_cut_during_a_move_loses_and_doubles_nothing(cluster, after_s):
    apis, (first, second, _) = await start(cluster, 3), cluster.nodes
    await first.declare("parked")
    await first.declare("jobs")
    await first.publish("parked", *BODIES)
    with trio.move_on_after(after_s) as interrupted:
        await apis[0]("POST", "queues/%2F/parked/move", {"destination": "jobs"})
    assert interrupted.cancelled_caught
    first.cut_power()
    first.start()
    await cluster.ready()
    await trio.sleep(5)
    await Api(first).ok("POST", "queues/%2F/parked/move", {"destination": "jobs"})
    assert await second.drain("jobs") == BODIES


@story()
async def test_a_publish_that_is_not_stored_is_not_called_routed(cluster):
    [api] = await start(cluster)
    await cluster.nodes[0].declare("full", max_length=0, overflow="reject-publish")
    answer = await api("POST", "exchanges/%2F//publish", {"routing_key": "full", "payload": "x"})
    assert (answer.status, answer.reason) == (400, "Unable to publish message. Check queue limits.")
