from raft.messages import RequestVoteResponse
from tests.raft.bench import Bench


def test_the_first_voter_wins_unopposed_and_then_nobody_needs_a_timer():
    ann, bob, cat = bench = Bench("abc")
    bench.run(3)
    assert (ann.leads, ann.log.term, bob.core.leader, cat.core.leader) == (True, 1, "a", "a")
    assert not any(replica.core.needs_ticks for replica in bench)


def test_a_closed_link_brings_a_new_leader_at_the_next_tick():
    ann, bob, _ = bench = Bench("abc")
    bench.elect(ann)
    bench.isolate(ann)
    bench.run(1)
    assert bench.leader() is bob and not ann.leads


def test_a_vote_is_sent_only_once_it_is_synced():
    ann, bob, cat = bench = Bench("abc")
    bob.syncs = cat.syncs = False
    ann.core.campaign()
    bench.settle()
    assert bob.log.voted_for == ann.log.incarnation and not ann.leads
    bob.syncs = True
    bench.settle()
    assert ann.leads


def test_a_candidate_waits_for_its_own_vote_to_be_synced():
    ann, _, _ = bench = Bench("abc")
    ann.syncs = False
    ann.core.campaign()
    bench.settle()
    assert not ann.leads
    ann.syncs = True
    bench.settle()
    assert ann.leads


def test_a_restarted_voter_remembers_its_vote():
    ann, bob, cat = bench = Bench("abc")
    bench.cut(ann, cat)
    ann.core.campaign()
    cat.core.campaign()
    for pair in ("ab", "cb", "ba", "bc"):  # Both win the pre-vote, and stand in term 1.
        bench.deliver(*pair)
    late_request = bench.links["c", "b"].pop()
    bench.settle()
    assert ann.leads
    bench.restart(bob)
    bench.connect(bob, cat)
    bob.core.receive("c", late_request)
    bob.log.sync()
    bob.advance()
    assert [m.granted for m in bench.links["b", "c"] if isinstance(m, RequestVoteResponse)] == [
        False
    ]


def test_a_node_that_cannot_reach_the_leader_does_not_depose_it():
    ann, _, cat = bench = Bench("abc")
    bench.elect(ann)
    bench.cut(ann, cat)
    bench.run()
    bench.heal()
    bench.run()
    assert (ann.leads, ann.log.term, cat.core.leader) == (True, 1, "a")


def test_a_leader_without_a_quorum_releases_the_follower_that_it_still_has():
    ann, bob, cat, dan, eve = bench = Bench("abcde")
    bench.elect(ann)
    bench.isolate(eve)
    bench.cut(ann, cat)
    bench.cut(ann, dan)
    bench.run()
    assert bench.leader() in (bob, cat, dan)


def test_a_leader_whose_followers_are_linked_but_mute_steps_down():
    ann, _, _ = bench = Bench("abc")
    bench.elect(ann)
    ann.propose(b"x")
    for _ in range(100):
        ann.core.tick()
    assert not ann.leads


def test_a_voter_with_a_shorter_log_cannot_win():
    ann, bob, cat = bench = Bench("abc")
    bench.elect(ann)
    bench.isolate(bob)
    ann.propose(b"kept")
    bench.settle()
    bench.isolate(ann)
    bench.connect(bob, cat)
    bench.run()
    assert bench.leader() is cat and bob.committed == [b"kept"]


def test_a_wiped_node_cannot_help_a_stale_one_win():
    ann, bob, cat = bench = Bench("abc")
    bench.elect(ann)
    bench.isolate(cat)
    ann.propose(b"paid")
    bench.settle()
    bench.restart(ann)
    bench.restart(bob, wipe=True)
    bench.connect(bob, cat)
    bench.run()
    assert bench.leader() is None  # Waiting beats forgetting.
    bench.heal()
    bench.run()
    assert cat.committed == bob.committed == [b"paid"]


def test_a_handover_waits_until_the_successor_has_the_whole_log():
    ann, _, cat = bench = Bench("abc")
    bench.elect(ann)
    cat.syncs = False
    ann.propose(b"x")
    ann.core.leadership.hand_over("c")
    bench.settle()
    assert ann.leads
    cat.syncs = True
    bench.settle()
    assert (bench.leader(), cat.log.term, cat.committed) == (cat, 2, [b"x"])


def test_a_handover_that_is_not_taken_up_is_withdrawn():
    ann, _, cat = bench = Bench("abc")
    bench.elect(ann)
    cat.core.may_campaign = False
    ann.core.leadership.hand_over("c")
    bench.run()
    assert ann.leads and ann.core.leadership.successor is None
