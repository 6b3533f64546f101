"""Shovels and links between two simulated clusters, through particular failures."""

import pytest
import trio

from broker.bridges.amqp091.connection import ClientConnection
from broker.bridges.errors import RemoteError, background_tasks
from broker.protocols.amqp091 import methods as m
from chaos.sim.backups import SimulatedBackups
from chaos.sim.bridged_traffic import reports_of, uris_of
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.story import story
from tests.broker.diagnosis.support import kinds, the_finding
from tests.broker.http.support import Api, start
from tests.contract.sites import dashed, numbers

SHOVEL = "parameters/shovel/%2F/s"
UPSTREAM = "parameters/federation-upstream/%2F/u"


async def two_clusters(cluster, count=1):
    """The API of the near cluster's first node, that node, and the only node of the far cluster."""
    api, *_ = await start(cluster, count)
    [far] = await cluster.add_peer().start(1)
    return api, cluster.nodes[0], far


async def push(api, cluster, **keys):
    """Define a shovel from the queue `q` of the near cluster to that of the far one."""
    ends = {"src_uri": "amqp://", "dest_uri": uris_of(cluster.peer, cluster)}
    value = dashed(**ends | {"src_queue": "q", "dest_queue": "q", "reconnect_delay": 1} | keys)
    await api.ok("PUT", SHOVEL, {"value": value})


async def until_state(cluster, state, **options):
    def find():
        return next((each for each in reports_of(cluster) if each.state == state), None)

    return await cluster.until(find, **options)


async def take(node, count, queue="q", **options):
    """The next deliveries, of which there must be no more."""
    async with node.client() as client:
        consumer = await Consumer.on(client, queue, 1000, **options)
        await consumer.received(count)
        await consumer.ack_all()
        await client.pause(3)
    assert len(consumer.deliveries) == count
    return consumer


@pytest.mark.parametrize("harm", ["crash", "cut_power", "pause", "isolate", "stop"])
@story()
async def test_another_node_takes_a_shovel_over_within_seconds(cluster, harm):
    api, near, far = await two_clusters(cluster, 3)
    await near.declare("q")
    await push(api, cluster)
    first = cluster[(await until_state(cluster, "running")).node]
    other = cluster.others(first)[0]
    await other.publish("q", *numbers(20))

    if harm == "isolate":
        cluster.isolate(first)
    elif harm == "stop":
        await first.stop()
    else:
        getattr(first, harm)()

    def successors():
        return [r for r in reports_of(cluster) if r.node != first.name and r.state == "running"]

    await cluster.until(successors, within_s=2 if harm == "stop" else 6)
    await other.publish("q", *numbers(20, start=20))
    first.resume()
    cluster.heal()
    assert sorted((await take(far, 40)).bodies, key=int) == numbers(40)
    assert len(reports_of(cluster)) == 1


@story()
async def test_a_shovel_that_cannot_connect_says_why_backs_off_and_shows_no_password(cluster):
    api, near, far = await two_clusters(cluster, 3)
    await near.declare("q")
    await near.publish("q", b"waits")
    await push(api, cluster, dest_uri=f"amqp://admin:unspoken@{far.ip}")
    await trio.sleep(100)
    attempts = [line.at_s for line in cluster.timeline.find("login refused", far.name)]
    assert 5 <= len(attempts) <= 8 and attempts[-1] - attempts[-2] >= 30
    assert len(cluster.timeline.find("bridge is down")) == 1

    for each in map(Api, cluster.nodes):
        finding = await the_finding(each, "bridge_down")
        assert "Shovel 's' in vhost '/'" in finding["what"]
        assert f"amqp://{far.ip}: ACCESS_REFUSED" in finding["why"]
    shown = [
        await api.get(path) for path in ("shovels", "shovels/vhost/%2F/s", "diagnosis", "audit")
    ]
    assert "parameter.set" in str(shown)
    assert "unspoken" not in str(shown) + cluster.timeline.tail(10_000)

    far.crash()
    await trio.sleep(31)
    assert "Connection refused" in (await the_finding(api, "bridge_down"))["why"]
    far.start()
    await push(api, cluster)
    await until_state(cluster, "running")
    assert (await take(far, 1)).bodies == [b"waits"]
    assert "bridge_down" not in await kinds(api)


