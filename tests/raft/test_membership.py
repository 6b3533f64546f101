import pytest

from raft.config import Configuration
from tests.raft.manual_group import ManualGroup


def promote(leader, replica):
    leader.core.reconfigure(leader.core.config.with_voter(replica.name, replica.log.incarnation))


def test_non_voters_get_the_log_but_neither_commit_nor_stand():
    ann, bob, cat, dan, eve = group = ManualGroup("abc", non_voters="de")
    group.elect(ann)
    bob.syncs = cat.syncs = False
    ann.propose(b"x")
    group.settle()
    assert dan.log.synced_index == eve.log.synced_index == 2 and ann.committed == []
    for voter in (ann, bob, cat):
        group.isolate(voter)
    group.run()
    assert group.leader() is None and dan.log.term == 1


def test_one_change_at_a_time_and_none_before_the_terms_first_commit():
    ann, _, _, dan, eve = group = ManualGroup("abc", non_voters="de")
    ann.core.campaign()
    group.settle(until=lambda: ann.leads)
    with pytest.raises(ValueError, match="in flight"):
        promote(ann, dan)
    group.settle()
    promote(ann, dan)
    with pytest.raises(ValueError, match="in flight"):
        promote(ann, eve)
    group.settle()
    promote(ann, eve)
    assert ann.core.config.quorum == 3


def test_a_change_may_touch_one_voter_and_never_the_leader():
    ann, _, _ = group = ManualGroup("abc")
    group.elect(ann)
    config = ann.core.config
    for too_much in (Configuration({"a": 1}), config.with_voter("b", 999)):
        with pytest.raises(ValueError, match="only one voter"):
            ann.core.reconfigure(too_much)
    with pytest.raises(ValueError, match="hand over"):
        ann.core.reconfigure(config.without("a"))


def test_a_truncated_configuration_stops_counting():
    ann, bob, _, dan = group = ManualGroup("abc", non_voters="d")
    group.elect(ann)
    group.isolate(ann, unnoticed=True)
    promote(ann, dan)
    group.elect(bob)
    group.heal()
    group.run()
    assert list(ann.core.config.voters) == ["a", "b", "c"]


def test_a_promoted_replica_votes_before_it_has_heard_of_its_promotion():
    ann, bob, cat = group = ManualGroup("ab", non_voters="c")
    group.elect(ann)
    group.isolate(cat)
    promote(ann, cat)
    group.settle()
    group.isolate(ann)
    group.connect(bob, cat)
    assert not cat.core.is_voter
    group.run()
    assert group.leader() is bob


def test_a_wiped_voters_copies_count_only_after_it_is_promoted_again():
    ann, bob, cat = group = ManualGroup("abc")
    group.elect(ann)
    group.restart(bob, wipe=True)
    group.heal()
    cat.syncs = False
    ann.propose(b"x")
    group.settle()
    assert bob.log.synced_index == 2 and ann.committed == []
    cat.syncs = True
    ann.core.reconfigure(ann.core.config.with_non_voter("b"))
    group.settle()
    promote(ann, bob)
    cat.syncs = False
    ann.propose(b"y")
    group.settle()
    assert ann.committed == [b"x", b"y"]


def test_a_leader_that_dies_while_demoting_a_voter_is_succeeded():
    ann, _, _, _ = group = ManualGroup("abcd")
    group.elect(ann)
    ann.core.reconfigure(ann.core.config.with_non_voter("d"))
    ann.advance()
    while group.links["a", "d"]:
        group.deliver("a", "d")
    group.isolate(ann)
    group.run()
    assert group.leader()
