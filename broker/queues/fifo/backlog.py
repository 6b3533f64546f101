"""The messages that wait in a queue, in the order in which they will leave."""

from bisect import bisect_right, insort
from collections.abc import Iterable, Iterator, Sequence
from heapq import merge
from itertools import chain
from typing import Protocol

from msgspec import Struct, field
from msgspec.structs import replace

from broker.queues.fifo.operations import DeadLetterReason
from broker.queues.fifo.runs import MessageRun, PriorityLane

_BLOCK_RUNS = 512


class RunSource(Protocol):
    """A sequence of message runs from whose front messages can be taken."""

    @property
    def head(self) -> MessageRun | None: ...
    def take(self, count: int) -> MessageRun: ...


def _original_order(run: MessageRun) -> tuple[int, int]:
    return -run.priority, run.first


class ReturnedMessages:
    """Holds requeued messages, apart from the priority lanes, so that they can leave first.

    Its runs are split into blocks, so that adding or taking one moves few others.
    """

    class Stored(Struct, array_like=True):
        """Its form in a snapshot."""

        runs: list[MessageRun] = []

    def __init__(self, runs: Sequence[MessageRun] = ()) -> None:
        starts = range(0, len(runs), _BLOCK_RUNS)
        self.blocks = [[*runs[at : at + _BLOCK_RUNS]] for at in starts]  # No block is empty.

    def __iter__(self) -> Iterator[MessageRun]:
        return chain.from_iterable(self.blocks)

    @property
    def head(self) -> MessageRun | None:
        return self.blocks[0][0] if self.blocks else None

    def append(self, run: MessageRun) -> None:
        if not self.blocks or len(self.blocks[-1]) >= _BLOCK_RUNS:
            self.blocks.append([])
        self.blocks[-1].append(run)

    def insert_in_original_order(self, run: MessageRun) -> None:
        blocks, order = self.blocks, _original_order(run)
        if not blocks or order > _original_order(blocks[-1][-1]):
            self.append(run)
            return
        number = bisect_right(blocks, order, key=lambda block: _original_order(block[-1]))
        insort(block := blocks[number], run, key=_original_order)
        if len(block) > _BLOCK_RUNS:
            blocks[number : number + 1] = block[: _BLOCK_RUNS // 2], block[_BLOCK_RUNS // 2 :]

    def take(self, count: int) -> MessageRun:
        block = self.blocks[0]
        if count < block[0].count:
            return block[0].split_off(count)
        if len(block) == 1:
            del self.blocks[0]
        return block.pop(0)


class Backlog(Struct, array_like=True, dict=True):
    """Holds ready messages or dead letters, in the order in which they will leave.

    Ready messages have a lane for each priority, and dead letters one for each reason.
    """

    returned: ReturnedMessages = field(default_factory=ReturnedMessages)
    lanes: list[PriorityLane] = []  # No lane is empty, and the highest priority comes first.
    count: int = 0
    body_bytes: int = 0
    transient_count = transient_bytes = 0  # They are not stored: see `recount_transient`.

    def push(self, run: MessageRun) -> None:
        self.count_in(run)
        for lane in reversed(self.lanes):  # After `clamp_priorities`, several may match.
            if lane.priority == run.priority and lane.death == run.death:
                lane.push(run)
                return
        self.lanes.append(PriorityLane(run.priority, run.death, run))
        if len(self.lanes) > 1:
            self.lanes.sort(key=lambda lane: -lane.priority)

    def clamp_priorities(self, lowest: int, highest: int) -> None:
        """Bring the lanes' priorities into a range. The messages keep their order.

        Lanes that now have the same priority stay apart, since each must be sorted by id.
        """
        for lane in self.lanes:
            assert lane.head is not None
            lane.priority = lane.head.priority = min(max(lane.priority, lowest), highest)

    def copy(self) -> "Backlog":
        returned = ReturnedMessages([replace(run) for run in self.returned])
        return Backlog(returned, [lane.copy() for lane in self.lanes], self.count, self.body_bytes)

    def give_back(self, run: MessageRun, in_original_order: bool) -> None:
        self.count_in(run)
        if in_original_order:
            self.returned.insert_in_original_order(run)
        else:
            self.returned.append(run)

    def count_in(self, run: MessageRun, step: int = 1) -> None:
        """Count a run that the caller has put into a lane, or with -1 has taken out of one."""
        self.count += (count := step * run.count)
        self.body_bytes += (body_bytes := step * run.body_bytes)
        if not run.persistent:
            self.transient_count += count
            self.transient_bytes += body_bytes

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
        return [self.returned, *self.lanes] if self.returned.blocks else self.lanes

    def take(self, source: RunSource, count: int) -> MessageRun:
        run = source.take(count)
        self.count -= (count := run.count)
        self.body_bytes -= (body_bytes := run.body_bytes)
        if not run.persistent:
            self.transient_count -= count
            self.transient_bytes -= body_bytes
        if source.head is None and source is not self.returned:
            self.lanes = [lane for lane in self.lanes if lane is not source]
        return run

    def in_order(self, returns_go_first: bool, skip: int) -> Iterator[MessageRun]:
        """Yield copies of the runs in delivery order, without the first `skip` messages."""
        parts: Iterable[MessageRun | PriorityLane] = chain(self.returned, self.lanes)
        if not returns_go_first:
            parts = merge(self.returned, self.lanes, key=lambda part: -part.priority)
        for part in parts:
            if skip < part.count:
                yield from part.runs(skip)
            skip = max(0, skip - part.count)

    def push_dead_letters(self, run: MessageRun, death: DeadLetterReason) -> None:
        run.death, run.priority, run.returns, run.failures = death, 0, 0, 0
        self.push(run)

    def drop_transient(self) -> None:
        dropped = [lane.drop_transient() for lane in self.lanes]
        dropped += [(run.count, run.body_bytes) for run in self.returned if not run.persistent]
        self.count -= sum(count for count, _ in dropped)
        self.body_bytes -= sum(body_bytes for _, body_bytes in dropped)
        self.lanes = [lane for lane in self.lanes if lane.head]
        self.returned = ReturnedMessages([run for run in self.returned if run.persistent])
        self.transient_count = self.transient_bytes = 0

    def recount_transient(self) -> None:
        """Count the transient messages of a backlog that comes from a snapshot."""
        found = [lane.copy().drop_transient() for lane in self.lanes if lane.has_transient]
        found += [(run.count, run.body_bytes) for run in self.returned if not run.persistent]
        self.transient_count = sum(count for count, _ in found)
        self.transient_bytes = sum(body_bytes for _, body_bytes in found)
