"""The black-box contract: what clients can rely on, checked on one three-node cluster.

`BROKER=rabbitmq pytest tests/contract` runs the same tests on RabbitMQ. To use a cluster that is
already running, list its nodes in AMQP_URLS and HTTP_URLS.
"""

import contextlib
import os
import uuid
from functools import partial

import pika
import pytest
import requests

from chaos.clusters.processes import process_cluster
from chaos.clusters.rabbitmq import BRIDGE_PLUGINS, rabbitmq_cluster
from tests.contract.support import eventually, url_of
from tests.contract.wire import exists

ON_RABBITMQ = os.environ.get("BROKER") == "rabbitmq"


def pytest_runtest_setup(item):
    if ON_RABBITMQ and item.get_closest_marker("beyond"):
        pytest.skip("RabbitMQ 4.2.5 does not do this")


@pytest.fixture(scope="package", autouse=True)
def cluster_urls():
    """Start the cluster that all these tests share, and name its nodes in the environment."""
    if "AMQP_URLS" in os.environ:
        yield
        return
    rabbitmq = partial(rabbitmq_cluster, statistics_ms=1000, plugins=BRIDGE_PLUGINS)
    start = rabbitmq if ON_RABBITMQ else process_cluster
    chosen = start(protocols=("mqtt", "stomp", "web-mqtt", "web-stomp"))
    with chosen as cluster, pytest.MonkeyPatch.context() as patch:
        patch.setenv("AMQP_URLS", ",".join(node.amqp_url for node in cluster.nodes))
        patch.setenv("HTTP_URLS", ",".join(node.http_url for node in cluster.nodes))
        yield
        for node in cluster.nodes:
            assert node.is_running(), f"{node.name} exited:\n{node.log()[-3000:]}"


@pytest.fixture
def name():
    """A name that no other test uses; derive more from it, as in f"{name}.dlx"."""
    return f"t-{uuid.uuid4().hex[:12]}"


@pytest.fixture
def connect():
    """connect(node=0, **parameters) opens a pika BlockingConnection, closed after the test."""
    opened = []

    def open_connection(node=0, **parameters):
        settings = pika.URLParameters(url_of("AMQP", node))
        for key, value in parameters.items():
            setattr(settings, key, value)
        opened.append(pika.BlockingConnection(settings))
        return opened[-1]

    yield open_connection
    for connection in opened:
        with contextlib.suppress(pika.exceptions.AMQPError):
            connection.close()


@pytest.fixture
def channel(connect):
    """A channel on the first node, in confirm mode."""
    opened = connect().channel()
    opened.confirm_delivery()
    return opened


@pytest.fixture
def api():
    """api("GET", "queues/%2F/orders", node=0, **requests_arguments) returns the response."""
    with requests.Session() as session:
        session.auth, session.trust_env = ("guest", "guest"), False

        def call(method, path, node=0, **arguments):
            url = f"{url_of('HTTP', node)}/api/{path}"
            return session.request(method, url, timeout=20, **arguments)

        yield call


@pytest.fixture
def spread(connect):
    """spread() waits until every node knows all that has been declared and bound so far."""
    connections = []

    def wait():
        connections[:] = connections or [
            connect(node) for node in range(len(os.environ["AMQP_URLS"].split(",")))
        ]
        marker, channel = f"marker-{uuid.uuid4().hex[:12]}", connections[0].channel()
        channel.exchange_declare(marker)
        for connection in connections[1:]:
            eventually(lambda c=connection: exists(c, exchange=marker))
        channel.exchange_delete(marker)

    return wait


@pytest.fixture
def account(api, name, spread):
    """account(vhost="/", **rights) makes the user `name`, password "secret", and the vhost."""
    paths = []

    def create(vhost="/", **rights):
        if vhost != "/":
            paths.append(f"vhosts/{vhost}")
            assert api("PUT", paths[-1], json={}).ok
        paths.append(f"users/{name}")
        assert api("PUT", paths[-1], json={"password": "secret", "tags": ""}).ok
        rights = {"configure": ".*", "write": ".*", "read": ".*", **rights}
        assert api("PUT", f"permissions/{vhost.replace('/', '%2F')}/{name}", json=rights).ok
        spread()
        return {"user": name, "password": "secret"}

    yield create
    for path in paths:
        api("DELETE", path)
