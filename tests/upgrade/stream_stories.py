"""More stories of the kind that `stories.py` describes, told in the stream protocol."""

import trio

from broker.formats.stream_entries import entry_of
from broker.protocols.stream import wire
from broker.protocols.stream.wire import CommandKey, OffsetType
from chaos.client import connect_as
from chaos.stream_client import StreamClient, publish_frame, sub_batch
from cluster.network import LocalNetwork
from tests.upgrade.releases import PATIENCE_S
from tests.upgrade.stories import soon

GZIP = 1


def through(node, job, *arguments):
    """Run `job(client, *arguments)` on a connection of its own, and return its result."""

    async def connected():
        endpoint = LocalNetwork(""), node.stream_address, node.login
        async with connect_as(StreamClient, *endpoint, PATIENCE_S) as client:
            return await job(client, *arguments)

    return trio.run(connected)


async def create(client, stream):
    await client.request(CommandKey.CREATE, wire.text(stream), wire.table({"max-age": "7D"}))


async def write(client, stream, producer, numbered, filter_values=()):
    await client.declare_publisher(0, stream, producer)
    client.send(publish_frame(0, numbered, filter_values))
    await client.until(lambda: len(client.confirmed) == len(numbered), "confirms")


async def read(client, stream, last, properties=None):
    """The messages from the first one to `last`, by offset."""
    await client.subscribe(0, stream, OffsetType.FIRST, properties or {})
    await client.until(lambda: last in [each.message for each in client.received], repr(last))
    return {each.offset: each.message for each in client.received}


def named_producers(site):
    def produce(node, producer, ids):
        numbered = [(n, entry_of(f"{producer} {n}".encode())) for n in ids]
        through(node, write, "ledger", producer, numbered)

    n1, n2, n3 = site.nodes
    through(n1, create, "ledger")
    produce(n1, "early", [1, 2])
    produce(n2, "both", [10])
    yield
    produce(n2, "both", [10, 20])
    produce(n3, "late", [7])
    yield
    for producer, sequence in (("early", 2), ("both", 20), ("late", 7)):
        assert through(n2, StreamClient.query_sequence, producer, "ledger") == sequence
        produce(n3, producer, [sequence, sequence + 1])
    stored = ["early 1", "early 2", "both 10", "both 20", "late 7", "early 3", "both 21", "late 8"]
    assert through(n1, read, "ledger", b"late 8") == dict(enumerate(map(str.encode, stored)))


def stored_offsets(site):
    async def store(client, name, offset):
        client.store_offset(name, "bookmarked", offset)
        while await client.query_offset(name, "bookmarked") != offset:
            await client.pause(0.05)

    n1, n2, _ = site.nodes
    through(n1, create, "bookmarked")
    through(n1, write, "bookmarked", "", [(n, entry_of(b"%d" % n)) for n in range(10)])
    for offsets in ({"early": 3, "both": 4}, {"both": 8, "late": 0}):
        for name, offset in offsets.items():
            through(n1, store, name, offset)
        yield
    expected = {"early": 3, "both": 8, "late": 0, "never": None}
    found = {name: through(n2, StreamClient.query_offset, name, "bookmarked") for name in expected}
    assert found == expected


def sub_batches_and_filter_values(site):
    n1, _, n3 = site.nodes
    through(n1, create, "packed")
    for when in (b"early", b"late"):
        through(n1, write, "packed", "", [(1, sub_batch([when + b" 1", when + b" 2"], GZIP))])
        through(n1, write, "packed", "", [(1, entry_of(when + b" eu"))], ["eu"])
        yield
    stored = [b"early 1", b"early 2", b"early eu", b"late 1", b"late 2", b"late eu"]
    assert through(n3, read, "packed", b"late eu") == dict(enumerate(stored))
    filtered = through(n3, read, "packed", b"late eu", {"filter.0": "eu"})
    assert filtered == {2: b"early eu", 5: b"late eu"}


def super_streams(site):
    async def inspect_and_delete(client, name):
        partitions = (await client.request(CommandKey.PARTITIONS, wire.text(name))).texts()
        routed = (await client.request(CommandKey.ROUTE, wire.text("eu"), wire.text(name))).texts()
        await client.request(CommandKey.DELETE_SUPER_STREAM, wire.text(name))
        return partitions, routed

    for name in ("sales", "refunds"):
        site.put(f"stream/super-streams/%2F/{name}", **{"binding-keys": "us,eu"})
        yield
    for name in ("sales", "refunds"):
        found = through(site.nodes[1], inspect_and_delete, name)
        assert found == ([f"{name}-us", f"{name}-eu"], [f"{name}-eu"])
    soon(lambda: not site.get("queues?name=^(sales|refunds)-&use_regex=true"))


STREAM_STORIES = (named_producers, stored_offsets, sub_batches_and_filter_values, super_streams)
