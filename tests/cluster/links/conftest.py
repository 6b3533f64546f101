import pytest
import trio

from tests.cluster.links.world import World


@pytest.fixture
def clock(autojump_clock):
    """Virtual time. pytest-trio uses a clock only if the test itself names it."""
    return autojump_clock


@pytest.fixture
async def world(clock, nursery):
    assert trio.lowlevel.current_clock() is clock
    return World(nursery)
