"""What a log holds: entries, and the snapshot that replaces the oldest of them."""

from typing import Annotated

from msgspec import Meta, Struct

from storage.ranges import IndexRanges

Natural = Annotated[int, Meta(ge=0, lt=1 << 62)]  # Checked on decoding. Sums of these fit 64 bits.


class Entry(Struct, array_like=True, frozen=True, gc=False):
    """One position in a replica's log. Storage never looks inside `data`."""

    index: int
    term: int
    time_ms: int
    data: bytes
    marked: bool = False  # Listed in `marked_indexes`, so Raft finds its configurations.


class Snapshot(Struct, array_like=True, frozen=True, tag=1):
    """A machine's opaque state at `index`, and the entries up to there that it still needs."""

    index: Natural
    term: int
    state: bytes
    live: IndexRanges
