"""One three-node cluster and one headless Chromium for all these tests."""

import uuid
from contextlib import contextmanager
from urllib.parse import quote

import pika
import pytest

from chaos.clusters.processes import process_cluster
from tests.broker.console.support import Console
from tests.conftest import PATIENCE_MS, launched_browser


@pytest.fixture(scope="package")
def cluster():
    with process_cluster(protocols=["mqtt", "stomp"]) as started:
        yield started


@pytest.fixture(scope="package")
def browser():
    with launched_browser() as launched:
        yield launched


@pytest.fixture
def node(cluster):
    """What a test leaves behind would show in the next one's banners and previews."""
    yield (first := cluster.nodes[0])
    for kind in ("parameters/shovel", "policies", "queues"):
        for each in first.api("GET", f"{kind}/%2F"):
            first.api("DELETE", f"{kind}/%2F/{quote(each['name'], safe='')}")


@pytest.fixture
def channel(node):
    parameters = pika.URLParameters(node.amqp_url)
    parameters.client_properties = {"connection_name": "billing"}
    with pika.BlockingConnection(parameters) as connection:
        opened = connection.channel()
        opened.confirm_delivery()
        yield opened


@pytest.fixture
def fill(channel):
    """fill(queue, count) publishes numbered messages."""

    def publish(queue, count):
        for number in range(count):
            channel.basic_publish("", queue, b"order %d" % number)

    return publish


@pytest.fixture
def name():
    return f"t-{uuid.uuid4().hex[:8]}"


@pytest.fixture
def declare(node):
    """declare(name, kind, arguments) makes a queue, and returns its path in the API."""

    def declare_queue(name, kind="classic", arguments=None):
        path = f"queues/%2F/{name}"
        node.api("PUT", path, {"arguments": {"x-queue-type": kind, **(arguments or {})}})
        return path

    return declare_queue


@contextmanager
def new_tab(browser, node):
    with browser.new_context() as context:
        context.set_default_timeout(PATIENCE_MS)
        yield Console(context.new_page(), node.http_url)


def signed_in(tab):
    tab.open()
    tab.sign_in("guest", "guest")
    tab.button("Sign out").wait_for()
    return tab


@pytest.fixture
def visitor(browser, node):
    """A tab that has not signed in."""
    with new_tab(browser, node) as tab:
        yield tab
    assert tab.take_problems() == []


@pytest.fixture
def own_console(visitor):
    """For a test that leaves its tab unfit for the next."""
    return signed_in(visitor)


@pytest.fixture(scope="package")
def shared_tab(browser, cluster):
    with new_tab(browser, cluster.nodes[0]) as tab:
        yield signed_in(tab)


@pytest.fixture
def console(shared_tab):
    """Opening a tab takes longer than most tests, so they share one."""
    yield shared_tab
    shared_tab.page.keyboard.press("Escape")
    shared_tab.open("no-such-page")
    shared_tab.page.get_by_text("There is no page at this address.").wait_for()
    assert shared_tab.take_problems() == []
