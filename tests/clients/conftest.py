"""Real client libraries, on real `leveret` processes."""

import pytest

from chaos.clusters.processes import process_cluster


@pytest.fixture(scope="package")
def shared_cluster():
    with process_cluster() as ready:
        yield ready


@pytest.fixture
def cluster(shared_cluster):
    """With every node running, whatever the last test killed."""
    for node in shared_cluster.nodes:
        if not node.is_running():
            node.start()
    shared_cluster.wait_ready()
    return shared_cluster
