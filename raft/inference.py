"""Lets a follower work out that an entry is committed, before its leader knows.

Of three voters, the leader and one follower are a majority. A follower whose own client waits for
an entry thus need not wait for its answer to reach the leader, and for the commit to come back.
"""

from raft.config import Configuration
from raft.log import Log
from raft.messages import LeaderSynced

INFERENCE_VERSION = 2  # The machine version from which every peer understands `LeaderSynced`.


def are_two_of_three_voters(config: Configuration, *replicas: tuple[str, int]) -> bool:
    """Each of the two replicas is given by its node and its incarnation."""
    return len(config.voters) == 3 and all(config.counts(*each) for each in replicas)


def synced_by_both(log: Log, report: LeaderSynced) -> int:
    return min(log.synced_index, report.synced_index)


def is_of_current_term(log: Log, index: int) -> bool:
    """If so, the leader has the same entry.

    Copies of an older term's entry prove nothing: a later leader could still replace it.
    """
    return log.term_at(index) == log.term


def has_committed_config(log: Log, commit_index: int) -> bool:
    marked = log.marked_indexes
    return not marked or marked[-1] <= commit_index
