"""The consumer timeout: finds whoever keeps a delivery unsettled for too long."""

from collections.abc import Callable

import trio

from broker.queues.base import Transactional
from broker.queues.operations import Outcome
from broker.queues.subscription import Hold
from broker.session.unacked import Taker, Unacked
from broker.timers import Timers
from raft.client import OnResult

CHECK_S = 1.0  # Only while the channel has unsettled deliveries.


class _Lapsed(Transactional):
    """Holds the deliveries that were taken back, so that a late ack names a known tag."""

    is_taken_back = True

    def settle(self, outcome: Outcome, ranges: list[tuple[int, int]]) -> None:
        """They are no longer the client's to settle."""

    def commit(self, on_done: Callable[[bool], None]) -> None:
        on_done(False)

    def release(self, on_done: OnResult | None = None) -> None:
        if on_done:
            on_done(None)


class Watchdog:
    def __init__(
        self, unacked: Unacked, timers: Timers, on_overdue: Callable[[Taker], None]
    ) -> None:
        self.is_watching = False
        self._unacked, self._timers, self._on_overdue = unacked, timers, on_overdue

    def watch(self) -> None:
        self.is_watching = True
        self._timers.ring_within(self, CHECK_S, self._check)

    def _check(self) -> None:
        oldest_s = {span.taker: span.since_s for span in reversed(self._unacked.spans)}
        now_s, self.is_watching = trio.current_time(), False
        for taker, since_s in oldest_s.items():
            if taker is None:
                continue
            if now_s - since_s >= taker.timeout_s:
                self._on_overdue(taker)
            else:
                self.watch()

    def take_back(self, taker: Taker) -> int:
        """Requeue all that it has. Returns how much of the channel's prefetch that frees."""
        spans = [span for span in self._unacked.spans if span.taker is taker]
        for holding in dict.fromkeys(span.holding for span in spans):
            if isinstance(holding, Hold):
                holding.withdraw()
        freed = sum(span.count for span in spans if span.is_consumed)
        lapsed = _Lapsed()
        for span in spans:
            span.holding, span.is_consumed, span.taker = lapsed, False, None
        return freed
