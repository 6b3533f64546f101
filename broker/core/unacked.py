"""A channel's unacknowledged deliveries, as ranges of consecutive tags."""

from bisect import bisect_right, insort
from collections.abc import Callable, Iterator
from itertools import chain, takewhile
from operator import attrgetter
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from broker.core.counters import DeliveryCounts
from broker.model.errors import InvalidRequestError
from broker.queues.base import DeliveryHolder

BLOCK_RANGES = 512


class Recipient(Protocol):
    """A consumer, or one basic.get."""

    counts: DeliveryCounts

    @property
    def timeout_s(self) -> float: ...


class DeliveryRange(Struct):
    """Deliveries with consecutive tags, of messages with consecutive ids in one queue."""

    first_tag: int
    count: int
    first_id: int
    holder: DeliveryHolder
    is_consumed: bool  # Not fetched by basic.get, so it counts against prefetch.
    recipient: Recipient | None  # None once it has timed out.
    since_s: float

    def split_off(self, count: int) -> "DeliveryRange":
        front = replace(self, count=count)
        self.first_tag += count
        self.first_id += count
        self.count -= count
        return front


_first_tag = attrgetter("first_tag")


def _first_tag_of_block(block: list[DeliveryRange]) -> int:
    return block[0].first_tag


class UnackedDeliveries:
    """Finds and removes unsettled deliveries by their tags.

    The ranges are sorted, and kept in short blocks, so that removing one moves few others.
    """

    def __init__(self) -> None:
        self._blocks: list[list[DeliveryRange]] = []  # No block is empty.

    def __iter__(self) -> Iterator[DeliveryRange]:
        return chain.from_iterable(self._blocks)

    @property
    def latest(self) -> DeliveryRange | None:
        return self._blocks[-1][-1] if self._blocks else None

    def has_more_ranges_than(self, count: int) -> bool:
        return len(self._blocks) * BLOCK_RANGES > count and sum(map(len, self._blocks)) > count

    def has_any_between(self, first: int, last: int) -> bool:
        span = self._first_from(first)
        return span is not None and max(first, span.first_tag) <= last

    def block_after(self, tag: int) -> list[DeliveryRange]:
        """Return up to one block of the ranges that start after that tag, in order."""
        number = self._block_of(tag)
        for block in self._blocks[number : number + 2]:
            if later := block[bisect_right(block, tag, key=_first_tag) :]:
                return later
        return []

    def add(self, span: DeliveryRange) -> None:
        blocks = self._blocks
        if not blocks:
            blocks.append([span])
            return
        if span.first_tag > blocks[-1][-1].first_tag:
            blocks[number := len(blocks) - 1].append(span)
        else:
            insort(blocks[number := self._block_of(span.first_tag)], span, key=_first_tag)
        self._resize(number)

    def take_all(self) -> list[DeliveryRange]:
        spans, self._blocks = list(self), []
        return spans

    def take_through(self, tag: int) -> list[DeliveryRange]:
        """That tag, which must be outstanding, and all before it."""
        number, position = self._position_of(tag)
        block = self._blocks[number]
        last = block[position]
        taken = [*chain.from_iterable(self._blocks[:number]), *block[:position]]
        taken.append(last.split_off(tag + 1 - last.first_tag))
        del block[: position if last.count else position + 1]
        del self._blocks[: number if block else number + 1]
        return taken

    def take_recipients_through(self, tag: int) -> list[DeliveryRange]:
        """That tag, which must be outstanding, and those of its recipient before it."""
        number, position = self._position_of(tag)
        recipient = self._blocks[number][position].recipient
        taken: list[DeliveryRange] = []
        earlier = takewhile(lambda span: span.first_tag <= tag, self)
        for span in [span for span in earlier if span.recipient is recipient]:
            self.take_range(span.first_tag, min(span.count, tag + 1 - span.first_tag), taken)
        return taken

    def take_range(self, tag: int, count: int, taken: list[DeliveryRange]) -> None:
        """Add these tags to `taken`, up to the first that is not outstanding."""
        while count:
            number, position = self._position_of(tag)
            block = self._blocks[number]
            span = block[position]
            if span.first_tag < tag:
                block.insert(position, span.split_off(tag - span.first_tag))
                position += 1
            taken.append(part := span.split_off(min(count, span.count)))
            if not span.count:
                del block[position]
            self._resize(number)
            tag, count = tag + part.count, count - part.count

    def take_between(self, first: int, last: int) -> list[DeliveryRange]:
        """Those of these tags that are outstanding."""
        taken: list[DeliveryRange] = []
        while (span := self._first_from(first)) and max(first, span.first_tag) <= last:
            start, first = max(first, span.first_tag), min(last + 1, span.first_tag + span.count)
            self.take_range(start, first - start, taken)
        return taken

    def take_if(self, condition: Callable[[DeliveryRange], bool]) -> list[DeliveryRange]:
        taken = list(filter(condition, self))
        if taken:
            kept = ([span for span in block if not condition(span)] for block in self._blocks)
            self._blocks = list(filter(None, kept))
        return taken

    def _first_from(self, tag: int) -> DeliveryRange | None:
        """The range that has this tag, or else the next one."""
        number = self._block_of(tag)
        for block in self._blocks[number : number + 2]:
            position = max(0, bisect_right(block, tag, key=_first_tag) - 1)
            for span in block[position : position + 2]:
                if tag < span.first_tag + span.count:
                    return span
        return None

    def _resize(self, number: int) -> None:
        block = self._blocks[number]
        if not block:
            del self._blocks[number]
        elif len(block) > BLOCK_RANGES:
            half = len(block) // 2
            self._blocks[number : number + 1] = block[:half], block[half:]

    def _block_of(self, tag: int) -> int:
        return bisect_right(self._blocks, tag, 1, key=_first_tag_of_block) - 1

    def _position_of(self, tag: int) -> tuple[int, int]:
        if self._blocks:
            block = self._blocks[number := self._block_of(tag)]
            position = bisect_right(block, tag, key=_first_tag) - 1
            if position >= 0 and tag < block[position].first_tag + block[position].count:
                return number, position
        raise InvalidRequestError(f"unknown delivery tag {tag}")
