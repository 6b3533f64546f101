"""Recovers a store at startup: reads the manifest, and replays the write-ahead log on top of it.

`StoreRecovery` only reads, so inspection shares it. `repair` is what a starting node does next.
"""

import struct
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import msgspec

from storage import files, formats, records, wal_format
from storage.disk import Disk
from storage.errors import DamageError, StorageError
from storage.formats import FRAME_BYTES, FRAME_FIELDS, FRAME_FIELDS_OFFSET
from storage.ranges import IndexRanges
from storage.reading import ForwardReader
from storage.records import (
    Manifest,
    ReplicaCreated,
    ReplicaDeleted,
    SnapshotFile,
    SnapshotInstalled,
)
from storage.segments import SegmentFiles
from storage.state import ReplicaState, files_of
from storage.wal import WalEnd
from storage.wal_format import (
    BATCH_HEADER_BYTES,
    END_MARK,
    FIRST_BATCH_OFFSET,
    RECORD_HEADER,
    BatchHeader,
    BatchKind,
)

_LONGEST_FILE_HEADER_BYTES = 4096  # That of a newer version must be recognised as such.
_UNUSED = (b"", END_MARK)  # What follows the header of a WAL file without batches.


def create_store(disk: Disk, directory: Path, first_file_number: int = 1) -> None:
    """Create an empty store atomically, so that a missing manifest always means damage."""
    staging = directory.with_name(directory.name + files.TEMPORARY)
    disk.remove(staging)
    disk.make_directory(staging)
    wal_path = files.numbered(staging, 1, files.WAL)
    files.write_file(disk, wal_path, [wal_format.encode_file_header(1, 1)])
    files.write_file(
        disk, staging / files.MANIFEST, [encode_manifest(Manifest(1, first_file_number, []))]
    )
    files.sync_directory(disk, staging)
    disk.rename(staging, directory)


def encode_manifest(manifest: Manifest) -> bytes:
    return formats.wrap(formats.MANIFEST_MAGIC, records.encode(manifest), manifest.format_version)


