"""A stream's readers and its compaction wait while their node cannot open files."""

import errno

import pytest
import trio

from chaos.sim.clients import Consumer, Publisher
from chaos.sim.story import story
from storage.errors import StorageError

FROM_FIRST = {"x-stream-offset": "first"}


def no_descriptor(*_, **__):
    raise OSError(errno.EMFILE, "Too many open files")


async def move_to_segments(cluster, node):
    """Afterwards nothing is in the cache, and no segment file is open."""
    await node.parts.cluster.storage.store.checkpoint()
    await node.stop()
    node.start()
    await cluster.ready(node)
    await trio.sleep(10)


@pytest.mark.parametrize("reader", ["AMQP", "stream protocol", "another node"])
@story()
async def test_a_reader_gets_its_messages_once_there_are_descriptors(cluster, monkeypatch, reader):
    home, other = await cluster.start(2)
    await home.declare("log", "stream", initial_cluster_size=1, queue_leader_locator="client-local")
    await home.publish("log", b"old")
    await move_to_segments(cluster, home)

    node = other if reader == "another node" else home
    async with node.stream_client() if reader == "stream protocol" else node.client() as client:
        with monkeypatch.context() as patch:
            patch.setattr(home.disk, "open", no_descriptor)
            if reader == "stream protocol":
                await client.subscribe(0, "log")
                received = client.inbox
            else:
                received = (await Consumer.on(client, "log", 9, arguments=FROM_FIRST)).deliveries
            await client.pause(3)
            assert not received
        await client.until(lambda: received, "the message")
    assert not home.exits


@story()
async def test_compaction_resumes_once_there_are_descriptors(cluster, monkeypatch):
    (node,) = await cluster.start(1)
    await node.declare(
        "log", "stream", stream_compaction_key="key", stream_max_segment_size_bytes=1000
    )

    async def publish(*keys):
        async with node.client() as client:
            publisher = await Publisher.on(client)
            for key in keys:
                publisher.send("log", bytes(1000), headers={"key": key})
                await publisher.confirmed()

    def retained():
        return node.groups[cluster.group_id("log")].machine.figures()["messages"]

    await publish("a", "b", "c")
    await trio.sleep(30)
    await move_to_segments(cluster, node)
    with monkeypatch.context() as patch:
        patch.setattr(node.disk, "open", no_descriptor)
        await publish("a", "b", "c", "d")
        await trio.sleep(30)
        assert retained() == 7
    await cluster.until(lambda: retained() == 4)


@story(errors=["replica stopped"])
async def test_any_other_failure_to_read_stops_the_replica_and_not_its_reader(cluster, monkeypatch):
    def no_permission(*_, **__):
        raise StorageError("Permission denied")

    nodes = await cluster.start(3)
    await nodes[0].declare("log", "stream")
    await nodes[0].publish("log", b"old")
    faulty = cluster.others(await cluster.leader("log"))[0]
    await trio.sleep(1)
    monkeypatch.setattr(faulty.groups[cluster.group_id("log")].log, "entries", no_permission)

    async with faulty.client() as client:
        await (await Consumer.on(client, "log", 9, arguments=FROM_FIRST)).received(1)
    assert cluster.timeline.find("replica stopped") and not faulty.exits
