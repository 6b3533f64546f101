"""What the checkers of transactions, priorities and fenced producers accept and catch."""

from functools import partial

from chaos import history
from chaos.workloads import backlog, fencing, super_streams, transactions


def event(kind, *fields):
    return kind(*fields, at_s=0.0)


def got(digest, *, again=False):
    return event(history.Delivered, digest, "q", "bob", again)


def faults(checker, *events):
    return [violation.what for violation in checker(events)]


def test_a_rolled_back_publish_must_not_come():
    check = partial(faults, transactions.a_rolled_back_publish_is_never_delivered)
    rolled_back = event(transactions.RolledBack, "one")
    assert check(rolled_back, got("two")) == []
    assert check(rolled_back, got("one")) == ["one was rolled back, yet delivered"]


def test_a_message_may_come_again_only_until_its_ack_is_committed():
    check = partial(faults, transactions.a_committed_ack_is_final, got("one"))
    settled, again = event(transactions.AckCommitted, "one"), got("one", again=True)
    assert check(event(history.Acked, "one"), again, settled) == []
    assert check(settled, again) == ["one came again after its ack was committed"]


def test_a_confirmed_message_of_high_priority_must_not_come_late():
    sent = [
        *(event(backlog.Prioritised, name, rank) for name, rank in (("ann", 9), ("cat", 1))),
        event(history.Published, "high", "q", "ann.1", 1),
        event(history.Published, "low", "q", "cat.1", 1),
        event(history.Confirmed, "low"),
    ]
    check = partial(faults, backlog.higher_priorities_leave_first, *sent)
    confirmed = event(history.Confirmed, "high")
    assert check(confirmed, got("high"), got("low")) == []
    assert check(got("low"), got("high")) == []
    assert check(confirmed, got("low"), got("high", again=True)) == []
    assert check(confirmed, got("low"), got("high")) == ["high of priority 9 came after one of 1"]


def test_a_fenced_message_must_be_neither_confirmed_nor_stored():
    check = partial(faults, fencing.a_fenced_producer_stores_nothing, event(fencing.Fenced, "2"))
    accepted = ["2 of a fenced producer was accepted"]
    assert check(event(super_streams.StreamContents, "s", ["1", "3"])) == []
    assert check(event(super_streams.StreamContents, "s", ["1", "2"])) == accepted
    assert check(event(history.Confirmed, "2")) == accepted


def test_a_producers_confirmed_message_must_be_stored_once():
    confirmed = event(history.Confirmed, "1")
    check = partial(faults, fencing.each_confirmed_message_is_stored_once, confirmed)
    assert check(event(super_streams.StreamContents, "s", ["1", "2"])) == []
    assert check(event(super_streams.StreamContents, "s", ["2"])) == ["s holds 1 0 times"]
    assert check(event(super_streams.StreamContents, "s", ["1", "1"])) == ["s holds 1 2 times"]
