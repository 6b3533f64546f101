import re

from chaos.checkers import Violation
from chaos.experiment import ExperimentResult
from chaos.history import Confirmed, FaultsEnded, Published
from chaos.nemesis import FaultRecord, LeaderChange
from chaos.report import figures, render
from chaos.trial import CheckerResult, TrialOutcome

HISTORY = [
    Published("one", "quorum", "ann", 1, at_s=100.0),
    Confirmed("one", at_s=100.5),
    Published("two", "quorum", "ann", 2, at_s=101.0),
    Confirmed("two", at_s=103.0),
    FaultsEnded(at_s=104.0),
]


def report(history=HISTORY, violations=(), node_failures=()):
    outcome = TrialOutcome(
        100.0, {"quorum": history}, [CheckerResult("quorum", "no loss", violations)]
    )
    faults, leaders = [FaultRecord("kill", "n1", 101.0, 102.0)], [LeaderChange(101.5, "<n2>")]
    return render(
        "a run", ExperimentResult(outcome, faults, leaders, {"n1": "<script>"}, node_failures)
    )


def test_latency_counts_from_the_publish_and_is_charted_at_the_confirm():
    assert figures.latencies_ms(HISTORY, 100.0, 1.0, 4) == [[500], [], [], [2000]]


def test_a_pause_counts_whole_if_it_overlaps_the_fault():
    assert figures.longest_pause_s(HISTORY, 101.0, 102.0) == 2.5
    assert figures.longest_pause_s(HISTORY, 103.5, 104.0) == 1.0


def test_the_report_marks_faults_and_leaders_and_needs_no_other_file():
    page = report()
    assert "Passed" in page and "<title>kill</title>" in page and "&lt;n2&gt;" in page
    assert not re.search(r"<script|<n2>|src=|href=|url\(", page)


def test_a_violation_or_a_node_failure_fails_the_run():
    page = report(violations=[Violation(103.0, "it is gone")])
    assert "Failed" in page and "at 3.000 s, it is gone" in page and "BROKEN (1)" in page
    assert "Failed" in report(node_failures=["n1 exited"])


def test_a_run_without_a_single_confirm_still_gets_its_report():
    assert "nothing worked" in report([FaultsEnded(at_s=100.0)], node_failures=["nothing worked"])
