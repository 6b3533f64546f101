"""Publishes dead letters to their targets, and collects the confirms."""

from collections import Counter, deque
from collections.abc import Callable
from functools import cached_property, partial
from itertools import groupby
from typing import NamedTuple

from broker.model.message import Message
from broker.pacing import paced
from broker.queues.base import PublishReceipt, RouteTarget
from broker.queues.fifo.dead_letter_routing import OutgoingDeadLetter
from broker.queues.fifo.forwarding_budget import LETTER_COST_BYTES, ForwardingBudget
from broker.queues.shared_messages import SharedMessages, is_worth_sharing

OPERATION_COST_BYTES = 1 << 10
SHARED_LETTER_COST_BYTES = 32  # For each target: a size in the operation, and two references.


class _Part(NamedTuple):
    """Consecutive dead letters that make one operation."""

    dead_letters: list[OutgoingDeadLetter]
    messages: list[Message]
    size_bytes: int


class OutgoingBatch:
    """Prepares dead letters once for all the targets that get the same ones."""

    def __init__(self, dead_letters: list[OutgoingDeadLetter], targets: int = 1) -> None:
        self.dead_letters, self._targets = dead_letters, targets
        self._unanswered = 0  # How many attempts with this batch are unanswered.

    @cached_property
    def parts(self) -> list[_Part]:
        """Split the batch into operations.

        A queue stores either all of an operation or a prefix of it, so the order is kept.
        """
        parts = []
        for _, group in groupby(self.dead_letters, key=lambda letter: letter.metadata):
            alike = list(group)
            messages = [letter.outgoing for letter in alike]
            size_bytes = sum([len(properties) + len(body) for _, properties, body in messages])
            if is_worth_sharing(size_bytes, self._targets):
                messages = SharedMessages(messages)
            parts.append(_Part(alike, messages, size_bytes))
        return parts

    @cached_property
    def shared(self) -> list[SharedMessages]:
        return [part.messages for part in self.parts if isinstance(part.messages, SharedMessages)]

    @cached_property
    def size_bytes(self) -> int:
        message_bytes = sum(part.size_bytes for part in self.parts)
        return message_bytes + LETTER_COST_BYTES * len(self.dead_letters)

    @cached_property
    def _copy_bytes(self) -> int:
        """The memory that each target needs in addition to the one copy of the batch."""
        unshared = (part for part in self.parts if not isinstance(part.messages, SharedMessages))
        fixed_bytes = OPERATION_COST_BYTES * len(self.parts)
        fixed_bytes += SHARED_LETTER_COST_BYTES * len(self.dead_letters)
        return fixed_bytes + sum(part.size_bytes for part in unshared)

    def count_attempt(self, step: int) -> int:
        """Count an attempt as begun or answered, and return the memory that it takes or frees."""
        was_unused, self._unanswered = not self._unanswered, self._unanswered + step
        is_only_one = was_unused or not self._unanswered
        return self._copy_bytes + (self.size_bytes if is_only_one else 0)


class ForwardAttempt:
    """Publishes some dead letters to one target once, and records which were confirmed."""

    def __init__(
        self,
        target: RouteTarget,
        batch: OutgoingBatch,
        budget: ForwardingBudget,
        on_done: Callable[[], None],
    ) -> None:
        self.confirmed: list[int] = []  # Their ids.
        self.count = len(batch.dead_letters)
        self._group, self._budget, self._on_done = target.record.group, budget, on_done
        self._unanswered = len(batch.parts)
        budget.charge(self._group, batch.size_bytes, batch.count_attempt(1))
        for part in batch.parts:
            letters = part.dead_letters
            receipt = PublishReceipt(len(letters), 1, partial(self._on_answer, batch, letters))
            target.publish(part.messages, part.size_bytes, letters[0].metadata, receipt)

    @property
    def is_done(self) -> bool:
        return not self._unanswered

    def _on_answer(
        self, batch: OutgoingBatch, letters: list[OutgoingDeadLetter], receipt: PublishReceipt
    ) -> None:
        for letter in letters[: receipt.accepted]:
            letter.confirmed_by.append(self._group)
            self.confirmed.append(letter.id)
        self._unanswered -= 1
        if self.is_done:
            self._budget.release(self._group, batch.size_bytes, batch.count_attempt(-1))
            self._on_done()


async def batches_by_target(
    dead_letters: list[OutgoingDeadLetter],
) -> dict[RouteTarget, OutgoingBatch]:
    """Targets that get the same dead letters share a batch."""
    stretches = [list(alike) for _, alike in groupby(dead_letters, lambda letter: letter.targets)]
    wanted: dict[RouteTarget, list[int]] = {}
    async for number, stretch in paced(enumerate(stretches)):
        for target in stretch[0].targets:
            wanted.setdefault(target, []).append(number)
    batches = {
        numbers: OutgoingBatch([letter for n in numbers for letter in stretches[n]], targets)
        async for numbers, targets in paced(Counter(map(tuple, wanted.values())).items())
    }
    return {target: batches[tuple(numbers)] for target, numbers in wanted.items()}


async def start_attempts(
    batches: dict[RouteTarget, OutgoingBatch],
    budget: ForwardingBudget,
    on_done: Callable[[], None],
    started: dict[int, ForwardAttempt],
) -> None:
    """Start an attempt for each target once there is room, and put it in `started` by its group.

    If this is cancelled, the other targets have been sent nothing.
    """
    waiting = deque(batches.items())
    # These batches' payloads are retained, so that none is sent over a link twice.
    retained: dict[OutgoingBatch, None] = {}
    try:
        while waiting:
            answered = budget.next_answer
            async for _ in paced(range(len(waiting))):
                if budget.is_full:
                    break
                target, batch = waiting.popleft()
                if budget.is_full_for(target.record.group):
                    waiting.append((target, batch))
                    continue
                for messages in () if batch in retained else batch.shared:
                    messages.payload.retain()
                retained[batch] = None
                started[target.record.group] = ForwardAttempt(target, batch, budget, on_done)
            if waiting:
                await answered.wait()
    finally:
        for messages in (messages for batch in retained for messages in batch.shared):
            messages.payload.release()