@pytest.mark.parametrize("state", ["refused", "blocked"])
@story()
async def test_a_destination_without_room_is_diagnosed_and_loses_nothing(cluster, state):
    api, near, far = await two_clusters(cluster)
    await near.declare("q", delivery_limit=1)
    await far.declare("q", max_length=5 if state == "refused" else 50, overflow="reject-publish")
    far.memory_used_bytes = 1 << 40 if state == "blocked" else 0
    await trio.sleep(2)
    await near.publish("q", *numbers(20))
    await push(api, cluster)
    await until_state(cluster, state)
    await trio.sleep(60)
    assert "Nothing is dropped" in (await the_finding(api, "bridge_down"))["advice"]
    far.memory_used_bytes = 0
    assert sorted(await drain_slowly(far, 20), key=int) == numbers(20)
    assert "bridge_down" not in await kinds(api)


async def drain_slowly(node, count):
    bodies = []
    while len(bodies) < count:
        await trio.sleep(3)
        bodies += await node.drain("q")
    return bodies


@story()
async def test_a_message_too_large_for_this_node_stays_at_its_source(cluster):
    [api], [near] = await start(cluster, max_message_bytes=5000), cluster.nodes
    [far] = await cluster.add_peer().start(1)
    await far.declare("q", delivery_limit=1)
    await far.publish("q", bytes(6000))
    await push(api, cluster, src_uri=uris_of(cluster.peer, cluster), dest_uri="amqp://")
    await trio.sleep(60)
    assert "5000" in (await the_finding(api, "bridge_down"))["why"]
    await api.ok("DELETE", SHOVEL)
    await trio.sleep(1)
    assert (await near.drain("q"), await far.drain("q")) == ([], [bytes(6000)])


@pytest.mark.parametrize(("is_trusted", "user_id"), [(False, None), (True, "admin")])
@story()
async def test_a_link_keeps_a_user_id_only_if_it_is_trusted(cluster, is_trusted, user_id):
    api, near, far = await two_clusters(cluster)
    for node in near, far:
        await node.declare("q")
    await far.publish("q", b"signed", user_id="admin")
    value = upstream_of(cluster) | {"trust-user-id": is_trusted}
    await api.ok("PUT", UPSTREAM, {"value": value})
    await api.set_policy("federate", "^q$", {"federation-upstream": "u"})
    [delivery] = (await take(near, 1)).deliveries
    assert delivery.properties.user_id == user_id


@story()
async def test_a_promoted_standby_goes_on_from_the_same_offsets_and_takes_no_more_copies(cluster):
    api, near, far = await two_clusters(cluster)
    await near.declare("q", "stream")
    await near.publish("q", *numbers(10))
    await push(api, cluster, dest_keep_offsets=True, src_consumer_args={"x-stream-offset": 6})
    await cluster.until(lambda: [each for each in reports_of(cluster) if each.forwarded == 4])
    await api.ok("DELETE", SHOVEL)
    await far.publish("q", b"promoted")

    await near.publish("q", *numbers(5, start=10))
    await push(api, cluster, dest_keep_offsets=True)
    await until_state(cluster, "refused")
    consumer = await take(far, 3, arguments={"x-stream-offset": 8})
    assert consumer.bodies == [b"8", b"9", b"promoted"]


@story()
async def test_a_deletion_that_an_upstream_carries_out_late_leaves_the_link_its_routes(
    cluster, monkeypatch
):
    api, near, far = await two_clusters(cluster)
    await federate_fanout(api, cluster)
    call, late = ClientConnection.call, []

    async def hold_one_deletion_back(connection, request, reply_type):
        if isinstance(request, m.ExchangeDelete) and not late:
            late.append(request.exchange)
            raise RemoteError("the upstream's node is frozen")
        return await call(connection, request, reply_type)

    monkeypatch.setattr(ClientConnection, "call", hold_one_deletion_back)
    near.parts.bridge_runner.restart(reports_of(cluster)[0].key)
    await until_state(cluster, "failed")
    await until_state(cluster, "running")
    async with far.client() as client:
        await client.call(client.channel.exchange_delete, *late)
    await publish_to_fanout(far, b"routed")
    assert (await take(near, 1)).bodies == [b"routed"]
    exchanges = [each["name"] for each in await Api(far).get("exchanges")]
    assert sum(name.startswith("federation: ") for name in exchanges) == 1


