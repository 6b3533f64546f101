"""A queue's only copy may be lost to a fault of its disk, but never in silence."""

from functools import partial

from chaos import history
from chaos.workloads import sole_copy

SENT = history.Published("one", "q", "ann", 1, at_s=0.0)
CONFIRMED, ACKED = history.Confirmed("one", at_s=0.0), history.Acked("one", at_s=0.0)
LOST = sole_copy.ReportedLost("q", was_harmed=True, at_s=0.0)


def faults(checker, *events):
    return [violation.what for violation in checker(events)]


def test_a_missing_message_needs_both_a_fault_and_a_report():
    check = partial(faults, sole_copy.a_loss_is_always_reported, SENT, CONFIRMED)
    missing = ["q never gave one, and no loss of its disk was reported"]
    assert check(ACKED) == check(LOST) == []
    assert check() == missing
    assert check(sole_copy.ReportedLost("q", was_harmed=False, at_s=0.0)) == missing
    assert check(sole_copy.ReportedLost("other", was_harmed=True, at_s=0.0)) == missing


def test_what_is_sent_after_the_report_must_not_be_confirmed():
    check = partial(faults, sole_copy.a_lost_queue_confirms_nothing)
    assert check(SENT, LOST, CONFIRMED) == []
    assert check(LOST, SENT, CONFIRMED) == ["one was confirmed by a queue that is lost"]
