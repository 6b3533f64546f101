"""Logins, rights, bad input, slow clients, and what operators see of MQTT."""

import pytest
import trio

from broker.formats.mqtt import Property
from broker.protocols.mqtt.codes import V3_1, V3_1_1, V5, PacketType, Reason
from chaos import mqtt_packets as packets
from chaos.client import ConnectionLost
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.story import story
from tests.broker.http.support import Api
from tests.broker.protocols.mqtt.support import absent, connect, dial, payloads, start

NOTHING = {"exchange": "amq.topic", "read": "^$", "write": "^$"}


async def metric(node, name):
    lines = (await Api(node)("GET", "/metrics")).body.decode().splitlines()
    [line] = [each for each in lines if each.startswith(f"leveret_{name}")]
    return float(line.split()[-1])


@story()
async def test_bad_input_closes_only_its_connection_after_the_messages_before_it(cluster):
    [node] = await start(cluster, max_message_bytes=1000)
    bystander = await connect(cluster, node, "", ("#", 1))
    for version, data, code in [
        (V5, b"\x36\x00", Reason.MALFORMED_PACKET),
        (V5, b"\x30\xff\xff\x03", Reason.PACKET_TOO_LARGE),
        (V5, packets.publish(V5, "a", bytes(1001), 1, 2), Reason.PACKET_TOO_LARGE),
        (V3_1_1, b"\x36\x00", 0),
        (V3_1, b"GET / HTTP/1.1\r\n" + bytes(99), 0),
    ]:
        sender = await connect(cluster, node, "sender", version=version)
        sender.send(packets.publish(version, "a", b"good", 1, 1) + data)
        assert (await sender.ending())[0] == code
        assert await bystander.rest() == [b"good"]


@story()
async def test_a_connection_must_begin_with_an_acceptable_connect(cluster):
    [node] = await start(cluster, options={"allow_anonymous": False})
    hello = packets.connect(V3_1_1, "id", None)
    for version, data, code in [
        (V3_1_1, b"", 0),
        (V3_1_1, packets.PINGREQ, 0),
        (V3_1_1, hello.replace(b"MQTT\4", b"MQTT\6"), 1),
        (V3_1_1, packets.connect(V3_1_1, "", None, clean_start=False), 2),
        (V3_1_1, hello, 4),
        (V5, packets.connect(V5, "x" * 1025, None), Reason.CLIENT_IDENTIFIER_NOT_VALID),
        (
            V5,
            packets.connect(V5, "", None, properties={Property.AUTHENTICATION_METHOD: "GS2"}),
            Reason.BAD_AUTHENTICATION_METHOD,
        ),
    ]:
        device = await dial(cluster, node)
        device.version = version
        device.send(data)
        assert (await device.ending())[0] == code


@story()
async def test_a_port_can_choose_the_vhost(cluster):
    [node] = await start(cluster)
    api = Api(node)
    await api.ok("PUT", "vhosts/farm")
    await api.ok("PUT", "global-parameters/mqtt_port_to_vhost_mapping", {"value": {"1883": "farm"}})
    device = await connect(cluster, node, "pump", login=await api.add_user("ann", "", "farm"))
    assert [each["vhost"] for each in await api.get("connections")] == ["farm"]

    await api.ok("DELETE", "vhosts/farm")
    assert (await device.ending())[0] == Reason.ADMINISTRATIVE_ACTION


@story()
async def test_topic_permissions_can_name_the_client_id(cluster):
    [node] = await start(cluster, options={"disconnect_on_unauthorized": False})
    api, own = Api(node), r"^devices\.{client_id}\."
    ann = await api.add_user("ann", "")
    await api.ok("PUT", "topic-permissions/%2F/ann", NOTHING | {"read": own, "write": own})
    pump = await connect(cluster, node, "pump", login=ann)
    filters = ("devices/pump/#", 1), ("devices/+/set", 1), ("$share/g/#", 1), ("a/#/b", 1)
    assert await pump.subscribe(*filters) == [1, 0x87, 0x87, 0x8F]
    assert (await pump.publish("devices/fan/set", b"no")).codes == [Reason.NOT_AUTHORIZED]
    await pump.publish("devices/pump/set", b"yes")
    assert await pump.rest() == [b"yes"]
    with pytest.raises(ConnectionLost, match=r"write access to topic 'devices\.fan\.up'"):
        await connect(cluster, node, "pump", login=ann, will=("devices/fan/up", b"", 0, False, {}))
    for wildcard in ("*", "#", "pump.*"):
        with pytest.raises(ConnectionLost, match="a client id may not be"):
            await connect(cluster, node, wildcard, login=ann)


@pytest.mark.parametrize("right", ["configure", "write", "read"])
@story()
async def test_subscribing_needs_each_right_to_the_clients_queue(cluster, right):
    [node] = await start(cluster)
    ann = await Api(node).add_user("ann", "", **{right: "^(amq.topic|mqtt-subscription-pumpqos1)$"})
    await connect(cluster, node, "pump", ("a", 2), login=ann)
    fan = await connect(cluster, node, "fan", login=ann)
    assert await fan.subscribe(("a", 2)) == [Reason.NOT_AUTHORIZED]
    assert f"{right} access to queue 'mqtt-subscription-fanqos1'" in (await fan.ending())[1]


