"""The caps and the checks of the overload drill notice what they are meant to."""

import json
import sys
from contextlib import ExitStack
from types import SimpleNamespace

import pytest
import trio

from chaos.client import ConnectionLost
from chaos.clusters.memory_caps import WatchedCap, cap_memory
from chaos.drills.overload.load import Load
from chaos.drills.overload.observations import LogWatch
from chaos.drills.overload.plan import KINDS, draw_round
from cluster.registry import METADATA_GROUP
from storage.limits import MIB


class LoggingNode(SimpleNamespace):
    __hash__ = object.__hash__

    def log(self):
        return "".join(f"{line}\n" for line in self.lines)


def elected(group, term):
    return json.dumps({"event": "elected leader", "level": "info", "group": group, "term": term})


@pytest.mark.parametrize("make_cap", [cap_memory, WatchedCap])
def test_a_cap_kills_only_the_process_that_passes_it(new_nodes, make_cap):
    modest, greedy = nodes = new_nodes(2)
    for node, mib in ((modest, 1), (greedy, 100)):
        script = f"import signal; held = b'x' * {mib * MIB}; signal.pause()"
        node.command = [sys.executable, "-c", script]

    with ExitStack() as stack:
        cap = make_cap(stack, nodes, 50 * MIB)
        modest.start()
        greedy.start()

        assert greedy.wait_exit() == -9 and cap.has_killed(greedy)
        assert modest.is_running() and not cap.has_killed(modest)


def test_only_a_groups_first_election_is_excused():
    n1, n2 = LoggingNode(name="n1", lines=[elected(7, 1)]), LoggingNode(name="n2", lines=[])
    logs = LogWatch([n1, n2])
    logs.skip_start()
    n2.lines += [elected(8, 2), elected(7, 2), elected(METADATA_GROUP, 2), "Traceback (most"]
    logs.update()
    logs.update()

    assert logs.elections == ["n2 won term 2 of group 7", "n2 won term 2 of group 1"]
    assert len(logs.errors) == 1


def test_every_queue_owes_what_was_confirmed_and_not_consumed():
    load = Load("load", None, None, queues=["a", "b"], confirmed=10, consumed=3)

    assert load.count_missing({"a": 7, "b": 9}) == 0
    assert load.count_missing({"a": 6, "b": 9}) == 1
    assert load.count_missing({"a": 7}) == 7


def test_an_ending_that_names_no_limit_is_an_error():
    async def over_a_limit():
        raise ConnectionLost("406 PRECONDITION_FAILED - over --memory-limit-bytes")

    async def broken():
        raise ConnectionLost("541 INTERNAL_ERROR")

    trio.run((load := Load("load", None, None)).run, [over_a_limit, over_a_limit, broken])

    assert (load.refusals.total(), list(load.errors)) == (2, ["541 INTERNAL_ERROR"])


def test_a_seed_repeats_its_rounds_and_uses_every_kind():
    nodes = [SimpleNamespace(name=name) for name in ("n1", "n2", "n3")]

    def rounds(seed):
        return [draw_round(seed, number, list(KINDS), nodes) for number in range(50)]

    assert rounds(1) == rounds(1) != rounds(2)
    assert {part.kind.name for mix in rounds(1) for part in mix.parts} == set(KINDS)