async def publish_to_fanout(node, *bodies):
    async with node.client() as client:
        publisher = await Publisher.on(client)
        publisher.send("", *bodies, exchange="amq.fanout")
        await publisher.confirmed()


async def federate_fanout(api, cluster, **keys):
    await cluster.nodes[0].declare("q")
    await api.ok("POST", "bindings/%2F/e/amq.fanout/q/q", {})
    await api.ok("PUT", UPSTREAM, {"value": upstream_of(cluster) | dashed(**keys)})
    await api.set_policy("federate", "^amq.fanout$", {"federation-upstream": "u"})
    await until_state(cluster, "running")


@story()
async def test_a_renamed_cluster_leaves_a_queue_that_its_namesake_uses(cluster):
    api, near, far = await two_clusters(cluster)
    await federate_fanout(api, cluster)
    async with far.client() as client:
        namesake = await Consumer.on(client, "federation: amq.fanout -> n1", 10)
        await api.ok("PUT", "cluster-name", {"name": "paris"})
        await client.pause(3)
        await publish_to_fanout(far, b"both")
        await namesake.received(1)
    assert (await take(near, 1)).bodies == namesake.bodies == [b"both"]


@pytest.mark.parametrize("is_stopped", [False, True])
@story()
async def test_a_renamed_cluster_empties_and_deletes_its_links_former_queue(cluster, is_stopped):
    api, near, far = await two_clusters(cluster)
    await federate_fanout(api, cluster, prefetch_count=3)
    if is_stopped:
        await api.ok("POST", UPSTREAM + "/stop")
        await trio.sleep(1)
    await publish_to_fanout(far, *numbers(20))
    await api.ok("PUT", "cluster-name", {"name": "paris"})
    await api.ok("POST", UPSTREAM + "/start")
    await trio.sleep(5)
    await publish_to_fanout(far, b"20")

    assert (await take(near, 21)).bodies == numbers(21)
    left = [each["name"] for kind in ("queues", "exchanges") for each in await Api(far).get(kind)]
    name = "federation: amq.fanout -> paris"
    assert [each for each in left if each.startswith("federation")] == [name, f"{name} A"]
    await api.ok("DELETE", "policies/%2F/federate")
    await trio.sleep(1)
    assert await Api(far).get("queues") == []
    assert near.parts.catalog.now.bridges.link_cluster_names == {}


@pytest.mark.parametrize("offset", ["first", "next"])
@story()
async def test_a_shovel_keeps_its_place_in_a_stream_whose_cluster_is_renamed(cluster, offset):
    api, near, far = await two_clusters(cluster)
    await far.declare("q", "stream")
    ends = {"src_uri": uris_of(cluster.peer, cluster), "dest_uri": "amqp://"}
    await push(api, cluster, **ends, src_consumer_args={"x-stream-offset": offset})
    await until_state(cluster, "running")
    await far.publish("q", b"0")
    await trio.sleep(2)
    await api.ok("POST", SHOVEL + "/stop")
    await trio.sleep(1)
    await far.publish("q", b"1")
    await Api(far).ok("PUT", "cluster-name", {"name": "london"})
    await api.ok("POST", SHOVEL + "/start")
    await trio.sleep(3)
    assert await near.drain("q") == numbers(2)


def upstream_of(cluster):
    return {"uri": uris_of(cluster.peer, cluster), "reconnect-delay": 1}


async def test_a_failure_at_the_moment_of_a_cancellation_does_not_escape():
    with trio.CancelScope() as scope:
        async with background_tasks() as tasks:
            tasks.start_soon(trio.sleep_forever)
            scope.cancel()
            raise RemoteError("it has closed the connection")
    assert scope.cancelled_caught


@pytest.mark.parametrize("is_same_broker", [True, False])
@story()
async def test_a_renamed_upstream_takes_over_the_links_queue(cluster, is_same_broker):
    api, near, far = await two_clusters(cluster)
    await federate_fanout(api, cluster)
    renamed = upstream_of(cluster) if is_same_broker else {"uri": "amqp://"}
    await api.ok("PUT", UPSTREAM + "2", {"value": renamed, "stopped": True})
    await api.set_policy("federate", "^amq.fanout$", {"federation-upstream": "u2"})
    await api.ok("DELETE", UPSTREAM)
    await trio.sleep(3)
    await publish_to_fanout(far, b"waits")
    assert [each["messages"] for each in await Api(far).get("queues")] == [1] * is_same_broker
    if is_same_broker:
        await api.ok("POST", UPSTREAM + "2/start")
        assert (await take(near, 1)).bodies == [b"waits"]


