"""The time that goes into log entries, and so decides when messages expire and streams are trimmed.

One node's wall clock may be wrong, so this time follows the majority of the nodes. Between
readings, and without a majority, it advances by the monotonic clock.
"""

from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple, Protocol

import trio
from msgspec import msgpack
from structlog.typing import FilteringBoundLogger

from cluster.alarms import CLOCK_SKEW, FaultAlarms
from cluster.messenger import PeerMessenger, Procedure, Signal
from cluster.node_storage import NodeStorage
from raft.periods import period_end
from raft.replica import WallClock
from storage.errors import DamageError, ShortageError

RECORD_NAME = "clock"
READ_EVERY_S = 10.0
READ_TIMEOUT_S = 1.0  # A slower answer would be too imprecise.
SAVE_EVERY_S = 60.0
TOLERANCE_MS = 1000  # Clocks that are this close count as equal.
SKEW_ALARM_MS = 5000
SETTLE_S = 1.0  # A large step waits this long, in case one of the readings is out of date.
# After a restart, a node's own clock may move the saved time forward by at most this much.
TRUSTED_DOWNTIME_MS = 5 * 60_000


class ClockReading(NamedTuple):
    """A node's wall clock, and its agreed time if a majority has confirmed that since its start."""

    wall_ms: int
    agreed_ms: int | None

    def shifted(self, by_ms: int) -> "ClockReading":
        agreed_ms = None if self.agreed_ms is None else self.agreed_ms + by_ms
        return ClockReading(self.wall_ms + by_ms, agreed_ms)


READ_CLOCK = Procedure("read-clock", bool, ClockReading)
CLOCK_JUMPED = Signal("clock-jumped", bool)


def majority_range(clocks_ms: Sequence[int], node_count: int) -> tuple[int, int] | None:
    """The latest time that a majority has reached, and the earliest that a majority has not passed.

    While only a minority of the clocks is wrong, the true time lies between the two.
    """
    majority, ordered = node_count // 2 + 1, sorted(clocks_ms)
    if len(ordered) < majority:
        return None
    return ordered[-majority], ordered[majority - 1]


class WorkerClock(Protocol):
    """Tells a worker the agreed time, and how far the machine's own clock is from it."""

    @property
    def skew_ms(self) -> int: ...

    @property
    def is_settled(self) -> bool: ...

    def now_ms(self) -> int: ...
    def review(self) -> None: ...


