"""Finds, in the history, the disks that are slow or that will soon be full."""

from itertools import pairwise

from broker.diagnosis.wording import count, duration, size
from broker.history.series import STEP_S
from broker.history.tables import HistoryTables
from broker.model.findings import Finding, Report, Severity
from raft.replica import WallClock

SLOW_SYNC_MS, FEWEST_SYNCS, SYNCS_WATCHED_S = 100, 3, 30
FULL_WITHIN_S = 6 * 3600
# The last hour shows a slow trend best, and the last five minutes a sudden one.
TRENDS_S, TREND_PARTS = (3600, 300), 5


class DiskCheck:
    """Examines this node's disk."""

    def __init__(self, node: str, history: HistoryTables, clock: WallClock) -> None:
        self._node, self._history, self._clock = node, history, clock

    async def diagnose(self, report: Report) -> None:
        for finding in (self._slow(), self._filling()):
            if finding:
                report.add(finding)

    def _last(self, figure: str, span_s: int) -> list[int]:
        """Its value at each step of that span, the oldest first, as far as it is known."""
        now_s = self._clock() // 1000
        times = range(now_s - span_s + STEP_S, now_s + 1, STEP_S)
        return list(self._history.nodes.read(self._node, figure, times).values())

    def _slow(self) -> Finding | None:
        syncs, total_ms = (
            values[-1] - values[0] if (values := self._last(figure, SYNCS_WATCHED_S)) else 0
            for figure in ("syncs", "sync_ms")
        )
        if syncs < FEWEST_SYNCS or total_ms < syncs * SLOW_SYNC_MS:
            return None
        return Finding(
            "disk_slow",
            Severity.PROBLEM,
            f"The disk of node '{self._node}' is slow: "
            f"its last {count(syncs, 'sync')} took {total_ms // syncs:,} ms on average.",
            "Every confirm waits for a sync on a majority of its queue's replicas.",
            "Look for other programs that use the disk, and for a volume that has used up its "
            "allowance of operations. Or move the node to a faster disk.",
            node=self._node,
        )

    def _filling(self) -> Finding | None:
        for span_s in TRENDS_S:
            free = self._last("disk_free", span_s)
            if len(free) < span_s // STEP_S:
                continue
            room_bytes = free[-1] - self._last("disk_free_limit", STEP_S)[-1]
            rate = steady_fall(free) / STEP_S
            if 0 < room_bytes < rate * FULL_WITHIN_S:
                return Finding(
                    "disk_filling",
                    Severity.RISK,
                    f"The disk of node '{self._node}' will be full in about "
                    f"{duration(room_bytes / rate)}, and publishers will then be blocked.",
                    f"For the last {duration(span_s)} it has lost {size(rate * 3600)} an hour, and "
                    f"{size(room_bytes)} is left above its limit.",
                    "Find what grows with `leveret ctl list_queues name message_bytes`. Add "
                    "consumers, limit the retention of streams, or enlarge the disk.",
                    node=self._node,
                )
        return None


def steady_fall(values: list[int]) -> float:
    """By how much the values fall at each step, or 0 unless they fall throughout.

    Free space swings as log files fill and are removed, so only the peak of each part counts.
    """
    length = len(values) // TREND_PARTS
    peaks = [max(values[at : at + length]) for at in range(0, length * TREND_PARTS, length)]
    return max(0, min(earlier - later for earlier, later in pairwise(peaks))) / length
