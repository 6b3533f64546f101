"""The checkers know which queues a confirmed message had to reach, and demand no more."""

from functools import partial

import pytest

from chaos import history
from chaos.workloads import routes

ADDING, ADDED, REMOVING, REMOVED = (
    kind("fan", "q", at_s=0.0)
    for kind in (routes.AddingRoute, routes.RouteAdded, routes.RemovingRoute, routes.RouteRemoved)
)
SENT = history.Published("one", "fan", "ann", 1, at_s=0.0)
CONFIRMED = history.Confirmed("one", at_s=0.0)
RETURNED = history.Returned("one", at_s=0.0)
DELETING = history.Deleting("q", at_s=0.0)
GOT = history.Delivered("one", "q", "bob", at_s=0.0)


def committed(*queues):
    return routes.Committed("one", list(queues), at_s=0.0)


def faults(checker, *events):
    return [violation.what for violation in checker(events)]


@pytest.mark.parametrize(
    "events",
    [
        (ADDING, ADDED, SENT, CONFIRMED),
        (ADDED, SENT, CONFIRMED, REMOVING, REMOVED),
        (ADDED, DELETING, ADDED, SENT, CONFIRMED),
    ],
    ids=["bound", "unbound afterwards", "declared anew before"],
)
def test_a_route_that_stood_from_publish_to_confirm_is_owed_a_copy(events):
    check = partial(faults, routes.each_routed_queue_gets_its_copy)
    assert check(*events) == ["one was confirmed but never reached q"]
    assert check(*events, GOT) == []


@pytest.mark.parametrize(
    "events",
    [
        (ADDING, SENT, ADDED, CONFIRMED),
        (ADDED, SENT, REMOVING, CONFIRMED),
        (ADDED, SENT, REMOVING, REMOVED, ADDING, ADDED, CONFIRMED),
        (ADDED, SENT, CONFIRMED, DELETING, ADDED),
        (ADDED, DELETING, SENT, ADDED, CONFIRMED),
        (ADDED, SENT),
    ],
    ids=["bound late", "being unbound", "bound again", "deleted", "declared late", "no confirm"],
)
def test_no_copy_is_owed_otherwise(events):
    assert faults(routes.each_routed_queue_gets_its_copy, *events) == []


def test_a_copy_in_another_queue_does_not_count():
    elsewhere = history.Delivered("one", "other", "bob", at_s=0.0)
    assert faults(routes.each_routed_queue_gets_its_copy, ADDED, SENT, CONFIRMED, elsewhere)


def test_a_removed_route_must_not_be_used():
    check = partial(faults, routes.a_removed_route_carries_nothing)
    assert check(REMOVED, SENT, CONFIRMED, GOT) == [
        "one reached q by a route that had been removed"
    ]
    assert check(REMOVING, SENT, REMOVED, CONFIRMED, GOT) == []
    assert check(REMOVED, SENT, ADDING, CONFIRMED, GOT) == []


def test_a_later_deletion_does_not_excuse_a_confirm_without_a_commit():
    check = partial(faults, routes.each_routed_queue_commits_before_the_confirm, ADDED, SENT)
    assert check(CONFIRMED, committed("q"), DELETING) == []
    assert check(CONFIRMED, committed("other"), DELETING) == [
        "one was confirmed before q had committed it"
    ]


def test_a_mandatory_message_that_meets_a_deletion_is_not_simply_confirmed():
    check = partial(faults, routes.a_mandatory_message_is_committed_or_returned, SENT, DELETING)
    assert check(CONFIRMED, committed("q")) == []
    assert check(RETURNED, CONFIRMED, committed()) == []
    assert check(CONFIRMED, committed()) == ["one was confirmed, but no queue committed it"]
