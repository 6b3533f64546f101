from contextlib import ExitStack

import pytest

from tests.broker.cli.support import Operator, start_node


@pytest.fixture(scope="package")
def node():
    with ExitStack() as stack:
        yield start_node(stack)


@pytest.fixture
def operator(node, request):
    """Works in a vhost of its own, on a node that all tests share."""
    operator = Operator(node, vhost=request.node.originalname)
    operator.ctl("add_vhost", operator.vhost)
    yield operator
    operator.ctl("delete_vhost", operator.vhost)
