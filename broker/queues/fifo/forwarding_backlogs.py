"""The dead letters and due messages that wait for a target, in one backlog for each target.

A message that waits here does not block messages for other targets. Its body stays in the log.
"""

import struct
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from msgspec import Struct

from broker.queues.fifo.operations import DeadLetterReason
from broker.queues.fifo.runs import POSITION_BITS

# A backlog's name is the id of its target's group, or one of these.
NO_ROUTE = -1  # Messages that wait until a queue is bound for them.
UNCHECKED = -2  # Messages to drop as unroutable, once the metadata leader has confirmed that.

REMOVAL_SEARCH_LIMIT = 2000  # How far from its starting position one removal looks.
MAX_CONFIRMED_SETS = 255

_RECORD = struct.Struct("<QIBB")  # Message id, size, death, and an index into `confirmed_by`.
_WIDTH = _RECORD.size
_ID_AND_SIZE = struct.Struct("<QI2x")


class WaitingDeadLetter(NamedTuple):
    """One dead letter in a backlog, without its properties and body."""

    id: int
    size_bytes: int
    death: DeadLetterReason
    confirmed_by: tuple[int, ...]  # The groups that have confirmed their copy.


class ForwardingBacklog(Struct, array_like=True):
    """Holds the dead letters that wait for one target, oldest first, in 14 bytes each."""

    records: bytearray = bytearray()
    confirmed_by: list[tuple[int, ...]] = []  # Each distinct set once. The first is the empty one.

    @property
    def count(self) -> int:
        return len(self.records) // _WIDTH

    def append(self, letter: WaitingDeadLetter) -> None:
        """Add a dead letter.

        If `confirmed_by` is full, the groups that confirmed it are forgotten. At worst, one of them
        gets it twice after its route has changed.
        """
        if (
            letter.confirmed_by not in self.confirmed_by
            and len(self.confirmed_by) < MAX_CONFIRMED_SETS
        ):
            self.confirmed_by.append(letter.confirmed_by)
        served = (
            self.confirmed_by.index(letter.confirmed_by)
            if letter.confirmed_by in self.confirmed_by
            else 0
        )
        self.records += _RECORD.pack(letter.id, letter.size_bytes, letter.death, served)

    def read(self, start: int, count: int) -> Iterator[WaitingDeadLetter]:
        records = self.records[start * _WIDTH : (start + count) * _WIDTH]
        for message_id, size_bytes, death, served in _RECORD.iter_unpack(records):
            yield WaitingDeadLetter(
                message_id, size_bytes, DeadLetterReason(death), self.confirmed_by[served]
            )

    def messages(self) -> Iterator[tuple[int, int]]:
        """Yield each message's id and size."""
        return _ID_AND_SIZE.iter_unpack(self.records)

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


class ForwardingBacklogs(Struct, array_like=True):
    """Keeps the dead letters that wait for their targets, in one backlog for each target.

    The totals count a message once for each target that it waits for.
    """

    by_target: dict[int, ForwardingBacklog] = {}  # No backlog is empty.
    count: int = 0
    size_bytes: int = 0

    def add(self, letter: WaitingDeadLetter, names: list[int]) -> None:
        for name in names:
            if name not in self.by_target:
                self.by_target[name] = ForwardingBacklog(confirmed_by=[()])
            self.by_target[name].append(letter)
        self.count += len(names)
        self.size_bytes += len(names) * letter.size_bytes

    def move(self, name: int, start: int, moves: dict[int, list[int]]) -> list[WaitingDeadLetter]:
        """Move messages, by id, from one backlog to any number of others.

        Returns those that were found.
        """
        backlog = self.by_target.get(name)
        if backlog is None:
            return []
        removed = backlog.remove(start, moves)
        if not backlog.count:
            del self.by_target[name]
        for letter in removed:
            self.count -= 1
            self.size_bytes -= letter.size_bytes
            self.add(letter, moves[letter.id])
        return removed

    def entries(self) -> set[int]:
        return {
            message_id >> POSITION_BITS
            for backlog in self.by_target.values()
            for message_id, _ in backlog.messages()
        }
