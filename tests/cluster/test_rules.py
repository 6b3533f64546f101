"""The pure decisions, as tables."""

import pytest

from cluster import node_changes, partitions
from cluster.membership import MembershipView, MemberStatus, next_configuration, removed_nodes
from cluster.partitions import AUTOHEAL, PAUSE_MINORITY, PartitionState
from cluster.placement import CandidateNode, Placement, ReplicaCounts, balance, place, plan
from cluster.registry import (
    METADATA_REPLICA_COUNTS,
    GroupRecord,
    NodeRecord,
    RefusedError,
    Registry,
)
from raft.config import Configuration


def candidates(names, **overrides):
    """A node is named for its zone: a1, a2, b1."""
    return [CandidateNode(n, n[0])._replace(**overrides.get(n, {})) for n in names.split()]


STANDBY, DOWN = {"may_vote": False}, {"is_reachable": False}


@pytest.mark.parametrize(
    ("nodes", "counts", "chosen", "voters"),
    [
        (candidates("a1 a2 b1 b2 c1"), ReplicaCounts(3), "a1 b1 c1", 3),
        (candidates("a1 b1"), ReplicaCounts(3), "a1 b1", 2),
        (candidates("a1 a2 b1 c1 d1"), ReplicaCounts(3, 1), "a1 b1 c1 d1", 3),
        (candidates("a1 b1 b2 c1", b1={"replicas": 9}), ReplicaCounts(3), "a1 b2 c1", 3),
        (candidates("a1 a2 b1 c1", c1=DOWN), ReplicaCounts(3), "a1 a2 b1", 3),
        (candidates("a1 a2 b1 c1", c1=STANDBY), ReplicaCounts(3), "a1 a2 b1", 3),
        (candidates("a1 b1 c1", b1=STANDBY, c1=STANDBY), ReplicaCounts(3), "a1 b1 c1", 1),
        (candidates("a1 b1 c1 c2 c3", c3=STANDBY), ReplicaCounts(3, 1), "a1 b1 c1 c3", 3),
        (candidates("a1 b1 c1 d1"), METADATA_REPLICA_COUNTS, "a1 b1 c1 d1", 3),
        (candidates("a1 b1"), METADATA_REPLICA_COUNTS, "a1 b1", 2),
        (
            candidates("a1 b1 b2", b1={"free_bytes": 10}, b2={"free_bytes": 99, "replicas": 9}),
            ReplicaCounts(2),
            "a1 b2",
            2,
        ),
    ],
)
def test_placement(nodes, counts, chosen, voters):
    layout = place(nodes, counts)
    assert (sorted(layout.nodes), layout.voters) == (chosen.split(), voters)


def test_data_stays_where_it_is_even_if_a_fresh_placement_would_differ():
    now = Placement(["a1", "a2", "b1"], 3)
    assert sorted(plan(candidates("a1 a2 b1 c1"), ReplicaCounts(3), now, {}).nodes) == now.nodes


def test_a_classic_queue_lives_where_it_was_declared_whatever_the_role():
    nodes = candidates("a1 b1", b1=STANDBY)
    assert (
        place(nodes, ReplicaCounts(1), "b1")
        == plan(nodes, ReplicaCounts(1), Placement(["b1"], 1), {})
        == (["b1"], 1)
    )


def test_leaders_are_evened_out_with_few_moves():
    moves = balance(dict.fromkeys(range(6), "a"), dict.fromkeys(range(6), "abc"))
    assert sorted(moves.values()) == ["b", "b", "c", "c"]
    assert balance({1: "a", 2: "a", 3: "b"}, dict.fromkeys((1, 2, 3), "ab")) == {}


GONE = {"is_responsive": False, "is_caught_up": False, "is_gone": True}
AWAY, BEHIND = {**GONE, "is_gone": False}, {"is_caught_up": False}


@pytest.mark.parametrize(
    ("voters", "standbys", "overrides", "outcome"),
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
def test_where_three_votes_end_up(voters, standbys, overrides, outcome):
    config = Configuration(dict.fromkeys(voters.split(), 1), tuple(standbys.split()))
    wanted = GroupRecord(2, "queue", list(config.members), 3, {}, ReplicaCounts(3))
    members = {n: MemberStatus(1, n[0])._replace(**overrides.get(n, {})) for n in config.members}
    for _ in range(4):
        step = next_configuration(MembershipView(config, wanted, members, "a1"))
        assert step is None or step.overlaps(config)
        config = step or config
    assert step is None
    assert sorted(config.voters) == outcome.split()
    assert sorted(config.members) == sorted(wanted.nodes)


def test_a_leader_with_an_old_registry_cannot_bring_back_a_released_replica():
    def situation(config, nodes, leaving, revision):
        wanted = GroupRecord(
            2, "queue", nodes, 1, {}, ReplicaCounts(1), leaving=leaving, revision=revision
        )
        return MembershipView(config, wanted, {"a1": MemberStatus(1, "a")}, "a1")

    config = Configuration({"a1": 1})
    assert removed_nodes(situation(config, ["a1"], ["b1"], 2)) == []
    config = next_configuration(situation(config, ["a1"], ["b1"], 2))
    assert removed_nodes(situation(config, ["a1"], ["b1"], 2)) == ["b1"]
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
    state, seen = PartitionState(), ""
    for sign in contact:
        state = partitions.step(state, sign == "+", 0.5)
        seen += "#" if state.is_cut_off else "-"
        assert partitions.is_paused(PAUSE_MINORITY, state) == state.is_cut_off
        assert not partitions.is_paused(AUTOHEAL, state)
    assert seen == cut_off


def test_only_autoheal_confirms_by_name_and_not_after_a_moment_without_a_leader():
    state, seen = PartitionState(), ""
    for sign in ".+...++":  # A quarter of a second to a character.
        state = partitions.step(state, sign == "+", 0.25)
        seen += "#" if partitions.may_confirm_by_name(AUTOHEAL, state) else "-"
        assert not partitions.may_confirm_by_name(PAUSE_MINORITY, state)
    assert seen == "---##--"


def test_the_machine_version_rises_with_the_last_upgrade_and_never_falls():
    def node(name, version):
        return NodeRecord(name, ord(name), name, 1, "", version=version)

    registry = Registry()
    node_changes.found(registry, [node("a", 1), node("b", 1)])
    node_changes.register(registry, node("a", 2), "")
    assert registry.state.version == 1
    node_changes.register(registry, node("b", 2), "")
    assert registry.state.version == 2
    with pytest.raises(RefusedError, match="uses machine version 2, and the release on c knows"):
        node_changes.register(registry, node("c", 1), "")
    assert list(registry.nodes) == ["a", "b"]
