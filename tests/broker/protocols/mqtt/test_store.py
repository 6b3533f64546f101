"""Sessions and retained messages: their limits, and how they outlive nodes."""

import pytest
import trio

from broker.formats.mqtt import Property
from broker.protocols.mqtt.codes import V5, PacketType, Reason
from chaos import mqtt_packets as packets
from chaos.client import ConnectionLost
from chaos.sim.clients import Publisher
from chaos.sim.story import story
from tests.broker.diagnosis.support import the_finding
from tests.broker.http.support import Api
from tests.broker.protocols.mqtt.support import (
    absent,
    connect,
    payloads,
    start,
    store,
    store_group,
)
from tests.sim.support import SMALL, numbered

FULL = Reason.QUOTA_EXCEEDED


async def codes(device, topic, *bodies, **options):
    return [(await device.publish(topic, body, **options)).codes[0] for body in bodies]


@pytest.mark.parametrize(
    ("overflow", "answers", "kept"),
    [("reject-publish", [0, 0, FULL], [b"1", b"2"]), ("drop-head", [0, 0, 0], [b"2", b"3"])],
)
@story()
async def test_a_full_session_refuses_or_drops_as_set(cluster, overflow, answers, kept):
    [node] = await start(cluster, limits={"queue_length": 2, "overflow": overflow})
    await absent(cluster, node, "away", ("a", 1))
    assert await codes(await connect(cluster, node), "a", b"1", b"2", b"3") == answers
    assert await (await connect(cluster, node, "away", is_lasting=True)).rest() == kept
    assert store(cluster).figures()["dropped_messages"] == (overflow == "drop-head")


@story()
async def test_a_backlog_waits_in_the_store_until_its_client_takes_it(cluster):
    [node] = await start(cluster)
    taker = await connect(cluster, node, "a", ("a", 1), properties={Property.RECEIVE_MAXIMUM: 2})
    sender, bodies = await connect(cluster, node), numbered(500)
    for number, body in enumerate(bodies, 1):
        sender.send(packets.publish(V5, "a", body, 1, number))
    await sender.answer(PacketType.PUBACK, 500)
    assert len(store(cluster).state.sessions["a"].in_flight) < 50
    assert payloads(await taker.take(500)) == bodies


@story()
async def test_each_limit_refuses_with_its_cause(cluster):
    limits = {"sessions": 1, "subscriptions": 1, "retained_messages": 1, "retained_bytes": 1000}
    [node] = await start(cluster, limits=limits | {"stored_messages": 3})
    device = await connect(cluster, node, "only")
    with pytest.raises(ConnectionLost, match="limit of 1 sessions"):
        await connect(cluster, node, "second")
    assert await device.subscribe(("queued", 1), ("b", 1)) == [1, FULL]

    async def cause(topic, body, **options):
        answer = await device.publish(topic, body, **options)
        return answer.properties.get(Property.REASON_STRING, "")

    assert await cause("a", b"1", retain=True) == ""
    assert "limit of 1 retained messages" in await cause("b", b"2", retain=True)
    assert "at most 1000 bytes" in await cause("a", bytes(1000), retain=True)
    assert await codes(device, "queued", b"1", b"2") == [0, 0]
    assert "limit of 3 stored MQTT messages" in await cause("queued", b"3")


@story()
async def test_expired_retained_messages_and_sessions_free_their_room(cluster):
    [node] = await start(cluster, options={"max_session_expiry_s": 10})
    await absent(cluster, node, "away", ("a", 1))
    sender = await connect(cluster, node)
    await sender.publish("a", b"1", retain=True, properties={Property.MESSAGE_EXPIRY: 5})
    await sender.publish("a", b"2")
    await sender.leave()
    assert store(cluster).figures()["messages"] == 3
    await trio.sleep(11)
    assert not any(store(cluster).figures().values())
    assert not store(cluster).state.blocks


@story()
async def test_the_leaders_death_loses_no_step_of_qos_2_and_publishes_its_clients_wills(cluster):
    nodes = await start(cluster, 3)
    await absent(cluster, nodes[0], "taker", ("#", 2))
    leader = await cluster.leader(store_group(cluster))
    taker = await connect(cluster, leader, "taker", is_lasting=True)
    will = "up", b"gone", 1, False, {}
    sender = await connect(cluster, leader, "sender", is_lasting=True, will=will)
    for number in (1, 2):
        sender.send(packets.publish(V5, "a", b"%d" % number, 2, number, retain=True))
        await sender.answer(PacketType.PUBREC)
    first, second = await taker.take(2)
    taker.reply(PacketType.PUBREC, [first.packet_id])
    await taker.answer(PacketType.PUBREL)

    leader.cut_power()
    await trio.sleep(10)
    n2, n3 = cluster.others(leader)
    sender = await connect(cluster, n2, "sender", is_lasting=True)
    sender.send(packets.publish(V5, "a", b"2", 2, 2, dup=True))
    await sender.answer(PacketType.PUBREC)
    taker = await connect(cluster, n3, "taker", is_lasting=True)
    await taker.answer(PacketType.PUBREL, first.packet_id)
    again, last = await taker.take(2)
    assert (again, last.payload) == (second._replace(dup=True), b"gone")
    assert await taker.rest() == []
    assert await (await connect(cluster, n3, "", ("+", 1))).rest() == [b"2"]


