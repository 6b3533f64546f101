from raft.messages import RequestVoteResponse
from tests.raft.manual_group import ManualGroup


def test_the_first_voter_wins_unopposed_and_then_nobody_needs_a_timer():
    ann, bob, cat = group = ManualGroup("abc")
    group.run(3)
    assert (ann.leads, ann.log.term, bob.core.leader, cat.core.leader) == (True, 1, "a", "a")
    assert not any(replica.core.needs_ticks for replica in group)


def test_a_closed_link_brings_a_new_leader_at_the_next_tick():
    ann, bob, _ = group = ManualGroup("abc")
    group.elect(ann)
    group.isolate(ann)
    group.run(1)
    assert group.leader() is bob and not ann.leads


def test_a_vote_is_sent_only_once_it_is_synced():
    ann, bob, cat = group = ManualGroup("abc")
    bob.syncs = cat.syncs = False
    ann.core.campaign()
    group.settle()
    assert bob.log.voted_for == ann.log.incarnation and not ann.leads
    bob.syncs = True
    group.settle()
    assert ann.leads


def test_a_candidate_waits_for_its_own_vote_to_be_synced():
    ann, _, _ = group = ManualGroup("abc")
    ann.syncs = False
    ann.core.campaign()
    group.settle()
    assert not ann.leads
    ann.syncs = True
    group.settle()
    assert ann.leads


def test_a_restarted_voter_remembers_its_vote():
    ann, bob, cat = group = ManualGroup("abc")
    group.cut(ann, cat)
    ann.core.campaign()
    cat.core.campaign()
    for pair in ("ab", "cb", "ba", "bc"):  # Both win the pre-vote, and stand in term 1.
        group.deliver(*pair)
    late_request = group.links["c", "b"].pop()
    group.settle()
    assert ann.leads
    group.restart(bob)
    group.connect(bob, cat)
    bob.core.receive("c", late_request)
    bob.log.sync()
    bob.advance()
    assert [m.granted for m in group.links["b", "c"] if isinstance(m, RequestVoteResponse)] == [
        False
    ]


def test_a_node_that_cannot_reach_the_leader_does_not_depose_it():
    ann, _, cat = group = ManualGroup("abc")
    group.elect(ann)
    group.cut(ann, cat)
    group.run()
    group.heal()
    group.run()
    assert (ann.leads, ann.log.term, cat.core.leader) == (True, 1, "a")


def test_a_leader_without_a_quorum_releases_the_follower_that_it_still_has():
    ann, bob, cat, dan, eve = group = ManualGroup("abcde")
    group.elect(ann)
    group.isolate(eve)
    group.cut(ann, cat)
    group.cut(ann, dan)
    group.run()
    assert group.leader() in (bob, cat, dan)


def test_a_leader_whose_followers_are_linked_but_silent_steps_down():
    ann, _, _ = group = ManualGroup("abc")
    group.elect(ann)
    ann.propose(b"x")
    for _ in range(100):
        ann.core.tick()
    assert not ann.leads


def test_a_voter_with_a_shorter_log_cannot_win():
    ann, bob, cat = group = ManualGroup("abc")
    group.elect(ann)
    group.isolate(bob)
    ann.propose(b"kept")
    group.settle()
    group.isolate(ann)
    group.connect(bob, cat)
    group.run()
    assert group.leader() is cat and bob.committed == [b"kept"]


def test_a_wiped_node_cannot_help_a_stale_one_win():
    ann, bob, cat = group = ManualGroup("abc")
    group.elect(ann)
    group.isolate(cat)
    ann.propose(b"paid")
    group.settle()
    group.restart(ann)
    group.restart(bob, wipe=True)
    group.connect(bob, cat)
    group.run()
    assert group.leader() is None  # Waiting beats forgetting.
    group.heal()
    group.run()
    assert cat.committed == bob.committed == [b"paid"]


def test_a_leadership_transfer_waits_until_the_successor_has_the_whole_log():
    ann, _, cat = group = ManualGroup("abc")
    group.elect(ann)
    cat.syncs = False
    ann.propose(b"x")
    ann.core.leadership.transfer_leadership("c")
    group.settle()
    assert ann.leads
    cat.syncs = True
    group.settle()
    assert (group.leader(), cat.log.term, cat.committed) == (cat, 2, [b"x"])


def test_a_leadership_transfer_that_gets_no_answer_times_out():
    ann, _, cat = group = ManualGroup("abc")
    group.elect(ann)
    cat.core.may_campaign = False
    ann.core.leadership.transfer_leadership("c")
    group.run()
    assert ann.leads and ann.core.leadership.successor is None
