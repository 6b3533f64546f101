"""Decides when a new group holds its first election, which its first voter starts.

When many groups are created in a row, their elections wait for the next tick, so that they share
packets and syncs. A group that a client needs does not wait.
"""

from collections.abc import Callable, Mapping
from math import inf

import trio

from raft.leader_router import LeaderRouter
from raft.leadership import TICK_S
from raft.messages import LeaderWanted
from raft.replica import Replica

LEADER_WANTED_VERSION = 2  # The machine version from which every node understands that message.
BURST_S = 2 * TICK_S  # Groups that are created this close together count as a burst.


class FirstElections:
    """Starts the first elections of the groups in which this node is the first voter."""

    def __init__(
        self,
        replicas: Mapping[int, Replica],
        leader_router: LeaderRouter,
        touch: Callable[[Replica], None],
    ) -> None:
        self._replicas, self._leader_router, self._touch = replicas, leader_router, touch
        self._burst_ends_at = -inf
        leader_router.on_leader_missing = self._hurry

    def add(self, replica: Replica) -> None:
        """Start the election now, or leave it to the replica's first tick."""
        if len(replica.core.config.voters) > 1 and self._may_ask_for_leaders:
            now = trio.current_time()
            is_burst, self._burst_ends_at = now < self._burst_ends_at, now + BURST_S
            if is_burst and replica.id not in self._leader_router.clients:
                return
        self.start(replica)

    def start(self, replica: Replica) -> bool:
        """Start the first election, if it is this node's to start. Returns whether it is."""
        if is_due := replica.first_candidate == replica.core.node:
            replica.core.open_first_term()
            self._touch(replica)
        return is_due

    @property
    def _may_ask_for_leaders(self) -> bool:
        return self._leader_router.version >= LEADER_WANTED_VERSION

    def _hurry(self, group: int) -> None:
        replica = self._replicas.get(group)
        if replica is None or replica.is_deleted or self.start(replica):
            return
        if replica.first_candidate and self._may_ask_for_leaders:
            replica.links.post(replica.first_candidate, LeaderWanted(group))
