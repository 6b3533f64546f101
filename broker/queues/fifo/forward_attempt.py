"""Publishes dead letters to a target, and collects its confirms."""

from collections.abc import Callable
from functools import partial
from itertools import groupby

from broker.queues.base import PublishReceipt, RouteTarget
from broker.queues.fifo.dead_letter_routing import OutgoingDeadLetter


class ForwardAttempt:
    """Publishes some dead letters to one target once, and records which were confirmed."""

    def __init__(
        self,
        target: RouteTarget,
        dead_letters: list[OutgoingDeadLetter],
        on_done: Callable[[], None],
    ) -> None:
        self.dead_letters = dead_letters
        self.confirmed: list[OutgoingDeadLetter] = []
        self._group, self._on_done = target.record.group, on_done
        # A queue stores all of an operation or a prefix of it, which keeps the order.
        parts = [
            list(alike) for _, alike in groupby(dead_letters, key=lambda letter: letter.metadata)
        ]
        self._unanswered = len(parts)
        for part in parts:
            messages = [letter.outgoing for letter in part]
            size_bytes = sum([len(properties) + len(body) for _, properties, body in messages])
            receipt = PublishReceipt(len(part), 1, partial(self._on_answer, part))
            target.publish(messages, size_bytes, part[0].metadata, receipt)

    @property
    def is_done(self) -> bool:
        return not self._unanswered

    def _on_answer(self, part: list[OutgoingDeadLetter], receipt: PublishReceipt) -> None:
        for letter in part[: receipt.accepted]:
            letter.confirmed_by.append(self._group)
            self.confirmed.append(letter)
        self._unanswered -= 1
        if self.is_done:
            self._on_done()
