"""The blocking work of a checkpoint: moving what one replica still needs out of the WAL."""

from collections.abc import Iterable, Iterator

from msgspec.structs import replace

from storage import files
from storage.compaction import SegmentRewrite, SegmentUsage, measure, plan_rewrites
from storage.context import StoreContext
from storage.entry import Snapshot
from storage.errors import DamageError
from storage.limits import KIB, MIB
from storage.log import ReplicaLog
from storage.records import Segment, SnapshotFile
from storage.segments import Frame, Sizes, fill_segments, sizes_of
from storage.state import snapshot_size
from storage.wal_format import split_position

_READ_GAP_BYTES = 16 * KIB  # Reading across a gap this small is cheaper than another call.
_READ_BYTES = MIB


class ReplicaCheckpoint:
    """Writes one replica's part of a checkpoint: new segments, and a large snapshot.

    It copies the log's state on the Trio thread, so that the worker thread can use it safely.
    """

    def __init__(
        self, log: ReplicaLog, context: StoreContext, usages: dict[int, SegmentUsage]
    ) -> None:
        self.log = log
        self.captured = self.stored = log.capture()
        self.usages = usages  # By segment number, as last measured.
        self.rewrites: list[SegmentRewrite] = []
        self.rewritten: list[Segment] = []
        self.written: list[Segment | SnapshotFile] = []
        self.damage: DamageError | None = None
        self._context = context
        self._group = log.group
        self._needed = log.needed()
        self._wal_first = log.state.wal_first
        self._positions = log.state.positions[:]
        self._sizes = log.state.sizes[:]

    @property
    def drain_bytes(self) -> int:
        """How much of the WAL has to be copied."""
        frames = sum(sum(self._sizes[run.start : run.stop]) for run in self._wal_slots())
        return frames + snapshot_size(self._large_snapshot())

    def find_rewrites(self) -> None:
        """Find the segments that are worth rewriting."""
        segments = self.captured.segments
        try:
            usages = [
                measure(
                    self._context.files,
                    self._group,
                    each,
                    self._needed,
                    self.usages.get(each.number),
                )
                for each in segments
            ]
        except DamageError as error:
            self.damage = error
            return
        self.usages = {each.number: usage for each, usage in zip(segments, usages, strict=True)}
        self.rewrites = plan_rewrites(segments, usages, self._context.limits)

    def write(self) -> None:
        """Write and sync new files, and describe the result in `stored`."""
        segments = {segment.number: segment for segment in self.captured.segments}
        for rewrite in self.rewrites:
            if merged := self._rewrite(rewrite):
                for segment in rewrite.segments:
                    del segments[segment.number]
                segments[merged.number] = merged
                self.rewritten += rewrite.segments
        ordered = sorted(segments.values(), key=lambda segment: segment.first)
        slots = (slot for run in self._wal_slots() for slot in run)
        drained = {self._wal_first + slot: self._sizes[slot] for slot in slots}
        for sizes in fill_segments(drained, self._context.limits):
            ordered.append(self._write_segment(sizes, self._drain(sizes)))
        self.stored = replace(self.captured, segments=ordered)
        if snapshot := self._large_snapshot():
            file = self._context.files.write_snapshot(next(self._context.file_numbers), snapshot)
            self.written.append(file)
            self.stored = replace(self.stored, snapshot=file)

    def _large_snapshot(self) -> Snapshot | None:
        snapshot = self.captured.snapshot
        is_large = snapshot_size(snapshot) > self._context.limits.inline_snapshot_bytes
        return snapshot if is_large and isinstance(snapshot, Snapshot) else None

    def _rewrite(self, rewrite: SegmentRewrite) -> Segment | None:
        """Merge the needed entries into a new segment. Damaged segments are kept for inspection."""
        frames: list[Frame] = []
        try:
            for segment in rewrite.segments:
                found = self._context.files.read_frames(self._group, segment, self._needed)
                # Copying the frames frees the gaps between them.
                frames += [(index, bytes(frame)) for index, frame in found]
        except DamageError as error:
            self.damage = error
            return None
        return self._write_segment(sizes_of(frames), frames) if frames else None

    def _write_segment(self, sizes: Sizes, frames: Iterable[Frame]) -> Segment:
        number = next(self._context.file_numbers)
        segment = self._context.files.write_segment(number, self._group, sizes, frames)
        self.written.append(segment)
        return segment

    def _wal_slots(self) -> Iterator[range]:
        first = self._wal_first
        for run in self._needed.between(first, self.captured.last_index).runs():
            yield range(run.start - first, run.stop - first)

    def _drain(self, indexes: Iterable[int]) -> Iterator[Frame]:
        """Read frames from the WAL. They keep their checksums, so later reads find any damage."""
        positions, sizes = self._positions, self._sizes
        nearby: list[int] = []
        start = stop = 0
        for index in indexes:
            slot = index - self._wal_first
            position = positions[slot]
            if nearby and (position - stop > _READ_GAP_BYTES or stop - start >= _READ_BYTES):
                yield from self._read_wal(nearby, start, stop)
                nearby = []
            if not nearby:
                start = position
            nearby.append(slot)
            stop = position + sizes[slot]
        if nearby:
            yield from self._read_wal(nearby, start, stop)

    def _read_wal(self, slots: list[int], start: int, stop: int) -> Iterator[Frame]:
        number, offset = split_position(start)
        path = files.numbered(self._context.files.directory, number, files.WAL)
        try:
            data = files.read_at(self._context.files.disk, path, offset, stop - start)
        except DamageError as error:
            self.damage, data = error, b""
        data = data.ljust(stop - start, b"\0")  # Frames that are lost fail their checksums.
        # A view would keep the gaps between the frames alive too.
        is_dense = 4 * sum([self._sizes[slot] for slot in slots]) >= 3 * len(data)
        source = memoryview(data) if is_dense else data
        for slot in slots:
            first = self._positions[slot] - start
            yield self._wal_first + slot, source[first : first + self._sizes[slot]]
