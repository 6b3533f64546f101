"""Moves replicas between two stopped stores on one file system, without copying their entries."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from msgspec.structs import replace

from storage import files
from storage.disk import Disk
from storage.records import Manifest, ReplicaRecord
from storage.recovery import StoreRecovery, encode_manifest
from storage.segments import SegmentFiles
from storage.state import files_of

# A file's number is part of its content, so it keeps it when it moves. Each store draws its new
# numbers from a range of its own, which begins at its id times this.
FILE_NUMBERS_PER_STORE = 10**12


def move_replicas(disk: Disk, groups: Collection[int], source: Path, target: Path) -> None:
    """Move whole replicas, with their terms, votes and incarnations. Both WALs must be empty.

    A crash may leave a replica in both stores. Calling this again then completes the move.
    """
    old, new = _manifest_of(disk, source), _manifest_of(disk, target)
    moving, held = set(groups), {record.group for record in new.replicas}
    leaving = [record for record in old.replicas if record.group in moving]
    arriving = [record for record in leaving if record.group not in held]

    for name in _file_names(disk, arriving):
        disk.remove(target / name)  # An interrupted move may have left it.
        with suppress(FileNotFoundError):  # The target will find the same damage.
            disk.link(source / name, target / name)
    files.sync_directory(disk, target)
    _write_manifest(disk, target, new, [*new.replicas, *arriving])
    # The next opening of the source removes the files that its manifest no longer names.
    _write_manifest(disk, source, old, [each for each in old.replicas if each.group not in moving])


def _manifest_of(disk: Disk, store: Path) -> Manifest:
    recovery = StoreRecovery(disk, store)
    assert not recovery.replayed, f"the WAL of {store} is not empty"
    recovery.repair()  # What a crashed attempt wrote may not be durable yet.
    return recovery.manifest


def _file_names(disk: Disk, records: list[ReplicaRecord]) -> list[Path]:
    path_of = SegmentFiles(disk, Path()).path
    return [path_of(file) for record in records for file in files_of(record)]


def _write_manifest(disk: Disk, store: Path, old: Manifest, replicas: list[ReplicaRecord]) -> None:
    data = encode_manifest(replace(old, replicas=replicas))
    files.replace_file(disk, store / files.MANIFEST, data)
