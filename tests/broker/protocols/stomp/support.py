"""A STOMP client that sends raw bytes, and shows every frame that it gets."""

import trio

from broker.protocols.stomp.frames import FrameParser, encode_frame
from chaos.sim.cluster import LOGIN
from chaos.sim.node import CLIENTS_IP
from cluster.network import Address

CONNECT = f"CONNECT\naccept-version:1.2\nlogin:{LOGIN[0]}\npasscode:{LOGIN[1]}\n\n\0".encode()


def frame(command, body=b"", **headers):
    named = {name.replace("_", "-"): str(value) for name, value in headers.items()}
    return encode_frame(command, named, "1.2", body)


async def send_all(socket, data):
    view = memoryview(data)
    while view := view[socket.try_send(view) :]:
        await socket.wait_writable()


class RawClient:
    def __init__(self, socket):
        self.socket, self.parser, self.has_ended = socket, FrameParser(), False
        self.parser.most_body_bytes = 1 << 30

    @classmethod
    async def open(cls, cluster, node=0, connect=CONNECT):
        address = Address(cluster.nodes[node].ip, 61613)
        client = cls(await cluster.network.host(CLIENTS_IP).connect(address))
        if connect:
            [greeting] = await client.exchange(connect)
            assert greeting.command == "CONNECTED", greeting
        return client

    async def exchange(self, *data, quiet_s=1):
        """Send these, and return the frames that arrive until there is a pause."""
        await send_all(self.socket, b"".join(data))
        while not self.has_ended:
            with trio.move_on_after(quiet_s) as pause:
                self.parser.feed(received := await self.socket.receive(1 << 20))
                self.has_ended = not received
            if pause.cancelled_caught:
                break
        return list(iter(self.parser.next_frame, None))


async def start(cluster, count=1, **settings):
    nodes = await cluster.start(count, protocols=("stomp", "web-stomp"), **settings)
    await nodes[0].declare("jobs")
    return nodes[0]


def summary(frames):
    """Each frame as one word: a message's body, a receipt's id, or an error's `message`."""
    return [
        each.body.decode()
        if each.command == "MESSAGE"
        else each.headers.get("message") or each.headers["receipt-id"]
        for each in frames
    ]
