"""A fixed, quick set of seeds, and the command that runs them."""

import os
import subprocess
import sys
from functools import cache

import pytest
from click.testing import CliRunner

from chaos.sim.command import simulate as command
from chaos.sim.scenario import discover
from chaos.sim.simulation import simulate
from raft.leadership import Leadership

SEEDS_PER_WEIGHT = 2
QUICK = [
    (name, seed)
    for name, scenario in discover().items()
    for seed in range(1, 1 + SEEDS_PER_WEIGHT * scenario.weight)
]
result_of = cache(simulate)


@pytest.mark.parametrize(("scenario", "seed"), QUICK)
def test_seed(scenario, seed):
    result = result_of(seed, scenario)
    assert not result.failures, result.report()
    assert result.confirmed


@pytest.mark.parametrize(
    ("scenario", "seed"),
    [
        pytest.param("redeclarations", 961677, id="a-fault-aimed-at-a-node-whose-worker-has-died"),
        pytest.param("strict_deletions", 961860, id="a-queue-without-a-quorum-was-not-deleted"),
        pytest.param("moves", 968127, id="a-node-joined-with-a-full-disk"),
    ],
)
def test_a_seed_with_a_rare_coincidence_passes(scenario, seed):
    result = simulate(seed, scenario, workers=3)
    assert not result.failures, result.report()


@pytest.mark.timeout(600)
def test_a_seed_gives_the_same_trace_in_another_process_with_other_hashes():
    here = {name: result_of(2, name).trace for name in discover()}
    code = (
        "from chaos.sim.simulation import discover, simulate\n"
        "print({name: simulate(2, name).trace for name in discover()})"
    )
    environment = os.environ | {"PYTHONHASHSEED": "12345"}

    there = subprocess.check_output([sys.executable, "-c", code], env=environment, text=True)

    assert there.strip() == str(here)
    assert all(here.values())
    assert result_of(1, "queues").trace != here["queues"]


def test_a_failure_prints_its_seed_a_timeline_and_the_cause(monkeypatch):
    monkeypatch.setattr(
        Leadership, "committable_index", lambda leadership: leadership._log.last_index
    )

    result = CliRunner().invoke(command, ["--seeds", "7-8", "--scenario", "queues"])

    assert result.exit_code == 1
    assert "FAILED: python -m chaos simulate --seed 7 --scenario queues" in result.output
    assert "link up" in result.output
    assert "before a quorum of voters synced it" in result.output
    assert "0 of 2 seeds passed" in result.output


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        ([], "exactly one of"),
        (["--seed", "1", "--minutes", "1"], "exactly one of"),
        (["--seeds", "9-3"], "the first and the last seed"),
        (["--seed", "1", "--scenario", "nope"], "there is no scenario 'nope'"),
    ],
)
def test_bad_arguments_are_explained(arguments, complaint):
    result = CliRunner().invoke(command, arguments)
    assert result.exit_code == 2
    assert complaint in result.output
