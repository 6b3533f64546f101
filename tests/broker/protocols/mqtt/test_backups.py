"""Backups of retained messages and persistent sessions."""

import pytest
import trio
from msgspec import msgpack

from broker.cli.api import RefusalError
from broker.cli.backups import restoring
from broker.cli.backups.loading import QueueLoader
from broker.cli.backups.manifest import Named
from broker.formats.backups import State
from broker.formats.mqtt import Property
from broker.model.errors import FatalError
from broker.protocols.mqtt.codes import V5, PacketType
from broker.queues.mqtt import operations as op
from chaos import mqtt_packets as packets
from chaos.sim.backups import SimulatedBackups
from chaos.sim.story import story
from tests.broker.http.support import EVERYTHING, Api
from tests.broker.protocols.mqtt.support import absent, connect, payloads, start, store


async def empty_the_vhost(node):
    api = Api(node)
    await api.ok("DELETE", "vhosts/%2F")
    await api.ok("PUT", "vhosts/%2F")
    await api.ok("PUT", "permissions/%2F/admin", EVERYTHING)


@story()
async def test_sessions_and_retained_messages_return_once_although_answers_are_lost(
    cluster, tmp_path, monkeypatch
):
    monkeypatch.setattr(restoring, "MAX_ITEMS", 2)
    n1, n2, n3 = await start(cluster, 3, workers=2)
    backups, sender = SimulatedBackups(cluster, tmp_path), await connect(cluster, n1, "", ("#", 1))
    await absent(cluster, n1, "away", ("jobs", 1))
    await absent(cluster, n1, "member", ("$share/g/jobs", 1))
    busy = await connect(cluster, n2, "busy", ("jobs", 2), is_lasting=True)
    hello = {Property.CONTENT_TYPE: "text/plain", Property.MESSAGE_EXPIRY: 1000}
    await sender.publish("state/a", b"on", retain=True, properties=hello)
    await sender.publish("state/b", b"brief", retain=True, properties={Property.MESSAGE_EXPIRY: 50})
    for body in (jobs := [b"1", b"2", bytes(50_000)]):
        await sender.publish("jobs", body, qos=2)
    first, *unanswered = await busy.take(3)
    busy.reply(PacketType.PUBREC, [first.packet_id])
    await busy.answer(PacketType.PUBREL)

    [saved] = await backups.backup()
    assert 50_000 < saved.copied_bytes < 51_000  # Once for its four subscribers.
    assert (await backups.backup())[0].copied_bytes == 0
    await empty_the_vhost(n1)
    await trio.sleep(60)
    backups.on_request = lambda route: setattr(backups, "loss_chance", 0.5 * route.endswith("load"))
    await backups.restore()
    assert [each.result for each in await backups.restore()] == ["restored earlier"]

    await (await connect(cluster, n1)).publish("jobs", b"new")
    for client_id in ("away", "member"):
        device = await connect(cluster, n3, client_id, is_lasting=True)
        assert (device.is_resumed, await device.rest()) == (True, [*jobs, b"new"])
    busy = await connect(cluster, n3, "busy", is_lasting=True)
    await busy.answer(PacketType.PUBREL, first.packet_id)
    assert (await busy.take(3))[:2] == [each._replace(dup=True) for each in unanswered]
    [retained] = await (watcher := await connect(cluster, n2, "", ("state/#", 1))).take()
    assert (retained.payload, retained.properties[Property.CONTENT_TYPE]) == (b"on", "text/plain")
    assert retained.properties[Property.MESSAGE_EXPIRY] < 940
    assert await watcher.rest() == []
    assert store(cluster).figures()["messages"] == 3  # The retained one, and two at QoS 2.


@story()
async def test_a_merge_keeps_what_is_newer_and_swallows_no_new_message(cluster, tmp_path):
    [node] = await start(cluster)
    backups = SimulatedBackups(cluster, tmp_path)
    await absent(cluster, node, "taker", ("a", 1))
    sender = await connect(cluster, node, "sender", is_lasting=True)
    sender.send(packets.publish(V5, "a", b"old", 2, 1, retain=True))
    await sender.answer(PacketType.PUBREC)
    await backups.backup()
    await empty_the_vhost(node)
    taker = await connect(cluster, node, "taker", is_lasting=True)
    await taker.publish("a", b"newer", retain=True)

    with pytest.raises(FatalError, match=r"already holds 1 sessions and 1 retained.*--merge"):
        await backups.restore()
    await backups.restore(may_merge=True)
    assert "restored this session" in (await taker.ending())[1]
    sender = await connect(cluster, node, "sender", ("a", 0), is_lasting=True)
    assert payloads(await sender.take()) == [b"newer"]
    sender.send(packets.publish(V5, "a", b"same packet id", 2, 1))
    await sender.answer(PacketType.PUBREC)
    taker = await connect(cluster, node, "taker", is_lasting=True)
    assert await taker.rest() == [b"old", b"same packet id"]


@story()
async def test_a_part_that_makes_no_sense_is_refused_and_stops_no_replica(cluster, tmp_path):
    [node] = await start(cluster)
    subject = Named(vhost="/", kind="mqtt", name="amq.topic")
    loader = QueueLoader(SimulatedBackups(cluster, tmp_path).client, subject, 1, False)
    await loader.begin()
    for part in [
        "text",
        op.SavedRetained({"a": 32}),
        op.SavedQueue("id", False, [35]),
        op.SavedSession("id", None, {"#/a": op.Subscription(1)}, {}, {}, 0),
        op.SavedSession("id", None, {}, {0: 0}, {}, 0),
    ]:
        with pytest.raises(RefusalError):
            await loader.load([(State("mqtt", msgpack.encode(part)), None)], [])
    assert not (await connect(cluster, node, "id", is_lasting=True)).is_resumed
