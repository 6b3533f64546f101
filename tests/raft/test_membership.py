import pytest

from raft.config import Configuration
from tests.raft.bench import Bench


def promote(leader, replica):
    leader.core.reconfigure(leader.core.config.with_voter(replica.name, replica.log.incarnation))


def test_non_voters_get_the_log_but_neither_commit_nor_stand():
    ann, bob, cat, dan, eve = bench = Bench("abc", non_voters="de")
    bench.elect(ann)
    bob.syncs = cat.syncs = False
    ann.propose(b"x")
    bench.settle()
    assert dan.log.synced_index == eve.log.synced_index == 2 and ann.committed == []
    for voter in (ann, bob, cat):
        bench.isolate(voter)
    bench.run()
    assert bench.leader() is None and dan.log.term == 1


def test_one_change_at_a_time_and_none_before_the_terms_first_commit():
    ann, _, _, dan, eve = bench = Bench("abc", non_voters="de")
    ann.core.campaign()
    bench.settle(until=lambda: ann.leads)
    with pytest.raises(ValueError, match="in flight"):
        promote(ann, dan)
    bench.settle()
    promote(ann, dan)
    with pytest.raises(ValueError, match="in flight"):
        promote(ann, eve)
    bench.settle()
    promote(ann, eve)
    assert ann.core.config.quorum == 3


def test_a_change_may_touch_one_voter_and_never_the_leader():
    ann, _, _ = bench = Bench("abc")
    bench.elect(ann)
    config = ann.core.config
    for too_much in (Configuration({"a": 1}), config.with_voter("b", 999)):
        with pytest.raises(ValueError, match="only one voter"):
            ann.core.reconfigure(too_much)
    with pytest.raises(ValueError, match="hand over"):
        ann.core.reconfigure(config.without("a"))


def test_a_truncated_configuration_stops_counting():
    ann, bob, _, dan = bench = Bench("abc", non_voters="d")
    bench.elect(ann)
    bench.isolate(ann, unnoticed=True)
    promote(ann, dan)
    bench.elect(bob)
    bench.heal()
    bench.run()
    assert list(ann.core.config.voters) == ["a", "b", "c"]


def test_a_promoted_replica_votes_before_it_has_heard_of_its_promotion():
    ann, bob, cat = bench = Bench("ab", non_voters="c")
    bench.elect(ann)
    bench.isolate(cat)
    promote(ann, cat)
    bench.settle()
    bench.isolate(ann)
    bench.connect(bob, cat)
    assert not cat.core.is_voter
    bench.run()
    assert bench.leader() is bob


def test_a_wiped_voters_copies_count_only_after_it_is_promoted_again():
    ann, bob, cat = bench = Bench("abc")
    bench.elect(ann)
    bench.restart(bob, wipe=True)
    bench.heal()
    cat.syncs = False
    ann.propose(b"x")
    bench.settle()
    assert bob.log.synced_index == 2 and ann.committed == []
    cat.syncs = True
    ann.core.reconfigure(ann.core.config.with_non_voter("b"))
    bench.settle()
    promote(ann, bob)
    cat.syncs = False
    ann.propose(b"y")
    bench.settle()
    assert ann.committed == [b"x", b"y"]


def test_a_leader_that_dies_while_demoting_a_voter_is_succeeded():
    ann, _, _, _ = bench = Bench("abcd")
    bench.elect(ann)
    ann.core.reconfigure(ann.core.config.with_non_voter("d"))
    ann.advance()
    while bench.links["a", "d"]:
        bench.deliver("a", "d")
    bench.isolate(ann)
    bench.run()
    assert bench.leader()
