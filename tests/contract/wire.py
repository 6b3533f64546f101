"""A raw-socket AMQP 0-9-1 client for frames that pika will not send, and a few pika shorthands.

Methods are pika.spec objects. Framing and content properties stay plain bytes.
"""

import contextlib
import socket
import struct
from typing import NamedTuple

import pika
import pytest
from pika import spec

from tests.contract.support import eventually, url_of

GREETING = b"AMQP\x00\x00\x09\x01"
METHOD, HEADER, BODY, HEARTBEAT = 1, 2, 3, 8
NO_PROPERTIES = b"\x00\x00"
CAPABILITIES = {"authentication_failure_close": True, "consumer_cancel_notify": True}


class Frame(NamedTuple):
    kind: int
    channel: int
    payload: bytes


def frame(kind, channel, payload, end=b"\xce"):
    return struct.pack(">BHI", kind, channel, len(payload)) + payload + end


def method(channel, value):
    return frame(METHOD, channel, struct.pack(">I", value.INDEX) + b"".join(value.encode()))


def header(channel, size, properties=NO_PROPERTIES):
    return frame(HEADER, channel, struct.pack(">HHQ", 60, 0, size) + properties)


def message(channel, key, body, properties=NO_PROPERTIES, chunk=4000, **publish):
    """The frames of one basic.publish, as a list."""
    return [
        method(channel, spec.Basic.Publish(routing_key=key, **publish)),
        header(channel, len(body), properties),
        *(frame(BODY, channel, body[i : i + chunk]) for i in range(0, len(body), chunk)),
    ]


def sized(data):
    """`data` behind its 32-bit length, as in long strings, arrays and tables."""
    return struct.pack(">I", len(data)) + data


def field(key, typed_value):
    """One table entry; `typed_value` starts with its type letter."""
    return bytes([len(key)]) + key.encode() + typed_value


class Wire:
    """One TCP connection to a node; a context manager. Nothing is sent until asked."""

    def __init__(self, node=0):
        self.url = pika.URLParameters(url_of("AMQP", node))
        self.socket = socket.create_connection((self.url.host, self.url.port), timeout=10)
        self.socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.input = self.socket.makefile("rb")

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.input.close()
        self.socket.close()

    def send(self, *frames):
        self.socket.sendall(b"".join(frames))

    def read(self):
        """The next frame, or None once the broker has hung up."""
        try:
            start = self.input.read(7)
        except ConnectionResetError:
            return None
        if not start:
            return None
        kind, channel, size = struct.unpack(">BHI", start)
        rest = self.input.read(size + 1)
        assert rest[size:] == b"\xce", "the frame is cut short or badly terminated"
        return Frame(kind, channel, rest[:size])

    def take(self, kind):
        """The next frame other than a heartbeat, which must be of `kind`."""
        while (got := self.read()) and got.kind == HEARTBEAT:
            pass
        assert got is not None, "the broker hung up"
        assert got.kind == kind, got
        return got

    def expect(self, *classes, channel=None):
        """The next method, which must be one of `classes`."""
        got = self.take(METHOD)
        value = spec.methods[int.from_bytes(got.payload[:4], "big")]()
        value.decode(got.payload, 4)
        assert isinstance(value, classes), value
        assert channel in (None, got.channel), got
        return value

    def content(self):
        """After a deliver, get-ok or return: the raw properties and each body frame's bytes."""
        head = self.take(HEADER).payload
        missing, pieces = int.from_bytes(head[4:12], "big"), []
        while missing > 0:
            pieces.append(self.take(BODY).payload)
            missing -= len(pieces[-1])
        return head[12:], pieces

    def call(self, channel, request):
        """Send a synchronous method and return its -ok."""
        self.send(method(channel, request))
        ok = next(m for m in spec.methods.values() if f"{request.NAME}Ok" == m.NAME)
        return self.expect(ok, channel=channel)

    def login(self, mechanism="PLAIN", response=None, capabilities=CAPABILITIES):
        """Greet, answer connection.start and return it."""
        self.send(GREETING)
        start = self.expect(spec.Connection.Start)
        user = self.url.credentials
        response = response or f"\0{user.username}\0{user.password}"
        properties = {"capabilities": capabilities}
        self.send(method(0, spec.Connection.StartOk(properties, mechanism, response, "en_US")))
        return start

    def open(self, channels=1, *, channel_max=64, frame_max=8192, heartbeat=0, **login):
        """The whole handshake, then channels 1 to `channels`."""
        self.login(**login)
        self.expect(spec.Connection.Tune)
        self.send(method(0, spec.Connection.TuneOk(channel_max, frame_max, heartbeat)))
        self.call(0, spec.Connection.Open(self.url.virtual_host))
        for number in range(1, channels + 1):
            self.call(number, spec.Channel.Open())
        return self

    def confirms(self, count):
        """Read until publishes 1 to `count` are settled, once each: {number: was it acked}."""
        settled = {}
        while len(settled) < count:
            reply = self.expect(spec.Basic.Ack, spec.Basic.Nack)
            tag = reply.delivery_tag
            assert 1 <= tag <= count and (reply.multiple or tag not in settled), reply
            for number in range(1, tag + 1) if reply.multiple else [tag]:
                settled.setdefault(number, isinstance(reply, spec.Basic.Ack))
        return settled


