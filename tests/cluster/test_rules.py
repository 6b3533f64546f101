"""The pure decisions, as tables."""

import pytest

from broker.amqp.fields import canonical
from broker.catalog.records import QueueRecord
from broker.replication import goal_of
from cluster import partitions, roster
from cluster.membership import Member, Situation, next_configuration, released
from cluster.partitions import AUTOHEAL, PAUSE_MINORITY, Stance
from cluster.placement import Candidate, Goal, Layout, balance, place, plan
from cluster.registry import METADATA_GOAL, GroupRecord, NodeRecord, RefusedError, Registry
from raft.config import Configuration


def candidates(names, **traits):
    """A node is named for its zone: a1, a2, b1."""
    return [Candidate(n, n[0])._replace(**traits.get(n, {})) for n in names.split()]


STANDBY, DOWN = {"may_vote": False}, {"is_reachable": False}


@pytest.mark.parametrize(
    ("nodes", "goal", "chosen", "voters"),
    [
        (candidates("a1 a2 b1 b2 c1"), Goal(3), "a1 b1 c1", 3),
        (candidates("a1 b1"), Goal(3), "a1 b1", 2),
        (candidates("a1 a2 b1 c1 d1"), Goal(3, 1), "a1 b1 c1 d1", 3),
        (candidates("a1 b1 b2 c1", b1={"replicas": 9}), Goal(3), "a1 b2 c1", 3),
        (candidates("a1 a2 b1 c1", c1=DOWN), Goal(3), "a1 a2 b1", 3),
        (candidates("a1 a2 b1 c1", c1=STANDBY), Goal(3), "a1 a2 b1", 3),
        (candidates("a1 b1 c1", b1=STANDBY, c1=STANDBY), Goal(3), "a1 b1 c1", 1),
        (candidates("a1 b1 c1 c2 c3", c3=STANDBY), Goal(3, 1), "a1 b1 c1 c3", 3),
        (candidates("a1 b1 c1 d1"), METADATA_GOAL, "a1 b1 c1 d1", 3),
        (candidates("a1 b1"), METADATA_GOAL, "a1 b1", 2),
        (
            candidates("a1 b1 b2", b1={"free_bytes": 10}, b2={"free_bytes": 99, "replicas": 9}),
            Goal(2),
            "a1 b2",
            2,
        ),
    ],
)
def test_placement(nodes, goal, chosen, voters):
    layout = place(nodes, goal)
    assert (sorted(layout.nodes), layout.voters) == (chosen.split(), voters)


def test_data_stays_where_it_is_even_if_a_fresh_placement_would_differ():
    now = Layout(["a1", "a2", "b1"], 3)
    assert sorted(plan(candidates("a1 a2 b1 c1"), Goal(3), now, {}).nodes) == now.nodes


def test_a_classic_queue_lives_where_it_was_declared_whatever_the_role():
    nodes = candidates("a1 b1", b1=STANDBY)
    assert place(nodes, Goal(1), "b1") == plan(nodes, Goal(1), Layout(["b1"], 1), {}) == (["b1"], 1)


def test_leaders_are_evened_out_with_few_moves():
    moves = balance(dict.fromkeys(range(6), "a"), dict.fromkeys(range(6), "abc"))
    assert sorted(moves.values()) == ["b", "b", "c", "c"]
    assert balance({1: "a", 2: "a", 3: "b"}, dict.fromkeys((1, 2, 3), "ab")) == {}


GONE = {"is_responsive": False, "is_caught_up": False, "is_gone": True}
AWAY, BEHIND = {**GONE, "is_gone": False}, {"is_caught_up": False}


@pytest.mark.parametrize(
    ("voters", "standbys", "traits", "outcome"),
    [
        ("a1 b1 c1", "b2 c2", {"c1": GONE}, "a1 b1 c2"),
        ("a1 b1 c1", "a2 d1", {"c1": GONE}, "a1 b1 d1"),
        ("a1 b1 c1", "c2", {"c1": GONE, "c2": STANDBY}, "a1 b1 c2"),
        ("a1 b1 c1", "c2", {"c1": AWAY}, "a1 b1 c1"),
        ("a1 b1 c1", "c2", {"c1": GONE, "c2": BEHIND}, "a1 b1 c1"),
        ("a1 b1 c1", "b2 c2", {"b1": GONE, "c1": GONE}, "a1 b1 c1"),  # A minority.
        ("a1 b1 c1 c2", "", {"c1": GONE}, "a1 b1 c2"),  # A half-done swap.
        ("a1 a2 b1", "c1", {}, "a1 b1 c1"),
        ("a1 a2 b1", "c1", {"c1": {"is_steady": False}}, "a1 a2 b1"),
        ("a1 a2 b1", "c1", {"c1": STANDBY}, "a1 a2 b1"),
        ("a1 b1 c1", "a2 b2 c2", {}, "a1 b1 c1"),
        ("a1 b1", "c1 c2", {"c1": STANDBY, "c2": BEHIND}, "a1 b1"),
        ("a1 b1", "c1 c2", {"c1": STANDBY, "c2": GONE}, "a1 b1 c1"),
    ],
)
def test_where_three_votes_end_up(voters, standbys, traits, outcome):
    config = Configuration(dict.fromkeys(voters.split(), 1), tuple(standbys.split()))
    wanted = GroupRecord(2, "queue", list(config.members), 3, {}, Goal(3))
    members = {n: Member(1, n[0])._replace(**traits.get(n, {})) for n in config.members}
    for _ in range(4):
        step = next_configuration(Situation(config, wanted, members, "a1"))
        assert step is None or step.overlaps(config)
        config = step or config
    assert step is None
    assert sorted(config.voters) == outcome.split()
    assert sorted(config.members) == sorted(wanted.nodes)


