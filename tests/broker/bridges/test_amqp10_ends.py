"""Shovels with an AMQP 1.0 end, whose other broker is another node of the same cluster."""

import pytest
import trio

from broker.bridges.amqp10.ends import LinkSource
from broker.bridges.shovel_definition import read_shovel
from broker.formats.amqp10 import Encoded, described
from broker.formats.amqp10_mapping import FromAmqp10
from broker.formats.amqp10_message import ANNOTATIONS, APPLICATION, PROPERTIES, VALUE
from broker.model.errors import InvalidRequestError
from chaos.sim.cluster import LOGIN
from chaos.sim.story import story
from tests.broker.http.support import Api
from tests.broker.protocols.amqp10.support import connect

NUMBERS = [b"%d" % number for number in range(300)]


def end(side, protocol, node, queue, login=LOGIN):
    if protocol == "local":
        return {f"{side}-protocol": protocol, f"{side}-uri": "amqp://", f"{side}-queue": queue}
    uri = "amqp://{}:{}@{}".format(*login, node.ip)
    return {f"{side}-protocol": protocol, f"{side}-uri": uri, f"{side}-address": f"/queues/{queue}"}


async def set_up(cluster, count=1, **destination_arguments):
    node = (await cluster.start(count))[0]
    await node.declare("from")
    await node.declare("to", **destination_arguments)
    return node


async def shovel(node, source, destination, via=None, **more):
    value = end("src", source, via or node, "from") | end("dest", destination, via or node, "to")
    value |= {"reconnect-delay": 1} | {key.replace("_", "-"): item for key, item in more.items()}
    await Api(node).ok("PUT", "parameters/shovel/%2F/s", {"value": value})
    await trio.sleep(3)


async def status(node):
    return (await Api(node).get("shovels"))[0]


@pytest.mark.parametrize(
    ("source", "destination", "mode"),
    [
        ("amqp10", "local", "on-confirm"),
        ("local", "amqp10", "on-confirm"),
        ("amqp10", "amqp10", "on-publish"),
        ("amqp10", "amqp10", "no-ack"),
    ],
)
@story()
async def test_messages_are_moved_in_order(cluster, source, destination, mode):
    node, bodies = await set_up(cluster), [*NUMBERS, bytes(300_000)]
    await node.publish("from", *bodies)
    await shovel(node, source, destination, ack_mode=mode, src_prefetch_count=200)
    await trio.sleep(130)  # Heartbeats keep it connected.
    assert ((await status(node))["state"], (await status(node))["forwarded"]) == ("running", 301)
    await Api(node).ok("DELETE", "parameters/shovel/%2F/s")
    assert (await node.drain("to"), await node.drain("from")) == (bodies, [])


@story()
async def test_the_bare_message_is_kept_and_the_shovel_adds_annotations(cluster):
    node = await set_up(cluster)
    bare = described(PROPERTIES, [Encoded(b"\x80" + bytes(8)), None, None, "s"]) + described(
        VALUE, 1
    )
    await shovel(node, "amqp10", "amqp10", dest_add_forward_headers=True)
    async with connect(cluster) as client:
        await client.outcome_of(await client.sender("/queues/from"), bare)
        [got] = await client.take(await client.receiver("/queues/to", 1))
    assert got.encoded.endswith(bare) and got.sections[ANNOTATIONS]["x-opt-shovel-name"] == "s"


@story()
async def test_a_shovel_that_ends_leaves_the_other_messages_in_the_source(cluster):
    node = await set_up(cluster)
    await node.publish("from", *NUMBERS[:9])
    await shovel(node, "amqp10", "amqp10", src_delete_after=4)
    assert await Api(node).get("shovels") == []
    assert (await node.drain("to"), await node.drain("from")) == (NUMBERS[:4], NUMBERS[4:9])


@story()
async def test_what_a_full_destination_rejects_is_sent_again(cluster):
    node, got = await set_up(cluster, max_length=3, overflow="reject-publish"), []
    await node.publish("from", *NUMBERS[:9])
    await shovel(node, "amqp10", "amqp10")
    assert (await status(node))["state"] == "flow"
    for _ in range(4):
        got += await node.drain("to")
        await trio.sleep(3)
    assert sorted(got) == NUMBERS[:9]


@story()
async def test_nothing_is_lost_when_the_other_broker_crashes(cluster):
    node, via = await set_up(cluster, 3), cluster.nodes[2]
    await shovel(node, "amqp10", "amqp10", via, src_prefetch_count=5)
    await node.publish("from", *NUMBERS)
    via.crash()
    assert (await Api(node).get("queues/%2F/from"))["messages"] > 0
    await trio.sleep(5)
    via.start()
    await trio.sleep(40)
    assert set(await node.drain("to")) == set(NUMBERS)


