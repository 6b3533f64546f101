"""Logins, rights, limits and bad frames."""

import pytest
import trio

from broker.formats.stream_entries import SUB_BATCH, entry_of
from broker.protocols.stream import wire
from broker.protocols.stream.wire import FRAME_MAX, CommandKey, OffsetType, ResponseCode
from chaos.client import ConnectionLost, Login
from chaos.sim.cluster import CLIENTS_IP
from chaos.sim.story import story
from chaos.stream_client import offset_spec, publish_frame
from cluster.network import Address
from tests.broker.protocols.stream.support import locate, numbered, read, send, with_stream, write
from tests.cluster.support import api

ANN = Login("ann", "secret")
LOG = wire.text("log")


def claiming(flags, messages, unpacked_bytes, copies=1):
    return publish_frame(0, [(1, SUB_BATCH.pack(flags, messages, unpacked_bytes, 0))] * copies)


BAD_FRAMES = [
    ((FRAME_MAX + 1).to_bytes(4), ResponseCode.FRAME_TOO_LARGE),
    (bytes(4), ResponseCode.UNKNOWN_FRAME),
    (wire.frame(0x7777), ResponseCode.UNKNOWN_FRAME),
    (wire.frame(CommandKey.CREDIT, b"\0\0\1", version=9), ResponseCode.UNKNOWN_FRAME),
    (wire.frame(CommandKey.CREDIT, b"\0\0\1\0"), ResponseCode.UNKNOWN_FRAME),
    (wire.frame(CommandKey.DELETE, bytes(4), b"\0\1\xff"), ResponseCode.UNKNOWN_FRAME),
    (wire.frame(CommandKey.METADATA, bytes(4), b"\xff" * 4), ResponseCode.UNKNOWN_FRAME),
    (wire.frame(CommandKey.OPEN, bytes(4), wire.text("/")), ResponseCode.UNKNOWN_FRAME),
    (publish_frame(0, [(1, b"\0\0\0\x09short")]), ResponseCode.UNKNOWN_FRAME),
    (publish_frame(0, [(1, entry_of(bytes(5001)))]), ResponseCode.FRAME_TOO_LARGE),
    (claiming(0x80, 0, 0), ResponseCode.UNKNOWN_FRAME),
    (claiming(0xF0, 1, 4), ResponseCode.UNKNOWN_FRAME),
    (claiming(0x90, 1, 1 << 30), ResponseCode.FRAME_TOO_LARGE),
    (claiming(0x90, 0xFFFF, 1 << 20, copies=3), ResponseCode.FRAME_TOO_LARGE),
]


async def grant(node, configure="", write="", read=""):
    await api(node, "PUT", "users/ann", password="secret", tags="")
    await api(node, "PUT", "permissions/%2F/ann", configure=configure, write=write, read=read)


async def is_closed(client):
    try:
        await client.pause(5)
    except ConnectionLost:
        return True
    return False


@story()
async def test_a_bad_frame_closes_its_own_connection_with_its_code(cluster):
    (node,) = await with_stream(cluster, max_message_bytes=5000)
    async with node.stream_client() as bystander:
        await bystander.declare_publisher(0, "log")
        for frame, code in BAD_FRAMES:
            async with node.stream_client() as client:
                await client.declare_publisher(0, "log")
                client.send(frame)
                assert await is_closed(client) and client.close_code == code, frame
        await send(bystander, numbered(1), 1)
    assert await read(node) == {0: b"1"}


@story()
async def test_nothing_is_obeyed_before_the_login_and_silence_is_cut_short(cluster):
    (node,) = await with_stream(cluster)
    network, address = cluster.network.host(CLIENTS_IP), Address(node.ip, 5552)
    early = (
        wire.frame(CommandKey.DELETE, bytes(4), LOG),
        wire.frame(CommandKey.OPEN, bytes(4), wire.text("/")),
    )
    for frame in (*early, numbered(1), b""):
        socket, answer = await network.connect(address), b""
        socket.try_send(frame)
        with trio.fail_after(15):
            while data := await socket.receive(1000):
                answer += data
        assert answer[4:6] + answer[12:14] == (b"\0\x16\0\x0d" if frame else b"")
    assert await read(node) == {}


