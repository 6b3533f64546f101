"""Publishes letters to a target, and collects its answers."""

from collections.abc import Callable
from functools import partial
from itertools import groupby

from broker.queues.base import Receipt, Target
from broker.queues.letters import Letter


class Attempt:
    """One try at storing some letters in one target. It notes each confirm in its letter."""

    def __init__(self, target: Target, letters: list[Letter], on_done: Callable[[], None]) -> None:
        self.letters = letters
        self.confirmed: list[Letter] = []
        self._group, self._on_done = target.record.group, on_done
        # A queue stores the beginning of an operation or all of it, which keeps the order.
        parts = [list(alike) for _, alike in groupby(letters, key=lambda letter: letter.traits)]
        self._unanswered = len(parts)
        for part in parts:
            messages = [letter.outgoing for letter in part]
            size_bytes = sum([len(properties) + len(body) for _, properties, body in messages])
            receipt = Receipt(len(part), 1, partial(self._on_answer, part))
            target.publish(messages, size_bytes, part[0].traits, receipt)

    @property
    def is_done(self) -> bool:
        return not self._unanswered

    def _on_answer(self, part: list[Letter], receipt: Receipt) -> None:
        for letter in part[: receipt.accepted]:
            letter.served.append(self._group)
            self.confirmed.append(letter)
        self._unanswered -= 1
        if self.is_done:
            self._on_done()
