"""Helpers shared by the contract's tests."""

import os
import time
from urllib.parse import urlsplit


def url_of(protocol, node):
    """The "AMQP" or "HTTP" URL of a node; numbers wrap around in a smaller cluster."""
    urls = os.environ[f"{protocol}_URLS"].split(",")
    return urls[node % len(urls)]


def host(node):
    """The address of a node, which serves every protocol on its standard port."""
    return urlsplit(url_of("AMQP", node)).hostname


def eventually(check, timeout=10):
    """Poll `check` until it returns something true, and return that."""
    deadline = time.monotonic() + timeout
    while not (result := check()):
        assert time.monotonic() < deadline, f"still {result!r} after {timeout} s"
        time.sleep(0.05)
    return result


def receive(channel, queue, count, *, ack=True, prefetch=100, timeout=10, linger=0, **consume):
    """Consume until `count` deliveries arrived, wait `linger` s for extra ones, then cancel.

    Returns (method, properties, body) tuples. `consume` goes to basic_consume.
    """
    got = []

    def on_message(channel, method, properties, body):
        got.append((method, properties, body))
        if ack:
            channel.basic_ack(method.delivery_tag)

    channel.basic_qos(prefetch_count=prefetch)
    tag = channel.basic_consume(queue, on_message, **consume)
    deadline = time.monotonic() + timeout
    while len(got) < count:
        assert time.monotonic() < deadline, f"{len(got)} of {count} deliveries in {timeout} s"
        channel.connection.process_data_events(0.05)
    if linger:
        channel.connection.sleep(linger)
    channel.basic_cancel(tag)
    return got


def bodies(deliveries):
    return [body for _, _, body in deliveries]
