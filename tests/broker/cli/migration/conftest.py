"""Two real brokers. The old one is Leveret and, with COMPARE_RABBITMQ=1, also RabbitMQ."""

import os
from contextlib import ExitStack

import pytest

from chaos.clusters.rabbitmq import BRIDGE_PLUGINS, rabbitmq_cluster
from tests.broker.cli.migration.support import Move
from tests.broker.cli.support import start_node

PLUGINS = (*BRIDGE_PLUGINS, "rabbitmq_random_exchange")  # Leveret lacks the last.
OLD_BROKERS = ["leveret", *(["rabbitmq"] if os.environ.get("COMPARE_RABBITMQ") else [])]


@pytest.fixture(scope="module")
def new_node():
    with ExitStack() as stack:
        yield start_node(stack)


@pytest.fixture(scope="module", params=OLD_BROKERS)
def old_node(request):
    with ExitStack() as stack:
        if request.param == "leveret":
            yield start_node(stack)
        else:
            yield stack.enter_context(rabbitmq_cluster(1, plugins=PLUGINS)).nodes[0]


@pytest.fixture
def move(old_node, new_node, tmp_path):
    with ExitStack() as stack:
        yield Move(stack, old_node, new_node, tmp_path)
