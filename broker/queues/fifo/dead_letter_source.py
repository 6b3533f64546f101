"""How a queue's leader takes letters out of the queue, parks them and lets go of them."""

from collections import Counter
from typing import Any, NamedTuple

import trio

from broker.model.message import Outcome
from broker.queues.fifo import operations as op
from broker.queues.fifo.checkout import (
    DEAD_LETTER_BATCH,
    DEAD_LETTER_BATCH_BYTES,
    DEAD_LETTER_BATCH_RUNS,
)
from broker.queues.fifo.dead_letter_routing import OutgoingDeadLetter
from broker.queues.fifo.handle import FifoQueueHandle
from broker.queues.fifo.machine import QueueMachine
from broker.queues.fifo.retry_queues import RetryQueue, RetryQueues, WaitingDeadLetter
from broker.queues.fifo.runs import entry_of
from broker.queues.fifo.subscription import HolderHandle
from raft.client import GONE
from raft.replica import Replica

# Limits on the letters that wait while the machine version is 1, for all targets together.
MAX_HELD = 2000
MAX_HELD_BYTES = 8 << 20


class DeadLetterBatch(NamedTuple):
    """The letters that one `TakeDeadLetters` checked out."""

    hold: HolderHandle
    deliveries: list[op.Delivery]
    letters: list[OutgoingDeadLetter]


class DeadLetterSource:
    """Performs a courier's operations on its own queue, and reads the parked letters.

    Machine version 1 has no operations for parking. Until the cluster has version 2, waiting
    letters stay checked out, and their lines exist only here.
    """

    def __init__(self, queue: FifoQueueHandle, replica: Replica, machine: QueueMachine) -> None:
        self.is_gone = False
        self._queue, self._replica, self._machine = queue, replica, machine
        self._local = RetryQueues()
        self._holds: dict[int, HolderHandle] = {}  # Of the letters in local lines, by id.
        self._copies: Counter[int] = Counter()  # How many local lines each is in.
        self._is_replicated = False
        self.follow_upgrade()

    def follow_upgrade(self) -> None:
        """Letters in local lines go back to the queue, and are then parked there."""
        version = max(self._replica.state.version, self._queue.cluster_version)
        if not self._is_replicated and version >= op.PARKING_VERSION:
            self._is_replicated = True
            self.give_back()

    def give_back(self) -> None:
        for hold in dict.fromkeys(self._holds.values()):
            hold.withdraw()
        self._local, self._holds, self._copies = RetryQueues(), {}, Counter()

    @property
    def lines(self) -> dict[int, RetryQueue]:
        return (self._machine.parking if self._is_replicated else self._local).lines

    @property
    def may_take(self) -> bool:
        has_room = len(self._holds) < MAX_HELD and self._local.size_bytes < MAX_HELD_BYTES
        return has_room and self._machine.state.dead.count > 0

    async def _apply(self, operations: list[Any]) -> Any:
        """The last one's result. There is no deadline: without a majority nothing can be done."""
        results, applied = [], trio.Event()

        def on_result(result: Any) -> None:
            self.is_gone |= result is GONE
            results.append(result)
            applied.set()

        for operation in operations:
            self._queue.submit(operation, on_result if operation is operations[-1] else None)
        await applied.wait()
        return results[0]

    # Letters that have just died or fallen due

    async def take(self) -> DeadLetterBatch:
        hold = HolderHandle(self._queue.holders)
        result = await self._apply([op.TakeDeadLetters(hold.number)])
        deliveries = result.deliveries if isinstance(result, op.DeadLetters) else []
        letters = [
            OutgoingDeadLetter(message_id, delivery.death, message, [])
            for delivery in deliveries
            for message_id, message in enumerate(delivery.messages, delivery.first)
            if delivery.death
        ]
        return DeadLetterBatch(hold, deliveries, letters)

    async def settle(
        self, batch: DeadLetterBatch, waiting: dict[OutgoingDeadLetter, list[int]]
    ) -> None:
        """Park the letters of `waiting` in the lines that it names, and finish with the others."""
        ids = {letter.id for letter in waiting}
        if done := [span for each in batch.deliveries for span in _ranges_without(each, ids)]:
            batch.hold.settle(Outcome.DONE, done)
        if not self._is_replicated:
            for letter, lines in waiting.items():
                parked = WaitingDeadLetter(
                    letter.id, letter.size_bytes, letter.death, tuple(letter.served)
                )
                self._local.park(parked, lines)
                self._holds[letter.id], self._copies[letter.id] = batch.hold, len(lines)
        elif waiting:
            letters = [(each.id, lines, tuple(each.served)) for each, lines in waiting.items()]
            await self._apply([op.Park(batch.hold.number, letters)])

    # Parked letters

    def read(self, name: int, start: int, count: int) -> list[OutgoingDeadLetter]:
        """From this node's log, and no more than one batch. Raises StorageError."""
        letters: list[OutgoingDeadLetter] = []
        ids: set[int] = set()
        size_bytes = entries = 0
        line = self.lines.get(name, RetryQueue())
        for parked in line.read(start, min(count, DEAD_LETTER_BATCH)):
            entries += not letters or entry_of(letters[-1].id) != entry_of(parked.id)
            if size_bytes >= DEAD_LETTER_BATCH_BYTES or entries > DEAD_LETTER_BATCH_RUNS:
                break
            if parked.id in ids:  # Rerouting can put it in a line twice, but `Unpark` takes one.
                break
            ids.add(parked.id)
            message = self._machine.read_letter(parked.id, self._replica.operations_at)
            letters.append(
                OutgoingDeadLetter(parked.id, parked.death, message, list(parked.served))
            )
            size_bytes += letters[-1].size_bytes
        return letters

    async def unpark(self, operations: list[op.Unpark]) -> None:
        if not self._is_replicated:
            for operation in operations:
                self._unpark_locally(operation)
        elif operations:
            await self._apply(operations)

    def _unpark_locally(self, unpark: op.Unpark) -> None:
        moves = dict(unpark.letters)
        for letter in self._local.unpark(unpark.line, unpark.start, moves):
            self._copies[letter.id] += len(moves[letter.id]) - 1
            if not self._copies[letter.id]:
                del self._copies[letter.id]
                self._holds.pop(letter.id).settle(Outcome.DONE, [(letter.id, 1)])


def _ranges_without(delivery: op.Delivery, ids: set[int]) -> list[tuple[int, int]]:
    ranges, first, end = [], delivery.first, delivery.first + delivery.count
    gaps = [each for each in range(first, end) if each in ids] if ids else []
    for gap in (*gaps, end):
        if gap > first:
            ranges.append((first, gap - first))
        first = gap + 1
    return ranges
