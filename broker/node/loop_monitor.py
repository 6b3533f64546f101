"""Measures the turns of the event loop, and logs what a long one was doing."""

import gc
import signal
import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import FrameType

from structlog.typing import FilteringBoundLogger

from raft.turns import SLICE_S, TurnStatistics, TurnTimer

LONG_TURN_S = 0.1
SAMPLE_S = 0.04  # Of processor time, so an idle node is never interrupted.
CPU_CLOCK_EVERY_S = 0.01  # Reading it is a system call, so a turn's figure may be this much high.
LOG_EVERY_S = 1.0
FRAMES_SHOWN = 4
PACKAGES = ("broker", "cluster", "raft", "storage")
NOT_RUNNING = "waiting for the disk or for a processor"

_ROOT = Path(__file__).parents[2]


class LoopMonitor(TurnTimer):
    """A turn timer on the real clock, which also keeps statistics and reports long turns."""

    def __init__(self, statistics: TurnStatistics, log: FilteringBoundLogger) -> None:
        super().__init__(time.perf_counter)
        self._statistics, self._durations, self._log = statistics, statistics.durations, log
        self._started_s, self._started_cpu_s = time.perf_counter(), time.thread_time()
        self._cpu_read_at_s = self._started_s
        self._cause = ""
        # `_collecting_s` is the time that this turn has spent in garbage collection.
        self._collection_started_s = self._collecting_s = 0.0
        self._logged_at_s, self._logged_turn_s = 0.0, 0.0

    @contextmanager
    def finding_causes(self) -> Iterator[None]:
        """Sample the stack while the process is busy. Only the main thread may use this."""
        previous = signal.signal(signal.SIGPROF, self._sample)
        signal.siginterrupt(signal.SIGPROF, False)
        signal.setitimer(signal.ITIMER_PROF, SAMPLE_S, SAMPLE_S)
        gc.callbacks.append(self._on_collection)
        try:
            yield
        finally:
            gc.callbacks.remove(self._on_collection)
            signal.setitimer(signal.ITIMER_PROF, 0)
            signal.signal(signal.SIGPROF, previous)

    def after_io_wait(self, timeout: float) -> None:
        self._started_s = started_s = time.perf_counter()
        self._slice_ends_s = started_s + SLICE_S
        if started_s > self._cpu_read_at_s + CPU_CLOCK_EVERY_S:
            self._cpu_read_at_s, self._started_cpu_s = started_s, time.thread_time()
            self._collecting_s = 0.0

    def before_io_wait(self, timeout: float) -> None:
        turn_s = time.perf_counter() - self._started_s
        self._durations.observe(turn_s)
        if turn_s > SLICE_S:
            self._note_slow_turn(turn_s, min(turn_s, time.thread_time() - self._started_cpu_s))

    def _note_slow_turn(self, turn_s: float, cpu_s: float) -> None:
        statistics, cause, self._cause = self._statistics, self._cause, ""
        if 2 * self._collecting_s > cpu_s:
            cause = "garbage collection"
        statistics.longest_s = max(statistics.longest_s, turn_s)
        statistics.longest_cpu_s = max(statistics.longest_cpu_s, cpu_s)
        is_news = (
            self._started_s - self._logged_at_s > LOG_EVERY_S or turn_s > 2 * self._logged_turn_s
        )
        if turn_s >= LONG_TURN_S and is_news:
            self._logged_at_s, self._logged_turn_s = self._started_s, turn_s
            self._log.warning(
                "the event loop was held up",
                for_ms=round(1000 * turn_s),
                cpu_ms=round(1000 * cpu_s),
                cause=cause if cause and cpu_s >= SAMPLE_S else NOT_RUNNING,
            )

    def _sample(self, _signal: int, frame: FrameType | None) -> None:
        if frame and not self._cause and time.thread_time() - self._started_cpu_s >= SAMPLE_S:
            self._cause = _describe_stack(frame)

    def _on_collection(self, phase: str, _details: dict[str, int]) -> None:
        if phase == "start":
            self._collection_started_s = time.thread_time()
        else:
            self._collecting_s += time.thread_time() - self._collection_started_s


def _describe_stack(innermost: FrameType) -> str:
    """The innermost call, and the nearest of its callers that are Leveret's own."""
    calls: list[str] = []
    for frame, line in traceback.walk_stack(innermost):
        path = frame.f_code.co_filename.removeprefix(f"{_ROOT}/")
        if not calls or (path.partition("/")[0] in PACKAGES and len(calls) < FRAMES_SHOWN):
            calls.append(f"{frame.f_code.co_qualname} ({path}:{line})")
    return ", called by ".join(calls)
