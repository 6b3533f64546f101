"""Matches a broker's acks and nacks to the batches that a channel has published."""

from collections import deque

from broker.bridges.ends import Confirmation
from broker.bridges.errors import RemoteError
from broker.model.errors import BrokerError


class _Batch:
    """Knows which messages of one batch are still unanswered."""

    def __init__(self, first_tag: int, count: int) -> None:
        self.first_tag, self.confirmation = first_tag, Confirmation(count)
        self._answered_before = 0  # All positions before this one are answered,
        self._answered_later: set[int] = set()  # and so are these.

    def answer_through(self, tag: int, is_ack: bool) -> None:
        stop = min(tag + 1 - self.first_tag, self.confirmation.count)
        positions = range(self._answered_before, stop)
        self._answered_before = max(self._answered_before, stop)
        later = self._answered_later
        self.confirmation.answer(
            [each for each in positions if each not in later] if later else positions, is_ack
        )

    def answer_one(self, tag: int, is_ack: bool) -> None:
        position = tag - self.first_tag
        if position >= self._answered_before and position not in self._answered_later:
            self._answered_later.add(position)
            self.confirmation.answer([position], is_ack)


class PendingConfirms:
    """Numbers a channel's publishes, and completes the confirmation of each batch."""

    def __init__(self) -> None:
        self._next_tag = 1
        self._batches: deque[_Batch] = deque()

    def expect(self, count: int) -> Confirmation:
        self._batches.append(batch := _Batch(self._next_tag, count))
        self._next_tag += count
        return batch.confirmation

    def answer(self, tag: int, multiple: bool, is_ack: bool) -> None:
        """Raises RemoteError. Of two answers for one message, the first counts."""
        if tag >= self._next_tag:
            raise RemoteError(f"it has confirmed message {tag}, which was never sent")
        if multiple and not tag:
            tag = self._next_tag - 1
        for batch in self._batches:
            if batch.first_tag > tag:
                break
            if multiple:
                batch.answer_through(tag, is_ack)
            elif tag < batch.first_tag + batch.confirmation.count:
                batch.answer_one(tag, is_ack)
        while self._batches and self._batches[0].confirmation.is_complete:
            self._batches.popleft()

    def fail(self, error: BrokerError) -> None:
        while self._batches:
            if not (confirmation := self._batches.popleft().confirmation).is_complete:
                confirmation.fail(error)
