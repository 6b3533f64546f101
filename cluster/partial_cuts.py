"""Finds the groups whose leader works but is out of this node's reach.

In a partial partition, leadership moves to a voter that reaches more nodes. If there is none,
clients on the nodes without a link to the leader must be told, or they would wait indefinitely.
"""

from collections import Counter
from collections.abc import Callable

from cluster.messenger import PeerMessenger, Procedure
from raft.periods import next_period

ASK_EVERY_S = 1.0
ROUNDS_BEFORE_OUTAGE = 5  # Long enough for a leadership transfer.

KNOWN_LEADERS = Procedure("known-leaders", list[int], dict[int, str])


class UnreachableLeaders:
    """Asks the peers who leads the groups for which this node knows no leader."""

    def __init__(self, messenger: PeerMessenger, unreachable: Callable[[], list[str]]) -> None:
        self._messenger, self._unreachable = messenger, unreachable
        self._leader_router = messenger.raft.leader_router
        self._leaders: dict[int, str] = {}
        self._rounds: Counter[int] = Counter()
        messenger.serve(KNOWN_LEADERS, self._answer)

    def leader_of(self, group: int) -> str | None:
        """The group's leader, if it has been out of reach for too long to wait for it."""
        if self._rounds[group] < ROUNDS_BEFORE_OUTAGE or group in self._leader_router.leaders:
            return None
        return self._leaders[group]

    async def run(self) -> None:
        while True:
            await next_period(ASK_EVERY_S)
            self._leaders = await self._ask() if self._unreachable() else {}
            self._rounds = Counter({group: self._rounds[group] + 1 for group in self._leaders})

    async def _ask(self) -> dict[int, str]:
        known = self._leader_router.leaders
        groups = [group for group in self._leader_router.clients if group not in known]
        if not groups:
            return {}
        nodes = self._messenger.reachable()
        answers = await self._messenger.call_all(KNOWN_LEADERS, groups, ASK_EVERY_S, nodes)
        unreachable = self._unreachable()
        return {
            group: leader
            for answer in answers.values()
            for group, leader in answer.items()
            if leader in unreachable
        }

    async def _answer(self, groups: list[int]) -> dict[int, str]:
        leaders = self._leader_router.leaders
        return {group: leaders[group].node for group in groups if group in leaders}
