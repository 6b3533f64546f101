"""The next single step from a group's present members towards those that the registry wants.

A vote changes hands in two steps: the new voter is promoted, and then the least valuable one is
demoted. The second follows from the configuration alone, so a new leader finishes the swap.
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
    config: Configuration
    wanted: GroupRecord
    members: Mapping[str, MemberStatus]
    leader: str
    reclaims_votes: bool = False  # From replicas that got theirs only in an outage.

    @property
    def voters(self) -> list[str]:
        """Those that are staying."""
        return [node for node in self.config.voters if node in self.wanted.nodes]

    @property
    def standbys(self) -> list[str]:
        return [node for node in self.config.non_voters if node in self.wanted.nodes]

    def is_meant_to_vote(self, node: str) -> bool:
        return self.wanted.pinned.get(node, self.members[node].may_vote)

    def zones(self, nodes: Sequence[str]) -> Counter[str]:
        return Counter(self.members[node].zone for node in nodes)

    def promoted(self, node: str) -> Configuration:
        return self.config.with_voter(node, self.members[node].incarnation)


def next_configuration(now: MembershipView) -> Configuration | None:
    """None when there is nothing to do, or nothing that can safely be done yet.

    A step that takes the leader's own vote means that it should hand over first.
    """
    revision = now.wanted.revision
    if revision < now.config.revision:  # It could bring back replicas that are being deleted.
        return None
    for step in (_unseat_replaced, _admit, _promote, _dismiss, _demote, _stand_in, _respread):
        changed = step(now)
        if changed and _has_working_quorum(changed, now.members):
            return replace(changed, revision=revision)
    return replace(now.config, revision=revision) if revision > now.config.revision else None


def released(now: MembershipView) -> list[str]:
    """The nodes that may delete their replica, given that `now.config` is committed."""
    is_current = now.config.revision == now.wanted.revision
    return [node for node in now.wanted.leaving if is_current and node not in now.members]


def _has_working_quorum(config: Configuration, members: Mapping[str, MemberStatus]) -> bool:
    working = [
        node
        for node in config.voters
        if members[node].is_responsive and config.counts(node, members[node].incarnation)
    ]
    return len(working) >= config.quorum


def _unseat_replaced(now: MembershipView) -> Configuration | None:
    """A voter that lost its data starts again without a vote."""
    config = now.config
    replaced = (n for n in config.voters if not config.counts(n, now.members[n].incarnation))
    return next(map(config.with_non_voter, replaced), None)


def _admit(now: MembershipView) -> Configuration | None:
    newcomers = (node for node in now.wanted.nodes if node not in now.members)
    return next(map(now.config.with_non_voter, newcomers), None)


def _promote(now: MembershipView) -> Configuration | None:
    """Fill a vacancy. It is kept for a replica that is meant to vote, unless those are gone."""
    if len(now.voters) >= now.wanted.voters:
        return None
    members, zones = now.members, now.zones(now.voters)
    meant = [n for n in now.standbys if now.is_meant_to_vote(n) and not members[n].is_gone]
    named = [node for node in meant if node in now.wanted.pinned]
    ready = [node for node in named or meant or now.standbys if members[node].is_caught_up]
    return now.promoted(min(ready, key=lambda n: zones[members[n].zone])) if ready else None


def _dismiss(now: MembershipView) -> Configuration | None:
    """A voter goes only once its replacement votes."""
    is_staffed = len(now.voters) >= now.wanted.voters
    leaving = [
        node
        for node in now.config.members
        if node not in now.wanted.nodes and (is_staffed or node not in now.config.voters)
    ]
    leaving.sort(key=lambda node: (now.members[node].is_responsive, node == now.leader))
    return next(map(now.config.without, leaving), None)


def _demote(now: MembershipView) -> Configuration | None:
    if len(now.voters) <= now.wanted.voters:
        return None
    return now.config.with_non_voter(_least_valuable(now, now.voters))


def _least_valuable(now: MembershipView, voters: Sequence[str]) -> str:
    zones = now.zones(voters)

    def value(node: str) -> tuple[int, ...]:
        member, pin = now.members[node], now.wanted.pinned.get(node)
        return (
            not member.is_gone,
            pin is not False,
            member.is_responsive,
            pin is True,
            -zones[member.zone],
            member.may_vote,
            node == now.leader,
        )

    return min(voters, key=value)


def _stand_in(now: MembershipView) -> Configuration | None:
    """A gone voter's place is taken from its own zone, or else from the emptiest."""
    members = now.members
    gone = [node for node in now.voters if members[node].is_gone]
    ready = [node for node in now.standbys if members[node].is_caught_up]
    if not gone or not ready or len(now.voters) > now.wanted.voters:
        return None
    vacated, zones = now.zones(gone), now.zones([n for n in now.voters if n not in gone])

    def cost(node: str) -> tuple[bool, int, bool]:
        zone = members[node].zone
        return zone not in vacated, zones[zone], not now.is_meant_to_vote(node)

    return now.promoted(min(ready, key=cost))


def _respread(now: MembershipView) -> Configuration | None:
    """Once all is well, begin a swap that leaves the votes in more zones."""
    members, voters = now.members, now.voters
    if len(voters) != now.wanted.voters or not all(members[n].is_responsive for n in voters):
        return None
    for node in now.standbys:
        member = members[node]
        if member.is_caught_up and member.is_steady and now.is_meant_to_vote(node):
            loser, zones = _least_valuable(now, [*voters, node]), now.zones([*voters, node])
            gain = zones[members[loser].zone] - zones[member.zone]
            if gain > 0 or (gain == 0 and now.reclaims_votes and not now.is_meant_to_vote(loser)):
                return now.promoted(node)
    return None
