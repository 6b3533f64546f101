"""A node that reads a rabbitmq.conf of the test's own, and ways to connect to it."""

import contextlib
import os
from unittest import mock

import pika
import requests

from chaos.client import GUEST
from chaos.clusters.base import ClusterError, wait_for
from chaos.clusters.processes import leveret_nodes, loopback_hosts, scratch_directory
from tests.contract.wire import Wire, confirming


@contextlib.contextmanager
def configured(conf, login=GUEST, **variables):
    """A new node that reads `conf`. Its API is called as `login`."""

    def is_ready():
        if not node.is_running():
            raise ClusterError(node.log())
        return node.api("GET", "health/checks/ready-to-serve-clients")

    with contextlib.ExitStack() as stack:
        (node,) = leveret_nodes(scratch_directory(stack), loopback_hosts(1), login)
        del node.environment["LEVERET_DEFAULT_USER"], node.environment["LEVERET_DEFAULT_PASS"]
        node.environment |= variables
        (node.directory / "rabbitmq.conf").write_text(conf)
        node.command += ["--config", "rabbitmq.conf"]
        stack.callback(node.kill)
        node.start()
        wait_for(is_ready, "the node to be ready", 90)
        yield node


@contextlib.contextmanager
def session(node, user, password, vhost="/"):
    credentials = pika.PlainCredentials(user, password)
    parameters = pika.ConnectionParameters(node.host, 5672, vhost, credentials)
    connection = pika.BlockingConnection(parameters)
    try:
        yield confirming(connection)
    finally:
        with contextlib.suppress(pika.exceptions.AMQPError):  # The broker may have closed it.
            connection.close()


def wire_to(node, login="guest:guest"):
    with mock.patch.dict(os.environ, AMQP_URLS=f"amqp://{login}@{node.amqp_address}/%2F"):
        return Wire()


def hangs_up(wire):
    """Whether the broker closes the socket without starting AMQP."""
    with contextlib.suppress(ConnectionResetError):
        return wire.input.read(7)[:1] != b"\x01"
    return True


def add_vhost(node, name):
    node.api("PUT", f"vhosts/{name}", {})
    return name


def answer(node, user, password, vhost="/"):
    """200 if the login opens the vhost, 403 if it is refused, and 530 if only the vhost is."""
    try:
        with session(node, user, password, vhost):
            return 200
    except pika.exceptions.AMQPConnectionError as error:
        for code in (403, 530):
            if f"({code})" in repr(error):
                return code
        raise


def http(node, method, path, bearer=None, **arguments):
    """Call the HTTP API with a token, or with auth=(user, password)."""
    with requests.Session() as client:
        client.trust_env = False
        headers = {"Authorization": f"Bearer {bearer}"} if bearer else {}
        url = f"{node.http_url}/api/{path}"
        return client.request(method, url, headers=headers, timeout=20, **arguments)