@story()
async def test_a_user_cannot_read_through_the_session_of_another(cluster):
    [node] = await start(cluster)
    api = Api(node)
    ann = await api.add_user("ann", "")
    await api.ok("PUT", "topic-permissions/%2F/ann", NOTHING)
    await absent(cluster, node, "safe", ("secrets", 1))
    await (await connect(cluster, node)).publish("secrets", b"1234")

    thief = await dial(cluster, node, ann)
    with pytest.raises(ConnectionLost, match="read access to topic 'secrets'"):
        await thief.connect("safe", is_lasting=True)
    assert thief.messages == []
    assert await (await connect(cluster, node, "safe", is_lasting=True)).rest() == [b"1234"]


@story()
async def test_a_user_without_rights_can_neither_resume_nor_discard_a_session_with_messages(
    cluster,
):
    [node] = await start(cluster)
    api = Api(node)
    ann = await api.add_user("ann", "", configure="^$", read="^$", write="^$")
    owner = await connect(cluster, node, "safe", ("secrets", 1), is_lasting=True)
    await owner.publish("secrets", b"1234")
    owner.send(packets.unsubscribe(V5, 1, ["secrets"]))
    await owner.answer(PacketType.UNSUBACK)
    await owner.leave()

    for is_lasting in (True, False):
        with pytest.raises(ConnectionLost, match="access to queue 'mqtt-subscription-safeqos1'"):
            await connect(cluster, node, "safe", login=ann, is_lasting=is_lasting)
    await connect(cluster, node, "another", login=ann, is_lasting=True)
    assert await (await connect(cluster, node, "safe", is_lasting=True)).rest() == [b"1234"]


@story()
async def test_a_slow_subscriber_at_qos_0_loses_messages_and_blocks_nobody(cluster):
    [node] = await start(cluster)
    slow, quick = [await connect(cluster, node, "", ("a", 0)) for _ in range(2)]
    slow.is_reading, sender = False, await connect(cluster, node)
    for _ in range(60):
        await sender.publish("a", bytes(100_000))
        await quick.take()
    slow.is_reading = True
    got = len(await slow.rest())
    assert 0 < await metric(node, "mqtt_dropped_messages_total") == 60 - got


@story()
async def test_a_subscriber_at_qos_1_that_does_not_read_gets_everything_later(cluster):
    [node] = await start(cluster)
    slow, sender = await connect(cluster, node, "", ("a", 1)), await connect(cluster, node)
    slow.is_reading = False
    for body in (bodies := [bytes([number]) * 100_000 for number in range(60)]):
        await sender.publish("a", body)
    assert node.parts.memory.output.used_bytes < 3 << 20
    slow.is_reading = True
    assert payloads(await slow.take(60)) == bodies


@story()
async def test_a_queue_that_refuses_a_message_keeps_it_from_being_acknowledged(cluster):
    [node] = await start(cluster)
    await node.declare("full", "classic", max_length=1, overflow="reject-publish")
    await Api(node).ok("POST", "bindings/%2F/e/amq.topic/q/full", {"routing_key": "#"})
    new, old = await connect(cluster, node), await connect(cluster, node, version=V3_1_1)
    assert [(await new.publish("a", body)).codes for body in (b"1", b"2")] == [[0], [0x97]]
    with pytest.raises(ConnectionLost, match="hung up"):
        await old.publish("a", b"3")
    assert (await new.publish("a" * 256, b"4")).codes == [Reason.TOPIC_NAME_INVALID]
    assert await node.drain("full") == [b"1"]


@story()
async def test_wills_reach_queues_and_dead_letters_reach_subscribers(cluster):
    [node] = await start(cluster)
    watcher = await connect(cluster, node, "", ("dead/#", 1))
    onward = {"dead_letter_exchange": "amq.topic", "dead_letter_routing_key": "dead.will"}
    safely = {"dead_letter_strategy": "at-least-once", "overflow": "reject-publish"}
    await node.declare("wills", message_ttl=100, **onward, **safely)
    await Api(node).ok("POST", "bindings/%2F/e/amq.topic/q/wills", {"routing_key": "up.*"})
    will = "up/pump", b"gone", 1, False, {Property.USER_PROPERTY: [("why", "rust")]}
    (await connect(cluster, node, will=will)).drop()
    [got] = await watcher.take()
    assert (got.topic, got.payload) == ("dead/will", b"gone")
    assert ("why", "rust") in got.properties[Property.USER_PROPERTY]
    assert await watcher.rest() == []