class StoreRecovery:
    """Rebuilds the state of every replica from the manifest and the WAL.

    It raises `DamageError` if either is damaged, because that may affect any group.
    """

    def __init__(self, disk: Disk, directory: Path) -> None:
        self._disk = disk
        self._directory = directory
        self._segment_files = SegmentFiles(disk, directory)
        self._names = dict.fromkeys(disk.names(directory))
        self.manifest_bytes = 0
        self.manifest = self._read_manifest()
        self.states = {
            record.group: ReplicaState.from_record(record) for record in self.manifest.replicas
        }
        self.next_file_number = self.manifest.next_file_number
        self.replayed: dict[int, None] = {}  # The groups that the WAL has changed.
        self.damage: dict[int, DamageError] = {}  # What is wrong with single replicas.
        self.end = WalEnd(self.manifest.first_wal, FIRST_BATCH_OFFSET, 0)
        self.torn_bytes = 0
        self.stopped_cleanly = False
        self._last_batch: tuple[int, int, BatchHeader] | None = None  # With its file and offset.

        self._replay_wal()
        for state in self.states.values():
            try:
                self._complete(state)
            except DamageError as error:
                self.damage[state.group] = error

    @property
    def newest_wal(self) -> Path:
        return self._wal_path(self.end.number)

    def repair(self) -> None:
        """Make all that was read durable, and only then remove what nothing refers to.

        After a crash or a failed sync, the page cache may show more than the disk holds.
        """
        if self._last_batch:
            self._write_again(*self._last_batch)
        with closing(self._disk.open(self.newest_wal, writable=True)) as file:
            file.truncate(self.end.offset)
            files.sync_file(file, self.newest_wal)
        files.sync_directory(self._disk, self._directory)
        if orphans := self.orphans():
            for name in orphans:
                self._disk.remove(self._directory / name)
            files.sync_directory(self._disk, self._directory)

    def orphans(self) -> list[str]:
        """Files of ours that an interrupted checkpoint, roll or transfer left behind."""
        wal_numbers = range(self.manifest.first_wal, self.end.number + 1)
        used = {self._wal_path(number).name for number in wal_numbers}
        for state in self.states.values():
            used.update(self._segment_files.path(file).name for file in files_of(state))
        return [
            name
            for name in self._names
            if name.endswith((files.WAL, files.SEGMENT, files.SNAPSHOT, files.TEMPORARY))
            and name not in used
        ]

    def _write_again(self, number: int, offset: int, header: BatchHeader) -> None:
        """Write a batch over itself and sync it. It must still be what was replayed."""
        path, start = self._wal_path(number), offset + BATCH_HEADER_BYTES
        reader = ForwardReader(self._disk, path)
        with closing(self._disk.open(path, writable=True)) as file:

            def copy(first: int, stop: int) -> Iterator[bytes]:
                for piece in reader.pieces(first, stop):
                    files.write_all(file, first, [piece])
                    files.sync_file(file, path)
                    first += len(piece)
                    yield piece

            found = wal_format.decode_batch_header(b"".join(copy(offset, start)), number, offset)
            body_checksum = wal_format.checksum_of(copy(start, start + header.body_bytes))
        if found != header or body_checksum != header.body_checksum:
            raise StorageError(f"{path} changed while it was being read. Start the node again.")

    def _wal_path(self, number: int) -> Path:
        return files.numbered(self._directory, number, files.WAL)

    def _read_manifest(self) -> Manifest:
        path = self._directory / files.MANIFEST
        data = memoryview(files.read_at(self._disk, path, 0))
        payload, self.manifest_bytes = formats.unwrap(formats.MANIFEST_MAGIC, data, path), len(data)
        try:
            manifest = records.decode_manifest(payload)
        except msgspec.DecodeError as error:
            raise DamageError(path, 0, f"it makes no sense ({error})") from error
        for record in manifest.replicas:
            if not record.is_coherent:
                raise DamageError(path, 0, f"the indexes of group {record.group} make no sense")
        return manifest

    def _replay_wal(self) -> None:
        end = self.end
        while True:
            reader = ForwardReader(self._disk, self.newest_wal)
            header = reader.read(0, _LONGEST_FILE_HEADER_BYTES)
            first_sequence = wal_format.decode_file_header(header, end.number, self.newest_wal)
            if end.number > self.manifest.first_wal and first_sequence != end.last_sequence + 1:
                raise DamageError(self.newest_wal, 0, "it does not continue the previous WAL file")
            end.last_sequence = first_sequence - 1
            if not self._replay_file(reader):
                self._check_tail(reader)
                return
            end.older_bytes += end.offset
            end.number, end.offset, end.record_count = end.number + 1, FIRST_BATCH_OFFSET, 0

    def _replay_file(self, reader: ForwardReader) -> bool:
        """Replay up to the first batch that is not intact. Returns whether the file is sealed."""
        end = self.end
        while header := self._next_intact_batch(reader):
            start = end.offset + BATCH_HEADER_BYTES
            stop = start + header.body_bytes
            try:
                self._replay_records(reader, start, stop)
            except (ValueError, KeyError, struct.error, msgspec.DecodeError) as error:
                problem = f"a batch does not fit what came before ({error!r})"
                raise DamageError(self.newest_wal, end.offset, problem) from error
            self._last_batch = end.number, end.offset, header
            self.stopped_cleanly = header.kind == BatchKind.STOP
            end.offset, end.last_sequence = stop, header.sequence
            end.needs_idle_batch = stop > start
            if header.kind == BatchKind.SEAL:
                return True
        return False

    def _next_intact_batch(self, reader: ForwardReader) -> BatchHeader | None:
        end = self.end
        data = reader.read(end.offset, BATCH_HEADER_BYTES)
        header = wal_format.decode_batch_header(data, end.number, end.offset)
        if header is None or header.sequence != end.last_sequence + 1:
            return None
        start = end.offset + BATCH_HEADER_BYTES
        body = reader.pieces(start, start + header.body_bytes)
        return header if wal_format.checksum_of(body) == header.body_checksum else None

    def _replay_records(self, reader: ForwardReader, offset: int, stop: int) -> None:
        file_position = wal_format.position_of(self.end.number, 0)
        while offset < stop:
            start = reader.read(offset, RECORD_HEADER.size + FRAME_BYTES)
            kind, group, size = RECORD_HEADER.unpack_from(start)
            offset += RECORD_HEADER.size
            if offset + size > stop:
                raise ValueError("a record overruns its batch")
            if kind == wal_format.ENTRY_RECORD:
                index, term, _, marked = FRAME_FIELDS.unpack_from(
                    start, RECORD_HEADER.size + FRAME_FIELDS_OFFSET
                )
                state = self.states[group]
                if index != state.last_index + 1:
                    raise ValueError(f"group {group} jumps from {state.last_index} to {index}")
                state.add_entry(index, term, marked, file_position + offset, size)
            else:
                self._replay_change(group, records.decode_record(reader.read(offset, size)))
            self.replayed[group] = None
            self.end.record_count += 1
            offset += size

    def _replay_change(self, group: int, record: records.Record) -> None:
        if isinstance(record, ReplicaCreated):
            self.states[group] = ReplicaState(group, record.incarnation, record.label)
        elif isinstance(record, ReplicaDeleted):
            del self.states[group]
        else:
            self.states[group].apply(record)
        if isinstance(record, SnapshotInstalled):
            for segment in record.segments:
                self.next_file_number = max(self.next_file_number, segment.number + 1)

    def _check_tail(self, reader: ForwardReader) -> None:
        """Raise if later batches exist, since a bad batch is then damage and not a torn write."""
        end = self.end
        if self._later_file_was_used() or wal_format.has_later_batch(
            reader.read, end.number, end.offset, end.last_sequence + 1
        ):
            problem = "a batch fails its checksum and later ones exist, so it is no torn write"
            raise DamageError(self.newest_wal, end.offset, problem)
        if reader.read(end.offset, len(END_MARK)) != END_MARK:
            passed_bytes = 0
            for piece in reader.pieces(end.offset, sys.maxsize):
                if used_bytes := len(piece.rstrip(b"\0")):
                    self.torn_bytes = passed_bytes + used_bytes
                passed_bytes += len(piece)
        self.stopped_cleanly &= not self.torn_bytes

    def _later_file_was_used(self) -> bool:
        """An interrupted roll leaves the next file empty. Anything else is a sign of use."""
        for name in self._names:
            number = files.number_of(name, files.WAL)
            if number is None or number <= self.end.number:
                continue
            if number > self.end.number + 1:
                return True
            path = self._directory / name
            if files.read_at(self._disk, path, FIRST_BATCH_OFFSET, len(END_MARK)) not in _UNUSED:
                return True
        return False

    def _complete(self, state: ReplicaState) -> None:
        """Learn which entries are needed, and check that files exist for all of them."""
        if isinstance(state.snapshot, SnapshotFile):
            state.live = IndexRanges.span(1, state.snapshot.index)  # Unreadable is not dead.
            state.live = self._segment_files.read_snapshot(state.snapshot).live
        needed = state.needed()
        state.drop_dead_segments(needed)
        held = needed.count_between(state.wal_first, state.last_index)
        for segment in state.segments:
            path = self._segment_files.path(segment)
            if path.name not in self._names:
                raise DamageError(path, 0, "the file is missing")
            held += min(needed.count_between(segment.first, segment.last), segment.entry_count)
        if (lacking := needed.count_between(1, state.last_index) - held) > 0:
            problem = f"no file holds {lacking} of the entries of group {state.group}"
            raise DamageError(self._directory / files.MANIFEST, 0, problem)
