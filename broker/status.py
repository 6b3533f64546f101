"""The present state of groups, as their leaders report it."""

from msgspec import Struct

from broker.queues.base import Services
from cluster.messenger import Procedure
from raft.group import Group

TIMEOUT_S = 0.5


class GroupStatus(Struct):
    group: int
    leader: str
    term: int
    voters: list[str]
    non_voters: list[str]
    online: list[str]
    figures: dict[str, int]


GROUP_STATUS = Procedure("group-status", list[int], list[GroupStatus])


class StatusBoard:
    def __init__(self, services: Services) -> None:
        self._cluster = services.cluster
        services.cluster.messenger.serve(GROUP_STATUS, self._report)

    async def gather(self, groups: list[int]) -> dict[int, GroupStatus]:
        """A group is missing if no node that answers in time leads it."""
        answers = await self._cluster.messenger.call_all(GROUP_STATUS, groups, TIMEOUT_S)
        statuses = [status for answer in answers.values() for status in answer]
        return {status.group: status for status in sorted(statuses, key=lambda s: s.term)}

    async def _report(self, groups: list[int]) -> list[GroupStatus]:
        replicas = (self._cluster.host.groups.get(group) for group in groups)
        return [self._status(group) for group in replicas if group and group.is_established]

    def _status(self, group: Group) -> GroupStatus:
        office, config = group.office, group.core.config
        assert office is not None
        online = [office.node, *(node for node in office.followers if office.is_responsive(node))]
        return GroupStatus(
            group.id,
            office.node,
            group.log.term,
            list(config.voters),
            list(config.non_voters),
            online,
            group.machine.figures(),
        )
