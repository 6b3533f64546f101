"""The rules of the partition modes, pause-minority and autoheal, as pure functions.

They govern client connections only. Raft keeps the data safe in every mode.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec import Struct

PAUSE_MINORITY, AUTOHEAL, AUTO = "pause-minority", "autoheal", "auto"
MODES = (PAUSE_MINORITY, AUTOHEAL, AUTO)

CUT_OFF_S = 2.5  # Well above the length of an election.
# Longer than a node takes to reconnect after a stall, yet over before a cut ends its routing lease.
BY_NAME_S = 0.5
RECOVERY_RATE = 2  # Each second with a leader cancels this many seconds without one.


class ModeChoice(Struct, frozen=True):
    """A partition mode, with the reason why it was chosen."""

    mode: str
    reason: str


def choose(voter_zones: Sequence[str], all_zones: Collection[str]) -> ModeChoice:
    """What `auto` means, given the zone of each metadata voter and those of all nodes."""
    spare = (len(voter_zones) - 1) // 2
    if spare < 1:
        return ModeChoice(AUTOHEAL, "the loss of one node could pause the whole cluster")
    if len(set(all_zones)) == 1:
        return ModeChoice(PAUSE_MINORITY, "the majority survives the loss of any one node")
    zone, count = Counter(voter_zones).most_common(1)[0]
    if count > spare:
        return ModeChoice(AUTOHEAL, f"the loss of zone '{zone}' would pause the whole cluster")
    return ModeChoice(PAUSE_MINORITY, "the majority survives the loss of any one node or zone")


def resolve(setting: str, automatic: ModeChoice) -> ModeChoice:
    return automatic if setting == AUTO else ModeChoice(setting, "set by --partition-handling")


class PartitionState(NamedTuple):
    """Tracks whether a node is cut off, by a score of its time without a metadata leader.

    The score rises by one for each second without a leader, and falls by RECOVERY_RATE for each
    second with one. The node is cut off from when it reaches CUT_OFF_S until it is back at zero. So
    a brief stall changes nothing, and a flapping link does not keep disconnecting clients.
    """

    score_s: float = 0
    is_cut_off: bool = False


CUT_OFF = PartitionState(CUT_OFF_S, is_cut_off=True)


def step(state: PartitionState, has_leader: bool, elapsed_s: float) -> PartitionState:
    """Update the score. A leader resigns without a quorum, so `has_leader` implies a majority."""
    change_s = -RECOVERY_RATE * elapsed_s if has_leader else elapsed_s
    score_s = min(max(state.score_s + change_s, 0), CUT_OFF_S)
    return PartitionState(score_s, score_s > 0 if state.is_cut_off else score_s >= CUT_OFF_S)


def is_paused(mode: str, state: PartitionState) -> bool:
    return state.is_cut_off and mode == PAUSE_MINORITY


def may_confirm_by_name(mode: str, state: PartitionState) -> bool:
    """Whether a node without a routing lease confirms the publishes that name their queue.

    It begins before the node counts as cut off, because the lease ends sooner than that.
    """
    return mode == AUTOHEAL and (state.is_cut_off or state.score_s >= BY_NAME_S)


def decision(mode: str, state: PartitionState) -> str:
    if not state.is_cut_off:
        return "on the majority side: serving clients"
    if is_paused(mode, state):
        return "cut off from the majority: clients are turned away"
    return "cut off from the majority: serving only what is safe"
