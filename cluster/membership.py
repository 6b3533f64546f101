"""The next single step from a group's present members towards those that the registry wants."""

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from cluster.registry import GroupRecord
from raft.config import Configuration


class Member(NamedTuple):
    """A replica as its leader sees it now."""

    incarnation: int
    zone: str
    is_responsive: bool
    is_caught_up: bool


def next_configuration(
    config: Configuration, wanted: GroupRecord, members: Mapping[str, Member], leader: str
) -> Configuration | None:
    """None when there is nothing to do, or nothing that can safely be done yet.

    A step that takes the leader's own vote means that it should hand over first.
    """
    for step in (_unseat_replaced, _admit, _promote, _dismiss, _demote):
        changed = step(config, wanted, members, leader)
        if changed and _has_working_quorum(changed, members):
            return changed
    return None


def _has_working_quorum(config: Configuration, members: Mapping[str, Member]) -> bool:
    working = [
        node
        for node in config.voters
        if members[node].is_responsive and config.counts(node, members[node].incarnation)
    ]
    return len(working) >= config.quorum


def _staying_voters(config: Configuration, wanted: GroupRecord) -> list[str]:
    return [node for node in config.voters if node in wanted.nodes]


def _unseat_replaced(
    config: Configuration, wanted: GroupRecord, members: Mapping[str, Member], leader: str
) -> Configuration | None:
    """A voter that lost its data starts again without a vote."""
    replaced = (n for n in config.voters if not config.counts(n, members[n].incarnation))
    return next(map(config.with_non_voter, replaced), None)


def _admit(
    config: Configuration, wanted: GroupRecord, members: Mapping[str, Member], leader: str
) -> Configuration | None:
    newcomers = (node for node in wanted.nodes if node not in members)
    return next(map(config.with_non_voter, newcomers), None)


def _promote(
    config: Configuration, wanted: GroupRecord, members: Mapping[str, Member], leader: str
) -> Configuration | None:
    voters = _staying_voters(config, wanted)
    ready = [n for n in config.non_voters if n in wanted.nodes and members[n].is_caught_up]
    if len(voters) >= wanted.voters or not ready:
        return None
    zones = Counter(members[node].zone for node in voters)
    node = min(ready, key=lambda node: zones[members[node].zone])
    return config.with_voter(node, members[node].incarnation)


def _dismiss(
    config: Configuration, wanted: GroupRecord, members: Mapping[str, Member], leader: str
) -> Configuration | None:
    """A voter goes only once its replacement votes."""
    is_staffed = len(_staying_voters(config, wanted)) >= wanted.voters
    leaving = [
        node
        for node in config.members
        if node not in wanted.nodes and (is_staffed or node not in config.voters)
    ]
    leaving.sort(key=lambda node: (members[node].is_responsive, node == leader))
    return next(map(config.without, leaving), None)


def _demote(
    config: Configuration, wanted: GroupRecord, members: Mapping[str, Member], leader: str
) -> Configuration | None:
    voters = _staying_voters(config, wanted)
    if len(voters) <= wanted.voters:
        return None
    zones = Counter(members[node].zone for node in voters)

    def value(node: str) -> tuple[bool, int, bool]:
        return members[node].is_responsive, -zones[members[node].zone], node == leader

    return config.with_non_voter(min(voters, key=value))
