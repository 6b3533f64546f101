import pytest

from chaos.clusters.processes import process_cluster
from tests.broker.cli.support import Operator


@pytest.fixture(scope="package")
def node():
    with process_cluster(1) as cluster:
        yield cluster.nodes[0]


@pytest.fixture
def operator(node, request):
    """Works in a vhost of its own, on a node that all tests share."""
    operator = Operator(node, vhost=request.node.originalname)
    operator.ctl("add_vhost", operator.vhost)
    yield operator
    operator.ctl("delete_vhost", operator.vhost)
