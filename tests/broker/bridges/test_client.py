"""The AMQP 0-9-1 client, against a simulated node and against a server that misbehaves."""

import ssl
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from random import Random
from urllib.parse import quote

import pytest
import trio
import trustme
from pika import spec

from broker.bridges.amqp091.confirms import PendingConfirms
from broker.bridges.amqp091.connection import connect
from broker.bridges.amqp091.ends import ChannelDestination
from broker.bridges.amqp091.wire import ContentFrames, ServerFrameScanner
from broker.bridges.dialer import Dialer
from broker.bridges.ends import Deliveries
from broker.bridges.errors import RemoteError
from broker.bridges.input import InputLimits
from broker.bridges.uri import parse_uri
from broker.core.memory import MemoryShare
from broker.formats.address import address
from broker.formats.properties import NO_PROPERTIES
from broker.protocols.amqp091 import methods as m
from broker.protocols.amqp091.events import BadInput
from broker.protocols.amqp091.frames import deliver_parts
from broker.protocols.amqp091.scanner import FrameScanner
from chaos.sim.node import CLIENTS_IP
from chaos.sim.story import story
from cluster.network import Address, LocalNetwork
from tests.broker.http.support import start
from tests.broker.protocols.amqp091 import support


def client_of(cluster, host, login="admin:simulated", query="", limits=None):
    uri = parse_uri(f"amqp://{login}@{host}{query}")
    return connect(uri, Dialer(cluster.network.host(CLIENTS_IP)), "test", limits)


@story()
async def test_messages_of_any_size_go_there_and_back(cluster):
    [node] = await cluster.start(1)
    await node.declare("q", max_length=5, overflow="reject-publish")
    bodies = [b"a", b"", b"b" * 300_000, b"c", b"d", b"refused"]
    messages = [(address("", "q"), b"\x10\x00\x02", body) for body in bodies]
    async with client_of(cluster, node.ip, query="?auth_mechanism=amqplain") as connection:
        channel, got = await connection.channel(), []
        await channel.select_confirms()
        assert await channel.publish(messages).wait() == [5]
        await channel.consume("q", 10)
        while len(got) < 5:
            got += [message for run in await channel.receive() for message in run.messages]
        assert got == messages[:5]
        await channel.cancel()
        assert await channel.receive() == []
        channel.send(m.BasicAck(4, multiple=True))
    assert await node.drain("q") == [b"d"]


@pytest.mark.parametrize(
    ("user", "sender", "other_user", "other_sender"),
    [("a:b", "c", "a", "b:c"), ("a:b", "c", "a\\", "b:c"), ("a:b", "c", "a\\:b", "c")],
)
@story()
async def test_no_user_can_claim_the_sender_of_another(
    cluster, user, sender, other_user, other_sender
):
    [api], [node] = await start(cluster), cluster.nodes
    await node.declare("q")
    async with AsyncExitStack() as stack:
        destinations = []
        for name, claimed in (quote(user), sender), (quote(other_user), other_sender):
            await api.add_user(name, "")
            connection = await stack.enter_async_context(
                client_of(cluster, node.ip, f"{name}:secret")
            )
            destinations.append(await ChannelDestination.open(connection, "q", "on-confirm"))
            await destinations[-1].claim(claimed)
        for destination in destinations:
            run = Deliveries(1, False, [(address("", "q"), NO_PROPERTIES, b"m")], 1, first_id=7)
            assert await destination.send([run]).wait() == []
    assert await node.drain("q") == [b"m", b"m"]


@story()
async def test_refusals_name_their_cause_and_no_password(cluster):
    [node] = await cluster.start(1)
    for host, cause in [(node.ip, "ACCESS_REFUSED"), (f"{node.ip}:1", "Connection refused")]:
        with pytest.raises(RemoteError, match=cause) as caught:
            async with client_of(cluster, host, "admin:unspoken"):
                pass
        assert "unspoken" not in caught.value.detail
    async with client_of(cluster, node.ip) as connection:
        with pytest.raises(RemoteError, match="no queue 'q'") as caught:
            await (await connection.channel()).call(m.QueueDeclare("q", True), m.QueueDeclareOk)
        assert caught.value.code == 404
        await (channel := await connection.channel()).select_confirms()
        with pytest.raises(RemoteError, match="no queue for the routing key 'q'"):
            await channel.publish([(address("", "q"), NO_PROPERTIES, b"")], mandatory=True).wait()


@story()
async def test_heartbeats_keep_an_idle_connection_and_end_a_dead_one(cluster):
    [node] = await cluster.start(1)
    async with client_of(cluster, node.ip, query="?heartbeat=2") as connection:
        await trio.sleep(30)
        await connection.channel()
        node.cut_power()
        with pytest.raises(RemoteError, match="silent for 4 s"):
            await connection.channel()


@story()
async def test_a_consumer_that_takes_nothing_reads_only_its_part_of_the_share(cluster):
    [node] = await cluster.start(1)
    await node.declare("q")
    await node.publish("q", *[bytes(50_000)] * 60)
    share, count = MemoryShare("bridges", 1 << 20), 0
    async with client_of(cluster, node.ip, limits=InputLimits(share)) as connection:
        await (channel := await connection.channel()).consume("q", 0)
        await trio.sleep(60)
        assert 0 < share.used_bytes < share.limit_bytes // 2
        while count < 60:
            count += sum(len(run.messages) for run in await channel.receive())
    assert share.used_bytes == 0