@story()
async def test_a_wrong_password_and_a_closed_vhost_are_refused(cluster):
    (node,) = await with_stream(cluster)
    await api(node, "PUT", "users/ann", password="secret", tags="")
    for login, code in ((Login("ann", "no"), "AUTHENTICATION_FAILURE"), (ANN, "VHOST_ACCESS")):
        with pytest.raises(ConnectionLost, match=code):
            async with node.stream_client(login=login):
                pass


@story()
async def test_each_command_needs_its_right(cluster):
    (node,) = await with_stream(cluster)
    name, first, none = wire.text("name"), offset_spec(OffsetType.FIRST), wire.table({})
    commands = [
        ("write", CommandKey.DECLARE_PUBLISHER, b"\0", name, LOG),
        ("read", CommandKey.SUBSCRIBE, b"\0", LOG, first, b"\0\1"),
        ("read", CommandKey.QUERY_SEQUENCE, name, LOG),
        ("read", CommandKey.QUERY_OFFSET, name, LOG),
        ("read", CommandKey.STREAM_STATS, LOG),
        ("read", CommandKey.RESOLVE_OFFSET, LOG, first, none),
        ("configure", CommandKey.CREATE, wire.text("new"), none),
        ("configure", CommandKey.DELETE, LOG),
    ]
    for right in ("write", "read", "configure"):
        await grant(node, **{right: ".*"})
        async with node.stream_client(login=ANN) as client:
            client.store_offset(right, "log", 1)
            for needed, *command in commands:
                code = await client.code_of(*command)
                assert (code is ResponseCode.ACCESS_REFUSED) == (needed != right), command
        if right != "configure":
            async with node.stream_client() as client:
                assert await client.query_offset(right, "log") == (1 if right == "read" else None)


@story()
async def test_lost_rights_end_a_subscription_and_a_deleted_user_the_connection(cluster):
    (node,) = await with_stream(cluster)
    await grant(node, read="log")
    async with node.stream_client(login=ANN) as client:
        await client.subscribe(0, "log")
        await grant(node, read="other")
        await write(node, numbered(1), 1)
        assert (await locate(client))[0] == ResponseCode.ACCESS_REFUSED
        assert (client.dropped, client.received) == (["log"], [])
        await api(node, "DELETE", "users/ann")
        assert await is_closed(client)


@story()
async def test_an_alarm_holds_publishers_back_but_not_consumers(cluster):
    (node,) = await with_stream(cluster)
    await write(node, numbered(1), 1)
    async with node.stream_client() as client:
        await client.declare_publisher(0, "log")
        used_bytes, node.memory_used_bytes = node.memory_used_bytes, 1 << 50
        await client.pause(1)
        client.send(numbered(2))
        await client.pause(30)
        assert not client.confirmed and await read(node) == {0: b"1"}
        assert (await api(node, "GET", "connections")).body[0]["state"] == "blocked"
        node.memory_used_bytes = used_bytes
        await client.until(lambda: client.confirmed == [2], "the confirm")


@story()
async def test_a_paused_node_turns_stream_clients_away(cluster):
    node, *_ = await with_stream(cluster, 3, partition_handling="pause-minority")
    async with node.stream_client() as client:
        cluster.isolate(node)
        await trio.sleep(5)
        assert await is_closed(client)
    with pytest.raises(ConnectionLost):
        async with node.stream_client():
            pass


@story()
async def test_heartbeats_keep_a_client_and_their_absence_ends_it(cluster):
    (node,) = await with_stream(cluster)
    async with node.stream_client() as client:
        await client.pause(100)
        client.send = lambda frame: None
        await trio.sleep(25)
        assert await is_closed(client)


