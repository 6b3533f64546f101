"""What the API says while clients are connected, and messages wait or are unacknowledged."""

import socket
from contextlib import ExitStack, closing, suppress

import pika
import pika.exceptions

from broker.formats.stream_entries import entry_of
from broker.protocols.stream import wire
from broker.protocols.stream.wire import CommandKey
from chaos.client import GUEST
from chaos.compare.cases import Answers, Target
from chaos.compare.http.aspects import SETTINGS
from chaos.compare.http.client import PREFIX, TIMEOUT_S, Client, Request
from chaos.compare.http.world import get, queue_of
from chaos.stream_client import offset_spec, publish_frame

VHOST = f"{PREFIX}-traffic"
MESSAGES = 3
QUEUES = {
    "classic": queue_of("classic"),
    "quorum": queue_of("quorum"),
    "stream": queue_of("stream"),
    "single": queue_of("quorum", single_active_consumer=True, delivery_limit=-1),
}
SETTLED: dict[str, dict[str, object]] = {
    **{f"queues/V/{name}": {"messages": MESSAGES, "consumers": 1} for name in QUEUES},
    "queues/V/log": {"messages": 1, "consumers": 1},
    "queues/V/exclusive": {"messages": 0},
    "vhosts/V/channels": {"consumer_count": len(QUEUES), "messages_unconfirmed": 0},
    "stream/publishers/V": {"confirmed": 1},
    "stream/consumers/V": {"consumed": 1},
}
# Nothing moves any more, so these too have the same values. Names hold clients' ports.
COMPARED = SETTINGS - {"name", "description"} | {
    *("messages", "messages_ready", "messages_unacknowledged", "messages_persistent"),
    *("message_bytes", "message_bytes_ready", "message_bytes_persistent", "consumers"),
    *("head_message_timestamp", "delivery_limit", "effective_policy_definition"),
    *("consumer_tag", "exclusive_consumer_tag", "single_active_consumer_tag", "consumer_timeout"),
    *("ack_required", "active", "activity_status", "prefetch_count", "consumer_count"),
    *("messages_unconfirmed", "messages_uncommitted", "acks_uncommitted", "transactional"),
    *("channels", "protocol", "ssl", "auth_mechanism", "state", "user_provided_name"),
    *("reference", "publisher_id", "published", "confirmed", "errored", "subscription_id"),
}
PATHS = """
    queues/V/classic queues/V/quorum queues/V/stream queues/V/single
    queues/V/exclusive exchanges/V/amq.default consumers/V vhosts/V/connections vhosts/V/channels
    connections/CONNECTION connections/CONNECTION/channels channels/CHANNEL stream/connections/V
    stream/connections/V/STREAMING stream/connections/V/STREAMING/publishers
    stream/connections/V/STREAMING/consumers stream/publishers/V stream/consumers/V
"""
TYPES_ONLY = "overview nodes vhosts/V queues/V queues/V/classic?lengths_age=60&lengths_incr=5"


def case(target: Target) -> Answers:
    client = Client(target, {"V": VHOST})
    with ExitStack() as stack:
        client.send(Request("DELETE vhosts/V"))
        stack.callback(client.send, Request("DELETE vhosts/V"))
        client.send(Request("PUT vhosts/V"))
        client.send(
            Request("PUT policies/V/P", {"pattern": "^q", "definition": {"expires": 10**7}})
        )
        for name, body in {**QUEUES, "log": queue_of("stream")}.items():
            client.send(Request(f"PUT queues/V/{name}", body))
        stack.callback(_close, _amqp_client(target))
        stack.enter_context(closing(_stream_client(target)))
        client.wait_for_figures(SETTLED)
        [channel] = client.read("vhosts/V/channels")
        client.names |= {
            "CHANNEL": channel["name"],
            "CONNECTION": channel["connection_details"]["name"],
            "STREAMING": client.read("stream/connections/V")[0]["name"],
        }
        for path in PATHS.split():
            yield client.ask(Request(f"GET {path}", note="with clients", compared=COMPARED))
        for path in TYPES_ONLY.split():
            yield client.ask(Request(f"GET {path}", note="with clients", compared=()))
        for line in (
            "DELETE queues/V/classic?if-unused=true",
            "POST queues/V/exclusive/get",
            "DELETE stream/connections/V/STREAMING",
            "DELETE connections/CONNECTION",
        ):
            yield client.ask(Request(line, get() if "POST" in line else None, "with clients"))


def exclusive_queue(target: Target) -> Answers:
    with pika.BlockingConnection(pika.URLParameters(target.amqp_url)) as connection:
        connection.channel().queue_declare(VHOST, exclusive=True)
        client = Client(target, {"V": "/", "Q": VHOST})
        yield client.ask(Request("DELETE queues/V/Q", note="exclusive"))


def _amqp_client(target: Target) -> pika.BlockingConnection:
    """On each queue it holds one message, and leaves the others waiting."""
    parameters = pika.URLParameters(target.amqp_url)
    parameters.virtual_host, parameters.client_properties = VHOST, {"connection_name": PREFIX}
    connection = pika.BlockingConnection(parameters)
    channel = connection.channel()
    channel.confirm_delivery()
    channel.basic_qos(prefetch_count=1)
    channel.queue_declare("exclusive", exclusive=True)
    for queue in QUEUES:
        is_exclusive = queue == "classic"
        channel.basic_consume(queue, lambda *_: None, exclusive=is_exclusive, consumer_tag=queue)
        for number in range(MESSAGES):
            properties = pika.BasicProperties(timestamp=17, delivery_mode=1 + bool(number))
            channel.basic_publish("", queue, b"body", properties)
    return connection


def _close(connection: pika.BlockingConnection) -> None:
    with suppress(pika.exceptions.AMQPError):  # The API may have closed it.
        connection.close()


def _stream_client(target: Target) -> socket.socket:
    """It has a publisher and a subscription."""
    connection = socket.create_connection(target.stream_address, TIMEOUT_S)

    def call(key: CommandKey, *parts: bytes) -> None:
        connection.sendall(wire.frame(key, bytes(4), *parts))
        await_frame(key | wire.RESPONSE)

    def await_frame(key: int) -> None:
        while True:
            size = int.from_bytes(_take(connection, 4))
            if _take(connection, size)[:2] == key.to_bytes(2):
                return

    secret, stream = f"\0{GUEST.user}\0{GUEST.password}".encode(), wire.text("log")
    call(CommandKey.PEER_PROPERTIES, wire.table({"product": PREFIX}))
    call(CommandKey.SASL_HANDSHAKE)
    call(CommandKey.SASL_AUTHENTICATE, wire.text("PLAIN"), entry_of(secret))
    await_frame(CommandKey.TUNE)
    connection.sendall(wire.frame(CommandKey.TUNE, (1 << 20).to_bytes(4), bytes(4)))
    call(CommandKey.OPEN, wire.text(VHOST))
    call(CommandKey.DECLARE_PUBLISHER, b"\1", wire.text("writer"), stream)
    connection.sendall(publish_frame(1, [(7, entry_of(b"\0\x53\x75\xa0\1m"))]))
    await_frame(CommandKey.PUBLISH_CONFIRM)
    call(CommandKey.SUBSCRIBE, b"\2", stream, offset_spec(0), (5).to_bytes(2), wire.table({}))
    return connection


def _take(connection: socket.socket, size: int) -> bytes:
    data = b""
    while len(data) < size:
        if not (more := connection.recv(size - len(data))):
            raise ConnectionError("the broker hung up on the stream client")
        data += more
    return data
