"""The blocking work of a checkpoint: moving what one replica still needs out of the WAL."""

from bisect import bisect_left
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import chain

from msgspec.structs import replace

from storage import files
from storage.compaction import SegmentRewrite, SegmentUsage, measure, plan_rewrites
from storage.context import StoreContext
from storage.disk import Buffer
from storage.entry import Snapshot
from storage.errors import DamageError, ShortageError
from storage.log import ReplicaLog
from storage.reading import Span, read_spans
from storage.records import Segment, SnapshotFile
from storage.segments import Sizes, fill_segments, segment_of
from storage.state import snapshot_size
from storage.wal_format import position_of, split_position

_ENTRIES_PER_MEASURING_JOB = 32_768
_SEGMENT_COST_IN_ENTRIES = 64

Job = Callable[[], None]  # Blocks, and does a bounded amount of work.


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
        self._measured: dict[int, SegmentUsage] = {}
        self._needed = log.needed()
        self._wal_first = log.state.wal_first
        self._positions = log.state.positions[:]
        self._sizes = log.state.sizes[:]
        # How much of the WAL has to be copied.
        self.drain_bytes = log.state.wal_bytes(self._needed) + snapshot_size(self._large_snapshot())

    def measure(self, segment: Segment) -> None:
        """Measure the next segment. After the last, find those that are worth rewriting."""
        try:
            self._measured[segment.number] = measure(
                self._context.files,
                self._group,
                segment,
                self._needed,
                self.usages.get(segment.number),
            )
        except DamageError as error:
            self.damage = error
        except ShortageError:
            return  # Compaction can wait for a file descriptor.
        segments = self.captured.segments
        if len(self._measured) == len(segments):
            self.usages = self._measured
            self.rewrites = plan_rewrites(segments, [*self.usages.values()], self._context.limits)

    def writing_jobs(self, linkable: dict[int, int]) -> Iterator[Job]:
        """Yield one job for each file to write and sync. Once all have run, `stored` is ready.

        `linkable` gives the size of each WAL file that may become a segment, by ascending number.
        """
        for rewrite in self.rewrites:
            yield partial(self._rewrite, rewrite)
        first = self._wal_first
        for wal_number, wal_bytes in linkable.items():
            if sizes := self._frames_that_fill(wal_number, wal_bytes):
                yield from self._copying_jobs(first, min(sizes) - 1)
                yield partial(self._link_segment, sizes, wal_number, wal_bytes)
                first = max(sizes) + 1
        yield from self._copying_jobs(first, self.captured.last_index)
        if snapshot := self._large_snapshot():
            yield partial(self._write_snapshot, snapshot)
        gone = {segment.number for segment in self.rewritten}
        segments = [segment for segment in self.captured.segments if segment.number not in gone]
        segments += [file for file in self.written if isinstance(file, Segment)]
        self.stored = replace(self.stored, segments=sorted(segments, key=lambda each: each.first))

    def _copying_jobs(self, first: int, last: int) -> Iterator[Job]:
        for sizes in self._segments_for(first, last):
            yield partial(self._write_segment, sizes, self._drain(sizes))

    def _segments_for(self, first: int, last: int) -> Iterator[Sizes]:
        """Divide the needed entries of this part of the WAL among segments."""
        indexes = self._needed.between(first, last)
        frames = ((index, self._sizes[index - self._wal_first]) for index in indexes)
        return fill_segments(frames, self._context.limits)

    def _frames_that_fill(self, wal_number: int, wal_bytes: int) -> Sizes | None:
        """One segment's worth of needed frames, if they make up nearly all of that WAL file."""
        least_bytes = wal_bytes * (1 - self._context.limits.link_waste_fraction)
        if self.drain_bytes < least_bytes:
            return None
        first, stop = (
            self._wal_first + bisect_left(self._positions, position_of(number, 0))
            for number in (wal_number, wal_number + 1)
        )
        sizes = next(self._segments_for(first, stop - 1), {})
        return sizes if sum(sizes.values()) >= least_bytes else None

    def _large_snapshot(self) -> Snapshot | None:
        snapshot = self.captured.snapshot
        is_large = snapshot_size(snapshot) > self._context.limits.inline_snapshot_bytes
        return snapshot if is_large and isinstance(snapshot, Snapshot) else None

    def _rewrite(self, rewrite: SegmentRewrite) -> None:
        """Merge the needed entries into a new segment. Damaged segments are kept for inspection."""
        segment_files = self._context.files
        sizes: Sizes = {}
        frames = []
        try:
            for segment in rewrite.segments:
                wanted = self._needed.between(segment.first, segment.last)
                spans = segment_files.read_index(self._group, segment).spans(wanted)
                sizes |= {index: size for index, (_, size) in spans.items()}
                frames.append(segment_files.read_frames(self._group, segment, spans))
            if sizes:
                self._write_segment(sizes, chain.from_iterable(frames))
                self.rewritten += rewrite.segments
        except DamageError as error:
            self.damage = error

    def _write_segment(self, sizes: Sizes, frames: Iterable[Buffer]) -> None:
        number = next(self._context.file_numbers)
        self.written.append(self._context.files.write_segment(number, self._group, sizes, frames))

    def _link_segment(self, sizes: Sizes, wal_number: int, wal_bytes: int) -> None:
        segment_files = self._context.files
        segment = segment_of(next(self._context.file_numbers), sizes, wal_bytes)
        if not segment_files.link_wal_file(wal_number, segment):
            self._write_segment(sizes, self._drain(sizes))
            return
        self.written.append(segment)
        starts = [split_position(self._positions[index - self._wal_first])[1] for index in sizes]
        segment_files.append_index(self._group, segment, sizes, starts)

    def _write_snapshot(self, snapshot: Snapshot) -> None:
        file = self._context.files.write_snapshot(next(self._context.file_numbers), snapshot)
        self.written.append(file)
        self.stored = replace(self.stored, snapshot=file)

    def _drain(self, sizes: Sizes) -> Iterator[Buffer]:
        """Read frames from the WAL. They keep their checksums, so later reads find any damage."""
        spans: Iterator[Span] = (
            (self._positions[index - self._wal_first], size) for index, size in sizes.items()
        )
        return read_spans(self._read_wal, spans)

    def _read_wal(self, position: int, size: int) -> bytes:
        number, offset = split_position(position)
        path = files.numbered(self._context.files.directory, number, files.WAL)
        try:
            return files.read_at(self._context.files.disk, path, offset, size)
        except DamageError as error:
            self.damage = error
            return b""  # Frames that are lost fail their checksums.


def planning_jobs(parts: Iterable[ReplicaCheckpoint]) -> Iterator[Job]:
    """The jobs that fill in each part's `rewrites`."""
    some: list[tuple[ReplicaCheckpoint, Segment]] = []
    cost = 0
    for part in parts:
        for segment in part.captured.segments:
            some.append((part, segment))
            cost += _SEGMENT_COST_IN_ENTRIES + segment.entry_count
            if cost >= _ENTRIES_PER_MEASURING_JOB:
                yield partial(_measure_all, some)
                some, cost = [], 0
    if some:
        yield partial(_measure_all, some)


def _measure_all(segments: list[tuple[ReplicaCheckpoint, Segment]]) -> None:
    for part, segment in segments:
        part.measure(segment)
