"""A whole node's data as release 0.2.0 wrote it, which every later release must still serve.

It holds all that the sample of version 1 does, and what that release could not store.
"""

from pathlib import Path

import trio

from chaos.sim.story import story
from tests.broker.http.support import Api
from tests.broker.protocols.amqp10 import support as amqp10
from tests.broker.protocols.mqtt import support as mqtt
from tests.sim import test_version_1 as version_1
from tests.sim.support import checkpoint
from tests.sim.test_version_1 import AGES, LIMITS

VERSION_2 = Path(__file__).parent / "version_2"
SETTINGS = {"protocols": ("mqtt",)}


async def fill(cluster, node, age):
    await version_1.fill(node, age)
    api, changed, moved = Api(node), f"{age}.changed", f"{age}.moved"
    await node.declare(changed, "classic")
    await node.declare(moved)
    async with amqp10.connect(cluster) as client:
        await amqp10.fill(client, b"goes", b"stays", address=f"/queues/{changed}")
    await api.ok("PATCH", f"queues/%2F/{changed}", {"type": "quorum"})
    await api.ok("POST", f"queues/%2F/{changed}/moves", {"destination": moved, "count": 1})
    ends = {"src-uri": "amqp://", "src-queue": changed, "dest-uri": "amqp://", "dest-queue": moved}
    await api.ok("PUT", f"parameters/shovel/%2F/{age}", {"value": ends, "stopped": True})
    await mqtt.absent(cluster, node, age, (f"{age}/#", 2))
    device = await mqtt.connect(cluster, node)
    await device.publish(f"{age}/state", b"on", qos=2, retain=True)
    await device.leave()


async def check(cluster, node, age):
    api, changed = Api(node), f"{age}.changed"
    assert (await api.get(f"queues/%2F/{changed}"))["type"] == "quorum"
    await node.declare(changed, "classic")  # Its former declaration.
    assert [each["moved"] for each in await api.get(f"queues/%2F/{changed}/moves")] == [1]
    assert await node.drain(f"{age}.moved") == [b"goes"]
    async with amqp10.connect(cluster) as client:
        link = await client.receiver(f"/queues/{changed}", 1)
        assert amqp10.bodies(await client.take(link, 1)) == [b"stays"]
    assert {each["name"]: each["state"] for each in await api.get("shovels")}[age] == "stopped"
    assert len(await api.get("audit", action="user.created", object=age)) == 1
    assert await (await mqtt.connect(cluster, node, age, is_lasting=True)).rest() == [b"on"]
    assert await (await mqtt.connect(cluster, node, "", (f"{age}/+", 1))).rest() == [b"on"]


async def write_sample(cluster):
    """`version_2` is what this left on the node's disk."""
    cluster.limits = LIMITS
    (node,) = await cluster.start(1, **SETTINGS)
    await fill(cluster, node, "snapshot")
    await checkpoint(node)
    await fill(cluster, node, "log")
    await trio.sleep(1)
    await node.stop()
    return node


async def serves_everything(cluster, node):
    await version_1.serves_everything(cluster, node)
    for age in AGES:
        await check(cluster, node, age)


@story()
async def test_what_this_code_writes_is_served_after_a_restart(cluster):
    await serves_everything(cluster, await write_sample(cluster))


@story(seed=1)
async def test_what_version_2_wrote_is_still_served(cluster):
    cluster.limits = LIMITS
    (node,) = cluster.plan(1, **SETTINGS)
    version_1.copy_sample(VERSION_2, node)
    await serves_everything(cluster, node)
