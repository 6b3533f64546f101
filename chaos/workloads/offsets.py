"""The events that readers of a stream record, and the checkers of their offsets."""

from collections.abc import Iterator
from dataclasses import dataclass

from chaos.checkers import Violation
from chaos.history import Confirmed, Event, History, Published, select

KEYS = "0123"


class Read(Event, frozen=True):
    """A reader has received the message at an offset of a stream."""

    digest: str
    offset: int
    reader: str
    lowest: int  # A lower offset means that the reader was sent backwards.
    due: int | None  # A higher one skips messages. None if it may start anywhere.


class Replayed(Event, frozen=True):
    """A last reader has gone from the first message to the end."""

    offsets: dict[str, int]  # By digest.


def key_of(digest: str) -> str | None:
    """Its compaction key. A quarter of all messages have none."""
    number = int(digest, 16) % 16
    return KEYS[number % len(KEYS)] if number < 12 else None


def an_offset_names_one_message(history: History) -> Iterator[Violation]:
    """All readers always see the same message at an offset, and no publish is stored twice."""
    digests: dict[int, str] = {}
    offsets: dict[str, int] = {}
    for read in select(history, Read):
        if digests.setdefault(read.offset, read.digest) != read.digest:
            yield Violation(read.at_s, f"{read.reader} got another message at {read.offset}")
        if (earlier := offsets.setdefault(read.digest, read.offset)) != read.offset:
            yield Violation(read.at_s, f"{read.reader} got message {earlier} at {read.offset}")


def no_reader_steps_back(history: History) -> Iterator[Violation]:
    for read in select(history, Read):
        if read.offset < read.lowest:
            yield Violation(read.at_s, f"{read.reader} got {read.offset}, below {read.lowest}")


@dataclass(frozen=True)
class RetentionPolicy:
    """Says what a stream may drop, and checks that it dropped nothing else."""

    max_length: int | None = None
    is_compacted: bool = False

    def only_what_may_go_is_skipped(self, history: History) -> Iterator[Violation]:
        digests = {read.offset: read.digest for read in select(history, Read)}
        newest = {key_of(digests[offset]): offset for offset in sorted(digests)}

        def may_go(offset: int, published: int) -> bool:
            if self.max_length is not None and offset < published - self.max_length:
                return True
            if not self.is_compacted or offset not in digests:
                return self.is_compacted
            key = key_of(digests[offset])
            return key is not None and newest[key] > offset

        published = 0
        for event in history:
            published += isinstance(event, Published)
            if isinstance(event, Read) and event.due is not None:
                for offset in range(event.due, event.offset):
                    if not may_go(offset, published):
                        yield Violation(event.at_s, f"{event.reader} never got {offset}")

    def the_rest_can_be_replayed(self, history: History) -> Iterator[Violation]:
        """A replay has every confirmed message that retention and compaction had to keep."""
        offsets = {read.digest: read.offset for read in select(history, Read)}
        for replay in select(history, Replayed):
            kept = replay.offsets
            newest = {key_of(digest): offset for digest, offset in kept.items()}
            has_enough = self.max_length is not None and len(kept) >= self.max_length
            for confirm in select(history, Confirmed):
                offset, key = offsets.get(confirm.digest, -1), key_of(confirm.digest)
                is_old = has_enough and offset < min(kept.values())
                is_superseded = self.is_compacted and key and newest.get(key, -1) > offset
                if not (confirm.digest in kept or is_old or is_superseded):
                    yield Violation(confirm.at_s, f"confirmed message {confirm.digest} is gone")
