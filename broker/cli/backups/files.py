"""A backup's directory. Every file but the manifest is named by its SHA-256, and never changes."""

import fcntl
import hashlib
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from broker.cli.backups.manifest import (
    FOLDER_PATTERN,
    MANIFEST,
    DamagedBackupError,
    Manifest,
    encode_manifest,
)
from broker.model.errors import FatalError

DEFINITIONS, ITEMS, PIECES, UNFINISHED = ".definitions", ".items", ".pieces", ".unfinished"

_OWN_FILE = re.compile(rf"[0-9a-f]{{64}}\.(definitions|items|pieces)|\w+\{UNFINISHED}")
_OWN_FOLDER = re.compile(FOLDER_PATTERN)


class NewFile:
    """Writes one private file, which gets its name only once it is whole and on disk."""

    def __init__(self, folder: Path, suffix: str) -> None:
        self.size_bytes = 0
        self._folder, self._suffix, self._hash = folder, suffix, hashlib.sha256()
        self._path = folder / (suffix.lstrip(".") + UNFINISHED)
        folder.mkdir(mode=0o700, exist_ok=True)
        self._path.unlink(missing_ok=True)
        descriptor = os.open(self._path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600)
        self._file = os.fdopen(descriptor, "wb")

    def write(self, *parts: bytes) -> None:
        for part in parts:
            self._file.write(part)
            self._hash.update(part)
            self.size_bytes += len(part)

    def finish(self, name: str = "") -> str:
        """Returns the digest, which is also its name unless one is given."""
        with self._file:
            self._file.flush()
            os.fsync(self._file.fileno())
        digest = self._hash.hexdigest()
        self._path.replace(self._folder / (name or digest + self._suffix))
        _sync_directory(self._folder)
        return digest

    def close(self) -> None:
        """Give up the file, unless it is finished."""
        with suppress(OSError):
            self._file.close()
        self._path.unlink(missing_ok=True)


def _sync_directory(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def is_intact(path: Path) -> bool:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest() == path.stem


def require_intact(path: Path) -> None:
    if not path.is_file():
        raise DamagedBackupError(path, "is missing")
    if not is_intact(path):
        raise DamagedBackupError(path, "fails its checksum")


def files_of(manifest: Manifest) -> Iterator[Path]:
    """Relative to the backup's directory."""
    yield Path(manifest.definitions + DEFINITIONS)
    for queue in manifest.queues:
        if queue.items:
            yield Path(queue.folder, queue.items + ITEMS)
        yield from (Path(queue.folder, digest + PIECES) for digest in queue.pieces)


@contextmanager
def opened(directory: Path, for_writing: bool) -> Iterator[None]:
    """Lock the directory, and turn a failure of its disk into an error that names the cause."""
    try:
        if for_writing:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        descriptor = os.open(directory, os.O_RDONLY | os.O_DIRECTORY)
        try:
            _lock(descriptor, directory, for_writing)
            yield
        finally:
            os.close(descriptor)
    except OSError as error:
        raise FatalError(f"cannot use {error.filename or directory}: {error.strerror}") from None


def _lock(descriptor: int, directory: Path, for_writing: bool) -> None:
    try:
        fcntl.flock(descriptor, (fcntl.LOCK_EX if for_writing else fcntl.LOCK_SH) | fcntl.LOCK_NB)
    except BlockingIOError:
        raise FatalError(f"another backup or restore is using {directory}") from None


def make_private(directory: Path) -> None:
    """Take over a directory that is empty or holds a backup, and refuse any other."""
    for name in sorted(each.name for each in directory.iterdir()):
        is_ours = name == MANIFEST or _OWN_FILE.fullmatch(name) or _OWN_FOLDER.fullmatch(name)
        if not (is_ours or name.startswith(".") or name == "lost+found"):
            raise FatalError(f"{directory} holds {name!r}; give the backup a directory of its own")
    if directory.stat().st_uid == os.geteuid():
        directory.chmod(0o700)


def commit(directory: Path, manifest: Manifest) -> None:
    """Replace the earlier backup in one step, and then remove the files that only it needed."""
    _sync_directory(directory)
    file = NewFile(directory, ".manifest")
    file.write(encode_manifest(manifest))
    file.finish(MANIFEST)
    needed = {directory / each for each in files_of(manifest)}
    folders = [each for each in directory.iterdir() if _OWN_FOLDER.fullmatch(each.name)]
    for folder in (directory, *folders):
        for path in list(folder.iterdir()):
            if _OWN_FILE.fullmatch(path.name) and path not in needed:
                path.unlink()
    for folder in folders:
        if not any(folder.iterdir()):
            folder.rmdir()
