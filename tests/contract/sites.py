"""Vhosts that play the two ends of a shovel or a federation link."""

import contextlib
import random
import socket
import uuid

import pika
import requests

from tests.contract.support import bodies, eventually, receive, url_of
from tests.contract.wire import confirming, exists, publish

EVERYTHING = {"configure": ".*", "write": ".*", "read": ".*"}
PATIENCE_S = 30


class Site:
    """A vhost of its own, which a context manager creates and deletes."""

    def __init__(self, url_of=url_of):
        """`url_of` gives the "AMQP" or "HTTP" URL of a node. By default it is the contract's."""
        self.url_of = url_of
        self.vhost = f"v-{uuid.uuid4().hex[:12]}"
        self.created, self.connections = [], []

    def __enter__(self):
        self.api("PUT", f"vhosts/{self.vhost}", {}).raise_for_status()
        self.api("PUT", f"permissions/{self.vhost}/guest", EVERYTHING).raise_for_status()
        return self

    def __exit__(self, *_):
        self.tidy()
        self.api("DELETE", f"vhosts/{self.vhost}")

    def tidy(self):
        """Close the connections, and delete what `put` made."""
        while self.connections:
            with contextlib.suppress(pika.exceptions.AMQPError):
                self.connections.pop().close()
        while self.created:
            self.api("DELETE", self.created.pop())

    def api(self, method, path, body=None, node=0, login=("guest", "guest")):
        with requests.Session() as session:
            session.auth, session.trust_env = login, False
            url = f"{self.url_of('HTTP', node)}/api/{path}"
            return session.request(method, url, json=body, timeout=PATIENCE_S)

    def put(self, path, body):
        self.created.append(path)
        response = self.api("PUT", path, body)
        assert response.status_code in (201, 204), response.text
        return path

    def uri(self, node=1, login="guest:guest"):
        """The full URI of this vhost on a node."""
        url = pika.URLParameters(self.url_of("AMQP", node))
        return f"amqp://{login}@{url.host}:{url.port}/{self.vhost}"

    def channel(self, node=0):
        """A confirming channel on a new connection."""
        self.connections.append(pika.BlockingConnection(pika.URLParameters(self.uri(node))))
        return confirming(self.connections[-1])

    def user(self, name, password, **permissions):
        """A user of this vhost; returns its login for `uri`."""
        self.put(f"users/{name}", {"password": password, "tags": ""})
        self.put(f"permissions/{self.vhost}/{name}", EVERYTHING | permissions)
        return f"{name}:{password}"

    def parameter(self, component, name, value):
        return self.put(f"parameters/{component}/{self.vhost}/{name}", {"value": value})

    def shovel(self, name, **keys):
        """Define a shovel and return its parameter's path; src_uri=... means src-uri."""
        return self.parameter("shovel", name, dashed(**{"reconnect_delay": 1, **keys}))

    def upstream(self, name, uri, **keys):
        value = dashed(uri=uri, reconnect_delay=1, **keys)
        return self.parameter("federation-upstream", name, value)

    def federate(self, name, apply_to, **definition):
        """A policy for the exchange or queue `name`, by default with the upstream of that name."""
        definition = dashed(**definition) or {"federation-upstream": name}
        body = {"pattern": f"^{name}$", "apply-to": apply_to, "definition": definition}
        return self.put(f"policies/{self.vhost}/{name}", body)

    def shovels(self, name, node=0):
        listed = self.api("GET", f"shovels/{self.vhost}", node=node).json()
        return [shovel for shovel in listed if shovel["name"] == name]

    def running(self, name, node=0):
        """Wait until the shovel runs, and return its status."""
        return soon(lambda: [s for s in self.shovels(name, node) if s["state"] == "running"])[0]

    def links(self, name):
        listed = self.api("GET", f"federation-links/{self.vhost}").json()
        return [link for link in listed if name in (link.get("exchange"), link.get("queue"))]

    def linked(self, name, count=1):
        """Wait until exactly `count` links of the exchange or queue run, and return them."""

        def look():
            running = [link for link in self.links(name) if link["status"] == "running"]
            return len(running) == count and running

        return soon(look)

    def knows(self, queue=None, exchange=None):
        """A channel, once the queue or exchange exists."""
        connection = self.channel().connection
        soon(lambda: exists(connection, queue, exchange))
        return self.channel()


def dashed(**keys):
    return {key.replace("_", "-"): value for key, value in keys.items()}


def soon(check):
    return eventually(check, PATIENCE_S)


def numbers(count, start=0):
    return [b"%d" % number for number in range(start, start + count)]


def take(channel, queue, count, **options):
    """The bodies of the next `count` deliveries."""
    return bodies(receive(channel, queue, count, timeout=PATIENCE_S, **options))


def consumers(channel, queue):
    return channel.queue_declare(queue, passive=True).method.consumer_count


def listen(channel, exchange, *keys, kind="topic", queue=None):
    """Declare the exchange, and a queue (by default of the same name) bound to it by `keys`."""
    channel.exchange_declare(exchange, kind, durable=True)
    channel.queue_declare(queue or exchange, durable=True)
    for key in keys:
        channel.queue_bind(queue or exchange, exchange, key)
    return channel


def routes(channel, exchange, key, **properties):
    """Whether the exchange routes a message with this key; one that it routes says b"probe"."""
    try:
        channel.basic_publish(exchange, key, b"probe", pika.BasicProperties(**properties), True)
    except pika.exceptions.UnroutableError:
        return False
    return True


def through(sender, receiver, exchange, key, queue=None):
    """Wait until a probe gets from one site's exchange to the other's queue; leave none behind."""
    queue, last = queue or exchange, uuid.uuid4().bytes

    def arrived():
        publish(sender, key, b"probe", exchange=exchange)
        return receiver.basic_get(queue, auto_ack=True)[2] == b"probe"

    soon(arrived)
    publish(sender, key, last, exchange=exchange)
    soon(lambda: receiver.basic_get(queue, auto_ack=True)[2] == last)


@contextlib.contextmanager
def dead_uri():
    """The URI of a loopback port that is held, but on which nothing listens."""
    with socket.socket() as held:
        held.bind((f"127.251.{random.randrange(250)}.{random.randrange(1, 250)}", 0))
        yield "amqp://nobody:unspoken@{}:{}/nowhere".format(*held.getsockname())
