"""The annotations that consumers have added to a queue's messages when they gave them back."""

from collections.abc import Iterator

from msgspec import Struct

from broker.formats.amqp10_mapping import annotate
from broker.model.message import Message
from broker.queues.fifo.runs import entry_of

MAX_ANNOTATIONS_BYTES = 4 << 10  # For one message.
MAX_QUEUE_BYTES = 16 << 20
MESSAGE_COST_BYTES = 300  # Of the objects that hold one message's annotations.

Annotations = dict[str, bytes]  # The values are encoded in AMQP 1.0.


def annotations_bytes(annotations: Annotations) -> int:
    return sum([len(name) + len(value) for name, value in annotations.items()])


def _cost_of(by_id: dict[int, Annotations]) -> int:
    return sum([annotations_bytes(each) + MESSAGE_COST_BYTES for each in by_id.values()])


class AddedAnnotations(Struct, array_like=True):
    """Keeps annotations in the queue's state, since a message's log entry never changes."""

    by_entry: dict[int, dict[int, Annotations]] = {}  # And then by the message's id.
    size_bytes: int = 0

    def add(self, first: int, count: int, annotations: Annotations) -> None:
        """Beyond the limit, those that were set longest ago make room."""
        by_id = self.by_entry.setdefault(entry_of(first), {})
        for message_id in range(first, first + count):
            earlier = by_id.get(message_id, {})
            merged = {n: value for n, value in earlier.items() if n not in annotations}
            merged |= annotations
            while annotations_bytes(merged) > MAX_ANNOTATIONS_BYTES:
                del merged[next(iter(merged))]
            by_id[message_id] = merged
            self.size_bytes += annotations_bytes(merged) - annotations_bytes(earlier)
            self.size_bytes += 0 if earlier else MESSAGE_COST_BYTES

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