@contextlib.contextmanager
def refused(code):
    """The block must end with the broker closing the channel or connection with `code`."""
    closed = pika.exceptions.ChannelClosedByBroker, pika.exceptions.ConnectionClosedByBroker
    with pytest.raises(closed) as caught:
        yield
    assert caught.value.reply_code == code, caught.value


def confirming(connection):
    channel = connection.channel()
    channel.confirm_delivery()
    return channel


def declare(channel, queue, kind="classic", **arguments):
    """Declare a durable queue and return its name; max_length=2 means x-max-length: 2."""
    table = {f"x-{key.replace('_', '-')}": value for key, value in arguments.items()}
    channel.queue_declare(queue, durable=True, arguments={"x-queue-type": kind, **table})
    return queue


def publish(channel, key, *bodies, exchange="", **properties):
    for body in bodies:
        channel.basic_publish(exchange, key, body, pika.BasicProperties(**properties))


def ready(channel, queue):
    """How many messages wait in the queue, not counting unacknowledged ones."""
    return channel.queue_declare(queue, passive=True).method.message_count


def fetch(channel, queue, auto_ack=False):
    """basic.get, repeated until there is a message: (method, properties, body)."""
    return eventually(lambda: (got := channel.basic_get(queue, auto_ack))[0] and got)


def drain(channel, queue):
    """Take the bodies that wait in the queue now."""
    return list(iter(lambda: channel.basic_get(queue, auto_ack=True)[2], None))


def subscribe(channel, queue, **consume):
    """Start a consumer; returns the list that its (method, properties, body) are added to."""
    got = []
    channel.basic_consume(queue, lambda _, *delivery: got.append(delivery), **consume)
    return got


def pump(connection, check):
    """Dispatch the connection's deliveries until `check` is true."""
    return eventually(lambda: connection.process_data_events(0) or check())


def exists(connection, queue=None, exchange=None):
    """Whether a passive declare of the queue or exchange succeeds (True) or gets 404 (False)."""
    channel = connection.channel()
    try:
        if queue is not None:
            channel.queue_declare(queue, passive=True)
        else:
            channel.exchange_declare(exchange, passive=True)
    except pika.exceptions.ChannelClosedByBroker as error:
        if error.reply_code != 404:
            raise
        return False
    channel.close()
    return True


def reach(connection, queue):
    """A confirming channel on `connection`, once its node knows the queue."""
    eventually(lambda: exists(connection, queue))
    return confirming(connection)


def proxy_v1(source, port, target="192.0.2.1"):
    return f"PROXY TCP{6 if ':' in source else 4} {source} {target} {port} 5672\r\n".encode()


def proxy_v2(source, port, target="192.0.2.1", extra=b""):
    family, code = (socket.AF_INET6, 0x21) if ":" in source else (socket.AF_INET, 0x11)
    addresses = b"".join(socket.inet_pton(family, address) for address in (source, target))
    rest = addresses + struct.pack(">HH", port, 5672) + extra
    return b"\r\n\r\n\x00\r\nQUIT\n" + struct.pack(">BBH", 0x21, code, len(rest)) + rest
