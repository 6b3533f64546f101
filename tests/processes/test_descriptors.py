"""Clients that open as many sockets as they can leave a node enough for its own work."""

import socket
from contextlib import ExitStack, suppress

import pika
import pytest

from chaos.clusters.base import AMQP_PORT, HTTP_PORT, wait_for

LIMIT = 200
BODY = bytes(1 << 20)


def is_answered(node, port, request, stack):
    """Open a connection, and leave it open."""
    client = stack.enter_context(socket.create_connection((node.host, port), timeout=10))
    with suppress(ConnectionError):
        client.sendall(request)
        return bool(client.recv(1))
    return False


def test_a_node_refuses_surplus_clients_and_goes_on_storing(new_nodes, channel_to):
    (node,) = new_nodes(1)
    node.command = ["sh", "-c", f'ulimit -n {LIMIT} && exec "$@"', "sh", *node.command]
    node.start()
    node.wait_ready()
    channel = channel_to(node.amqp_url)
    channel.queue_declare("orders", durable=True, arguments={"x-queue-type": "quorum"})

    with ExitStack() as stack:
        greeting, request = b"AMQP\0\0\x09\x01", b"GET / HTTP/1.1\r\nHost: localhost\r\n\r\n"
        amqp = sum(is_answered(node, AMQP_PORT, greeting, stack) for _ in range(LIMIT))
        with pytest.raises(pika.exceptions.AMQPConnectionError):
            channel_to(node.amqp_url)
        http = sum(is_answered(node, HTTP_PORT, request, stack) for _ in range(LIMIT))
        for _ in range(80):  # More than one WAL file holds, so new files must be opened.
            channel.basic_publish("", "orders", BODY)
        assert channel.basic_get("orders", auto_ack=True)[2] == BODY

    assert amqp >= 80 and http >= 1
    assert node.log().count("refusing new connections") == 1
    assert "Too many open files" not in node.log()
    with ExitStack() as stack:
        wait_for(lambda: is_answered(node, AMQP_PORT, greeting, stack), "the sockets to be freed")
    assert (
        channel_to(node.amqp_url).queue_declare("orders", passive=True).method.message_count == 79
    )
