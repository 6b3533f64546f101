"""The drills of faults that real disks, clocks and machines have, without their time limits."""

from contextlib import ExitStack

import pytest

from chaos.drills.command import DRILLS
from chaos.drills.drill import Drill

MESSAGES_PER_S = 20


@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    "name",
    [
        "restored-disk",
        "restored-majority",
        "returning-machine",
        "cloned-disk",
        "hung-disk",
        "hung-event-loop",
        "wrong-clock",
    ],
)
def test_the_cluster_does_what_the_drill_expects(name):
    with ExitStack() as stack:
        DRILLS[name](drill := Drill(stack, MESSAGES_PER_S, print, is_timed=False))

    assert drill.failures == []


@pytest.mark.timeout(400)
def test_capped_nodes_bear_a_few_rounds_of_overload():
    with ExitStack() as stack:
        drill = Drill(stack, MESSAGES_PER_S, print, is_timed=False)
        DRILLS["overload"](drill, minutes=0.4, seed=1)

    assert drill.failures == []
