"""Which nodes hold a group's replicas, and how many of them vote. Pure functions."""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

LOW_DISK_RATIO = 4  # Placement avoids a node with this many times less free disk than another.


class ReplicaCounts(Struct, frozen=True):
    """How many replicas a group should have, where the cluster is large enough."""

    voters: int
    non_voters: int = 0
    everywhere: bool = False  # One on each node. `voters` is then a ceiling.
    only: tuple[str, ...] = ()  # If any are named, no other node gets one.


class CandidateNode(NamedTuple):
    """Describes a node that could get a replica: its zone, load and free disk."""

    name: str
    zone: str
    is_reachable: bool = True
    replicas: int = 0
    leaders: int = 0
    free_bytes: int = 0  # 0 if unknown.
    may_vote: bool = True


class Placement(NamedTuple):
    """Lists the nodes that should hold a group, and how many of them vote."""

    nodes: list[str]  # Those that could vote come first.
    voters: int


def _is_low_on_disk(candidate: CandidateNode, candidates: Sequence[CandidateNode]) -> bool:
    return 0 < candidate.free_bytes * LOW_DISK_RATIO < max(c.free_bytes for c in candidates)


def place(
    candidates: Sequence[CandidateNode], goal: ReplicaCounts, first: str | None = None
) -> Placement:
    """A new group's layout. It is led by `first`, or else by the node that leads the fewest."""
    is_alone = goal.voters == 1

    def cost(c: CandidateNode) -> tuple[bool, bool, bool, bool, int]:
        is_local = c.name == first and (c.may_vote or is_alone)
        is_low_on_disk = _is_low_on_disk(c, candidates)
        return not is_local, not c.may_vote, not c.is_reachable, is_low_on_disk, c.leaders

    leader = min(candidates, key=cost).name
    return plan(candidates, goal, Placement([], 0), {leader: True})


def plan(
    candidates: Sequence[CandidateNode],
    goal: ReplicaCounts,
    current: Placement,
    pinned: Mapping[str, bool],
) -> Placement:
    """The layout nearest to `now` that meets the goal. `pinned` nodes stay, voting or not."""
    pool = [c._replace(may_vote=pinned.get(c.name, c.may_vote)) for c in candidates]
    if goal.only:
        pool = [c for c in pool if c.name in goal.only or c.name in pinned]
    if not pool:
        return current
    count = len(pool) if goal.everywhere else min(len(pool), goal.voters + goal.non_voters)
    chosen = [c for c in pool if c.name in pinned]
    left = [c for c in pool if c.name not in pinned]
    while len(chosen) < count:
        needs_voter = count > 1 and sum(c.may_vote for c in chosen) < goal.voters
        best = _choose_next_node(left, chosen, current.nodes, needs_voter)
        left.remove(best)
        chosen.append(best)
    chosen.sort(key=lambda c: not c.may_vote)
    # Keep voters that were promoted on non-voter nodes, if no other node can replace them.
    able = max(sum(c.may_vote for c in chosen), current.voters, 1)
    voters = min(goal.voters, len(chosen), able)
    if goal.everywhere and voters > 2 and voters % 2 == 0:
        voters -= 1  # An even split must leave one side with a majority.
    return Placement([c.name for c in chosen], voters)


def _choose_next_node(
    left: Sequence[CandidateNode],
    chosen: Sequence[CandidateNode],
    holders: list[str],
    needs_voter: bool,
) -> CandidateNode:
    """Choose the node for one more replica.

    Nodes that already hold one come first. Then it prefers running nodes, unused zones, free disk
    and light load, in that order.
    """
    zones = Counter(c.zone for c in chosen if c.may_vote or not needs_voter)

    def cost(c: CandidateNode) -> tuple[int, ...]:
        return (
            needs_voter and not c.may_vote,
            c.name not in holders,
            not c.is_reachable,
            zones[c.zone],
            holders.index(c.name) if c.name in holders else 0,
            _is_low_on_disk(c, [*left, *chosen]),
            c.may_vote,
            c.replicas,
        )

    return min(left, key=cost)


def balance(leaders: Mapping[int, str], able: Mapping[int, Sequence[str]]) -> dict[int, str]:
    """Choose new leaders for groups, until no single move would spread them more evenly."""
    after, load = dict(leaders), Counter(leaders.values())
    has_moved = True
    while has_moved:
        has_moved = False
        for group, leader in after.items():
            best = min(able[group], key=load.__getitem__, default=leader)
            if load[best] + 1 < load[leader]:
                load[best] += 1
                load[leader] -= 1
                after[group], has_moved = best, True
    return {group: node for group, node in after.items() if node != leaders[group]}
