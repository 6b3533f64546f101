import pytest

from tests.storage.support import Node


@pytest.fixture
def node():
    return Node()