@story()
async def test_a_refusal_is_reported_with_its_cause_and_without_the_password(cluster):
    node = await set_up(cluster)
    await shovel(node, "amqp10", "local", src_address="/queues/missing")
    assert "amqp:not-found: no queue 'missing'" in (await status(node))["reason"]
    await shovel(node, "amqp10", "local", src_uri=f"amqp://ann:unspoken@{node.ip}")
    assert (await status(node))["reason"] == f"amqp://{node.ip}: it has refused the login"


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"src-address": None}, "'src-address' and the src-protocol 'amqp10' need each other"),
        ({"dest-address": "a"}, "'dest-address' and the dest-protocol 'amqp10' need each other"),
        ({"src-queue": "q"}, "'src-queue' has no meaning"),
        ({"src-uri": "amqp://"}, "needs a host"),
        ({"src-delete-after": "queue-length"}, "cannot be 'queue-length'"),
        ({"dest-queue": None}, "needs 'dest-queue'"),
        ({"dest-properties": {"subject": "s"}}, "needs the dest-protocol 'amqp10'"),
        ({"dest-properties": {"colour": "red"}}, "is none of message_id, user_id"),
        ({"dest-properties": {"subject": 1}}, "must be text"),
        ({"dest-properties": {"group_sequence": 2**32}}, "from 0 to 4294967295"),
        ({"dest-application-properties": {"a": [1]}}, "must be text, a boolean or a number"),
        ({"dest-message-annotations": {"site": "eu"}}, "begin with 'x-'"),
    ],
)
def test_keys_that_do_not_fit_the_protocol_are_refused(changes, cause):
    good = {"src-protocol": "amqp10", "src-uri": "amqp://127.0.0.1", "src-address": "a"}
    with pytest.raises(InvalidRequestError, match=cause):
        read_shovel(good | {"dest-uri": "amqp://", "dest-queue": "q"} | changes)


@story()
async def test_what_a_source_sends_before_it_has_credit_is_forwarded(cluster, monkeypatch):
    attach = LinkSource.attach

    async def attach_to_an_eager_broker(source, *names):
        await attach(source, *names)
        source._connection.send_flow(0, 2)
        await trio.sleep(1)

    monkeypatch.setattr(LinkSource, "attach", attach_to_an_eager_broker)
    node = await set_up(cluster)
    await node.publish("from", *NUMBERS[:9])
    await shovel(node, "amqp10", "local")
    assert await node.drain("to") == NUMBERS[:9]


@story()
async def test_a_message_whose_conversion_fails_is_not_accepted(cluster, monkeypatch):
    convert, failures = FromAmqp10.__call__, [InvalidRequestError("cannot convert")]

    def fail_once(converter, data, filter_value):
        if data.endswith(b"unlucky") and failures:
            raise failures.pop()
        return convert(converter, data, filter_value)

    monkeypatch.setattr(FromAmqp10, "__call__", fail_once)
    node, got = await set_up(cluster, max_length=1, overflow="reject-publish"), []
    await shovel(node, "amqp10", "local")
    bodies = [b"stored", b"waiting", b"also waiting", b"unlucky", b"last"]
    for body in bodies:  # The shovel keeps its source after an error only while messages wait.
        await node.publish("from", body)
        await trio.sleep(1)
    for _ in range(6):
        got += await node.drain("to")
        await trio.sleep(3)
    assert (sorted(got), failures) == (sorted(bodies), [])


@pytest.mark.parametrize("source", ["amqp10", "local"])
@story()
async def test_a_destination_gets_the_fields_that_the_definition_sets(cluster, source):
    node = await set_up(cluster)
    fields = {
        "dest_properties": {"subject": "new", "user_id": LOGIN[0], "group_sequence": 7},
        "dest_application_properties": {"b": True, "c": 1.5},
        "dest_message_annotations": {"x-opt-site": "eu"},
    }
    await shovel(node, source, "amqp10", **fields)
    message = described(PROPERTIES, ["id", None, None, "old"])
    message += described(APPLICATION, {"a": 1, "b": 2}) + described(VALUE, 1)
    async with connect(cluster) as client:
        await client.outcome_of(await client.sender("/queues/from"), message)
        [got] = await client.take(await client.receiver("/queues/to", 1))
    assert got.sections[PROPERTIES] == ["id", LOGIN[0].encode(), None, "new", *[None] * 7, 7]
    assert got.sections[APPLICATION] == {"a": 1, "b": True, "c": 1.5}
    assert (got.sections[ANNOTATIONS]["x-opt-site"], got.sections[VALUE]) == ("eu", 1)
