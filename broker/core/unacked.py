"""A channel's unacknowledged deliveries, as ranges of consecutive tags."""

from bisect import bisect_right, insort
from operator import attrgetter
from typing import Protocol

from msgspec import Struct
from msgspec.structs import replace

from broker.model.errors import InvalidRequestError
from broker.queues.base import DeliveryHolder


class Recipient(Protocol):
    """A consumer, or one basic.get."""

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


class UnackedDeliveries:
    """Finds and removes unsettled deliveries by their tags."""

    def __init__(self) -> None:
        self.spans: list[DeliveryRange] = []

    def add(self, span: DeliveryRange) -> None:
        if self.spans and span.first_tag < self.spans[-1].first_tag:
            insort(self.spans, span, key=_first_tag)
        else:
            self.spans.append(span)

    def take_all(self) -> list[DeliveryRange]:
        spans, self.spans = self.spans, []
        return spans

    def take_through(self, tag: int) -> list[DeliveryRange]:
        """That tag, which must be outstanding, and all before it."""
        position = self._position_of(tag)
        last = self.spans[position]
        taken = self.spans[:position]
        taken.append(last.split_off(tag + 1 - last.first_tag))
        del self.spans[: position if last.count else position + 1]
        return taken

    def take_range(self, tag: int, count: int, taken: list[DeliveryRange]) -> None:
        """Add these tags to `taken`, up to the first that is not outstanding."""
        while count:
            position = self._position_of(tag)
            span = self.spans[position]
            if span.first_tag < tag:
                self.spans.insert(position, span.split_off(tag - span.first_tag))
                position += 1
            taken.append(part := span.split_off(min(count, span.count)))
            if not span.count:
                del self.spans[position]
            tag, count = tag + part.count, count - part.count

    def _position_of(self, tag: int) -> int:
        position = bisect_right(self.spans, tag, key=_first_tag) - 1
        if position < 0 or tag >= self.spans[position].first_tag + self.spans[position].count:
            raise InvalidRequestError(f"unknown delivery tag {tag}")
        return position
