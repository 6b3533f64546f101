"""Under a light load, lets one of two voting followers get its entries in batches.

A commit needs only one of them. Sending each small entry to both costs a third more processor time
and a third more syncs. The deferred follower gets what it lacks at each tick, so a commit waits at
most one tick longer if the other follower stalls.
"""

from collections.abc import Collection
from math import inf

import trio

from raft.config import Configuration
from raft.leadership import Leadership
from raft.log import Log
from raft.progress import ReplicationMode

CHOICE_LASTS_S = 0.1
EQUALLY_QUICK_S = 0.001  # A follower that answers this soon after the other is as good.
SMALL_ENTRY_BYTES = 8 << 10
MOST_IN_FLIGHT = 2  # With more entries under way, they share their syncs anyway.


class FollowerDeferral:
    """Times both followers on one entry, and then for a while relies on a quick one alone.

    Of two that are equally quick it relies on one with a client, which needs the entries anyway.
    """

    def __init__(self, leadership: Leadership, log: Log) -> None:
        self._leadership, self._log = leadership, log
        self._now = trio.lowlevel.current_clock().current_time
        self._config: Configuration | None = None
        self._timed_index = 0
        self._answered_at: dict[str, float] = {}  # For the entry at that index.
        self._chosen = self._deferred = ""
        self._expires_at = 0.0
        self._last_with_client = ""

    def deferred(self, config: Configuration, commit_index: int, waiting: Collection[str]) -> str:
        """The follower that need not get new entries now, or "". Clients wait on `waiting`."""
        followers, last_index = self._leadership.followers, self._log.last_index
        if config is not self._config:  # The choice was among other voters.
            self._config, self._chosen, self._expires_at = config, "", 0.0
        for node in waiting:
            if node in followers:
                self._last_with_client = node
        if self._now() >= self._expires_at:
            if last_index > commit_index and self._is_light(last_index):
                self._begin_timing(last_index)
        elif not self._chosen:
            self._choose(config)
        chosen = followers.get(self._chosen)
        if chosen is None or self._deferred in waiting or self._leadership.successor:
            return ""
        if chosen.synced_index < commit_index or chosen.mode is not ReplicationMode.STREAMING:
            return ""  # It has fallen behind the other.
        is_keeping_up = chosen.synced_index + MOST_IN_FLIGHT >= last_index
        is_usable = is_keeping_up and self._leadership.is_responsive(self._chosen)
        return self._deferred if is_usable and self._is_light(last_index) else ""

    def _is_light(self, last_index: int) -> bool:
        return 0 < (self._log.size_of(last_index) or 0) <= SMALL_ENTRY_BYTES

    def _begin_timing(self, index: int) -> None:
        self._timed_index, self._answered_at = index, {}
        self._chosen, self._expires_at = "", self._now() + CHOICE_LASTS_S

    def _choose(self, config: Configuration) -> None:
        followers, answered_at, now = self._leadership.followers, self._answered_at, self._now()
        voters = [node for node in config.voters if node in followers]
        for node in voters:
            if followers[node].synced_index >= self._timed_index:
                answered_at.setdefault(node, now)
        if len(voters) != 2 or not answered_at:
            return
        quickest, first_at = next(iter(answered_at.items()))
        if len(answered_at) == 2 or now - first_at > EQUALLY_QUICK_S:
            (other,) = (node for node in voters if node != quickest)
            is_as_quick = answered_at.get(other, inf) - first_at <= EQUALLY_QUICK_S
            self._chosen, self._deferred = quickest, other
            if is_as_quick and other == self._last_with_client:
                self._chosen, self._deferred = other, quickest
