"""Pipelined methods and their tables stay within the memory budget, and within a turn."""

from unittest.mock import Mock

import pytest
import trio
from pika import spec

from broker.core.memory import STALL_S, MemoryBudget
from broker.formats.footprints import footprint_bytes
from broker.model.errors import ForcedCloseError
from broker.protocols.amqp091.scanner import FrameScanner
from broker.protocols.stream import wire
from broker.protocols.stream.wire import CommandKey, ResponseCode
from broker.transport.client_info import ClientInfo
from broker.transport.input import SocketInput
from chaos.client import ConnectionLost
from chaos.sim.story import story
from raft.turns import TurnTimer
from storage.limits import KIB, MIB
from tests.broker.protocols.amqp091.support import method
from tests.broker.small_nodes import start_small

GET = method(1, spec.Basic.Get(queue="q"))


def nested(count):
    """Each item has 5 bytes on the wire, and about 70 in memory."""
    return {"items": [{} for _ in range(count)]}


def send(client, frames):
    client._connection._writer.send(frames)


def test_one_feed_decodes_a_bounded_number_of_methods_and_loses_none():
    scanner = FrameScanner(4096, 100)
    counts = [len(scanner.feed(GET * 10_000 + GET[:9]))]
    while scanner.has_unscanned:
        assert scanner.needed_bytes == scanner.held_bytes > 0
        counts.append(len(scanner.feed(b"")))
    counts.append(len(scanner.feed(GET[9:])))
    assert max(counts) < 1500 and sum(counts) == 10_001


def test_only_a_bounded_part_of_a_clients_properties_is_kept():
    client, needed = (
        ClientInfo(None, 0, 16 * KIB),
        {"capabilities": {"a": True}, "connection_name": "app"},
    )
    client.keep_properties({"product": "pika", **nested(1000), **needed})
    assert "--memory-limit-bytes" in client.properties.pop("omitted")
    assert client.properties == {"product": "pika", **needed}
    client.keep_properties({str(number): "" for number in range(5000)})
    assert footprint_bytes(client.properties) < 32 * KIB


@story()
async def test_a_table_that_takes_too_much_memory_is_refused(cluster):
    (node,) = await cluster.start(1)
    await node.declare("wide with room", **nested(10_000))
    node.parts.memory.largest_request_bytes = 512 * KIB
    await node.declare("long", note="x" * 100_000, **nested(2000))
    with pytest.raises(ConnectionLost, match=r"506 .*too many values.*allows 524288"):
        await node.declare("wide", **nested(10_000))


@story()
async def test_waiting_methods_are_charged_by_their_decoded_size(cluster, monkeypatch):
    (node,) = await start_small(cluster, monkeypatch)
    node.parts.memory.largest_request_bytes = 512 * KIB
    await node.declare("q")
    await node.publish("q", *[bytes(MIB)] * 8)
    async with node.client() as client:
        [connection] = node.parts.clients
        with client.not_reading():
            declare = spec.Queue.Declare(queue="q", arguments=nested(2000))
            send(client, GET * 8 + method(1, declare) * 150)
            await trio.sleep(1)
            waiting = [event.method for event, _ in connection.channels[1]._backlog]
            tables = [each.arguments for each in waiting if hasattr(each, "arguments")]
            assert 4 * MIB < footprint_bytes(*tables) < 9 * MIB


@story()
async def test_a_client_that_asks_and_never_reads_gives_its_input_memory_back(cluster, monkeypatch):
    (node,) = await start_small(cluster, monkeypatch)
    await node.declare("q")
    await node.publish("q", *[bytes(256 * KIB)] * 32)
    async with node.client(stall_s=60) as greedy, node.client(stall_s=60) as other:
        connection, _ = node.parts.clients
        greedy._connection._heartbeat_checker.stop()  # Otherwise heartbeats would end it.
        connection._on_silence = Mock()
        with greedy.not_reading():
            send(greedy, GET * 12_000)
            await trio.sleep(2.5 * STALL_S)
            assert node.parts.memory.large_input.used_bytes > 2 * MIB  # Nobody needs it yet.
            other.channel.basic_publish("", "q", bytes(3 * MIB))
            await other.call(other.channel.basic_qos)
        assert "has not read their answers" in connection._last_method.reply_text


