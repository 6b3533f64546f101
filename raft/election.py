"""A replica's attempts to become leader, and the timer that starts them."""

from dataclasses import dataclass, field
from random import Random

from raft.config import Configuration

STAGGER_TICKS = 2
SHORTEST_RETRY_TICKS = 4
LONGEST_RETRY_TICKS = 64
CANDIDATE_PATIENCE_TICKS = 12  # Votes wait for a sync on each side, so they get longer.


@dataclass
class Campaign:
    term: int
    pre: bool
    supporters: dict[str, int] = field(default_factory=dict)  # Node: incarnation.

    def is_won(self, config: Configuration) -> bool:
        counted = sum(config.counts(*supporter) for supporter in self.supporters.items())
        return counted >= config.quorum


class ElectionTimer:
    """Runs only while no leader is known. A lost leader is the host's news, not a timeout."""

    def __init__(self, random: Random) -> None:
        self._random = random
        self._ticks_left = 0
        self._retry_ticks = SHORTEST_RETRY_TICKS

    def stagger(self, rank: int) -> None:
        """Voters stand one after another, so that the first usually wins unopposed."""
        self._ticks_left = 1 + STAGGER_TICKS * rank
        self._retry_ticks = SHORTEST_RETRY_TICKS

    def back_off(self) -> None:
        self._wait(self._retry_ticks)
        self._retry_ticks = min(2 * self._retry_ticks, LONGEST_RETRY_TICKS)

    def await_outcome(self) -> None:
        self._wait(max(self._retry_ticks, CANDIDATE_PATIENCE_TICKS))

    def _wait(self, ticks: int) -> None:
        self._ticks_left = self._random.randint(ticks, 2 * ticks)

    def tick(self) -> bool:
        """Whether it is time to stand."""
        self._ticks_left -= 1
        return self._ticks_left <= 0
