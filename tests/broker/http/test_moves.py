"""Replaying dead letters, and moves that run in the cluster."""

import pytest
import trio

from broker.queues.fifo import move_scan
from chaos.sim.backups import SimulatedBackups
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.story import story
from tests.broker.http.support import Api, start

BODIES = [b"%d" % number for number in range(30)]
TO_DEAD = {"dead_letter_exchange": "", "dead_letter_routing_key": "dead"}


@pytest.fixture
def small_batches(monkeypatch):
    monkeypatch.setattr(move_scan, "BATCH_MESSAGES", 4)


async def ended(api, queue, move):
    while (move := await api.get(f"queues/%2F/{queue}/moves/{move['id']}"))["state"] == "running":
        await trio.sleep(0.1)
    return move


async def replay(api, **filters):
    return await ended(api, "dead", await api.ok("POST", "queues/%2F/dead/replay", filters))


async def reject_all(api, queue):
    await api.ok(
        "POST", f"queues/%2F/{queue}/get", {"count": 99, "ackmode": "reject_requeue_false"}
    )
    await trio.sleep(1)


async def batch_under_way(cluster, queue):
    leader = await cluster.leader(queue)
    moves = cluster.replicas(queue)[leader].machine.moves
    while not any(move.moved and move.batch for move in moves.runnable()):
        await trio.sleep(0.0002)
    return leader


@story()
async def test_a_dead_letter_returns_to_its_own_queue_alone_with_its_routing_key(cluster):
    apis, node = await start(cluster, 3), cluster.nodes[0]
    for queue in ("dead", "bystander"):
        await node.declare(queue)
    await node.declare("orders", **TO_DEAD)
    async with node.client() as client:
        for queue in ("orders", "bystander"):
            await client.call(client.channel.queue_bind, queue, "amq.topic", "order.*")
        publisher = await Publisher.on(client)
        publisher.send("order.paid", *BODIES, exchange="amq.topic", headers={"kind": 1})
        await publisher.confirmed()
    await node.publish("dead", b"no dead letter")
    await reject_all(apis[1], "orders")

    assert (await replay(apis[2])).items() >= {"moved": 30, "refusals": {}}.items()
    [first] = await apis[0].get("queues/%2F/orders/messages", count=1)
    assert (first["exchange"], first["routing_key"]) == ("amq.topic", "order.paid")
    assert first["properties"]["headers"]["kind"] == 1
    assert await node.drain("orders") == await node.drain("bystander") == BODIES
    assert await node.drain("dead") == [b"no dead letter"]
    [entry] = await apis[0].get("audit", action="queue.replay")
    assert (entry["name"], entry["user"]) == ("dead", "admin")


@story()
async def test_filters_choose_dead_letters_and_the_others_keep_their_places(cluster, small_batches):
    [api], [node] = await start(cluster), cluster.nodes
    await node.declare("dead", "classic")
    await node.declare("a", **TO_DEAD)
    await node.declare("b", **TO_DEAD)
    await node.publish("a", b"old")
    await reject_all(api, "a")
    await trio.sleep(600)
    await node.publish("a", b"expired", expiration="0")
    for number in range(3):
        await node.publish("b", b"b%d" % number, headers={"tenant": number, "vip": True})
    await reject_all(api, "b")

    for filters, queue, bodies in [
        ({"queue": "a", "newer_than_ms": 500_000, "reason": "rejected"}, "a", []),
        ({"headers": {"tenant": "1", "vip": "true"}}, "b", [b"b1"]),
        ({"reason": "expired"}, "a", [b"expired"]),
        ({"queue": "b", "count": 1}, "b", [b"b0"]),
    ]:
        assert (await replay(api, **filters))["moved"] == len(bodies)
        assert await node.drain(queue) == bodies
    left = await api.get("queues/%2F/dead/messages")
    assert [(m["payload"], m["redelivered"]) for m in left] == [("old", False), ("b2", False)]
    assert (await replay(api, older_than_ms=500_000))["moved"] == 1
    assert await node.drain("a") == [b"old"]
    assert "unknown field" in (await api("POST", "queues/%2F/dead/replay", {"qeue": "a"})).reason


@story()
async def test_a_full_or_deleted_queue_holds_up_no_other(cluster, small_batches):
    [api], [node] = await start(cluster), cluster.nodes
    await node.declare("dead")
    for queue in ("full", "gone", "fine"):
        await node.declare(queue, "classic", **TO_DEAD)
    for body in BODIES[:4]:
        for queue in ("full", "gone", "fine"):
            await node.publish(queue, queue.encode() + body, expiration="0")
    await node.delete("gone")
    await api.set_policy("p", "full", {"max-length": 2, "overflow": "reject-publish-dlx"})
    await trio.sleep(1)

    report = await replay(api)
    assert (report["moved"], sorted(report["refusals"])) == (6, ["full", "gone"])
    assert await node.drain("full") == [b"full0", b"full1"]
    assert await node.drain("fine") == [b"fine" + body for body in BODIES[:4]]
    await trio.sleep(1)
    assert await node.drain("dead") == b"gone0 gone1 full2 gone2 full3 gone3".split()


@story()
async def test_a_message_that_dies_again_is_not_replayed_for_ever(cluster, small_batches):
    [api], [node] = await start(cluster), cluster.nodes
    await node.declare("dead")
    await node.declare("orders", message_ttl=0, **TO_DEAD)
    await node.publish("orders", *BODIES)
    await trio.sleep(1)
    assert (await replay(api))["moved"] == 30
    await trio.sleep(1)
    assert await node.drain("dead") == BODIES


