"""The dead letters and due messages that wait for a target, in one line for each target.

Parking a letter takes it out of the way of letters for other targets. Its body stays in the log.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct

from broker.queues.fifo.operations import DeadLetterReason
from broker.queues.fifo.runs import entry_of

# A line is named by its target's group, or by one of these.
NO_ROUTE = -1  # Letters that wait until some queue is bound for them.
UNCHECKED = -2  # Letters to drop as unroutable, once the metadata leader has confirmed that.

UNPARK_REACH = 2000  # How far from its starting position one `Unpark` looks.
MAX_SERVED_SETS = 255

_RECORD = struct.Struct("<QIBB")  # Message id, size, death, and an index into `RetryQueue.served`.
_WIDTH = _RECORD.size


class WaitingDeadLetter(NamedTuple):
    """What a line knows of a letter."""

    id: int
    size_bytes: int
    death: DeadLetterReason
    served: tuple[int, ...]  # The groups that have confirmed their copy.


class RetryQueue(Struct, array_like=True):
    """The letters that one target is owed, oldest first, in 14 bytes each."""

    records: bytearray = bytearray()
    served: list[tuple[int, ...]] = []  # Each distinct set once. The first is the empty one.

    @property
    def count(self) -> int:
        return len(self.records) // _WIDTH

    def append(self, letter: WaitingDeadLetter) -> None:
        """A set that does not fit is forgotten, which at worst repeats a rerouted letter."""
        if letter.served not in self.served and len(self.served) < MAX_SERVED_SETS:
            self.served.append(letter.served)
        served = self.served.index(letter.served) if letter.served in self.served else 0
        self.records += _RECORD.pack(letter.id, letter.size_bytes, letter.death, served)

    def read(self, start: int, count: int) -> Iterator[WaitingDeadLetter]:
        records = self.records[start * _WIDTH : (start + count) * _WIDTH]
        for message_id, size_bytes, death, served in _RECORD.iter_unpack(records):
            yield WaitingDeadLetter(
                message_id, size_bytes, DeadLetterReason(death), self.served[served]
            )

    def remove(self, start: int, wanted: Iterable[int]) -> list[WaitingDeadLetter]:
        """Remove the first letter with each id, if it is within reach of position `start`."""
        removed: list[WaitingDeadLetter] = []
        ids, kept, at = set(wanted), bytearray(), start * _WIDTH
        for letter in self.read(start, UNPARK_REACH):
            if not ids:
                break
            if letter.id in ids:
                ids.remove(letter.id)
                removed.append(letter)
            else:
                kept += self.records[at : at + _WIDTH]
            at += _WIDTH
        self.records[start * _WIDTH : at] = kept
        return removed


class RetryQueues(Struct, array_like=True):
    """Keeps the lines and their totals. A letter counts once for each line that it is in."""

    lines: dict[int, RetryQueue] = {}  # None is empty.
    count: int = 0
    size_bytes: int = 0

    def park(self, letter: WaitingDeadLetter, lines: list[int]) -> None:
        for name in lines:
            if name not in self.lines:
                self.lines[name] = RetryQueue(served=[()])
            self.lines[name].append(letter)
        self.count += len(lines)
        self.size_bytes += len(lines) * letter.size_bytes

    def unpark(self, name: int, start: int, moves: dict[int, list[int]]) -> list[WaitingDeadLetter]:
        """Move letters, by id, from one line to any number of others. Returns those it found."""
        line = self.lines.get(name)
        if line is None:
            return []
        removed = line.remove(start, moves)
        if not line.count:
            del self.lines[name]
        for letter in removed:
            self.count -= 1
            self.size_bytes -= letter.size_bytes
            self.park(letter, moves[letter.id])
        return removed

    def entries(self) -> set[int]:
        return {
            entry_of(record[0])
            for line in self.lines.values()
            for record in _RECORD.iter_unpack(line.records)
        }
