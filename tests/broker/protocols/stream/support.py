"""Helpers that speak the stream protocol to simulated nodes."""

from broker.formats.amqp10 import described
from broker.formats.amqp10_mapping import DATA
from broker.formats.stream_entries import entry_of
from broker.protocols.stream import wire
from broker.protocols.stream.wire import CommandKey, OffsetType
from chaos.stream_client import ConsumerUpdate, publish_frame

GROUP = {"single-active-consumer": "true", "name": "billing"}


def data(body):
    return described(DATA, body)


def numbered(*ids):
    """A publish of messages that spell their ids."""
    return publish_frame(0, [(n, entry_of(b"%d" % n)) for n in ids])


async def with_stream(cluster, nodes=1, arguments=None, **settings):
    started = await cluster.start(nodes, **settings)
    await started[0].declare("log", "stream", **(arguments or {}))
    return started


async def send(client, frame, confirms):
    wanted = len(client.confirmed) + confirms
    client.send(frame)
    await client.until(lambda: len(client.confirmed) >= wanted, "confirms")


async def write(node, frame, confirms, name=""):
    async with node.stream_client() as client:
        await client.declare_publisher(0, "log", name)
        await send(client, frame, confirms)
    return client.confirmed


async def read(node, start=OffsetType.FIRST, properties=None, stream="log"):
    """Messages by offset."""
    async with node.stream_client() as client:
        await client.subscribe(0, stream, start, properties or {})
        await client.pause(1)
    return {each.offset: each.message for each in client.received}


async def next_consumer_update(client):
    await client.until(
        lambda: any(isinstance(each, ConsumerUpdate) for each in client.inbox), "a consumer update"
    )
    update = next(each for each in client.inbox if isinstance(each, ConsumerUpdate))
    client.inbox.remove(update)
    return update


async def locate(client, stream="log"):
    """The code, the leader's host and the other replicas' hosts."""
    fields = await client.exchange(CommandKey.METADATA, wire.texts([stream]))
    brokers = fields.array(lambda: (fields.u16(), fields.text(), fields.u32()))
    hosts = {reference: host for reference, host, _ in brokers}
    [(_, code, leader, replicas)] = fields.array(
        lambda: (fields.text(), fields.u16(), fields.u16(), fields.array(fields.u16))
    )
    return code, hosts.get(leader), sorted(hosts[each] for each in replicas)