@story()
async def test_a_response_topic_leads_back_from_an_amqp_responder(cluster):
    [node] = await start(cluster)
    await node.declare("requests", "stream")
    await Api(node).ok("POST", "bindings/%2F/e/amq.topic/q/requests", {"routing_key": "ask"})
    asker = await connect(cluster, node, "", ("answers/me", 1))
    asked = {Property.RESPONSE_TOPIC: "answers/me", Property.CORRELATION_DATA: b"7"}
    await asker.publish("ask", b"time?", properties=asked)
    async with node.client() as client:
        consumer = await Consumer.on(client, "requests", 1, arguments={"x-stream-offset": "first"})
        await consumer.received(1)
        request, publisher = consumer.deliveries[0].properties, await Publisher.on(client)
        key = request.headers["x-reply-to-topic"]
        publisher.send(key, b"noon", exchange="amq.topic", correlation_id=request.correlation_id)
        await publisher.confirmed()
    [got] = await asker.take()
    assert (got.payload, got.properties[Property.CORRELATION_DATA]) == (b"noon", b"7")


@story()
async def test_operators_see_connections_sessions_and_retained_messages(cluster, monkeypatch):
    monkeypatch.setattr("broker.core.mqtt_listing.ROWS_PER_PAGE", 1)
    n1, n2, n3 = await start(cluster, 3, workers=2)
    *_, api = map(Api, (n1, n2, n3))  # A simulated node reports only once its API is in use.
    assert await api.get("mqtt/sessions/%2F") == []
    await absent(cluster, n1, "a/b", ("state/#", 1))
    pump = await connect(cluster, n2, "pump", version=V3_1_1)
    for topic in ("state/2", "state/1"):
        await pump.publish(topic, b"on", retain=True)

    [connection] = await api.get("connections")
    assert (connection["protocol"], connection["client_id"]) == ("MQTT 3-1-1", "pump")
    assert await api.get("mqtt/sessions/%2F", columns="client_id,connected,messages") == [
        {"client_id": "a/b", "connected": False, "messages": 2},
        {"client_id": "pump", "connected": True, "messages": 0},
    ]
    assert [each["topic"] for each in await api.get("mqtt/retained/%2F")] == ["state/1", "state/2"]
    assert await metric(n3, "mqtt_stored_messages") == 4

    await api.ok("DELETE", "mqtt/sessions/%2F/a%2Fb")
    await api.ok("DELETE", "mqtt/sessions/%2F/pump")
    await pump.ending()
    assert (await api("DELETE", "mqtt/sessions/%2F/pump")).status == 404
    assert (await metric(n3, "mqtt_sessions"), await metric(n3, "mqtt_stored_messages")) == (0, 2)
    actions = [each["action"] for each in await api.get("audit") if "mqtt" in each["action"]]
    assert actions == ["mqtt_session.deleted"] * 2


@story()
async def test_mqtt_waits_for_a_held_upgrade(cluster):
    [node] = await start(cluster, hold_upgrade=True)
    await trio.sleep(1)
    with pytest.raises(ConnectionLost, match="every node is upgraded"):
        await connect(cluster, node)


@story()
async def test_a_takeover_on_the_same_worker_keeps_the_subscriptions_at_qos_0(cluster):
    [node] = await start(cluster)
    former = await connect(cluster, node, "pump", ("a", 0), is_lasting=True)
    pump = await connect(cluster, node, "pump", is_lasting=True)
    assert (await former.ending())[0] == Reason.SESSION_TAKEN_OVER
    await pump.publish("a", b"1")
    assert await pump.rest() == [b"1"]


@story()
async def test_a_delivery_has_the_identifiers_of_its_subscriptions_as_they_are_now(cluster):
    [node] = await start(cluster)
    device, name = await connect(cluster, node), Property.SUBSCRIPTION_IDENTIFIER

    async def identifiers(copies):
        await device.publish("a/b", b"")
        return sorted(sorted(each.properties.get(name, [])) for each in await device.take(copies))

    for number, each in enumerate(("a/b", "a/+", "c/#", "$share/g/a/#"), 1):
        await device.subscribe((each, 1), properties={name: [number]})
    assert await identifiers(2) == [[1, 2], [4]]
    await device.subscribe(("a/b", 1))
    device.send(packets.unsubscribe(V5, 1, ["$share/g/a/#"]))
    assert await identifiers(1) == [[2]]


@pytest.mark.parametrize("kind", ["quorum", "classic", "stream"])
@story()
async def test_a_will_with_the_longest_expiry_reaches_a_queue(cluster, kind):
    [node] = await start(cluster)
    await node.declare("wills", kind)
    await Api(node).ok("POST", "bindings/%2F/e/amq.topic/q/wills", {"routing_key": "#"})
    longest = {Property.MESSAGE_EXPIRY: 0xFFFF_FFFF, Property.USER_PROPERTY: [("CC", "x")]}
    for topic in ("a" * 300, "up"):  # The first is too long for a routing key.
        (await connect(cluster, node, will=(topic, b"gone", 1, True, longest))).drop()
    await trio.sleep(2)
    assert (await Api(node).get("queues/%2F/wills"))["messages"] == 1
