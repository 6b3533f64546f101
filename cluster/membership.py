"""Chooses the next membership change, such as promoting a non-voter or demoting a voter.

Each step moves a group towards the members that the registry wants. A vote moves in two steps: the
new voter is promoted, and then the least valuable one is demoted. The second follows from the
configuration alone, so a new leader finishes the swap.
"""

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from cluster.registry import GroupRecord
from raft.config import Configuration


class MemberStatus(NamedTuple):
    """A replica as its leader sees it now."""

    incarnation: int
    zone: str
    is_responsive: bool = True
    is_caught_up: bool = True
    is_gone: bool = False  # Unresponsive for so long that another should take its vote.
    is_steady: bool = True  # Reachable for so long that it is not just a flapping link.
    may_vote: bool = True  # By its node's role.


class MembershipView(NamedTuple):
    """Holds what a leader knows when it chooses a change: actual and wanted members."""

    config: Configuration
    wanted: GroupRecord
    members: Mapping[str, MemberStatus]
    leader: str
    # Whether to demote replicas that were promoted only for an outage.
    reclaims_votes: bool = False

    @property
    def voters(self) -> list[str]:
        """The voters that the registry wants to keep as members."""
        return [node for node in self.config.voters if node in self.wanted.nodes]

    @property
    def staying_non_voters(self) -> list[str]:
        return [node for node in self.config.non_voters if node in self.wanted.nodes]

    def is_meant_to_vote(self, node: str) -> bool:
        return self.wanted.pinned.get(node, self.members[node].may_vote)

    def zones(self, nodes: Sequence[str]) -> Counter[str]:
        return Counter(self.members[node].zone for node in nodes)

    def promoted(self, node: str) -> Configuration:
        return self.config.with_voter(node, self.members[node].incarnation)


def has_only_wanted_voters(config: Configuration, wanted: GroupRecord) -> bool:
    """Whether all members are wanted and vote, so that only a loss of data calls for a change."""
    return (
        config.revision == wanted.revision
        and not (config.non_voters or wanted.leaving)
        and len(config.voters) == wanted.voters
        and config.voters.keys() == set(wanted.nodes)
    )


def next_configuration(view: MembershipView) -> Configuration | None:
    """Return the next configuration, or None if no change is both needed and safe.

    If the result takes away the leader's own vote, the leader should transfer leadership first.
    """
    revision = view.wanted.revision
    if revision < view.config.revision:  # It could bring back replicas that are being deleted.
        return None
    for step in (
        _demote_wiped_voter,
        _add_non_voter,
        _promote,
        _remove_member,
        _demote,
        _replace_failed_voter,
        _spread_over_zones,
    ):
        changed = step(view)
        if changed and _has_working_quorum(changed, view.members):
            return replace(changed, revision=revision)
    return replace(view.config, revision=revision) if revision > view.config.revision else None


def removed_nodes(view: MembershipView) -> list[str]:
    """The nodes that may delete their replica, given that `now.config` is committed."""
    is_current = view.config.revision == view.wanted.revision
    return [node for node in view.wanted.leaving if is_current and node not in view.members]


def _has_working_quorum(config: Configuration, members: Mapping[str, MemberStatus]) -> bool:
    working = [
        node
        for node in config.voters
        if members[node].is_responsive and config.counts(node, members[node].incarnation)
    ]
    return len(working) >= config.quorum


def _demote_wiped_voter(view: MembershipView) -> Configuration | None:
    """Make a voter that has lost its data a non-voter."""
    config = view.config
    replaced = (n for n in config.voters if not config.counts(n, view.members[n].incarnation))
    return next(map(config.with_non_voter, replaced), None)


def _add_non_voter(view: MembershipView) -> Configuration | None:
    newcomers = (node for node in view.wanted.nodes if node not in view.members)
    return next(map(view.config.with_non_voter, newcomers), None)


def _promote(view: MembershipView) -> Configuration | None:
    """Promote a non-voter if voters are lacking.

    Wait for one that is meant to vote, if any lives.
    """
    if len(view.voters) >= view.wanted.voters:
        return None
    members, zones = view.members, view.zones(view.voters)
    meant = [
        n for n in view.staying_non_voters if view.is_meant_to_vote(n) and not members[n].is_gone
    ]
    named = [node for node in meant if node in view.wanted.pinned]
    ready = [
        node for node in named or meant or view.staying_non_voters if members[node].is_caught_up
    ]
    return view.promoted(min(ready, key=lambda n: zones[members[n].zone])) if ready else None


def _remove_member(view: MembershipView) -> Configuration | None:
    """Remove an unwanted member. A voter is removed only once its replacement votes."""
    has_enough_voters = len(view.voters) >= view.wanted.voters
    leaving = [
        node
        for node in view.config.members
        if node not in view.wanted.nodes and (has_enough_voters or node not in view.config.voters)
    ]
    leaving.sort(key=lambda node: (view.members[node].is_responsive, node == view.leader))
    return next(map(view.config.without, leaving), None)


def _demote(view: MembershipView) -> Configuration | None:
    if len(view.voters) <= view.wanted.voters:
        return None
    return view.config.with_non_voter(_least_valuable(view, view.voters))


def _least_valuable(view: MembershipView, voters: Sequence[str]) -> str:
    zones = view.zones(voters)

    def value(node: str) -> tuple[int, ...]:
        member, pin = view.members[node], view.wanted.pinned.get(node)
        return (
            not member.is_gone,
            pin is not False,
            member.is_responsive,
            pin is True,
            -zones[member.zone],
            member.may_vote,
            node == view.leader,
        )

    return min(voters, key=value)


def _replace_failed_voter(view: MembershipView) -> Configuration | None:
    """Promote a non-voter to replace a failed voter, from its zone or the one with fewest votes."""
    members = view.members
    gone = [node for node in view.voters if members[node].is_gone]
    ready = [node for node in view.staying_non_voters if members[node].is_caught_up]
    if not gone or not ready or len(view.voters) > view.wanted.voters:
        return None
    vacated, zones = view.zones(gone), view.zones([n for n in view.voters if n not in gone])

    def cost(node: str) -> tuple[bool, int, bool]:
        zone = members[node].zone
        return zone not in vacated, zones[zone], not view.is_meant_to_vote(node)

    return view.promoted(min(ready, key=cost))


def _spread_over_zones(view: MembershipView) -> Configuration | None:
    """When all voters respond, begin a swap that spreads the votes over more zones."""
    members, voters = view.members, view.voters
    if len(voters) != view.wanted.voters or not all(members[n].is_responsive for n in voters):
        return None
    for node in view.staying_non_voters:
        member = members[node]
        if member.is_caught_up and member.is_steady and view.is_meant_to_vote(node):
            demoted, zones = _least_valuable(view, [*voters, node]), view.zones([*voters, node])
            gain = zones[members[demoted].zone] - zones[member.zone]
            if gain > 0 or (
                gain == 0 and view.reclaims_votes and not view.is_meant_to_vote(demoted)
            ):
                return view.promoted(node)
    return None
