"""Appends a client's batches to one stream, without routing."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import trio

from broker.core.counters import PublishCounts
from broker.core.flow_control import PublishWindow
from broker.core.guard import Guard
from broker.queues.stream import operations as op
from broker.queues.stream.handle import StreamHandle
from broker.queues.stream.machine import ID_BYTES

BATCH_COST_BYTES = 1000  # What an unconfirmed batch holds besides its messages.


class StreamPublisher:
    """Appends batches to a stream in order, counts them against the window, and confirms them."""

    def __init__(
        self,
        stream: StreamHandle,
        producer: str,
        claim: int,
        window: PublishWindow,
        guard: Guard,
        counts: PublishCounts,
    ) -> None:
        self.stream, self.producer = stream, producer
        self.unconfirmed_bytes = self.published = self.confirmed = 0
        self._claim, self._window, self._guard = claim, window, guard
        self.is_closed, self._counts = False, counts
        counts.publishers += 1

    @contextmanager
    def preparing(self, size_bytes: int) -> Iterator[None]:
        """Charge a batch that takes several turns to build."""
        self._window.charge(0, size_bytes)
        try:
            yield
        finally:
            self._window.release(0, size_bytes)

    def append(
        self, batch: op.Batch, sequences: bytes, count: int, on_done: Callable[[bool], None]
    ) -> None:
        """`on_done` learns whether the batch is stored, unless the publisher has been closed.

        It is not if the stream is gone or the producer is fenced, and then no later batch may be
        sent. A named producer gives each message's `sequences` number. `count` is how many
        confirms the client expects.
        """
        operation: op.Append | op.AppendDeduplicated = op.Append(batch)
        if self.producer:
            operation = op.AppendDeduplicated(batch, self.producer, self._claim, sequences)
        size_bytes, window, sent_at = sum(batch.unpack_sizes()), self._window, trio.current_time()
        cost_bytes = size_bytes + ID_BYTES * count + BATCH_COST_BYTES
        self.published += count
        if count:  # The first parts of a large sub-batch have none.
            self._counts.note_received(count, size_bytes)
            self._counts.received_confirm += count
            self._counts.routed += count
        self.unconfirmed_bytes += cost_bytes
        window.charge(cost_bytes, cost_bytes)

        def on_result(refusal: object) -> None:
            if self.is_closed:
                window.release(0, cost_bytes)
                return
            self.unconfirmed_bytes -= cost_bytes
            window.release(cost_bytes, cost_bytes)
            if refusal is None:
                self.confirmed += count
                self._counts.confirmed += count
                window.note_confirm(sent_at, count)
            self._guard(on_done)(refusal is None)

        self.stream.append(operation, on_result, size_bytes)

    def close(self) -> None:
        """What it has under way may still be stored."""
        self.is_closed = True
        self._counts.publishers -= 1
        self._window.release(self.unconfirmed_bytes, 0)
