"""Each checker accepts what a sound broker may do, and catches what it must not."""

from functools import partial

from chaos import checkers, history

Published, Confirmed, Delivered, Acked, Deleting, Deleted, Disconnected, Misbehaved = (
    partial(kind, at_s=0.0)
    for kind in (
        *(history.Published, history.Confirmed, history.Delivered, history.Acked),
        *(history.Deleting, history.Deleted, history.Disconnected, history.Misbehaved),
    )
)
CALM, FINISHED = history.FaultsEnded(at_s=0.0), history.Finished(at_s=0.0)
ONE, TWO = Published("one", "q", "ann", 1), Published("two", "q", "ann", 2)


def got(digest, consumer="bob", *, again=False):
    return Delivered(digest, "q", consumer, again)


def faults(checker, *events):
    return [violation.what for violation in checker(events)]


def test_a_confirmed_message_must_be_delivered():
    check = partial(faults, checkers.nothing_confirmed_is_lost)
    assert check(ONE, TWO, Confirmed("one"), got("one"), Acked("one")) == []
    assert check(ONE, Confirmed("one")) == [
        "number 1 of ann to q was confirmed but never delivered"
    ]


def test_a_delivery_that_was_not_acknowledged_must_come_again():
    check = partial(faults, checkers.nothing_confirmed_is_lost)
    assert "not delivered again" in check(ONE, Confirmed("one"), got("one"))[0]


def test_a_message_may_go_down_with_its_queue():
    doomed = Published("one", "q", "ann", 1, is_doomed=True)
    assert faults(checkers.nothing_confirmed_is_lost, doomed, Confirmed("one")) == []


def test_a_delivery_must_have_been_sent_to_that_queue():
    check = partial(faults, checkers.only_what_was_sent_is_delivered)
    assert check(ONE, got("one")) == []
    assert check(ONE, got("garbled")) == ["bob got a message that nobody sent"]
    assert check(ONE, Delivered("one", "other", "bob")) == [
        "number 1 of ann to q came out of other"
    ]


def test_one_consumer_must_see_one_channel_in_order():
    check = partial(faults, checkers.each_publisher_keeps_its_order, ONE, TWO)
    assert check(got("two"), got("one")) == ["bob got number 1 of ann to q after number 2"]
    assert check(got("one"), got("two")) == []
    assert check(got("two"), got("one", again=True)) == []
    assert check(got("two"), got("one", "cat")) == []
    assert check(Published("three", "q", "dan", 1), got("two"), got("three")) == []


def test_only_one_delivery_may_lack_the_flag():
    check = partial(faults, checkers.duplicates_are_flagged, ONE)
    assert check(got("one"), got("one", again=True)) == []
    assert check(got("one", again=True), got("one", "cat")) == []
    assert check(got("one"), got("one", "cat")) == [
        "number 1 of ann to q came twice without the flag"
    ]


def test_a_new_queue_must_not_hold_the_messages_of_the_old_one():
    check = partial(faults, checkers.deleted_messages_stay_deleted, ONE)
    deletion = Deleting("q"), Deleted("q")
    assert check(Confirmed("one"), *deletion, got("one")) == [
        "number 1 of ann to q outlived its queue"
    ]
    assert len(check(got("one"), *deletion, got("one", again=True))) == 1
    assert len(check(Confirmed("one"), Deleting("q"), *deletion, got("one"))) == 1


def test_what_was_in_doubt_may_survive_a_deletion():
    check = partial(faults, checkers.deleted_messages_stay_deleted, ONE)
    assert check(Deleting("q"), Deleted("q"), got("one")) == []
    assert check(Deleting("q"), Confirmed("one"), Deleted("q"), got("one")) == []
    assert check(Confirmed("one"), Deleting("q"), got("one")) == []
    assert check(Confirmed("one"), Deleting("other"), Deleted("other"), got("one")) == []


def test_a_fault_excuses_a_lost_connection_but_not_blaming_the_client():
    check = partial(faults, checkers.the_broker_keeps_to_the_protocol)
    assert check(Disconnected("bob", "reset"), Disconnected("bob", "shutdown", 320)) == []
    assert check(Disconnected("bob", "unknown tag", 406)) == ["bob was refused: unknown tag"]
    assert check(Misbehaved("ann", "a second confirm")) == ["ann: a second confirm"]


def test_work_must_resume_and_finish_after_the_faults():
    check = partial(faults, checkers.work_resumes_after_the_faults)
    assert check(CALM, ONE, Confirmed("one"), FINISHED) == []
    assert check() == ["the faults never stopped"]
    assert "nothing that was sent after" in check(ONE, CALM, Confirmed("one"), FINISHED)[0]
    assert "still waiting" in check(CALM, ONE, Confirmed("one"))[0]
