"""Takes dead letters out of a queue, and moves them into and out of its backlogs."""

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
from broker.queues.fifo.forwarding_backlogs import (
    ForwardingBacklog,
    ForwardingBacklogs,
    WaitingDeadLetter,
)
from broker.queues.fifo.forwarding_budget import LETTER_COST_BYTES
from broker.queues.fifo.handle import FifoQueueHandle
from broker.queues.fifo.machine import QueueMachine
from broker.queues.fifo.runs import entry_of
from broker.queues.fifo.subscription import HolderHandle
from raft.client import GONE
from raft.replica import Replica

# Limits on the dead letters that wait while the machine version is 1, for all targets together.
MAX_HELD = 2000
MAX_HELD_BYTES = 8 << 20


class DeadLetterBatch(NamedTuple):
    """The dead letters that one `TakeDeadLetters` checked out."""

    holder: HolderHandle
    deliveries: list[op.Delivery]
    dead_letters: list[OutgoingDeadLetter]


class DeadLetterSource:
    """Submits the forwarder's operations to the source queue, and reads its backlogs.

    Machine version 1 has no operations for backlogs. Until the cluster has version 2, waiting
    dead letters stay checked out, and the backlogs exist only in this object.
    """

    def __init__(self, queue: FifoQueueHandle, replica: Replica, machine: QueueMachine) -> None:
        self.is_gone = False
        self._queue, self._replica, self._machine = queue, replica, machine
        self._local = ForwardingBacklogs()
        # By id: the holder of each dead letter in a local backlog.
        self._holders: dict[int, HolderHandle] = {}
        self._copies: Counter[int] = Counter()  # How many local backlogs each id is in.
        self._is_replicated = False
        self.follow_upgrade()

    def follow_upgrade(self) -> None:
        """Switch to replicated backlogs once the cluster supports them.

        Dead letters in the local ones are first released to the source queue.
        """
        version = max(self._replica.state.version, self._queue.cluster_version)
        if not self._is_replicated and version >= op.FORWARDING_BACKLOGS_VERSION:
            self._is_replicated = True
            self.give_back()

    def give_back(self) -> None:
        for holder in dict.fromkeys(self._holders.values()):
            holder.withdraw()
        self._local, self._holders, self._copies = ForwardingBacklogs(), {}, Counter()

    @property
    def backlogs(self) -> dict[int, ForwardingBacklog]:
        return (self._machine.forwarding if self._is_replicated else self._local).by_target

    @property
    def may_take(self) -> bool:
        has_room = len(self._holders) < MAX_HELD and self._local.size_bytes < MAX_HELD_BYTES
        return has_room and self._machine.state.dead.count > 0

    async def _apply(self, operations: list[Any]) -> Any:
        """Submit operations, and return the last one's result.

        There is no deadline, since nothing else can be done without a majority.
        """
        results, applied = [], trio.Event()

        def on_result(result: Any) -> None:
            self.is_gone |= result is GONE
            results.append(result)
            applied.set()

        for operation in operations:
            self._queue.submit(operation, on_result if operation is operations[-1] else None)
        await applied.wait()
        return results[0]

    # New dead letters and due messages

    def new_bytes(self) -> int:
        """About how much memory one round of new dead letters will take."""
        dead = self._machine.state.dead
        if (head := dead.front().head) is None:
            return 0
        each_bytes = dead.body_bytes // dead.count + head.overhead_bytes + LETTER_COST_BYTES
        return _batch_bytes(dead.count * each_bytes, max(each_bytes, head.each_size()[0]))

    async def take(self) -> DeadLetterBatch:
        holder = HolderHandle(self._queue.holders)
        result = await self._apply([op.TakeDeadLetters(holder.number)])
        deliveries = result.deliveries if isinstance(result, op.DeadLetters) else []
        dead_letters = [
            OutgoingDeadLetter(message_id, delivery.death, message, [])
            for delivery in deliveries
            for message_id, message in enumerate(delivery.messages, delivery.first)
            if delivery.death
        ]
        return DeadLetterBatch(holder, deliveries, dead_letters)

    async def settle(
        self, batch: DeadLetterBatch, waiting: dict[OutgoingDeadLetter, list[int]]
    ) -> None:
        """Add each dead letter in `waiting` to its backlogs, and settle the others."""
        ids = {letter.id for letter in waiting}
        if done := [span for each in batch.deliveries for span in _ranges_without(each, ids)]:
            batch.holder.settle(Outcome.DONE, done)
        if not self._is_replicated:
            for letter, names in waiting.items():
                record = WaitingDeadLetter(
                    letter.id, letter.size_bytes, letter.death, tuple(letter.confirmed_by)
                )
                self._local.add(record, names)
                self._holders[letter.id], self._copies[letter.id] = batch.holder, len(names)
        elif waiting:
            dead_letters = [
                (each.id, names, tuple(each.confirmed_by)) for each, names in waiting.items()
            ]
            await self._apply([op.AddToForwardingBacklogs(batch.holder.number, dead_letters)])

    # Backlogs

    def backlog_bytes(self, name: int, start: int, count: int) -> int:
        """About how much memory the result of `read` will take."""
        backlog = self.backlogs.get(name, ForwardingBacklog())
        records = backlog.read(start, min(count, DEAD_LETTER_BATCH))
        sizes = [record.size_bytes + LETTER_COST_BYTES for record in records]
        return _batch_bytes(sum(sizes), max(sizes, default=0))

    def read(self, name: int, start: int, count: int) -> list[OutgoingDeadLetter]:
        """Read at most one batch of a backlog from this node's log. Raises StorageError."""
        dead_letters: list[OutgoingDeadLetter] = []
        ids: set[int] = set()
        size_bytes = entries = 0
        backlog = self.backlogs.get(name, ForwardingBacklog())
        for record in backlog.read(start, min(count, DEAD_LETTER_BATCH)):
            entries += not dead_letters or entry_of(dead_letters[-1].id) != entry_of(record.id)
            if size_bytes >= DEAD_LETTER_BATCH_BYTES or entries > DEAD_LETTER_BATCH_RUNS:
                break
            # Rerouting can add an id to a backlog twice, but a move removes only one.
            if record.id in ids:
                break
            ids.add(record.id)
            [message] = self._machine.reader.messages(
                self._replica.operations_at, record.id, 1, show_bcc=True
            )
            dead_letters.append(
                OutgoingDeadLetter(record.id, record.death, message, list(record.confirmed_by))
            )
            size_bytes += dead_letters[-1].size_bytes
        return dead_letters

    async def move(self, operations: list[op.MoveFromForwardingBacklog]) -> None:
        if not self._is_replicated:
            for operation in operations:
                self._move_locally(operation)
        elif operations:
            await self._apply(operations)

    def _move_locally(self, operation: op.MoveFromForwardingBacklog) -> None:
        moves = dict(operation.dead_letters)
        for letter in self._local.move(operation.backlog, operation.start, moves):
            self._copies[letter.id] += len(moves[letter.id]) - 1
            if not self._copies[letter.id]:
                del self._copies[letter.id]
                self._holders.pop(letter.id).settle(Outcome.DONE, [(letter.id, 1)])


def _batch_bytes(waiting_bytes: int, largest_bytes: int) -> int:
    return min(waiting_bytes, 2 * DEAD_LETTER_BATCH_BYTES + largest_bytes)


def _ranges_without(delivery: op.Delivery, ids: set[int]) -> list[tuple[int, int]]:
    ranges, first, end = [], delivery.first, delivery.first + delivery.count
    gaps = [each for each in range(first, end) if each in ids] if ids else []
    for gap in (*gaps, end):
        if gap > first:
            ranges.append((first, gap - first))
        first = gap + 1
    return ranges
