"""Checks that a backup is whole, and splits a queue's items into the parts that a restore sends."""

from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from msgspec.structs import replace

from broker.cli.backups import files
from broker.cli.backups.manifest import DamagedBackupError, Manifest, SavedQueue, read_manifest
from broker.cli.backups.pieces import PieceIndex, StoredPiece, read_items
from broker.cli.output import Output
from broker.formats.backups import Item, Run

StoredPart = tuple[Item, StoredPiece | None]


def verify(directory: Path, out: Output) -> Manifest:
    """Check every file's checksum, and that every listed message is in one. Raises FatalError."""
    manifest = read_manifest(directory)
    paths = [directory / each for each in files.files_of(manifest)]
    with out.progress("Checking the backup's files", len(paths)) as show:
        for done, path in enumerate(paths, 1):
            files.require_intact(path)
            show(done)
    for queue in manifest.queues:
        if queue.items:
            with closing(PieceIndex(directory / queue.folder, queue.pieces)) as index:
                for _ in parts_of(directory, queue, index):
                    pass
    return manifest


def parts_of(directory: Path, queue: SavedQueue, index: PieceIndex) -> Iterator[StoredPart]:
    """Yield the items in order, with a run cut wherever it passes from one piece to the next."""
    folder = directory / queue.folder
    for item in read_items(folder, queue.items):
        if not (isinstance(item, Run) and item.count):
            yield item, None
            continue
        pieces, missing = index.cover(item)
        if missing:
            raise DamagedBackupError(folder, f"lacks some messages of {queue}")
        at, end = item.first, item.first + item.count
        for piece in pieces:
            yield replace(item, first=at, count=min(end, piece.end) - at), piece
            at = piece.end
