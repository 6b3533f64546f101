"""The same requests in each protocol. A refusal raises `Refused`, with that protocol's code."""

import re
from contextlib import asynccontextmanager

from broker.formats.stream_entries import entry_of
from broker.protocols.amqp10.performatives import Accepted, Source
from broker.protocols.stream import wire
from broker.protocols.stream.wire import CommandKey
from chaos.amqp10_client import Amqp10Client, durable
from chaos.client import ConnectionLost, connect, connect_as
from chaos.mqtt_client import MqttClient
from chaos.sim import clients
from chaos.sim.node import CLIENTS_IP
from chaos.stomp_client import StompClient
from chaos.stream_client import publish_frame
from cluster.network import Address
from tests.broker.http.support import Api

NO_ANSWER = 0


class Refused(Exception):
    @property
    def code(self):
        return self.args[0]


@asynccontextmanager
async def refusals(connecting):
    try:
        async with connecting as client:
            yield client
    except ConnectionLost as loss:
        in_handshake = re.search(r"ByBroker: \((\d+)\)", str(loss))  # pika gives only the text.
        raise Refused(int(in_handshake[1]) if in_handshake else loss.reply_code) from loss


@asynccontextmanager
async def named_refusals(connecting):
    """For protocols whose errors have names, and not numbers."""
    try:
        async with connecting as client:
            yield client
    except ConnectionLost as loss:
        name, has_error, _ = str(loss).partition(": ")
        raise Refused(name if has_error else NO_ANSWER) from loss


class Amqp091:
    def __init__(self, cluster, login):
        network, address = cluster.network.host(CLIENTS_IP), cluster.nodes[0].amqp_address
        self.connect = lambda: refusals(connect(network, address, login))

    async def declare(self, stream, max_age="1D"):
        async with self.connect() as client:
            await clients.declare(client, stream, "stream", {"max_age": max_age})

    async def delete(self, stream):
        async with self.connect() as client:
            await client.call(client.channel.queue_delete, stream)

    async def publish(self, stream, body=b"m"):
        async with self.connect() as client:
            publisher = await clients.Publisher.on(client)
            publisher.send(stream, body)
            await publisher.confirmed()

    async def read(self, stream):
        async with self.connect() as client:
            from_first = {"x-stream-offset": "first"}
            await (await clients.Consumer.on(client, stream, 1, arguments=from_first)).received(1)


class StreamProtocol:
    def __init__(self, cluster, login):
        self.connect = lambda: refusals(cluster.nodes[0].stream_client(login=login))

    async def declare(self, stream, max_age="1D"):
        async with self.connect() as client:
            await client.request(
                CommandKey.CREATE, wire.text(stream), wire.table({"max-age": max_age})
            )

    async def delete(self, stream):
        async with self.connect() as client:
            await client.request(CommandKey.DELETE, wire.text(stream))

    async def publish(self, stream, body=b"m"):
        async with self.connect() as client:
            await client.declare_publisher(0, stream)
            client.send(publish_frame(0, [(1, entry_of(body))]))
            await client.until(lambda: client.confirmed, "the confirm")

    async def read(self, stream):
        async with self.connect() as client:
            await client.subscribe(0, stream)
            await client.until(lambda: client.received, "a message")


class Stomp:
    """Its code is an ERROR's `message` header."""

    def __init__(self, cluster, login):
        network, address = cluster.network.host(CLIENTS_IP), Address(cluster.nodes[0].ip, 61613)
        self.connect = lambda: named_refusals(connect_as(StompClient, network, address, login, 10))

    async def declare(self, stream, max_age="1D"):
        """A queue is declared on the way to a SEND, which here lacks the right to publish."""
        headers = {
            "destination": f"/queue/{stream}",
            "x-queue-type": "stream",
            "x-max-age": max_age,
        }
        async with self.connect() as client:
            try:
                await client.call("SEND", headers)
            except ConnectionLost as loss:
                if "write access" not in str(loss):
                    raise

    async def publish(self, stream, body=b"m"):
        async with self.connect() as client:
            await client.call("SEND", {"destination": f"/amq/queue/{stream}"}, body)

    async def read(self, stream):
        terms = {"ack": "client", "prefetch-count": "1", "x-stream-offset": "first"}
        async with self.connect() as client:
            await client.call("SUBSCRIBE", {"destination": f"/amq/queue/{stream}", **terms})
            await client.until(lambda: client.messages, "a message")


class Mqtt:
    """Its code is a reason code of MQTT 5. The stream `log` is bound to the topic of that name."""

    def __init__(self, cluster, login):
        network, address = cluster.network.host(CLIENTS_IP), Address(cluster.nodes[0].ip, 1883)
        self._connect = lambda: refusals(connect_as(MqttClient, network, address, login, 10))

    @asynccontextmanager
    async def connect(self):
        async with self._connect() as client:
            await client.connect("")
            yield client

    async def declare(self, _):
        """MQTT declares nothing, so this only logs in."""
        async with self.connect():
            pass

    async def publish(self, topic, body=b"m"):
        async with self.connect() as client:
            assert (await client.publish(topic, body)).codes == [0]

    async def read(self, _):
        """A subscriber cannot read a stream, so it gets a message of its own."""
        async with self.connect() as client:
            await client.subscribe(("unbound", 1))
            await client.publish("unbound", b"m")
            await client.take()


class Amqp10:
    """Its code is an error's condition, or the status of an answer of the management node."""

    def __init__(self, cluster, login):
        network, address = cluster.network.host(CLIENTS_IP), cluster.nodes[0].amqp_address
        self.connect = lambda: named_refusals(connect_as(Amqp10Client, network, address, login, 10))

    async def _manage(self, *request):
        async with self.connect() as client:
            status, _ = await client.manage(*request)
        if status >= 300:
            raise Refused(status)

    async def declare(self, stream, max_age="1D"):
        arguments = {"x-queue-type": "stream", "x-max-age": max_age}
        await self._manage("PUT", f"/queues/{stream}", {"arguments": arguments})

    async def delete(self, stream):
        await self._manage("DELETE", f"/queues/{stream}")

    async def publish(self, stream, body=b"m"):
        """The specification's limit is on the whole message, so that gets the body's size."""
        message = durable(body[len(durable(body)) - len(body) :])
        async with self.connect() as client:
            link = await client.sender(f"/queues/{stream}")
            assert await client.outcome_of(link, message) == Accepted()

    async def read(self, stream):
        source = Source(f"/queues/{stream}", filter={"rabbitmq:stream-offset-spec": "first"})
        async with self.connect() as client:
            await client.take(await client.receiver(source, 1))


class Http:
    def __init__(self, cluster, login):
        self._api, self._login = Api(cluster.nodes[0]), login

    async def _request(self, method, path, body=None):
        answer = await self._api(method, path, body, auth=self._login)
        if answer.status >= 300:
            raise Refused(answer.status)
        return answer

    async def declare(self, stream, max_age="1D"):
        body = {"type": "stream", "arguments": {"x-max-age": max_age}}
        await self._request("PUT", f"queues/%2F/{stream}", body)

    async def delete(self, stream):
        await self._request("DELETE", f"queues/%2F/{stream}")

    async def publish(self, stream, body=b"m"):
        message = {"routing_key": stream, "payload": body.decode()}
        answer = await self._request("POST", "exchanges/%2F/amq.default/publish", message)
        assert answer.json == {"routed": True}

    async def read(self, stream):
        assert (await self._request("GET", f"queues/%2F/{stream}/messages")).json


FRONT_ENDS = (Amqp091, StreamProtocol, Http)
