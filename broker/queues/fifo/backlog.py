"""The messages that wait in a queue, in the order in which they will leave."""

from bisect import insort
from collections.abc import Iterator, Sequence
from heapq import merge
from itertools import chain
from typing import Protocol

from msgspec import Struct, field

from broker.queues.fifo.operations import DeadLetterReason
from broker.queues.fifo.runs import MessageRun, PriorityLane, entry_of


class RunSource(Protocol):
    """A sequence of message runs from whose front messages can be taken."""

    @property
    def head(self) -> MessageRun | None: ...
    def take(self, count: int) -> MessageRun: ...


class ReturnedMessages(Struct, array_like=True):
    """Holds requeued messages, apart from the priority lanes, so that they can leave first."""

    runs: list[MessageRun] = []

    @property
    def head(self) -> MessageRun | None:
        return self.runs[0] if self.runs else None

    def take(self, count: int) -> MessageRun:
        return self.runs[0].split_off(count) if count < self.runs[0].count else self.runs.pop(0)


class Backlog(Struct, array_like=True):
    """Holds ready messages or dead letters, in the order in which they will leave.

    Ready messages have a lane for each priority, and dead letters one for each reason.
    """

    returned: ReturnedMessages = field(default_factory=ReturnedMessages)
    lanes: list[PriorityLane] = []  # No lane is empty, and the highest priority comes first.
    count: int = 0
    body_bytes: int = 0

    def push(self, run: MessageRun) -> None:
        self._add(run)
        for lane in self.lanes:
            if lane.priority == run.priority and lane.death == run.death:
                lane.push(run)
                return
        self.lanes.append(PriorityLane(run.priority, run.death, run))
        if len(self.lanes) > 1:
            self.lanes.sort(key=lambda lane: -lane.priority)

    def give_back(self, run: MessageRun, in_original_order: bool) -> None:
        self._add(run)
        if in_original_order:
            insort(self.returned.runs, run, key=lambda run: (-run.priority, run.first))
        else:
            self.returned.runs.append(run)

    def _add(self, run: MessageRun) -> None:
        self.count += run.count
        self.body_bytes += run.body_bytes

    def front(self, returns_go_first: bool = True) -> RunSource:
        """Where the next delivery comes from."""
        returned = self.returned.head
        if not self.lanes or (
            returned and (returns_go_first or returned.priority >= self.lanes[0].priority)
        ):
            return self.returned
        return self.lanes[0]

    def lowest_priority(self) -> RunSource:
        """Where the oldest messages of the lowest priority are."""
        returned = self.returned.head
        if not self.lanes or (returned and returned.priority <= self.lanes[-1].priority):
            return self.returned
        return self.lanes[-1]

    def sources(self) -> Sequence[RunSource]:
        return [self.returned, *self.lanes] if self.returned.runs else self.lanes

    def take(self, source: RunSource, count: int) -> MessageRun:
        run = source.take(count)
        self.count -= run.count
        self.body_bytes -= run.body_bytes
        if source.head is None and source is not self.returned:
            self.lanes = [lane for lane in self.lanes if lane is not source]
        return run

    def in_order(self, returns_go_first: bool) -> Iterator[MessageRun]:
        """Iterate over the runs in delivery order, without changing anything."""
        lanes = (run for lane in self.lanes for run in lane.runs())
        if returns_go_first:
            return chain(self.returned.runs, lanes)
        return merge(self.returned.runs, lanes, key=lambda run: -run.priority)

    def push_dead_letters(self, run: MessageRun, death: DeadLetterReason) -> None:
        run.death, run.priority, run.returns, run.failures = death, 0, 0, 0
        self.push(run)

    def drop_transient(self) -> None:
        mixed = [lane for lane in self.lanes if lane.has_transient()]
        self.lanes = [lane for lane in self.lanes if not lane.has_transient()]
        for run in (run for lane in mixed for run in lane.drain()):
            self._remove(run)
            if run.persistent:
                self.push(run)
        for run in self.returned.runs:
            if not run.persistent:
                self._remove(run)
        self.returned.runs = [run for run in self.returned.runs if run.persistent]

    def _remove(self, run: MessageRun) -> None:
        self.count -= run.count
        self.body_bytes -= run.body_bytes

    def entries(self) -> list[int]:
        entries = [entry_of(run.first) for run in self.returned.runs]
        for lane in self.lanes:
            entries += lane.entries()
        return entries