def test_a_leader_with_an_old_registry_cannot_bring_back_a_released_replica():
    def situation(config, nodes, leaving, revision):
        wanted = GroupRecord(2, "queue", nodes, 1, {}, Goal(1), leaving=leaving, revision=revision)
        return Situation(config, wanted, {"a1": Member(1, "a")}, "a1")

    config = Configuration({"a1": 1})
    assert released(situation(config, ["a1"], ["b1"], 2)) == []
    config = next_configuration(situation(config, ["a1"], ["b1"], 2))
    assert released(situation(config, ["a1"], ["b1"], 2)) == ["b1"]
    assert next_configuration(situation(config, ["a1", "b1"], [], 1)) is None


@pytest.mark.parametrize(
    ("voter_zones", "other_zones", "mode"),
    [
        ("a", "", AUTOHEAL),
        ("aa", "", AUTOHEAL),
        ("aaa", "", PAUSE_MINORITY),
        ("abc", "abca", PAUSE_MINORITY),
        ("aab", "", AUTOHEAL),
        ("aaa", "b", AUTOHEAL),
        ("aabbc", "", PAUSE_MINORITY),
        ("aaabc", "", AUTOHEAL),
    ],
)
def test_what_auto_chooses(voter_zones, other_zones, mode):
    assert partitions.choose(voter_zones, voter_zones + other_zones).mode == mode


@pytest.mark.parametrize(
    ("contact", "cut_off"),
    [  # Half a second to a character.
        ("++....++++", "----------"),
        (".......+++", "----#####-"),
        ("...+...+...+...+", "----------######"),
        (".+.+.+.+.+.+.+.+", "----------------"),
        (".....++.++.+++", "----####------"),
    ],
)
def test_when_a_node_counts_as_cut_off(contact, cut_off):
    stance, seen = Stance(), ""
    for sign in contact:
        stance = partitions.step(stance, sign == "+", 0.5)
        seen += "#" if stance.is_cut_off else "-"
        assert partitions.is_paused(PAUSE_MINORITY, stance) == stance.is_cut_off
        assert not partitions.is_paused(AUTOHEAL, stance)
    assert seen == cut_off


@pytest.mark.parametrize(
    ("kind", "arguments", "policy", "goal"),
    [
        ("quorum", {}, {}, Goal(3)),
        ("quorum", {"x-quorum-initial-group-size": 1}, {}, Goal(1)),
        ("quorum", {"x-quorum-initial-group-size": 3}, {"target-group-size": 5}, Goal(5)),
        ("stream", {"x-initial-cluster-size": 5, "x-non-voters": 1}, {"non-voters": 2}, Goal(5, 2)),
        ("classic", {"x-non-voters": 2}, {}, Goal(1)),
        ("classic", {}, {"ha-mode": "all"}, METADATA_GOAL),
        ("classic", {}, {"ha-mode": "exactly", "ha-params": 2}, Goal(3)),
        ("classic", {}, {"ha-mode": "exactly", "ha-params": 1}, Goal(1)),
    ],
)
def test_goals(kind, arguments, policy, goal):
    assert goal_of(QueueRecord("/", "q", kind, arguments=canonical(arguments)), policy) == goal


def test_the_machine_version_rises_with_the_last_upgrade_and_never_falls():
    def node(name, version):
        return NodeRecord(name, ord(name), name, 1, "", version=version)

    registry = Registry()
    roster.found(registry, [node("a", 1), node("b", 1)])
    roster.register(registry, node("a", 2), "")
    assert registry.state.version == 1
    roster.register(registry, node("b", 2), "")
    assert registry.state.version == 2
    with pytest.raises(RefusedError, match="uses machine version 2, and the release on c knows"):
        roster.register(registry, node("c", 1), "")
    assert list(registry.nodes) == ["a", "b"]
