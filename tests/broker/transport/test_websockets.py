"""WebSockets, with STOMP as the protocol that they carry."""

import pytest
import trio
from wsproto import ConnectionType, WSConnection, events

from broker.transport.websocket import FRAMES_PER_READ
from chaos.sim.node import CLIENTS_IP
from chaos.sim.story import story
from cluster.network import Address
from tests.broker.protocols.stomp.support import CONNECT, frame, send_all, start

SUBSCRIBE = frame("SUBSCRIBE", destination="/amq/queue/jobs", id=1)


class WebClient:
    def __init__(self, socket):
        self.socket, self.protocol = socket, WSConnection(ConnectionType.CLIENT)

    async def exchange(self, *sent):
        """Send events or raw bytes, and return the events that arrive within a second."""
        data = [each if isinstance(each, bytes) else self.protocol.send(each) for each in sent]
        await send_all(self.socket, b"".join(data))
        with trio.move_on_after(1):
            while received := await self.socket.receive(1 << 20):
                self.protocol.receive_data(received)
        return list(self.protocol.events())


async def dial(cluster):
    address = Address(cluster.nodes[0].ip, 15674)
    return WebClient(await cluster.network.host(CLIENTS_IP).connect(address))


async def opened(cluster):
    client = await dial(cluster)
    await client.exchange(events.Request("broker", "/ws"))
    [greeting] = await client.exchange(events.TextMessage(CONNECT.decode()))
    assert greeting.data.startswith("CONNECTED")
    return client


@pytest.mark.parametrize(
    ("target", "origin", "subprotocols", "answer"),
    [
        ("/ws?token=1", "https://SHOP.example", ["v10.stomp", "v12.stomp"], "v12.stomp"),
        ("/ws", None, [], None),
        ("/other", None, [], 404),
        ("/ws", "https://shop.example.org", [], 403),
        ("/ws", "null", [], 403),
        ("/ws", None, ["mqtt"], 400),
        ("/" + "x" * 40_000, None, [], 431),
    ],
    ids=["browser", "program", "path", "origin", "null-origin", "subprotocol", "long"],
)
@story()
async def test_the_opening_request_is_checked(cluster, target, origin, subprotocols, answer):
    await start(cluster, websocket_origins=("https://shop.example",))
    client, headers = await dial(cluster), [(b"origin", origin.encode())] if origin else []
    request = events.Request("broker", target, extra_headers=headers, subprotocols=subprotocols)
    first = (await client.exchange(request))[0]
    is_accepted = isinstance(first, events.AcceptConnection)
    assert (first.subprotocol if is_accepted else first.status_code) == answer


@pytest.mark.parametrize("data", [b"GET /ws HTTP/1.1\r\nHost: a\r\n\r\n", CONNECT, b"\x16\x03\n\n"])
@story()
async def test_what_is_no_websocket_is_told_so(cluster, data):
    node = await start(cluster)
    socket = (await dial(cluster)).socket
    socket.try_send(data)
    assert b"this port serves only WebSockets" in await socket.receive(1000)
    assert (await socket.receive(1), len(node.parts.clients)) == (b"", 0)


@story()
async def test_packets_may_be_split_and_joined_and_each_answer_is_one_message(cluster):
    await start(cluster)
    client, text = await opened(cluster), "\u00e9" * 2 * FRAMES_PER_READ
    sends = [
        frame("SEND", body, destination="/amq/queue/jobs") for body in (text.encode(), b"\xff")
    ]
    bytewise = [events.BytesMessage(bytes([each])) for each in sends[0][:-3]]
    joined = events.BytesMessage(sends[0][-3:] + sends[1] + SUBSCRIBE)
    pong, first, second = await client.exchange(*bytewise, events.Ping(b"there?"), joined)
    assert pong == events.Pong(b"there?")
    assert first.data.endswith(f"\n\n{text}\0\n")
    assert second.data.endswith(b"\n\n\xff\0\n")


@story()
async def test_a_large_message_crosses_in_both_directions(cluster):
    await start(cluster)
    client, body = await opened(cluster), b"x" * (2 << 20)
    sending = frame("SEND", body, destination="/amq/queue/jobs")
    got = await client.exchange(events.BytesMessage(sending + SUBSCRIBE))
    assert "".join(each.data for each in got).endswith(f"\n\n{body.decode()}\0\n")


@pytest.mark.parametrize(
    ("last", "code"),
    [
        (events.CloseConnection(1001), 1001),
        (events.TextMessage("DISCONNECT\n\n\0"), 1000),
        (events.TextMessage("NONSENSE\n\n\0"), 1000),
        (b"\x81\x01x", 1002),  # A client must mask its frames.
    ],
    ids=["close", "disconnect", "error", "malformed"],
)
@story()
async def test_every_end_has_a_closing_frame_and_gives_the_deliveries_back(cluster, last, code):
    node = await start(cluster)
    await node.publish("jobs", b"job")
    client = await opened(cluster)
    await client.exchange(events.BytesMessage(SUBSCRIBE.replace(b"\n", b"\nack:client\n", 1)))
    assert (await client.exchange(last))[-1].code == code
    await cluster.until(lambda: not node.parts.clients)
    assert await node.drain("jobs") == [b"job"]