@pytest.mark.parametrize(("user", "is_promised"), [("admin", True), ("other", False)])
@story()
async def test_exactly_once_needs_one_user_at_the_destination(cluster, user, is_promised):
    api, *_ = await two_clusters(cluster)
    [uri] = uris_of(cluster.peer, cluster)
    await push(api, cluster, dest_uri=[uri, uri.replace("//admin:", f"//{user}:")])
    assert (await until_state(cluster, "running")).details["exactly_once"] is is_promised


@pytest.mark.parametrize(("offsets", "warnings"), [([3, 4, 5], 0), ([3, 4, 9, 20], 1)])
@story()
async def test_a_shovel_warns_when_another_brokers_offsets_jump(
    cluster, monkeypatch, offsets, warnings
):
    api, near, far = await two_clusters(cluster)
    monkeypatch.setattr(ClientConnection, "supports", lambda *_: False)
    await near.declare("q")
    await push(api, cluster)
    for offset in offsets:
        await near.publish("q", b"%d" % offset, headers={"x-stream-offset": offset})
        await trio.sleep(1)
    await take(far, len(offsets))
    assert len(cluster.timeline.find("has skipped offsets")) == warnings


@pytest.mark.parametrize("is_local", [False, True])
@story()
async def test_a_shovel_of_a_queues_length_counts_what_its_failed_node_held(cluster, is_local):
    api, near, far = await two_clusters(cluster, 3)
    await (source := near if is_local else far).declare("old")
    await source.publish("old", *numbers(20))
    await near.declare("q", max_length=1, overflow="reject-publish")
    ends = {"src_uri": uris_of(cluster if is_local else cluster.peer, cluster), "src_queue": "old"}
    await push(api, cluster, **ends, dest_uri="amqp://", src_delete_after="queue-length")
    first = cluster[(await until_state(cluster, "refused")).node]
    first.cut_power()
    other, moved = cluster.others(first)[0], []
    for _ in range(40):
        await trio.sleep(3)
        moved += await other.drain("q")
    assert sorted(moved, key=int) == numbers(20)
    assert await Api(other).get("shovels") == []


@pytest.mark.parametrize("start_at", [{}, {"x-stream-offset": "first"}], ids=["next", "first"])
@pytest.mark.parametrize("source", ["local", "remote", "skipped"])
@story()
async def test_a_restored_shovel_resumes_where_it_was_in_a_stream(
    cluster, tmp_path, source, start_at
):
    api, near, far = await two_clusters(cluster)
    owner, uri = (far, uris_of(cluster.peer, cluster)) if source == "remote" else (near, "amqp://")
    await owner.declare("log", "stream")
    ends = {"src_uri": uri, "src_queue": "log", "dest_uri": "amqp://"}
    await push(api, cluster, **ends, src_consumer_args=start_at)
    await until_state(cluster, "running")
    await owner.publish("log", *numbers(3))
    await trio.sleep(2)
    await api.ok("POST", SHOVEL + "/stop")
    await trio.sleep(1)
    await owner.publish("log", *numbers(2, start=3))
    backups = SimulatedBackups(cluster, tmp_path)
    await backups.backup([("/", "log")] * (source == "skipped"))

    await api.ok("DELETE", SHOVEL)
    for queue in await api.get("queues"):
        await api.ok("DELETE", f"queues/%2F/{queue['name']}")
    await backups.restore()
    await owner.publish("log", *numbers(5, start=5))
    await api.ok("POST", SHOVEL + "/start")
    await trio.sleep(3)
    unsaved = numbers(2, start=3) if source == "skipped" else []
    assert await near.drain("q") == [each for each in numbers(10) if each not in unsaved]

    await backups.restore()  # It must not set back a shovel that has gone on.
    near.parts.bridge_runner.restart(reports_of(cluster)[0].key)
    await trio.sleep(3)
    assert await near.drain("q") == []
