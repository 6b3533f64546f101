"""The consumer timeout: finds whoever keeps a delivery unsettled for too long."""

from collections.abc import Callable

import trio

from broker.core.unacked import Recipient, UnackedDeliveries
from broker.model.message import Outcome
from broker.queues.base import TransactionalHolder
from broker.queues.fifo.subscription import HolderHandle
from broker.timers import Timers
from raft.client import OnResult

CHECK_S = 1.0  # Only while the channel has unsettled deliveries.


class _TimedOutDeliveries(TransactionalHolder):
    """Holds the deliveries that were taken back, so that a late ack names a known tag."""

    is_taken_back = True

    def settle(self, outcome: Outcome, ranges: list[tuple[int, int]]) -> None:
        """They are no longer the client's to settle."""

    def commit(self, on_done: Callable[[bool], None]) -> None:
        on_done(False)

    def release(self, on_done: OnResult | None = None) -> None:
        if on_done:
            on_done(None)


class ConsumerTimeouts:
    """Watches a channel's unsettled deliveries, and takes back those that are overdue."""

    def __init__(
        self, unacked: UnackedDeliveries, timers: Timers, on_overdue: Callable[[Recipient], None]
    ) -> None:
        self.is_watching = False
        self._unacked, self._timers, self._on_overdue = unacked, timers, on_overdue

    def watch(self) -> None:
        self.is_watching = True
        self._timers.call_within(self, CHECK_S, self._check)

    def _check(self) -> None:
        oldest_s = {span.recipient: span.since_s for span in reversed(self._unacked.spans)}
        now_s, self.is_watching = trio.current_time(), False
        for recipient, since_s in oldest_s.items():
            if recipient is None:
                continue
            if now_s - since_s >= recipient.timeout_s:
                self._on_overdue(recipient)
            else:
                self.watch()

    def take_back(self, recipient: Recipient) -> int:
        """Requeue all that it has. Returns how much of the channel's prefetch that frees."""
        spans = [span for span in self._unacked.spans if span.recipient is recipient]
        for holder in dict.fromkeys(span.holder for span in spans):
            if isinstance(holder, HolderHandle):
                holder.withdraw()
        freed = sum(span.count for span in spans if span.is_consumed)
        timed_out = _TimedOutDeliveries()
        for span in spans:
            span.holder, span.is_consumed, span.recipient = timed_out, False, None
        return freed
