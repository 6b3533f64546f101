"""A backup that release 0.2.0 wrote must restore in every later release.

`python -m tests.upgrade.test_old_backup DIR` writes such a backup with the present code. Keep the
committed one as it is, and add another when the format changes.
"""

import sys
from pathlib import Path

import trio

from chaos.sim.backups import SimulatedBackups
from chaos.sim.clients import Consumer, Publisher
from chaos.sim.story import story
from chaos.stream_client import publish_frame, sub_batch
from tests.broker.cli.backups.test_stories import look_at
from tests.broker.http.support import Api
from tests.broker.protocols.mqtt import support as mqtt
from tests.broker.protocols.stream import support as stream_protocol
from tests.broker.queues.stream.support import FIRST, TRACKED, bodies, read

BACKUP = Path(__file__).with_name("backup-0.2.0")
DELAY_S = 600


async def write_backup(cluster, directory):
    node, *_ = await mqtt.start(cluster, 3)
    api = Api(node)
    await api.ok("PUT", "users/till", {"password": "secret", "tags": "management"})
    await api.ok("PUT", "policies/%2F/cap", {"pattern": "^jobs", "definition": {"max-length": 9}})
    delayed = {"type": "x-delayed-message", "arguments": {"x-delayed-type": "fanout"}}
    await api.ok("PUT", "exchanges/%2F/later", delayed)
    await node.declare("due")
    await api.ok("POST", "bindings/%2F/e/later/q/due", {})
    await node.declare("jobs", "classic", max_priority=5)
    await node.publish("jobs", b"low", app_id="till")
    await node.publish("jobs", b"high", priority=5, headers={"floor": 1})
    await node.declare("orders", message_deduplication=True)
    for number in range(3):
        await node.publish("orders", b"%d" % number, message_id=str(number))

    await node.declare("log", "stream")
    packed = sub_batch([stream_protocol.data(body) for body in bodies(range(3))], 1)
    await stream_protocol.write(node, publish_frame(0, [(7, packed)]), 1, name="till")
    await node.publish("log", *bodies(range(3, 5)))
    async with node.stream_client() as client:
        client.store_offset("billing", "log", 2)
        await client.query_offset("billing", "log")
    await read(node, 1, {**TRACKED, "x-stream-offset": 3}, consumer_tag="audit")

    await mqtt.absent(cluster, node, "sensor", ("commands", 1))
    sender = await mqtt.connect(cluster, node)
    await sender.publish("commands", b"reboot", qos=1)
    await sender.publish("state", b"on", retain=True)

    async with node.client() as client:
        publisher = await Publisher.on(client)
        publisher.send("", b"delayed", exchange="later", headers={"x-delay": DELAY_S * 1000})
        await publisher.confirmed()
        await (await Consumer.on(client, "orders", 1)).received(1)
        await SimulatedBackups(cluster, directory).backup()


@story()
async def test_a_backup_of_release_0_2_0_restores(cluster):
    [node] = await mqtt.start(cluster)
    await SimulatedBackups(cluster, BACKUP).restore()

    api = Api(node)
    assert (await api.get("users/till"))["tags"] == ["management"]
    assert (await api.get("policies/%2F/cap"))["definition"] == {"max-length": 9}
    high, low = await look_at(node, "jobs")
    assert (high.body, high.properties.headers) == (b"high", {"floor": 1})
    assert (low.body, low.properties.app_id) == (b"low", "till")
    await node.publish("orders", b"a repeat", message_id="1")
    orders = [(each.body, each.redelivered) for each in await look_at(node, "orders")]
    assert orders == [(b"0", True), (b"1", False), (b"2", False)]

    log = await look_at(node, "log", arguments=FIRST)
    assert [(each.properties.headers["x-stream-offset"], int(each.body)) for each in log] == [
        (number, number) for number in range(5)
    ]
    assert await read(node, 1, TRACKED, consumer_tag="audit") == [3]
    async with node.stream_client() as client:
        assert await client.query_offset("billing", "log") == 2
        assert await client.query_sequence("till", "log") == 7

    sensor = await mqtt.connect(cluster, node, "sensor", is_lasting=True)
    assert (sensor.is_resumed, await sensor.rest()) == (True, [b"reboot"])
    assert await (await mqtt.connect(cluster, node, "", ("state", 1))).rest() == [b"on"]

    assert await node.drain("due") == []
    await trio.sleep(DELAY_S + 60)
    assert await node.drain("due") == [b"delayed"]


if __name__ == "__main__":
    story()(write_backup)(directory=Path(sys.argv[1]))
