"""A replica's attempts to become leader, and the timer that starts them."""

from dataclasses import dataclass, field
from random import Random

from raft.config import Configuration

STAGGER_TICKS = 2
SHORTEST_RETRY_TICKS = 4
LONGEST_RETRY_TICKS = 64
VOTE_TIMEOUT_TICKS = 12  # Longer than a pre-vote, as each side must sync its vote.


@dataclass
class Campaign:
    """Collects the votes of one election, or of one pre-vote if `pre` is set."""

    term: int
    pre: bool
    votes: dict[str, int] = field(default_factory=dict)  # By node, the incarnation that voted.

    def is_won(self, config: Configuration) -> bool:
        counted = sum(config.counts(*vote) for vote in self.votes.items())
        return counted >= config.quorum


class ElectionTimer:
    """Says when a replica that knows no leader should start an election.

    It does not detect a failed leader. The link to the leader does that.
    """

    def __init__(self, random: Random) -> None:
        self._random = random
        self._ticks_left = 0
        self._retry_ticks = SHORTEST_RETRY_TICKS

    def stagger(self, rank: int) -> None:
        """Let voters time out one after another, so that the first usually wins unopposed."""
        self._ticks_left = 1 + STAGGER_TICKS * rank
        self._retry_ticks = SHORTEST_RETRY_TICKS

    def back_off(self) -> None:
        self._wait(self._retry_ticks)
        self._retry_ticks = min(2 * self._retry_ticks, LONGEST_RETRY_TICKS)

    def wait_for_votes(self) -> None:
        self._wait(max(self._retry_ticks, VOTE_TIMEOUT_TICKS))

    def _wait(self, ticks: int) -> None:
        self._ticks_left = self._random.randint(ticks, 2 * ticks)

    def tick(self) -> bool:
        """Count one tick, and return whether it is time to start an election."""
        self._ticks_left -= 1
        return self._ticks_left <= 0