@story()
async def test_a_node_that_is_cut_off_acknowledges_nothing_and_sends_its_clients_away(cluster):
    n1, n2, _ = await start(cluster, 3)
    sender = await connect(cluster, n1)
    cluster.isolate(n1)
    await trio.sleep(5)
    await connect(cluster, n2, "new", ("a", 1))
    with pytest.raises(ConnectionLost):
        await sender.publish("a", b"unsafe")
    assert sender.answers == []


@story()
async def test_a_node_without_a_replica_delivers_messages_that_were_relocated(cluster):
    cluster.limits = SMALL
    nodes = await start(cluster, 4)
    await absent(cluster, nodes[0], "away", ("rare", 1))
    busy = await connect(cluster, nodes[0], "", ("bulk", 1))
    for body in numbered(20):
        busy.send(packets.publish(V5, "bulk", bytes(20_000), 1, 1))
        await busy.publish("rare", body)
        await busy.take()
    await trio.sleep(12)
    blocks = store(cluster).state.blocks.values()
    assert sum(block.size_bytes for block in blocks) < 20_000

    [outsider] = cluster.others(*cluster.replicas(store_group(cluster)))
    assert await (await connect(cluster, outsider, "away", is_lasting=True)).rest() == numbered(20)


@story()
async def test_a_shared_subscription_passes_on_what_a_member_that_left_did_not_acknowledge(cluster):
    [node] = await start(cluster)
    leaving, staying = [await connect(cluster, node, "", ("$share/g/a", 1)) for _ in range(2)]
    await codes(staying, "a", *numbered(4))
    assert len(await leaving.take(2, acknowledges=False)) == 2
    leaving.drop()
    assert sorted(await staying.rest()) == numbered(4)


@story()
async def test_a_store_that_has_lost_its_majority_is_diagnosed_and_forced_online(cluster):
    nodes = await start(cluster, 5)
    await absent(cluster, nodes[0], "away", ("a", 1))
    await (await connect(cluster, nodes[0])).publish("a", b"before")
    await trio.sleep(1)
    survivor, *lost = cluster.replicas(store_group(cluster))
    for node in lost:
        node.cut_power()
    await trio.sleep(5)
    api = Api(survivor)
    assert "MQTT store 'amq.mqtt'" in (await the_finding(api, "queue_unavailable"))["what"]

    await api.ok("POST", "queues/%2F/amq.mqtt/force-online", {})
    await trio.sleep(5)
    assert await api.get("queues/%2F/amq.mqtt/force-online") == {"state": "running"}
    taker = await connect(cluster, survivor, "away", ("b", 1), is_lasting=True)
    async with survivor.client() as client:
        publisher = await Publisher.on(client)
        publisher.send("b", b"after", exchange="amq.topic")
        await publisher.confirmed()
    assert payloads(await taker.take(2)) == [b"before", b"after"]


@story()
async def test_a_pubrec_right_after_resuming_does_not_double_its_message(cluster, monkeypatch):
    [node] = await start(cluster)
    taker = await connect(cluster, node, "taker", ("a", 2), is_lasting=True)
    await (await connect(cluster, node)).publish("a", b"once", 2)
    [message] = await taker.take()
    await taker.leave()

    # A full link or a busy turn can part one entry's notices from its results.
    late = []
    with monkeypatch.context() as patch:
        [(handle, _)] = node.parts.mqtt_stores._open.values()
        patch.setattr(handle._client, "on_notice", late.append)
        taker = await connect(cluster, node, "taker", is_lasting=True)
        taker.reply(PacketType.PUBREC, [message.packet_id])
        await taker.answer(PacketType.PUBREL)
    taker.messages.clear()  # Until the PUBREL, a client knows a repeat by its packet id.
    for notice in late:
        handle._on_notice(notice)
    assert await taker.rest() == []


@story()
async def test_the_store_follows_the_commands_about_replicas_and_nodes(cluster):
    nodes = await start(cluster, 4)
    await absent(cluster, nodes[0], "away", ("a", 1))
    await (await connect(cluster, nodes[0])).publish("a", b"kept")
    group = store_group(cluster)
    leader = await cluster.leader(group)
    [outsider] = cluster.others(*cluster.replicas(group))
    api = Api(outsider)

    async def after(method, route, *body):
        await api.ok(method, route, *body)
        await trio.sleep(10)
        [row] = await api.get("queues", mqtt_stores="true")
        assert set(row["voters"]) == {node.name for node in cluster.replicas(group)}
        return row

    row = await after("POST", f"nodes/{leader.name}/drain")
    assert row["leader"] not in (None, leader.name)
    row = await after("DELETE", f"nodes/{leader.name}")
    assert set(row["voters"]) == {node.name for node in nodes} - {leader.name}
    on_outsider = f"queues/quorum/replicas/on/{outsider.name}"
    assert outsider.name not in (await after("DELETE", f"{on_outsider}/shrink"))["members"]
    assert outsider.name in (await after("POST", f"{on_outsider}/grow", {}))["voters"]
    assert len(await api.get("queues/quorum/%2F/amq.mqtt/status")) == 3
    assert await api.get("queues") == []
    assert await (await connect(cluster, outsider, "away", is_lasting=True)).rest() == [b"kept"]