class AgreedClock:
    """Reads the peers' clocks and offers the time that the majority agrees on.

    It keeps each time as an offset from this node's monotonic clock, so readings do not age.
    """

    def __init__(
        self,
        wall_clock: WallClock,
        messenger: PeerMessenger,
        storage: NodeStorage,
        alarms: FaultAlarms,
        log: FilteringBoundLogger,
    ) -> None:
        self._wall_clock, self._messenger, self._storage = wall_clock, messenger, storage
        self._alarms, self._log = alarms, log
        self._own_offset_ms = wall_clock() - monotonic_ms()
        self._offset_ms = self._time_at_start_ms() - monotonic_ms()
        self._is_confirmed = False
        self._peers: dict[str, ClockReading] = {}
        self._step_due_at: float | None = None
        self._reading_wanted = trio.Event()
        messenger.serve(READ_CLOCK, self._answer)
        messenger.listen(CLOCK_JUMPED, lambda sender, _: self._read_again(sender))
        messenger.on_peer_change.append(self._read_again)

    def now_ms(self) -> int:
        if not self._storage.identity.others:  # A one-node cluster trusts itself.
            return self._wall_clock()
        return self._offset_ms + monotonic_ms()

    @property
    def offset_ms(self) -> int | None:
        """The agreed time minus the monotonic clock. None while the wall clock is trusted."""
        return self._offset_ms if self._storage.identity.others else None

    @property
    def skew_ms(self) -> int:
        """How far this node's wall clock is ahead of the agreed time."""
        return self._own_offset_ms - self._offset_ms

    def _time_at_start_ms(self) -> int:
        wall_ms = self._wall_clock()
        with suppress(DamageError):  # The peers will tell the time anyway.
            if record := self._storage.directory.read_record(RECORD_NAME):
                saved_ms = msgpack.decode(record, type=int)
                return min(max(wall_ms, saved_ms), saved_ms + TRUSTED_DOWNTIME_MS)
        return wall_ms

    # Agreeing

    @property
    def is_settled(self) -> bool:
        """Whether no step is due, and the wall clock has not jumped since the last review."""
        jump_ms = self._wall_clock() - monotonic_ms() - self._own_offset_ms
        return self._step_due_at is None and abs(jump_ms) <= TOLERANCE_MS

    def review(self) -> None:
        """Called after each reading, and several times a second unless the clock is settled."""
        before_ms, self._own_offset_ms = self._own_offset_ms, self._wall_clock() - monotonic_ms()
        if abs(self._own_offset_ms - before_ms) > TOLERANCE_MS:
            self._messenger.tell_all(CLOCK_JUMPED, True)
        self._follow_majority()
        is_skewed = self._is_confirmed and abs(self.skew_ms) > SKEW_ALARM_MS
        if is_skewed and CLOCK_SKEW not in self._alarms.of(self._messenger.name):
            self._log.warning("this node's clock is wrong, and is ignored", skew_ms=self.skew_ms)
        self._alarms.set(CLOCK_SKEW, is_skewed)

    def _follow_majority(self) -> None:
        identity = self._storage.identity
        if identity.founding is None:
            return
        peers = [reading for node, reading in self._peers.items() if node in identity.others]
        for reading in peers:
            if not self._is_confirmed and reading.agreed_ms is not None:
                self._offset_ms, self._is_confirmed = reading.agreed_ms, True
        clocks_ms = [self._own_offset_ms, *(reading.wall_ms for reading in peers)]
        if (bounds := majority_range(clocks_ms, 1 + len(identity.others))) is None:
            self._step_due_at = None
            return
        low_ms, high_ms = bounds
        target_ms = min(max(self._offset_ms, low_ms), high_ms)
        if abs(self._own_offset_ms - target_ms) <= TOLERANCE_MS:
            target_ms = self._own_offset_ms  # It is more precise than any reading.
        if self._may_step_to(target_ms):
            self._offset_ms = target_ms
            self._is_confirmed |= high_ms - low_ms <= SKEW_ALARM_MS

    def _may_step_to(self, target_ms: int) -> bool:
        is_large = abs(target_ms - self._offset_ms) > TOLERANCE_MS
        if not (is_large and self._is_confirmed and self._storage.identity.others):
            self._step_due_at = None
            return True
        if self._step_due_at is None:
            self._step_due_at = trio.current_time() + SETTLE_S
            self._reading_wanted.set()
        return trio.current_time() >= self._step_due_at

    # Reading and saving

    async def read_forever(self) -> None:
        while True:
            self._reading_wanted = trio.Event()
            async with trio.open_nursery() as nursery:
                for node in self._messenger.peers:
                    nursery.start_soon(self._read, node)
            with trio.move_on_at(period_end(READ_EVERY_S)):
                await self._reading_wanted.wait()

    async def _read(self, node: str) -> None:
        asked_at_ms, reading = monotonic_ms(), None
        with trio.move_on_after(READ_TIMEOUT_S), suppress(ConnectionError):
            reading = await self._messenger.call(node, READ_CLOCK, True)
        round_trip_ms = monotonic_ms() - asked_at_ms
        if reading and round_trip_ms <= 1000 * READ_TIMEOUT_S:  # This node may have been frozen.
            self._peers[node] = reading.shifted(-(asked_at_ms + round_trip_ms // 2))
            self.review()

    def _read_again(self, node: str) -> None:
        self._peers.pop(node, None)
        self._reading_wanted.set()

    async def _answer(self, _: bool) -> ClockReading:
        """Answer from the last review, so that peers never see a jump that was not announced."""
        offsets = ClockReading(self._own_offset_ms, self._offset_ms if self._is_confirmed else None)
        return offsets.shifted(monotonic_ms())

    async def save_forever(self) -> None:
        """Save the time regularly, for a node that restarts and finds no majority."""
        while True:
            if not (self._is_confirmed and self._storage.identity.others):
                await trio.sleep(SETTLE_S)
                continue
            with suppress(ShortageError):
                record = msgpack.encode(self.now_ms())
                await self._storage.directory.save_record(RECORD_NAME, record)
            await trio.sleep(SAVE_EVERY_S)


def monotonic_ms() -> int:
    return int(trio.current_time() * 1000)
