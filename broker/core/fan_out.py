"""Hands messages to their queues in steps, when that is too much work for one turn."""

from collections import deque
from collections.abc import Iterator
from functools import partial
from itertools import groupby

import trio

from broker.core.flow_control import PublishWindow
from broker.core.run_splitter import PublishRun
from broker.queues.base import PublishReceipt, RouteTarget
from broker.queues.shared_messages import SharedMessages, is_worth_sharing
from raft.turns import current_turn

MESSAGE_COST_BYTES = 100  # Charged per message, so that empty ones are bounded too.
OPERATION_COST_BYTES = 1000  # What a run holds in each queue's client, besides its messages.
MAX_COPIES_BYTES = 4 << 20  # Handed to queues and not yet answered.

_Part = tuple[PublishRun, PublishReceipt]


def cost_of(run: PublishRun) -> int:
    """What one copy of the run holds in memory."""
    return run.size_bytes + MESSAGE_COST_BYTES * len(run.messages) + OPERATION_COST_BYTES


def _copy_cost(run: PublishRun) -> int:
    if is_worth_sharing(run.size_bytes, len(run.queues)):
        return 2 * OPERATION_COST_BYTES + 8 * len(run.messages)
    return cost_of(run)


def memory_for(runs: list[PublishRun]) -> int:
    """The most that a `FanOut` of these runs holds at once."""
    copies_bytes = sum([_copy_cost(run) * (len(run.queues) - 1) for run in runs if run.queues])
    return sum(map(cost_of, runs)) + min(copies_bytes, MAX_COPIES_BYTES)


class FanOut:
    """Gives consecutive runs to their queues, as fast as time and the queues' answers allow.

    Each queue gets all of its runs together, so that they share a log entry.
    """

    def __init__(self, parts: list[_Part], window: PublishWindow) -> None:
        """Every run must have queues. Call `advance`, and then `finish` if it returns False."""
        self._window, self._memory_bytes = window, memory_for([run for run, _ in parts])
        self._groups = deque(list(alike) for _, alike in groupby(parts, lambda p: p[0].queues))
        self._queues: deque[RouteTarget] = deque()  # Those that `_parts` have yet to reach.
        self._parts: list[_Part] = []
        self._step_bytes = self._unanswered_bytes = 0
        self._answered = trio.lowlevel.ParkingLot()
        window.charge(0, self._memory_bytes)

    @property
    def _is_handed_over(self) -> bool:
        return not (self._queues or self._groups)

    def advance(self) -> bool:
        """Returns whether every queue has been given its messages."""
        turn = current_turn()
        while not self._is_handed_over and self._unanswered_bytes < MAX_COPIES_BYTES:
            if not self._queues:
                self._begin_group()
            self._hand_to(self._queues.popleft())
            if not self._queues:
                self._end_group()
            if turn.is_over():
                break
        return self._is_handed_over

    async def finish(self) -> None:
        """If this is cancelled, the queues that were not reached count as refusing."""
        try:
            while not self._is_handed_over:
                while self._unanswered_bytes > MAX_COPIES_BYTES // 2:
                    await self._answered.park()
                await current_turn().wait()
                self.advance()
        finally:
            for receipt, queues in self._take_unreached():
                receipt.resolve(0, queues)
            self._end_group()

    def _begin_group(self) -> None:
        self._parts = [(_shared_if_worthwhile(run), each) for run, each in self._groups.popleft()]
        self._queues += self._parts[0][0].queues
        self._step_bytes = sum([_copy_cost(run) for run, _ in self._parts])

    def _hand_to(self, queue: RouteTarget) -> None:
        *earlier, (last, last_receipt) = self._parts
        self._unanswered_bytes += self._step_bytes
        for run, receipt in earlier:
            queue.publish(run.messages, run.size_bytes, run.metadata, receipt)
        # A queue answers in order, so its last answer frees the whole step.
        on_done = partial(self._on_answer, last_receipt, self._step_bytes)
        step = PublishReceipt(last_receipt.count, 1, on_done)
        queue.publish(last.messages, last.size_bytes, last.metadata, step)

    def _end_group(self) -> None:
        parts, self._parts = self._parts, []
        for run, _ in parts:
            if isinstance(run.messages, SharedMessages):
                run.messages.payload.release()
        self._release_if_done()

    def _on_answer(self, receipt: PublishReceipt, size_bytes: int, step: PublishReceipt) -> None:
        self._unanswered_bytes -= size_bytes
        if self._answered and self._unanswered_bytes <= MAX_COPIES_BYTES // 2:
            self._answered.unpark()
        self._release_if_done()
        receipt.resolve(step.accepted)

    def _release_if_done(self) -> None:
        if self._is_handed_over and not self._unanswered_bytes:
            memory_bytes, self._memory_bytes = self._memory_bytes, 0
            self._window.release(0, memory_bytes)

    def _take_unreached(self) -> Iterator[tuple[PublishReceipt, int]]:
        """Yield each receipt with the number of its queues that were not reached."""
        if count := len(self._queues):
            self._queues.clear()
            yield from ((receipt, count) for _, receipt in self._parts)
        while self._groups:
            yield from ((receipt, len(run.queues)) for run, receipt in self._groups.popleft())


def _shared_if_worthwhile(run: PublishRun) -> PublishRun:
    if not is_worth_sharing(run.size_bytes, len(run.queues)):
        return run
    messages = SharedMessages(run.messages)
    messages.payload.retain()
    return run._replace(messages=messages)