@pytest.mark.parametrize("kind", ["quorum", "stream"])
@story()
async def test_a_move_outlives_the_node_that_began_and_ran_it(cluster, small_batches, kind):
    n1, _, _ = await cluster.start(3, workers=2)
    await n1.declare("parked")
    await n1.declare("jobs", kind)
    await n1.publish("parked", *BODIES)
    api = Api(await cluster.leader("parked"))
    move = await api.ok("POST", "queues/%2F/parked/moves", {"destination": "jobs"})
    (leader := await batch_under_way(cluster, "parked")).cut_power()

    api = Api(cluster.others(leader)[0])
    assert (await ended(api, "parked", move))["moved"] == 30
    moved = await api.get("queues/%2F/jobs/messages", count=99)
    assert [each["payload"].encode() for each in moved] == BODIES
    assert (await api.get("queues/%2F/parked"))["messages"] == 0


@story()
async def test_a_restored_stream_does_not_take_a_new_move_for_an_old_one(cluster, tmp_path):
    [api], [old] = await start(cluster), cluster.nodes
    [new] = await cluster.add_peer().start(1)
    for node in old, new:  # The queue gets the same group in both clusters.
        await node.declare("parked")
    await old.declare("log", "stream")
    await old.publish("parked", *BODIES[:3])
    await api.ok("POST", "queues/%2F/parked/move", {"destination": "log"})
    await SimulatedBackups(cluster, tmp_path).backup()
    await SimulatedBackups(cluster.peer, tmp_path).restore()

    await new.publish("parked", *BODIES[3:5])
    await Api(new).ok("POST", "queues/%2F/parked/move", {"destination": "log"})
    stored = await Api(new).get("queues/%2F/log/messages")
    assert [each["payload"].encode() for each in stored] == BODIES[:5]


@story()
async def test_a_batch_waits_for_a_destination_that_died_with_it(cluster, small_batches):
    nodes = await cluster.start(3)
    await nodes[0].declare("parked")
    await nodes[0].publish("parked", *BODIES)
    leader = await cluster.leader("parked")
    home, api = cluster.others(leader)[0], Api(leader)
    await home.declare("jobs", "classic")
    move = await api.ok("POST", "queues/%2F/parked/moves", {"destination": "jobs"})
    await batch_under_way(cluster, "parked")
    home.crash()
    await trio.sleep(30)
    waiting = await api.ok("DELETE", f"queues/%2F/parked/moves/{move['id']}")
    assert (waiting["state"], waiting["under_way"]) == ("running", 4)

    home.start()
    assert (await ended(api, "parked", move))["state"] == "cancelled"
    moved, left = await leader.drain("jobs"), await leader.drain("parked")
    assert moved + left == BODIES and left


@story()
async def test_requeued_messages_move_first_and_unacknowledged_ones_stay(cluster, small_batches):
    [api], [node] = await start(cluster), cluster.nodes
    await node.declare("parked")
    await node.declare("jobs")
    await node.publish("parked", *BODIES)
    async with node.client() as client:
        await (await Consumer.on(client, "parked", prefetch=2)).received(2)
        await api.ok("POST", "queues/%2F/parked/get", {"count": 6, "ackmode": "ack_requeue_true"})
        assert (await api.ok("POST", "queues/%2F/parked/move", {"destination": "jobs"}))[
            "moved"
        ] == 28
    await trio.sleep(1)
    assert await node.drain("parked") + await node.drain("jobs") == BODIES


@story()
async def test_one_message_is_removed_or_moved_by_its_position(cluster):
    [api], [node] = await start(cluster), cluster.nodes
    await node.declare("jobs")
    await node.declare("parked")
    await node.publish("jobs", *BODIES[:6])
    ids = [each["id"] for each in await api.get("queues/%2F/jobs/messages")]
    await api.ok("DELETE", "queues/%2F/jobs/messages/2", id=ids[2])
    again = await api("DELETE", "queues/%2F/jobs/messages/2", id=ids[2])
    assert "another message at that position" in again.reason
    assert "no ready message" in (await api("DELETE", "queues/%2F/jobs/messages/5")).reason
    assert "whole number" in (await api("DELETE", "queues/%2F/jobs/messages/-1")).reason
    result = await api.ok("POST", "queues/%2F/jobs/move", {"destination": "parked", "offset": 3})
    assert result == {"moved": 1, "remaining": 4, "refusal": None}
    assert (await node.drain("jobs"), await node.drain("parked")) == (b"0 1 3 5".split(), [b"4"])


@story()
async def test_rights_are_those_of_consuming_and_publishing(cluster):
    [api], [node] = await start(cluster), cluster.nodes
    await node.declare("dead")
    await node.declare("jobs")
    reader = await api.add_user("reader", "management", write="")
    writer = await api.add_user("writer", "management", read="")
    for login in (reader, writer):
        for route, body in [("replay", {}), ("moves", {"destination": "jobs"})]:
            assert (await api("POST", f"queues/%2F/dead/{route}", body, auth=login)).status == 401
    assert (await api("DELETE", "queues/%2F/dead/messages/0", auth=writer)).status == 401
    assert await api.get("queues/%2F/dead/moves", auth=reader) == []


@story()
async def test_only_the_released_move_works_while_an_upgrade_is_held(cluster):
    [api], [node] = await start(cluster, hold_upgrade=True), cluster.nodes
    await node.declare("dead")
    await node.declare("jobs")
    await node.publish("dead", *BODIES)
    assert "every node is upgraded" in (await api("POST", "queues/%2F/dead/replay", {})).reason
    assert (await api("POST", "queues/%2F/dead/moves", {"destination": "jobs"})).status == 409
    assert (await api.ok("POST", "queues/%2F/dead/move", {"destination": "jobs"}))["moved"] == 30
    assert await node.drain("jobs") == BODIES
