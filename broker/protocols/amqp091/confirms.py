"""Numbers a channel's publishes, and confirms them with as few frames as possible."""

from collections import deque
from collections.abc import Callable
from functools import partial
from itertools import takewhile

from broker.core.guard import Guard
from broker.protocols.amqp091.frames import confirm_frame
from broker.transport.output import SocketOutput

MOST_SINGLE_NACKS = 100  # If more of the oldest publishes are refused, one frame covers them.


class ConfirmRange:
    """Consecutive publishes that are confirmed together."""

    __slots__ = ("accepted", "count", "first", "is_answered")

    def __init__(self, first: int, count: int) -> None:
        self.first, self.count = first, count
        self.accepted: int | None = None
        self.is_answered = False


class ConfirmTracker:
    """Gives each publish its delivery tag, and turns the queues' answers into acks and nacks."""

    def __init__(self, output: SocketOutput, channel: int, guard: Guard) -> None:
        self._output, self._channel, self._flush_job = output, channel, guard(self.flush)
        self._next_tag = 1
        self._open: deque[ConfirmRange] = deque()
        self._resolved: list[ConfirmRange] = []
        self._is_closed = False

    @property
    def unconfirmed(self) -> int:
        return sum(tags.count for tags in self._open if not tags.is_answered)

    def expect(self, count: int) -> Callable[[int], None]:
        tags = ConfirmRange(self._next_tag, count)
        self._next_tag += count
        self._open.append(tags)
        return partial(self._resolve, tags)

    def _resolve(self, tags: ConfirmRange, accepted: int) -> None:
        """Record that the first `accepted` messages were stored, and the rest refused."""
        tags.accepted = accepted
        if not self._resolved:
            self._output.scheduler.soon(self._flush_job)
        self._resolved.append(tags)

    def close(self) -> None:
        self.flush()
        self._is_closed = True

    def flush(self) -> None:
        """Send the confirms that are ready.

        Nacks go first, so that one multiple ack can cover the rest up to the oldest open tag.
        """
        resolved, self._resolved = self._resolved, []
        if self._is_closed or not resolved:
            return
        frames, covered_tag = self._nack_oldest() if self._open[0].accepted == 0 else [], 0
        while self._open and (accepted := self._open[0].accepted) is not None:
            tags = self._open.popleft()
            if accepted and not tags.is_answered:
                covered_tag = tags.first + accepted - 1
        for tags in resolved:
            if tags.is_answered:
                continue
            tags.is_answered = True
            first_refused = tags.first + (tags.accepted or 0)
            first = tags.first if tags.first > covered_tag else first_refused
            for tag in range(first, tags.first + tags.count):
                frames.append(confirm_frame(self._channel, tag, False, tag < first_refused))
        if covered_tag:
            is_single = len(resolved) == 1 and resolved[0].count == 1
            frames.append(confirm_frame(self._channel, covered_tag, not is_single, True))
        self._output.write(b"".join(frames))

    def _nack_oldest(self) -> list[bytes]:
        """Return one multiple nack for the oldest publishes, if many of them were refused.

        That happens when a queue goes down and refuses all its unconfirmed messages at once.
        """
        oldest = takewhile(lambda tags: tags.accepted == 0 or tags.is_answered, self._open)
        refused = [tags for tags in oldest if not tags.is_answered]
        if sum(tags.count for tags in refused) <= MOST_SINGLE_NACKS:
            return []
        for tags in refused:
            tags.is_answered = True
        last_tag = refused[-1].first + refused[-1].count - 1
        return [confirm_frame(self._channel, last_tag, multiple=True, ack=False)]
