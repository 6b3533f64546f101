"""How far a restore has come, as the state machines remember it."""

from msgspec import Struct

ANOTHER_SOURCE = "was purged or declared anew, or is being loaded from another source"


class RestoreMark(Struct, array_like=True, frozen=True):
    """Names the source that a machine is being restored from, and how many of its parts it has."""

    source: int
    position: int = 0
