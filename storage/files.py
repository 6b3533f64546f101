"""Whole-file operations on a `Disk`, and the meaning of each kind of `OSError`."""

import errno
from collections.abc import Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from pathlib import Path

from storage.disk import Buffer, Disk, File
from storage.errors import DamageError, ShortageError, StorageError, SyncError

TEMPORARY = ".tmp"
MANIFEST = "manifest"
WAL = ".wal"
SEGMENT = ".segment"
SNAPSHOT = ".snapshot"

PARTS_PER_WRITE = 1024  # The most that one system call takes.
_SYNC_BYTES = 512 << 10
_SHORTAGES = (errno.ENOSPC, errno.EDQUOT, errno.EMFILE, errno.ENFILE)
_DAMAGE = (errno.ENOENT, errno.EIO, errno.EBADMSG)


def numbered(directory: Path, number: int, suffix: str) -> Path:
    return directory / f"{number:012}{suffix}"


def number_of(name: str, *suffixes: str) -> int | None:
    """The number in a file's name, if it is a numbered file with one of these suffixes."""
    stem, dot, extension = name.partition(".")
    return int(stem) if stem.isdecimal() and dot + extension in suffixes else None


def is_shortage(error: OSError) -> bool:
    """Whether the disk or the file table is full, so that the same call may succeed later."""
    return error.errno in _SHORTAGES


def read_error(path: Path, offset: int, error: OSError) -> StorageError:
    """Classify a failed read. A lost file or sector is damage, but a wrong permission is not."""
    if error.errno in _DAMAGE:
        return DamageError(path, offset, f"it cannot be read ({error.strerror})")
    kind = ShortageError if is_shortage(error) else StorageError
    return kind(f"{path} cannot be read: {error.strerror}")


@contextmanager
def as_storage_error(action: str) -> Iterator[None]:
    """Turn an `OSError` into a `StorageError` that says what was being done."""
    try:
        yield
    except OSError as error:
        where = f" ({error.filename})" if error.filename else ""
        kind = ShortageError if is_shortage(error) else StorageError
        raise kind(f"Cannot {action}: {error.strerror}{where}") from error


def read_at(disk: Disk, path: Path, offset: int, size: int | None = None) -> bytes:
    """Read `size` bytes, or to the end of the file."""
    try:
        with closing(disk.open(path)) as file:
            return file.read(offset, file.size() - offset if size is None else size)
    except OSError as error:
        raise read_error(path, offset, error) from error


def write_all(file: File, offset: int, parts: Sequence[Buffer]) -> None:
    """Continue after short writes, until all is written or the disk raises an error."""
    for start in range(0, len(parts), PARTS_PER_WRITE):
        some = parts[start : start + PARTS_PER_WRITE]
        while size := sum(map(len, some)):
            written = file.write(offset, some)
            offset += written
            some = skip_bytes(some, written) if written < size else []


def skip_bytes(parts: Sequence[Buffer], count: int) -> list[Buffer]:
    """What follows the first `count` bytes of `parts`. Nothing is copied."""
    for position, part in enumerate(parts):
        if count < len(part):
            return [memoryview(part)[count:], *parts[position + 1 :]]
        count -= len(part)
    return []


def sync_file(file: File, path: Path) -> None:
    try:
        file.sync()
    except OSError as error:
        raise SyncError(path, error) from error


def sync_directory(disk: Disk, path: Path) -> None:
    try:
        disk.sync_directory(path)
    except OSError as error:
        if error.errno in (errno.EMFILE, errno.ENFILE):  # It was never opened, so nothing failed.
            raise
        raise SyncError(path, error) from error


def write_file(disk: Disk, path: Path, parts: Iterable[Buffer]) -> None:
    """Create and sync a file, but not its directory. If it cannot be completed, it is removed."""
    try:
        with closing(disk.create(path)) as file:
            offset = 0
            for piece in _in_pieces(parts):
                write_all(file, offset, piece)
                sync_file(file, path)
                offset += sum(map(len, piece))
    except (OSError, ShortageError, DamageError):
        disk.remove(path)
        raise


def _in_pieces(parts: Iterable[Buffer]) -> Iterator[list[Buffer]]:
    """Split `parts` into one or more pieces that are synced separately.

    A sync of the WAL waits for earlier writes to the disk, so those must stay small.
    """
    piece: list[Buffer] = []
    room = _SYNC_BYTES
    for part in parts:
        while len(part) > room:
            view = memoryview(part)
            yield [*piece, view[:room]]
            part, piece, room = view[room:], [], _SYNC_BYTES
        piece.append(part)
        room -= len(part)
    yield piece


def rename_into_place(disk: Disk, path: Path, *parts: bytes) -> None:
    """Give `path` this content atomically. It is durable once its directory is synced."""
    temporary = path.with_name(path.name + TEMPORARY)
    write_file(disk, temporary, parts)
    disk.rename(temporary, path)


def replace_file(disk: Disk, path: Path, data: bytes) -> None:
    rename_into_place(disk, path, data)
    sync_directory(disk, path.parent)


def make_directories(disk: Disk, path: Path) -> None:
    if not disk.exists(path):
        make_directories(disk, path.parent)
        try:
            disk.make_directory(path)
        except FileExistsError:  # A node starting beside this one made the shared parent first.
            if not disk.exists(path):
                raise
        sync_directory(disk, path.parent)


def next_numbered_directory(disk: Disk, parent: Path) -> Path:
    """The first unused `parent/N`, which is not created."""
    make_directories(disk, parent)
    used = [int(name) for name in disk.names(parent) if name.isdecimal()]
    return parent / str(max(used, default=0) + 1)
