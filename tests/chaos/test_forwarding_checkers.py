"""What the checkers of dead letters and delayed messages accept and catch."""

from chaos.workloads import forwarding, routes


def faults(checker, *events):
    return [violation.what for violation in checker(events)]


def test_a_target_with_room_must_not_be_overdue():
    check = forwarding.a_target_with_room_is_served_in_time
    assert faults(check) == []
    assert "q had room, but lacked 3" in faults(check, forwarding.Overdue("q", 3, at_s=0.0))[0]


def test_a_dead_letter_must_be_committed_by_its_target():
    check = forwarding.a_dead_letter_waits_for_a_commit
    assert faults(check, routes.Committed("one", ["q"], at_s=0.0)) == []
    assert faults(check, routes.Committed("one", [], at_s=0.0)) == [
        "no target ever committed the dead letter one"
    ]
