"""The scenarios that alter and force queues catch bugs that are planted in those features."""

import re
from dataclasses import replace

import pytest

from broker.core import alterations as core_alterations
from broker.queues.fifo.backlog import Backlog
from broker.queues.fifo.machine import QueueMachine
from broker.queues.stream.index import OffsetIndex
from chaos.sim import simulation
from chaos.sim.faults import FAULTS
from chaos.sim.scenarios import alterations, forcing, strict_deletions
from chaos.sim.simulation import run_scenario
from cluster import forcing as cluster_forcing

pytestmark = pytest.mark.timeout(600)


# Only the workload and the fault that can expose a bug are drawn, which keeps the search short.
ALTERING = replace(
    alterations.SCENARIO,
    workloads=lambda cluster: alterations.workloads(cluster)[1:],
    nodes=lambda random: [{}] * 3,
    without=[name for name in FAULTS if name != "delay"],
)
FORCING = replace(forcing.SCENARIO, without=list(FAULTS))


def assert_caught(scenario, symptom):
    for seed in range(1, 21):
        if re.search(symptom, "\n".join(run_scenario(seed, "planted", scenario).failures)):
            return
    pytest.fail(f"no seed showed {symptom!r}")


def test_new_messages_that_overtake_those_from_before_a_change_of_type(monkeypatch):
    monkeypatch.setattr(Backlog, "clamp_priorities", lambda *_: None)
    assert_caught(ALTERING, "'each publisher keeps its order' was broken")


def test_forgetting_former_declarations(monkeypatch):
    monkeypatch.setattr(core_alterations, "MAX_FORMER_DECLARATIONS", 0)
    monkeypatch.setattr(simulation, "RECOVERY_TIMEOUT_S", 5)  # The client retries in vain.
    assert_caught(ALTERING, "redeclarer .* was refused.*inequivalent arg")


def test_a_forced_copy_that_leaves_out_the_messages(monkeypatch):
    first_snapshot = cluster_forcing._first_snapshot

    def of_an_empty_machine(state, term, config):
        machine = state.machine
        if isinstance(machine, QueueMachine):
            machine.state.ready = Backlog()
        else:
            machine.state.index = OffsetIndex()
        return first_snapshot(state, term, config)

    monkeypatch.setattr(cluster_forcing, "_first_snapshot", of_an_empty_machine)
    monkeypatch.setattr(simulation, "RECOVERY_TIMEOUT_S", 15)  # The reader waits in vain.
    assert_caught(FORCING, "was lost outside any loss of a majority")


def test_a_strict_deletion_that_counts_only_ready_messages(monkeypatch):
    monkeypatch.setattr("broker.queues.fifo.machine.why_not_empty", lambda figures: "")
    assert_caught(strict_deletions.SCENARIO, "deleted with its message")
