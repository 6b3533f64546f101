from raft.progress import WINDOW_APPENDS
from tests.raft.manual_group import ManualGroup


def test_an_entry_commits_when_a_majority_has_synced_it_and_not_before():
    ann, bob, cat = group = ManualGroup("abc")
    group.elect(ann)
    bob.syncs = cat.syncs = False
    ann.propose(b"x")
    group.run(10)
    assert bob.log.last_index == ann.log.last_index and ann.committed == []
    cat.syncs = True
    group.settle()
    assert ann.committed == bob.committed == [b"x"]


def test_a_leader_counts_itself_only_as_far_as_it_has_synced():
    ann, _, cat = group = ManualGroup("abc")
    group.elect(ann)
    ann.syncs = cat.syncs = False
    ann.propose(b"x")
    group.settle()
    assert ann.committed == []


def test_a_sole_voter_commits_only_what_it_has_synced():
    [ann] = group = ManualGroup("a")
    group.elect(ann)
    ann.propose(b"x")
    assert ann.committed == []
    group.settle()
    assert ann.committed == [b"x"]


def test_copies_of_an_older_terms_entry_do_not_commit_it():
    ann, bob, cat = group = ManualGroup("abc")
    group.elect(ann)
    group.isolate(ann, unnoticed=True)
    ann.propose(b"old")
    ann.log.sync()
    group.restart(ann)
    bob.core.campaign()
    group.settle(until=lambda: bob.leads)  # Bob has another entry at that index, of term 2.
    bob.log.sync()
    group.restart(bob)
    group.connect(ann, cat)
    for _ in range(2):  # The first round only tells Ann the term.
        ann.core.campaign()
        group.settle(until=lambda: cat.log.last_index == 2)
    cat.log.sync()
    cat.advance()
    while group.links["c", "a"]:
        group.deliver("c", "a")
    assert ann.core.leadership.followers["c"].synced_index == 2 and ann.committed == []
    group.restart(ann)
    group.connect(bob, cat)
    group.run()
    assert group.leader() is bob and b"old" not in [entry.data for entry in cat.log.items]


def test_a_deposed_leaders_uncommitted_entries_are_replaced():
    ann, bob, _ = group = ManualGroup("abc")
    group.elect(ann)
    group.isolate(ann, unnoticed=True)
    ann.propose(b"lost 1", b"lost 2", b"lost 3")
    group.elect(bob)
    bob.propose(b"kept")
    group.heal()
    group.run()
    assert ann.log.items == bob.log.items and ann.committed == [b"kept"]


def test_appends_are_pipelined_up_to_the_window_and_no_further():
    ann, _, cat = group = ManualGroup("abc")
    group.elect(ann)
    cat.syncs = False
    ann.propose(*[b"x"] * (WINDOW_APPENDS + 20))
    group.settle()
    assert len(ann.committed) == WINDOW_APPENDS + 20
    assert cat.log.last_index - cat.log.synced_index == WINDOW_APPENDS
    cat.syncs = True
    group.settle()
    assert cat.committed == ann.committed


def test_a_follower_that_was_absent_is_probed_again():
    ann, _, cat = group = ManualGroup("abc")
    group.elect(ann)
    ann.propose(b"x")
    group.links["a", "c"].clear()
    ann.core.leadership.on_no_replica("c")
    group.run(10)
    assert cat.committed == [b"x"]


def test_a_read_needs_a_quorum_to_answer_after_it_began():
    ann, bob, _ = group = ManualGroup("abc")
    group.elect(ann)
    leadership = ann.core.leadership
    leadership.begin_read("a", 1, ann.core.commit_index)
    assert leadership.take_confirmed_reads() == []
    group.settle()
    assert [read.token for read in leadership.take_confirmed_reads()] == [1]
    group.isolate(ann, unnoticed=True)
    group.elect(bob)
    leadership.begin_read("a", 2, ann.core.commit_index)
    group.settle()
    assert ann.leads and leadership.take_confirmed_reads() == []


def test_a_new_leaders_read_covers_commits_that_it_has_not_heard_of():
    ann, bob, _ = group = ManualGroup("abc")
    group.elect(ann)
    ann.propose(b"x")
    group.settle(until=lambda: ann.committed)
    group.isolate(ann)
    bob.core.campaign()
    group.settle(until=lambda: bob.leads)
    assert bob.committed == []
    bob.core.leadership.begin_read("b", 1, bob.core.commit_index)
    group.settle()
    [read] = bob.core.leadership.take_confirmed_reads()
    assert read.log_index >= ann.core.commit_index
