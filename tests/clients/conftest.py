"""Real client libraries, on real `leveret` processes."""

import pytest

from chaos.clusters.processes import process_cluster


@pytest.fixture
def cluster():
    with process_cluster() as ready:
        yield ready