@asynccontextmanager
async def server_that_sends(cluster, frames):
    """It lets a client in, starts its consumer, and then sends the frames."""
    listener = await cluster.network.host("10.0.2.1").listen(Address("10.0.2.1", 5672))
    replies = {
        m.ConnectionStartOk: m.ConnectionTune(),
        m.ConnectionOpen: m.ConnectionOpenOk(),
        m.ChannelOpen: m.ChannelOpenOk(),
        m.BasicQos: m.BasicQosOk(),
        m.BasicConsume: m.BasicConsumeOk("c"),
    }

    async def serve():
        socket, scanner = await listener.accept(), FrameScanner(4096, 0)
        header = b""
        while len(header) < 8:
            header += await socket.receive(8 - len(header))
        socket.try_send(m.method_frame(0, m.ConnectionStart()))
        while data := await socket.receive(4096):
            for event in scanner.feed(data):
                if reply := replies.get(type(event.method)):
                    socket.try_send(m.method_frame(event.channel, reply))
                if isinstance(reply, m.BasicConsumeOk):
                    await trio.sleep(1)
                    socket.try_send(b"".join(frames))

    cluster.nursery.start_soon(serve)
    yield "10.0.2.1"


def deliver(tag):
    return support.method(1, spec.Basic.Deliver("c", tag, False, "", "k"))


@pytest.mark.parametrize(
    ("frames", "cause"),
    [
        ([deliver(1), support.header(1, 2**40)], "larger than configured max size 1000"),
        ([deliver(1), *support.content(1, bytes(1001))], "larger than configured max size 1000"),
        ([b"\x01\x00\x01\xff\xff\xff\xff"], "larger than frame_max"),
        ([deliver(7), *support.content(1, b"x")], "out of order"),
        ([deliver(1), deliver(2)], "expected content header"),
        (support.publish(1, "k", b"x"), "basic.publish"),
        ([support.method(1, spec.Basic.Ack(3))], "confirm unasked"),
        ([support.method(1, spec.Queue.BindOk())], "queue.bind-ok unasked"),
        ([support.method(9, spec.Queue.BindOk())], "channel 9"),
        ([support.method(1, spec.Basic.Cancel("c"))], "cancelled the consumer"),
        ([support.method(0, spec.Connection.Close(320, b"\xff", 0, 0))], r"10.0.2.1: \?$"),
    ],
)
@story()
async def test_a_broker_that_misbehaves_only_ends_its_connection(cluster, frames, cause):
    limits = InputLimits(message_bytes=1000)
    async with server_that_sends(cluster, frames) as host:
        with pytest.raises(RemoteError, match=cause):
            async with client_of(cluster, host, limits=limits) as connection:
                await (channel := await connection.channel()).consume("q", 1)
                await channel.receive()
    assert limits.share.used_bytes == 0


class SlowScanner(ServerFrameScanner):
    def _scan_other_run(self, data, at, channel):
        return None


def scanned(scanner, pieces):
    found = []
    for piece in pieces:
        for event in scanner.feed(piece):
            if isinstance(event, ContentFrames):
                first, flag = event.method.delivery_tag, event.method.redelivered
                found += [(first + at, flag, each) for at, each in enumerate(event.messages)]
            elif isinstance(event, BadInput):
                return [*found, "refused"]
    return found


def test_the_fast_scan_of_deliveries_agrees_with_the_slow_one_even_on_damaged_input():
    random = Random(0)
    for attempt in range(400):
        messages = [
            (address("x", random.choice("ab") * 2), NO_PROPERTIES, bytes(random.choice((0, 3, 70))))
            for _ in range(4)
        ]
        data = b"".join(deliver_parts(1, "c", 1, False, messages, 64))
        data = support.damaged(random, data) if attempt % 4 else data
        pieces = data[: (cut := random.randrange(len(data)))], data[cut:]
        fast, slow = (scanned(kind(64, 100), pieces) for kind in (ServerFrameScanner, SlowScanner))
        assert fast == slow
        assert attempt % 4 or [message for _, _, message in fast] == messages


async def test_confirms_may_come_in_any_order():
    confirms = PendingConfirms()
    first, second = confirms.expect(3), confirms.expect(2)
    for answer in [(5, False, False), (2, False, False), (2, False, True), (4, True, True)]:
        confirms.answer(*answer)
    assert (await first.wait(), await second.wait()) == ([1], [1])
    with pytest.raises(RemoteError, match="never sent"):
        confirms.answer(6, False, True)


@pytest.mark.parametrize(
    ("query", "cause"),
    [
        ("cacertfile={ca}&server_name_indication=broker.example", None),
        ("cacertfile={ca}&server_name_indication=disable", None),
        ("verify=verify_none", None),
        ("cacertfile={ca}", "not trusted: IP address mismatch"),
        ("server_name_indication=broker.example", "not trusted"),
        ("cacertfile={ca}.missing", "cannot load the CA certificate"),
    ],
)
async def test_tls_checks_the_broker_unless_told_not_to(tmp_path, nursery, query, cause):
    authority, context = trustme.CA(), ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert("broker.example").configure_cert(context)
    [listener] = await trio.open_ssl_over_tcp_listeners(0, context, host="127.0.0.1")

    async def greet():
        async with await listener.accept() as stream:
            await stream.send_all(b"hello")

    port = listener.transport_listener.socket.getsockname()[1]
    uri = parse_uri(f"amqps://127.0.0.1:{port}?{query.format(ca=ca)}")
    async with listener:
        nursery.start_soon(ignoring_failures, greet)
        if cause:
            with pytest.raises(RemoteError, match=cause):
                await Dialer(LocalNetwork("")).dial(uri)
        else:
            socket = await Dialer(LocalNetwork("")).dial(uri)
            assert await socket.receive(10) == b"hello"
            socket.close()


async def ignoring_failures(serve):
    with suppress(trio.BrokenResourceError, trio.ClosedResourceError):
        await serve()
