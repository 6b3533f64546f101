"""The consumer timeout: finds whoever keeps a delivery unsettled for too long."""

from collections.abc import Callable
from functools import partial

import trio

from broker.core.shared_prefetch import SharedPrefetch
from broker.core.unacked import DeliveryRange, Recipient, UnackedDeliveries
from broker.model.message import Outcome
from broker.queues.base import TransactionalHolder
from broker.queues.fifo.subscription import HolderHandle
from broker.timers import Timers
from raft.client import OnResult
from raft.scheduler import BatchScheduler

CHECK_S = 1.0  # Only while the channel has unsettled deliveries.


class _TimedOutDeliveries(TransactionalHolder):
    """Holds the deliveries that were taken back, so that a late ack names a known tag."""

    is_taken_back = True

    def settle(self, outcome: Outcome, ranges: list[tuple[int, int]]) -> None:
        """They are no longer the client's to settle."""

    def annotate(self, first: int, count: int, annotations: dict[str, bytes]) -> None:
        """Nor are they the client's to change."""

    def commit(self, on_done: Callable[[bool], None]) -> None:
        on_done(False)

    def release(self, on_done: OnResult | None = None) -> None:
        if on_done:
            on_done(None)


_TIMED_OUT = _TimedOutDeliveries()


class ConsumerTimeouts:
    """Watches a channel's unsettled deliveries, and takes back those that are overdue."""

    def __init__(
        self,
        unacked: UnackedDeliveries,
        prefetch: SharedPrefetch,
        timers: Timers,
        scheduler: BatchScheduler,
        on_overdue: Callable[[Recipient], None],
    ) -> None:
        self.is_watching = False
        self._unacked, self._prefetch, self._on_overdue = unacked, prefetch, on_overdue
        self._timers, self._scheduler = timers, scheduler
        # For each recipient seen so far in this check.
        self._is_overdue: dict[Recipient, bool] = {}

    def watch(self) -> None:
        self.is_watching = True
        self._timers.call_within(self, CHECK_S, self._begin_check)

    def _begin_check(self) -> None:
        self._scheduler.soon(partial(self._check_after, 0))

    def _check_after(self, tag: int) -> None:
        """Check the deliveries after `tag`, oldest first.

        A recipient's oldest delivery decides whether all of its deliveries are overdue.
        """
        now_s, is_overdue = trio.current_time(), self._is_overdue
        while spans := self._unacked.block_after(tag):
            tag = spans[-1].first_tag
            for span in spans:
                if recipient := span.recipient:
                    if is_first := recipient not in is_overdue:
                        is_overdue[recipient] = now_s - span.since_s >= recipient.timeout_s
                    if is_overdue[recipient]:
                        self._take_back(span)
                        if is_first:
                            self._on_overdue(recipient)
            if self._scheduler.turn.is_over():
                self._scheduler.next(partial(self._check_after, tag))
                return
        self._is_overdue, self.is_watching = {}, False
        if any(span.recipient for span in self._unacked):
            self.watch()

    def _take_back(self, span: DeliveryRange) -> None:
        if isinstance(span.holder, HolderHandle) and not span.holder.is_taken_back:
            span.holder.withdraw()
        if span.is_consumed:
            self._prefetch.free(span.count)
        span.holder, span.is_consumed, span.recipient = _TIMED_OUT, False, None
