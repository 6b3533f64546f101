"""One queue's files: its items, and the pieces that hold the messages which they name."""

import sqlite3
import struct
from collections.abc import Iterable, Iterator
from itertools import groupby
from operator import attrgetter
from pathlib import Path
from typing import NamedTuple

from msgspec import DecodeError, msgpack

from broker.cli.backups.files import ITEMS, PIECES, NewFile
from broker.cli.backups.manifest import DamagedBackupError
from broker.formats.backups import Item, Piece, Run

FILE_BYTES = 64 << 20  # A file of pieces ends with the piece that reaches this.

_PIECE_HEADER = struct.Struct("<QQQI")  # First id, count, stamp, and the size of the content.
_ITEMS_HEADER = struct.Struct("<I")  # The size of a list of items.


def write_items(file: NewFile, items: list[Item]) -> None:
    data = msgpack.encode(items)
    file.write(_ITEMS_HEADER.pack(len(data)), data)


def read_items(folder: Path, digest: str | None) -> Iterator[Item]:
    if digest is None:
        return
    with (path := folder / (digest + ITEMS)).open("rb") as file:
        while header := file.read(_ITEMS_HEADER.size):
            try:
                items = msgpack.decode(file.read(*_ITEMS_HEADER.unpack(header)), type=list[Item])
            except (DecodeError, struct.error) as error:
                raise DamagedBackupError(path, f"cannot be read: {error}") from None
            yield from items


class PieceWriter:
    """Appends pieces to new files in a queue's folder."""

    def __init__(self, folder: Path) -> None:
        self.digests: list[str] = []
        self._folder = folder
        self._file: NewFile | None = None

    def write(self, piece: Piece) -> None:
        # A write that fails leaves half a piece, so the file must not be finished then.
        file, self._file = self._file or NewFile(self._folder, PIECES), None
        header = _PIECE_HEADER.pack(piece.first, piece.count, piece.stamp, len(piece.content))
        file.write(header, piece.content)
        self._file = file
        if file.size_bytes >= FILE_BYTES:
            self.close()

    def close(self) -> None:
        """Finish the last file. Even after an interruption, the next run can use it."""
        file, self._file = self._file, None
        if file:
            self.digests.append(file.finish())


class StoredPiece(NamedTuple):
    """Says where a piece's content is."""

    first: int
    end: int
    stamp: int
    file: int
    at: int
    size_bytes: int


class PieceIndex:
    """Finds the pieces that hold a range of ids.

    The index is a temporary SQLite database, which goes to disk when it is large.
    """

    def __init__(self, folder: Path, digests: Iterable[str]) -> None:
        """The files must have been checked."""
        self.digests = list(digests)
        self._paths = [folder / (digest + PIECES) for digest in self.digests]
        self._database = sqlite3.connect("")
        self._query(
            "CREATE TABLE pieces (first, stop, stamp, file, at, size, PRIMARY KEY (stamp, first)) "
            "WITHOUT ROWID"
        )
        for number in range(len(self._paths)):
            self._query(
                "INSERT OR REPLACE INTO pieces VALUES (?, ?, ?, ?, ?, ?)", self._scan(number)
            )

    def _query(self, statement: str, rows: Iterable[StoredPiece] | None = None) -> None:
        try:
            if rows is None:
                self._database.execute(statement)
            else:
                self._database.executemany(statement, rows)
        except sqlite3.OperationalError as error:
            raise OSError(0, str(error), "the temporary directory") from None

    def _scan(self, number: int) -> Iterator[StoredPiece]:
        with (path := self._paths[number]).open("rb") as file:
            while header := file.read(_PIECE_HEADER.size):
                if len(header) < _PIECE_HEADER.size:
                    raise DamagedBackupError(path, "ends inside a piece")
                first, count, stamp, size_bytes = _PIECE_HEADER.unpack(header)
                yield StoredPiece(first, first + count, stamp, number, file.tell(), size_bytes)
                file.seek(size_bytes, 1)

    def close(self) -> None:
        self._database.close()

    def cover(self, run: Run) -> tuple[list[StoredPiece], int]:
        """The pieces that hold the run from its start, and how many of its last ids none holds."""
        found, at, end = [], run.first, run.first + run.count
        while at < end and self._paths:
            row = self._database.execute(
                "SELECT * FROM pieces WHERE stamp = ? AND first <= ? ORDER BY first DESC LIMIT 1",
                (run.stamp, at),
            ).fetchone()
            if row is None or (piece := StoredPiece(*row)).end <= at:
                break
            found.append(piece)
            at = piece.end
        return found, max(0, end - at)

    def read(self, pieces: Iterable[StoredPiece]) -> Iterator[Piece]:
        for number, same_file in groupby(pieces, key=attrgetter("file")):
            with self._paths[number].open("rb") as file:
                for each in same_file:
                    file.seek(each.at)
                    content = file.read(each.size_bytes)
                    yield Piece(each.first, each.end - each.first, each.stamp, content)
