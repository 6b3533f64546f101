"""Reads files in pieces of bounded size, so that no large entry or file is in memory at once."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from storage import files
from storage.disk import Buffer, Disk
from storage.limits import KIB, MIB

PIECE_BYTES = MIB
_GAP_BYTES = 16 * KIB  # Reading across a gap this small is cheaper than another call.

Span = tuple[int, int]  # An offset and a size.
Read = Callable[[int, int], bytes]  # Takes the same two. It returns less at the end of the file.


def read_spans(read: Read, spans: Iterable[Span]) -> Iterator[Buffer]:
    """Yield the bytes of ascending spans: one piece for each, or several for a large one.

    Zeros stand for what the file lacks.
    """
    nearby: list[Span] = []
    start = stop = 0
    for offset, size in _cut(spans):
        if nearby and (offset - stop > _GAP_BYTES or offset + size - start > PIECE_BYTES):
            yield from _read_together(read, nearby, start, stop)
            nearby = []
        if not nearby:
            start = offset
        nearby.append((offset, size))
        stop = offset + size
    if nearby:
        yield from _read_together(read, nearby, start, stop)


def _cut(spans: Iterable[Span]) -> Iterator[Span]:
    for offset, size in spans:
        while size > PIECE_BYTES:
            yield offset, PIECE_BYTES
            offset, size = offset + PIECE_BYTES, size - PIECE_BYTES
        yield offset, size


def _read_together(read: Read, spans: list[Span], start: int, stop: int) -> list[Buffer]:
    data = read(start, stop - start).ljust(stop - start, b"\0")
    # A view would keep the gaps between the spans alive too.
    is_dense = 4 * sum([size for _, size in spans]) >= 3 * len(data)
    source = memoryview(data) if is_dense else data
    return [source[offset - start : offset - start + size] for offset, size in spans]


class ForwardReader:
    """Serves many small reads that move forwards through a file, from one piece at a time."""

    def __init__(self, disk: Disk, path: Path) -> None:
        self._disk, self._path = disk, path
        self._start, self._piece = 0, b""

    def read(self, offset: int, size: int) -> bytes:
        """Fewer than `size` bytes come back only at the end of the file."""
        if not self._start <= offset <= self._start + len(self._piece) - size:
            self._start = offset
            self._piece = files.read_at(self._disk, self._path, offset, max(size, PIECE_BYTES))
        return self._piece[offset - self._start : offset - self._start + size]

    def pieces(self, start: int, stop: int) -> Iterator[bytes]:
        """The bytes from `start` to `stop`, or to the end of the file if that comes first."""
        while start < stop and (piece := self.read(start, min(stop - start, PIECE_BYTES))):
            yield piece
            start += len(piece)
