"""The scenarios that alter and force queues catch bugs that are planted in those features."""

import re
from dataclasses import replace

import pytest

from broker.core import alterations as core_alterations
from broker.queues.fifo.backlog import Backlog
from chaos.sim.faults import FAULTS
from chaos.sim.scenarios import alterations, forcing
from chaos.sim.simulation import run_scenario
from cluster import forcing as cluster_forcing
from cluster.registry import Registry

pytestmark = pytest.mark.timeout(600)


def assert_caught(symptom, module):
    """Crashes are the only usual fault, which keeps the search short."""
    scenario = replace(module.SCENARIO, without=[name for name in FAULTS if name != "crash"])
    for seed in range(1, 21):
        if re.search(symptom, "\n".join(run_scenario(seed, "planted", scenario).failures)):
            return
    pytest.fail(f"no seed showed {symptom!r}")


def test_new_messages_that_overtake_those_from_before_a_change_of_type(monkeypatch):
    monkeypatch.setattr(Backlog, "clamp_priorities", lambda *_: None)
    assert_caught("'each publisher keeps its order' was broken", alterations)


def test_forgetting_former_declarations(monkeypatch):
    monkeypatch.setattr(core_alterations, "MAX_FORMER_DECLARATIONS", 0)
    assert_caught("redeclarer .* was refused.*inequivalent arg", alterations)


def test_a_forced_copy_that_leaves_out_the_messages(monkeypatch):
    first_snapshot = cluster_forcing._first_snapshot

    def of_an_empty_queue(state, term, config):
        if hasattr(state.machine, "holders"):
            state.machine.state.ready = Backlog()
        return first_snapshot(state, term, config)

    monkeypatch.setattr(cluster_forcing, "_first_snapshot", of_an_empty_queue)
    assert_caught("was lost outside any loss of a majority", forcing)


def test_old_replicas_that_are_never_deleted(monkeypatch):
    monkeypatch.setattr(Registry, "is_origin", lambda *_: True)
    assert_caught("still stores the groups", forcing)
