"""Real `leveret` processes, on loopback addresses of their own."""

import contextlib

import pika
import pytest

from chaos.clusters.processes import leveret_nodes, loopback_hosts, process_cluster


@pytest.fixture
def cluster():
    with process_cluster() as ready:
        yield ready


@pytest.fixture
def new_nodes(tmp_path_factory):
    """new_nodes(size) gives the nodes of a new cluster, not yet started."""
    with contextlib.ExitStack() as stack:

        def make(size):
            nodes = leveret_nodes(tmp_path_factory.mktemp("nodes"), loopback_hosts(size))
            for node in nodes:
                stack.callback(node.kill)
            return nodes

        yield make


@pytest.fixture
def channel_to():
    """channel_to(url) opens a confirming channel, which is closed after the test."""
    connections = []

    def open_channel(url):
        connections.append(pika.BlockingConnection(pika.URLParameters(url)))
        channel = connections[-1].channel()
        channel.confirm_delivery()
        return channel

    yield open_channel
    for connection in connections:
        with contextlib.suppress(pika.exceptions.AMQPError):
            connection.close()
