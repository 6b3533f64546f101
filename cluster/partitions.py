"""What a node does when it is cut off. Pure functions of what it sees.

They govern client connections only. Raft keeps the data safe in every mode.
"""

from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

from msgspec import Struct

PAUSE_MINORITY, AUTOHEAL, AUTO = "pause-minority", "autoheal", "auto"
MODES = (PAUSE_MINORITY, AUTOHEAL, AUTO)

CUT_OFF_S = 2.5  # Well above the length of an election.
RECOVERY_RATE = 2  # A second of contact makes up for this many without.


class ModeChoice(Struct, frozen=True):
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
    """Time without a metadata leader builds up strain, and time with one relieves it.

    So a brief stall changes nothing, and a flapping link does not flap the clients.
    """

    strain_s: float = 0
    is_cut_off: bool = False


CUT_OFF = PartitionState(CUT_OFF_S, is_cut_off=True)


def step(state: PartitionState, has_leader: bool, elapsed_s: float) -> PartitionState:
    """`has_leader`: there is a link to a metadata leader, which resigns without its quorum."""
    change_s = -RECOVERY_RATE * elapsed_s if has_leader else elapsed_s
    strain_s = min(max(state.strain_s + change_s, 0), CUT_OFF_S)
    return PartitionState(strain_s, strain_s > 0 if state.is_cut_off else strain_s >= CUT_OFF_S)


def is_paused(mode: str, state: PartitionState) -> bool:
    return state.is_cut_off and mode == PAUSE_MINORITY


def decision(mode: str, state: PartitionState) -> str:
    if not state.is_cut_off:
        return "on the majority side: serving clients"
    if is_paused(mode, state):
        return "cut off from the majority: clients are turned away"
    return "cut off from the majority: serving only what is safe"
