"""The annotations that consumers have added to a queue's messages when they gave them back."""

from collections.abc import Iterator
from itertools import groupby

from msgspec import Struct

from broker.formats.amqp10_mapping import annotate
from broker.model.errors import InvalidRequestError
from broker.model.message import Message
from broker.queues.fifo.runs import entry_of

MAX_ANNOTATIONS, MAX_ANNOTATIONS_BYTES = 32, 4 << 10  # For one message.
MAX_QUEUE_BYTES = 16 << 20
MESSAGE_COST_BYTES = 300  # Of the objects that hold one message's annotations.

Annotations = dict[str, bytes]  # The values are encoded in AMQP 1.0.


def annotations_bytes(annotations: Annotations) -> int:
    return sum([len(name) + len(value) for name, value in annotations.items()])


def require_allowed(annotations: Annotations) -> None:
    if len(annotations) > MAX_ANNOTATIONS or annotations_bytes(annotations) > MAX_ANNOTATIONS_BYTES:
        limits = f"at most {MAX_ANNOTATIONS} annotations, of {MAX_ANNOTATIONS_BYTES} bytes in all"
        raise InvalidRequestError(f"an outcome may add {limits}")


def _merged(earlier: Annotations, added: Annotations) -> Annotations:
    """Beyond the limits, those that were set longest ago make room."""
    merged = {name: value for name, value in earlier.items() if name not in added} | added
    size_bytes = annotations_bytes(merged)
    while len(merged) > MAX_ANNOTATIONS or size_bytes > MAX_ANNOTATIONS_BYTES:
        oldest = next(iter(merged))
        size_bytes -= len(oldest) + len(merged.pop(oldest))
    return merged


def _cost_of(by_id: dict[int, Annotations]) -> int:
    return sum([annotations_bytes(each) + MESSAGE_COST_BYTES for each in by_id.values()])


class AddedAnnotations(Struct, array_like=True):
    """Keeps annotations in the queue's state, since a message's log entry never changes."""

    by_entry: dict[int, dict[int, Annotations]] = {}  # And then by the message's id.
    size_bytes: int = 0

    def add(self, first: int, count: int, annotations: Annotations) -> None:
        """Neighbours with the same annotations are merged once, and share the result."""
        by_id = self.by_entry.setdefault(entry_of(first), {})
        ids = range(first, first + count)
        for earlier, alike in groupby(ids, key=lambda each: list(by_id.get(each, {}).items())):
            before = dict(earlier)
            merged, message_ids = _merged(before, annotations), list(alike)
            by_id |= dict.fromkeys(message_ids, merged)
            growth_bytes = annotations_bytes(merged) - annotations_bytes(before)
            growth_bytes += 0 if before else MESSAGE_COST_BYTES
            self.size_bytes += growth_bytes * len(message_ids)

    def shrink(self, live_entries: Iterator[int]) -> None:
        """If live entries have too many annotations, keep the newest entries' half of the limit.

        Replicas forget dead entries at different times, so those must not affect the result.
        """
        self.keep_only(live_entries)
        if self.size_bytes > MAX_QUEUE_BYTES:
            for entry in sorted(self.by_entry):
                self.size_bytes -= _cost_of(self.by_entry.pop(entry))
                if self.size_bytes <= MAX_QUEUE_BYTES // 2:
                    break

    def applied_to(self, first: int, messages: list[Message]) -> list[Message]:
        if not (by_id := self.by_entry.get(entry_of(first))):
            return messages
        return [
            (address, annotate(properties, by_id[at]) if at in by_id else properties, body)
            for at, (address, properties, body) in enumerate(messages, first)
        ]

    def keep_only(self, live_entries: Iterator[int]) -> None:
        """Forget the annotations of log entries whose messages have all gone."""
        kept = {each: self.by_entry.pop(each) for each in live_entries if each in self.by_entry}
        self.size_bytes -= sum(map(_cost_of, self.by_entry.values()))
        self.by_entry = kept
