"""The dead letters and due messages that wait for a target, in one retry queue for each target.

A message that waits here does not block messages for other targets. Its body stays in the log.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct

from broker.queues.fifo.operations import DeadLetterReason
from broker.queues.fifo.runs import entry_of

# A retry queue is named by its target's group, or by one of these.
NO_ROUTE = -1  # Messages that wait until a queue is bound for them.
UNCHECKED = -2  # Messages to drop as unroutable, once the metadata leader has confirmed that.

REMOVAL_SEARCH_LIMIT = 2000  # How far from its starting position one `Unpark` looks.
MAX_SERVED_SETS = 255

_RECORD = struct.Struct("<QIBB")  # Message id, size, death, and an index into `RetryQueue.served`.
_WIDTH = _RECORD.size


class WaitingDeadLetter(NamedTuple):
    """One dead letter in a retry queue, without its properties and body."""

    id: int
    size_bytes: int
    death: DeadLetterReason
    served: tuple[int, ...]  # The groups that have confirmed their copy.


class RetryQueue(Struct, array_like=True):
    """Holds the dead letters that wait for one target, oldest first, in 14 bytes each."""

    records: bytearray = bytearray()
    served: list[tuple[int, ...]] = []  # Each distinct set once. The first is the empty one.

    @property
    def count(self) -> int:
        return len(self.records) // _WIDTH

    def append(self, letter: WaitingDeadLetter) -> None:
        """Add a dead letter.

        If `served` is full, its confirms are forgotten, which at worst duplicates it after
        rerouting.
        """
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
        """Remove the first record with each id, searching a limited range from position `start`."""
        removed: list[WaitingDeadLetter] = []
        ids, kept, at = set(wanted), bytearray(), start * _WIDTH
        for letter in self.read(start, REMOVAL_SEARCH_LIMIT):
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
    """Keeps a queue's retry queues and their totals.

    A message counts once for each that it is in.
    """

    lines: dict[int, RetryQueue] = {}  # No retry queue is empty.
    count: int = 0
    size_bytes: int = 0

    def add(self, letter: WaitingDeadLetter, names: list[int]) -> None:
        for name in names:
            if name not in self.lines:
                self.lines[name] = RetryQueue(served=[()])
            self.lines[name].append(letter)
        self.count += len(names)
        self.size_bytes += len(names) * letter.size_bytes

    def move(self, name: int, start: int, moves: dict[int, list[int]]) -> list[WaitingDeadLetter]:
        """Move messages, by id, from one retry queue to any number of others.

        Returns those that were found.
        """
        retry_queue = self.lines.get(name)
        if retry_queue is None:
            return []
        removed = retry_queue.remove(start, moves)
        if not retry_queue.count:
            del self.lines[name]
        for letter in removed:
            self.count -= 1
            self.size_bytes -= letter.size_bytes
            self.add(letter, moves[letter.id])
        return removed

    def entries(self) -> set[int]:
        return {
            entry_of(record[0])
            for retry_queue in self.lines.values()
            for record in _RECORD.iter_unpack(retry_queue.records)
        }
