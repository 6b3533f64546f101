"""Nodes that consist of nothing but links, and record what happens to them."""

from functools import cache
from random import Random

import structlog
import trio
from structlog.testing import LogCapture

from chaos.sim.network import SimulatedNetwork
from cluster.links import Credentials, Hello, Links, MalformedMessage
from cluster.links.connection import Connection
from cluster.network import Address

SECRET = "open sesame"
credentials_for = cache(Credentials.from_secret)


def address_of(host):
    """On the simulated network, a node's name serves as its IP address."""
    return Address(host, 7000)


async def until(condition, timeout_s=10):
    with trio.fail_after(timeout_s):
        while not condition():
            await trio.sleep(0.005)


class Node:
    def __init__(self, name, network, credentials, cluster_id=0, boot_id=1):
        self.hello = Hello(name, node_id=2**100, boot_id=boot_id, cluster_id=cluster_id)
        self.events = []
        self.messages = []
        self.peers = {}
        self.drains = []
        self.scope = trio.CancelScope()
        self._capture = LogCapture()
        log = structlog.wrap_logger(None, processors=[self._capture])
        self.links = Links(network, credentials, lambda: self.hello, self, log)

    @property
    def warnings(self):
        return [line for line in self._capture.entries if line["log_level"] == "warning"]

    async def run(self, listener):
        with self.scope:
            await self.links.run(listener)

    def on_up(self, hello):
        assert hello.name not in self.peers
        self.peers[hello.name] = hello
        self.events.append(f"up {hello.name}")

    def on_down(self, name):
        del self.peers[name]
        self.events.append(f"down {name}")

    def on_message(self, name, payload):
        assert name in self.peers
        if payload == b"gibberish":
            raise MalformedMessage("not a command")
        self.messages.append(payload)

    def on_drained(self, name):
        self.drains.append(name)

    async def serve_bulk(self, name, stream):
        while True:
            await stream.send(await stream.receive())


class World:
    def __init__(self, nursery, seed=0):
        self.nursery = nursery
        self.network = SimulatedNetwork(Random(seed))
        nursery.start_soon(self.network.run)

    async def start(self, name, *peers, host=None, secret=SECRET, credentials=None, **identity):
        host = host or name
        network = self.network.host(host)
        node = Node(name, network, credentials or credentials_for(secret, name), **identity)
        node.links.set_addresses({peer: address_of(peer) for peer in peers})
        self.nursery.start_soon(node.run, await network.listen(address_of(host)))
        return node

    async def linked(self, *names):
        nodes = [await self.start(name, *names) for name in names]
        await until(lambda: all(len(node.peers) == len(names) - 1 for node in nodes))
        return nodes

    async def socket(self, source, destination):
        return await self.network.host(source).connect(address_of(destination))

    async def secure_connection(self, source, destination):
        """A connection that has passed TLS, on which the test plays the dialler."""
        socket = await self.socket(source, destination)
        connection = Connection(socket, credentials_for(SECRET, source), is_dialler=True)
        self.nursery.start_soon(connection.run_writer)
        connection.flush()
        while not connection.is_secure:
            await connection.read()
        return connection
