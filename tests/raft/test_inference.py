"""A follower infers a commit under all of its conditions, and under no fewer."""

import pytest
import trio

from chaos.sim.story import story
from raft import inference
from raft.messages import AppendEntries, LeaderSynced
from tests.raft.manual_group import ManualGroup
from tests.raft.multi_raft_support import QUEUE, start_with_queue


def elected(*members):
    group = ManualGroup(*members)
    group.elect(group.replicas["a"])
    return group


def hand_over(leader, follower):
    """Deliver what the leader has sent. No answer reaches it, so it commits nothing."""
    while leader.group.links[leader.name, follower.name]:
        leader.group.deliver(leader.name, follower.name)


def infers(leader, follower, unsynced=None):
    hand_over(leader, follower)
    for replica in (leader, follower):
        if replica is not unsynced:
            replica.log.sync()
    log = leader.log
    report = LeaderSynced(log.group, log.incarnation, log.term, log.synced_index)
    follower.core.receive(leader.name, report)
    follower.advance()
    assert leader.committed == []
    return follower.committed == [b"x"]


def proposed_to(name, *members):
    group = elected(*members)
    group.replicas["a"].propose(b"x")
    return group.replicas["a"], group.replicas[name]


def test_the_leader_and_one_of_two_other_voters_are_enough():
    assert infers(*proposed_to("b", "abc"))


def before_its_own_sync():
    ann, bob = proposed_to("b", "abc")
    return infers(ann, bob, unsynced=bob)


def before_the_leaders_sync():
    ann, bob = proposed_to("b", "abc")
    return infers(ann, bob, unsynced=ann)


def among_five_voters():
    return infers(*proposed_to("b", "abcde"))


def as_a_non_voter():
    return infers(*proposed_to("d", "abc", "d"))


def after_losing_its_data():
    ann, bob, _ = group = elected("abc")
    group.restart(bob, wipe=True)
    group.heal()
    group.run(10)
    ann.propose(b"x")
    return infers(ann, bob)


def under_an_uncommitted_configuration():
    ann, bob, *_ = elected("abc", "d")
    ann.core.reconfigure(ann.core.config.without("d"))
    ann.propose(b"x")
    return infers(ann, bob)


def for_an_entry_of_an_older_term():
    ann, bob, cat = group = elected("abc")
    ann.propose(b"x")
    hand_over(ann, bob)
    hand_over(ann, cat)
    group.isolate(ann)
    cat.core.campaign()
    group.settle(until=lambda: cat.leads)
    group.links["c", "b"].clear()  # Bob hears of the new leader, but lacks its first entry.
    bob.core.follow("c", cat.log.term)
    return infers(cat, bob)


def by_names_alone(config, *replicas):
    return len(config.voters) == 3 and all(node in config.voters for node, _ in replicas)


def among_any_number(config, *replicas):
    return all(config.counts(*each) for each in replicas)


@pytest.mark.parametrize(
    ("situation", "condition", "planted_bug"),
    [
        (before_its_own_sync, "synced_by_both", lambda log, report: report.synced_index),
        (before_the_leaders_sync, "synced_by_both", lambda log, report: log.synced_index),
        (among_five_voters, "are_two_of_three_voters", among_any_number),
        (as_a_non_voter, "are_two_of_three_voters", lambda config, *_: len(config.voters) == 3),
        (after_losing_its_data, "are_two_of_three_voters", by_names_alone),
        (under_an_uncommitted_configuration, "has_committed_config", lambda *_: True),
        (for_an_entry_of_an_older_term, "is_of_current_term", lambda *_: True),
    ],
)
def test_only_its_condition_prevents_an_inference(monkeypatch, situation, condition, planted_bug):
    assert not situation()
    monkeypatch.setattr(inference, condition, planted_bug)
    assert situation()


def test_a_report_counts_only_in_its_own_term():
    ann, bob, cat = group = elected("abc")
    bob.core.receive("a", LeaderSynced(ann.log.group, ann.log.incarnation, ann.log.term, 99))
    group.restart(ann)
    group.heal()
    group.elect(ann)
    group.isolate(cat)
    ann.propose(b"x")
    hand_over(ann, bob)
    bob.log.sync()
    bob.advance()
    assert bob.committed == []


def record_messages_to(node):
    raft, received = node.parts.cluster.raft, []
    receive = raft.receive
    raft.receive = lambda sender, message: received.append(message) or receive(sender, message)
    return received


@story()
async def test_a_publish_on_a_follower_is_confirmed_without_word_of_its_commit(cluster):
    _, follower, _ = await start_with_queue(cluster)
    await follower.publish(QUEUE, b"first")
    await trio.sleep(1)
    received, group = record_messages_to(follower), cluster.group_id(QUEUE)
    for _ in range(10):
        await follower.publish(QUEUE, b"x")
    kinds = [type(each) for each in received if each.group == group]
    with_entries = [each for each in received if type(each) is AppendEntries and each.entries]
    assert kinds.count(LeaderSynced) >= 5
    assert kinds.count(AppendEntries) - len(with_entries) < 10


@story()
async def test_no_report_is_sent_while_a_peer_may_be_of_the_first_release(cluster):
    leader, follower, _ = await start_with_queue(cluster, hold_upgrade=True)
    assert leader.parts.cluster.raft.leader_router.version == 1
    received = record_messages_to(follower)
    for _ in range(10):
        await follower.publish(QUEUE, b"x")
    assert received and LeaderSynced not in map(type, received)
