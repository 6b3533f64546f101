"""Chooses which segments to rewrite: those that are mostly garbage, and small neighbours."""

from msgspec import Struct

from storage.limits import StorageLimits
from storage.ranges import NeededIndexes
from storage.records import Segment
from storage.segments import SegmentFiles

_SMALL_SHARE = 8  # A segment is small below this fraction of the usual size.
_WORTHWHILE_SHARE = 128  # Less garbage than this fraction is not worth a new file.


class SegmentUsage(Struct, frozen=True, gc=False):
    """How much of a segment is needed."""

    entry_count: int
    frame_bytes: int


class SegmentRewrite(Struct):
    """A plan to copy the needed entries of neighbouring segments into one new file."""

    segments: list[Segment]
    entry_count: int
    frame_bytes: int

    @property
    def freed_bytes(self) -> int:
        return sum(segment.frame_bytes for segment in self.segments) - self.frame_bytes


def measure(
    segment_files: SegmentFiles,
    group: int,
    segment: Segment,
    needed: NeededIndexes,
    earlier: SegmentUsage | None,
) -> SegmentUsage:
    """Read how many bytes are needed, since one dead entry may outweigh many live ones. Blocks."""
    wanted = needed.between(segment.first, segment.last)
    count = len(wanted)
    if count >= segment.entry_count:
        return SegmentUsage(segment.entry_count, segment.frame_bytes)
    if earlier and earlier.entry_count == count:
        return earlier
    index = segment_files.read_index(group, segment)
    spans = map(index.slots, wanted.runs())
    return SegmentUsage(
        count, sum(index.offsets[span.stop] - index.offsets[span.start] for span in spans)
    )


def plan_rewrites(
    segments: list[Segment], usages: list[SegmentUsage], limits: StorageLimits
) -> list[SegmentRewrite]:
    runs: list[SegmentRewrite] = []
    for segment, usage in zip(segments, usages, strict=True):
        run = SegmentRewrite([segment], usage.entry_count, usage.frame_bytes)
        while runs and _should_merge(runs[-1], run, limits):
            older = runs.pop()
            run = SegmentRewrite(
                older.segments + run.segments,
                older.entry_count + run.entry_count,
                older.frame_bytes + run.frame_bytes,
            )
        runs.append(run)
    return [run for run in runs if len(run.segments) > 1 or _is_sparse(run, limits)]


def _should_merge(older: SegmentRewrite, newer: SegmentRewrite, limits: StorageLimits) -> bool:
    # Only files of similar size merge, so that slow traffic is not copied again and again.
    return (
        max(older.frame_bytes, newer.frame_bytes) < limits.segment_bytes // _SMALL_SHARE
        and older.entry_count + newer.entry_count <= limits.segment_entries
        and older.frame_bytes <= 2 * newer.frame_bytes
    )


def _is_sparse(run: SegmentRewrite, limits: StorageLimits) -> bool:
    return run.freed_bytes >= max(run.frame_bytes, limits.segment_bytes // _WORTHWHILE_SHARE)
