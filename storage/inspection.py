"""Verify and describe a stopped node's data directory, changing nothing."""

from contextlib import closing
from pathlib import Path

from msgspec import Struct

from storage import files, formats
from storage.directory import (
    MARKER,
    RECORD,
    STORE,
    WORKERS,
    check_marker,
    lock_directory,
    worker_numbers,
    worker_path,
)
from storage.disk import Disk
from storage.errors import DamageError, StorageError
from storage.ranges import IndexRanges, NeededIndexes
from storage.records import Segment
from storage.recovery import StoreRecovery
from storage.segments import SegmentFiles
from storage.state import ReplicaState, snapshot_size
from storage.store import DAMAGED


class DamageReport(Struct, frozen=True):
    """Describes the first damage that was found in one file."""

    path: str
    offset: int
    message: str  # One line, which names the path and the offset too.
    group: int | None  # None if it may concern any group.


class ReplicaReport(Struct, frozen=True):
    """Describes one replica's Raft state and its use of the disk."""

    group: int
    incarnation: int
    label: bytes
    term: int
    voted_for: int
    snapshot_index: int
    snapshot_bytes: int
    base_index: int
    last_index: int
    needed_entries: int
    segment_count: int
    segment_bytes: int
    wal_bytes: int


class InspectionReport(Struct):
    """Lists what a data directory holds, and any damage in it."""

    format_version: int
    problems: list[DamageReport] = []
    records: dict[str, bytes] = {}
    replicas: list[ReplicaReport] = []  # Empty if the WAL or the manifest is damaged.
    stopped_cleanly: bool = False
    torn_bytes: int = 0  # The next start drops these from the end of the WAL.
    orphans: list[str] = []  # The next start removes these files.
    set_aside: list[str] = []  # Directories of damaged files, kept for the operator.
    workers: list[int] = []  # The numbers of the secondary workers that have a directory.

    @property
    def is_healthy(self) -> bool:
        return not self.problems

    def note(self, error: DamageError, group: int | None = None) -> None:
        problem = DamageReport(str(error.path), error.offset, str(error), group)
        if not any(known.path == problem.path for known in self.problems):
            self.problems.append(problem)


def inspect(disk: Disk, path: Path) -> InspectionReport:
    """Report on a directory and its damage. Raises if it is missing, foreign, locked or newer."""
    report = InspectionReport(formats.VERSION)
    with files.as_storage_error(f"inspect {path}"), closing(lock_directory(disk, path)):
        names = disk.names(path)
        if MARKER not in names:
            raise StorageError(f"{path} is not a Leveret data directory: it has no {MARKER}.")
        for name in names:
            try:
                _inspect_member(disk, path / name, report)
            except DamageError as error:
                report.note(error)
        report.workers = worker_numbers(disk, path)
        for number in report.workers:
            _inspect_worker(disk, worker_path(path, number), report)
    report.replicas.sort(key=lambda replica: replica.group)
    return report


def _inspect_worker(disk: Disk, path: Path, report: InspectionReport) -> None:
    """Add a secondary worker's findings to those of its node."""
    if not disk.exists(path / MARKER):  # It was being made or removed.
        return
    own = inspect(disk, path)
    report.format_version = max(report.format_version, own.format_version)
    report.problems += own.problems
    report.replicas += own.replicas
    report.stopped_cleanly &= own.stopped_cleanly
    report.torn_bytes += own.torn_bytes
    report.orphans += [f"{WORKERS}/{path.name}/{STORE}/{name}" for name in own.orphans]
    report.set_aside += own.set_aside


def _inspect_member(disk: Disk, path: Path, report: InspectionReport) -> None:
    if path.name == MARKER:
        check_marker(disk, path.parent)
    elif path.suffix == RECORD:
        data = files.read_at(disk, path, 0)
        report.records[path.stem] = formats.unwrap(formats.RECORD_MAGIC, data, path)
    elif path.name == DAMAGED:
        report.set_aside = [str(path / name) for name in disk.names(path)]
    elif path.name == STORE:
        _inspect_store(disk, path, report)


def _inspect_store(disk: Disk, directory: Path, report: InspectionReport) -> None:
    recovery = StoreRecovery(disk, directory)  # This verifies the manifest, the WAL and snapshots.
    report.stopped_cleanly, report.torn_bytes = recovery.stopped_cleanly, recovery.torn_bytes
    report.orphans = recovery.orphans()
    report.format_version = max(report.format_version, recovery.manifest.format_version)
    for group, state in sorted(recovery.states.items()):
        report.replicas.append(_describe(state))
        if group in recovery.damage:
            report.note(recovery.damage[group], group)
        needed = state.needed()
        for segment in state.segments:
            try:
                _verify_segment(SegmentFiles(disk, directory), group, segment, needed)
            except DamageError as error:
                report.note(error, group)


def _verify_segment(
    segment_files: SegmentFiles, group: int, segment: Segment, needed: NeededIndexes
) -> None:
    every_entry = IndexRanges.span(segment.first, segment.last)
    spans = segment_files.read_index(group, segment).spans(every_entry)
    for _ in segment_files.read_frames(group, segment, spans):
        pass
    held = sum(index in needed for index in spans)
    if lacking := needed.count_between(segment.first, segment.last) - held:
        problem = f"it lacks {lacking} of the entries that group {group} needs"
        raise DamageError(segment_files.path(segment), 0, problem)


def _describe(state: ReplicaState) -> ReplicaReport:
    return ReplicaReport(
        group=state.group,
        incarnation=state.incarnation,
        label=state.label,
        term=state.term,
        voted_for=state.voted_for,
        snapshot_index=state.snapshot_index,
        snapshot_bytes=snapshot_size(state.snapshot),
        base_index=state.base_index,
        last_index=state.last_index,
        needed_entries=state.needed().count_between(1, state.last_index),
        segment_count=len(state.segments),
        segment_bytes=sum(segment.frame_bytes for segment in state.segments),
        wal_bytes=sum(state.sizes),
    )