@story()
async def test_requests_are_refused_with_the_protocols_codes(cluster):
    (node,) = await with_stream(cluster)
    await node.declare("jobs")
    first, empty = offset_spec(OffsetType.FIRST), wire.text("")
    nameless = wire.table({"single-active-consumer": "true"})
    async with node.stream_client() as client:
        await client.declare_publisher(0, "log", "till")
        await client.subscribe(0, "log")
        for code, *command in [
            (
                ResponseCode.STREAM_DOES_NOT_EXIST,
                CommandKey.DECLARE_PUBLISHER,
                b"\1",
                empty,
                wire.text("jobs"),
            ),
            (ResponseCode.STREAM_DOES_NOT_EXIST, CommandKey.DELETE, wire.text("jobs")),
            (ResponseCode.STREAM_DOES_NOT_EXIST, CommandKey.PARTITIONS, LOG),
            (ResponseCode.PRECONDITION_FAILED, CommandKey.DECLARE_PUBLISHER, b"\0", empty, LOG),
            (
                ResponseCode.PRECONDITION_FAILED,
                CommandKey.DECLARE_PUBLISHER,
                b"\1",
                wire.text("till"),
                LOG,
            ),
            (
                ResponseCode.PRECONDITION_FAILED,
                CommandKey.DECLARE_PUBLISHER,
                b"\1",
                wire.text("n" * 256),
                LOG,
            ),
            (
                ResponseCode.PRECONDITION_FAILED,
                CommandKey.SUBSCRIBE,
                b"\1",
                LOG,
                first,
                b"\0\1",
                nameless,
            ),
            (
                ResponseCode.PRECONDITION_FAILED,
                CommandKey.CREATE,
                wire.text("amq.log"),
                wire.table({}),
            ),
            (
                ResponseCode.PRECONDITION_FAILED,
                CommandKey.CREATE,
                wire.text("n" * 256),
                wire.table({}),
            ),
            (
                ResponseCode.PRECONDITION_FAILED,
                CommandKey.CREATE,
                wire.text("new"),
                wire.table({"max-age": "1"}),
            ),
            (
                ResponseCode.SUBSCRIPTION_ID_ALREADY_EXISTS,
                CommandKey.SUBSCRIBE,
                b"\0",
                LOG,
                first,
                b"\0\1",
            ),
            (ResponseCode.SUBSCRIPTION_ID_DOES_NOT_EXIST, CommandKey.UNSUBSCRIBE, b"\1"),
            (ResponseCode.PUBLISHER_DOES_NOT_EXIST, CommandKey.DELETE_PUBLISHER, b"\1"),
        ]:
            assert await client.code_of(*command) == code, command
        client.send(publish_frame(9, [(5, entry_of(b""))]))
        await client.until(
            lambda: client.errors == [(5, ResponseCode.PUBLISHER_DOES_NOT_EXIST)], "an error"
        )


@story()
async def test_operators_see_and_close_stream_clients(cluster):
    node, other, _ = await with_stream(cluster, 3)
    await api(node, "GET", "whoami")  # A node reports its clients once its API has started.
    async with node.stream_client() as client, node.client():
        await client.declare_publisher(0, "log", "till")
        await send(client, numbered(1, 2), 2)
        await client.subscribe(3, "log", credit=0)
        [connection] = (await api(other, "GET", "stream/connections/%2F")).body
        [publisher] = (await api(other, "GET", "stream/publishers/%2F/log")).body
        [reading] = (await api(other, "GET", "stream/consumers")).body
        [consumer] = (await api(other, "GET", "consumers")).body
        assert len((await api(other, "GET", "connections")).body) == 2
        assert (connection["protocol"], connection["port"]) == ("stream", 5552)
        assert (publisher["reference"], publisher["confirmed"]) == ("till", 2)
        assert (reading["subscription_id"], reading["offset_lag"]) == (3, 2)
        assert consumer["channel_details"]["connection_name"] == connection["name"]
        await api(other, "DELETE", f"connections/{connection['name']}")
        assert await is_closed(client)