@story()
async def test_a_closing_connection_keeps_no_half_received_message(cluster):
    (node,) = await cluster.start(1)
    async with node.client() as client:
        [connection] = node.parts.clients
        client.channel.basic_publish("", "q", bytes(MIB))
        frames, client._connection._output = b"".join(client._connection._output), []
        with client.not_reading():
            send(client, frames[:-1000])
            await trio.sleep(0.5)
            assert connection._scanner.held_bytes > MIB // 2
            connection.close_with(ForcedCloseError("by a test"))
            await trio.sleep(0.5)
            assert connection._scanner.held_bytes == 0


@pytest.mark.parametrize(
    ("needed_bytes", "work_s"),
    [(0, 0.001), (100 * KIB, 0.025)],
    ids=["very many small reads", "the last bytes of large frames"],
)
def test_input_that_arrives_together_is_spread_over_turns(needed_bytes, work_s):
    turns_s = [0.0]  # The work in each turn, which is all that moves the clock.

    class Turns(trio.abc.Instrument):
        def before_io_wait(self, timeout):
            turns_s.append(0.0)

    async def read(memory):
        socket = Mock(wait_readable=trio.lowlevel.checkpoint, try_receive=lambda _: b"x")
        reader = SocketInput(ClientInfo(socket, 0, 0), memory, socket)
        assert reader.try_admit(needed_bytes)
        await reader.receive()
        turns_s[-1] += work_s

    async def read_together():
        TurnTimer(lambda: sum(turns_s)).install()
        memory = MemoryBudget(1 << 30, 1 << 31, lambda: 0)
        async with trio.open_nursery() as nursery:
            for _ in range(200):
                nursery.start_soon(read, memory)

    trio.run(read_together, instruments=[Turns()])
    assert sum(turns_s) == pytest.approx(200 * work_s) and max(turns_s) < 0.04


@story()
async def test_consumers_are_charged_for_their_arguments_until_they_end(cluster):
    (node,) = await cluster.start(1)
    await node.declare("q")
    await node.declare("log", "stream")
    await node.publish("q", b"unacknowledged")
    share = node.parts.memory.channels
    share.limit_bytes = MIB
    async with node.client() as client, node.stream_client() as reader:
        channel, idle_bytes = client.channel, share.used_bytes
        arguments = {"x-consumer-timeout": 60_000, **nested(4000)}
        await client.call(channel.basic_consume, "q", Mock(), False, False, "tag", arguments)
        await client.pause(0.5)
        with pytest.raises(ConnectionLost, match="SUBSCRIBE was refused"):
            await reader.subscribe(0, "log", properties={str(n): "v" * 30_000 for n in range(10)})
        await client.call(channel.basic_cancel, "tag")
        assert share.used_bytes == idle_bytes
        [connection] = [each for each in node.parts.clients if hasattr(each, "channels")]
        [delivery] = connection.channels[1].core.deliveries.unacked
        assert delivery.recipient.options.arguments == {"x-consumer-timeout": 60_000}


@story()
async def test_a_nearly_full_node_takes_no_streams_publishers_or_piled_up_gets(cluster):
    (node,) = cluster.plan(1)
    node.memory_limit_bytes, node.machine_memory_bytes = 153 * MIB, 256 * MIB
    node.start()
    await cluster.ready()
    await node.declare("q")
    await node.declare("log", "stream")
    await node.publish("q", b"first", b"second")
    async with node.client() as client, node.stream_client() as writer:
        node.memory_used_bytes = 210 * MIB
        await client.pause(1)
        name, one, none = wire.text("new"), wire.texts(["part"]), wire.table({})
        for request in (
            (CommandKey.CREATE, name, none),
            (CommandKey.CREATE_SUPER_STREAM, name, one, one, none),
            (CommandKey.DECLARE_PUBLISHER, b"\0", wire.text(""), wire.text("log")),
        ):
            assert await writer.code_of(*request) is ResponseCode.STREAM_NOT_AVAILABLE
        assert await client.get("q", Mock())
        with pytest.raises(ConnectionLost, match=r"506 .*no more gets from a channel with unack"):
            await client.get("q", Mock())
