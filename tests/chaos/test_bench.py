"""The benchmark's arithmetic, and that its scenarios run. No figure here is about speed."""

import shutil
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from chaos.bench.command import bench
from chaos.bench.comparison import ComparisonRow, chart, compare


def round_of(ours, theirs):
    return {"leveret": {"load": ours}, "rabbitmq": {"load": theirs} if theirs else {}}


def test_a_ratio_favours_leveret_whichever_way_a_metric_is_better():
    rows = compare([round_of({"a_per_s": 30, "b_ms": 2}, {"a_per_s": 10, "b_ms": 8})])
    assert rows == [
        ComparisonRow("load", "a_per_s", 30, 10, 3),
        ComparisonRow("load", "b_ms", 2, 8, 4),
    ]


def test_ratios_pair_figures_of_one_round_and_skip_a_round_that_failed():
    figures = [(10, 10), (40, 5), (60, 30), (1000, None)]
    rounds = [
        round_of({"a_per_s": ours}, theirs and {"a_per_s": theirs}) for ours, theirs in figures
    ]
    assert compare(rounds) == [ComparisonRow("load", "a_per_s", 50, 10, 2)]


def test_the_chart_draws_a_loss_to_the_left_and_a_win_to_the_right():
    picture = ElementTree.fromstring(
        chart([ComparisonRow("<a>", "x", 1, 2, 0.5), ComparisonRow("b", "y", 4, 1, 4)])
    )
    bars = [part.get("d") for part in picture if part.get("stroke-width")]
    loss, win = (int(bar.partition("h")[2]) for bar in bars)
    assert win == -2 * loss > 0
    assert "<a>: x" in picture.itertext()


@pytest.mark.skipif(not shutil.which("cc"), reason="the load generator needs a C compiler")
def test_loads_arrive_whole_and_in_order():
    names = ["features", "large", "churn", "waiters", "amqp10"]
    result = CliRunner().invoke(bench, [*names, "--broker", "leveret", "--seconds", "0.1"])
    assert result.exit_code == 0, result.output
    assert {line.split()[0] for line in result.stdout.splitlines()[1:]} == set(names)


@pytest.mark.skipif(not shutil.which("cc"), reason="the load generator needs a C compiler")
def test_a_shovel_moves_a_backlog_there_and_back():
    result = CliRunner().invoke(bench, ["shovel", "--broker", "leveret", "--scale", "0.05"])
    assert result.exit_code == 0, result.output
    assert "amqp091_per_s" in result.stdout and "local_per_s" in result.stdout


@pytest.mark.skipif(not shutil.which("cc"), reason="the load generator needs a C compiler")
def test_mqtt_loads_arrive_whole_and_in_order():
    options = ["--broker", "leveret", "--seconds", "0.1", "--scale", "0.02"]
    result = CliRunner().invoke(bench, ["mqtt-qos1", *options])
    assert result.exit_code == 0, result.output
    assert "100_pairs_per_s" in result.stdout


@pytest.mark.skipif(not shutil.which("cc"), reason="the load generator needs a C compiler")
def test_the_steps_of_a_commit_are_counted_on_every_node():
    result = CliRunner().invoke(bench, ["steps", "--broker", "leveret", "--scale", "0.05"])
    assert result.exit_code == 0, result.output
    rows = [line.split() for line in result.stdout.splitlines()[1:]]
    counts = {row[1]: float(row[2].replace(",", "")) for row in rows}
    for commit in ("confirm", "ack"):
        # At the least, a majority writes, syncs, receives and sends.
        assert counts[f"{commit}_python_calls"] > counts[f"{commit}_system_calls"] >= 8
        assert counts[f"{commit}_python_calls"] > counts[f"{commit}_task_switches"] > 0
        # Only a slow disk is written on a thread. Each hand-off then leads to a write and a sync.
        assert counts[f"{commit}_system_calls"] >= 2 * counts[f"{commit}_thread_hand_offs"]
