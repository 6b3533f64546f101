"""Watches which side of a partition this node is on, and tells whoever asks."""

from collections.abc import Awaitable, Callable

import trio
from msgspec import Struct
from structlog.typing import FilteringBoundLogger

from cluster import partitions
from cluster.messenger import PeerMessenger, Procedure
from cluster.registry import METADATA_GROUP, Registry
from raft.replica import WallClock

CATCH_UP_TIMEOUT_S = 1.0
ASK_TIMEOUT_S = 0.5


class PartitionStatus(Struct):
    """Reports which nodes one node cannot reach, and whether it serves clients."""

    unreachable_since_ms: dict[str, int]
    is_cut_off: bool
    is_paused: bool
    mode: str
    mode_reason: str
    decision: str
    decided_at_ms: int


PARTITION_STATUS = Procedure("sighting", bool, PartitionStatus)


class PartitionMonitor:
    """Decides whether this node is cut off, and whether pause-minority then pauses it."""

    def __init__(
        self,
        messenger: PeerMessenger,
        registry: Callable[[], Registry],
        catch_up: Callable[[], Awaitable[None]],
        setting: str,
        clock: WallClock,
        log: FilteringBoundLogger,
    ) -> None:
        self.state = partitions.PartitionState()
        self.on_change: list[Callable[[], None]] = []  # When it is cut off, or no longer is.
        self.pauses = 0  # Since the node started.
        self._messenger, self._registry, self._catch_up = messenger, registry, catch_up
        self._setting, self._clock, self._log = setting, clock, log
        self._decided_at_ms = clock()
        self._reported: list[str] = []
        messenger.serve(PARTITION_STATUS, self._answer)

    @property
    def choice(self) -> partitions.ModeChoice:
        return partitions.resolve(self._setting, self._registry().state.automatic)

    @property
    def is_cut_off(self) -> bool:
        return self.state.is_cut_off

    @property
    def is_paused(self) -> bool:
        return partitions.is_paused(self.choice.mode, self.state)

    @property
    def may_confirm_by_name(self) -> bool:
        return partitions.may_confirm_by_name(self.choice.mode, self.state)

    @property
    def has_leader(self) -> bool:
        return METADATA_GROUP in self._messenger.raft.leader_router.leaders

    @property
    def is_settled(self) -> bool:
        """Whether it has reached every node, and had a leader, since before the last check."""
        has_recovered = not (self.state.score_s or self._reported)
        return has_recovered and self.has_leader and not self.unreachable()

    def unreachable(self) -> list[str]:
        near = self._messenger.reachable()
        return [name for name in self._registry().nodes if name not in near]

    async def check(self, elapsed_s: float) -> None:
        """Update the state. A stall of this node counts as one tick, however long it was."""
        if (unreachable := self.unreachable()) != self._reported:
            self._reported = unreachable
            if unreachable:
                self._log.warning("nodes are unreachable", nodes=unreachable)
            else:
                self._log.info("all nodes are reachable")
        state = partitions.step(self.state, self.has_leader, elapsed_s)
        if self.is_cut_off and not state.is_cut_off:
            with trio.move_on_after(CATCH_UP_TIMEOUT_S):
                await self._catch_up()
                self.adopt(state)
        else:
            self.adopt(state)

    def adopt(self, state: partitions.PartitionState) -> None:
        has_changed, self.state = state.is_cut_off != self.is_cut_off, state
        if has_changed:
            self._decided_at_ms = self._clock()
            self.pauses += self.is_paused
            mode = self.choice.mode
            report = self._log.warning if state.is_cut_off else self._log.info
            report(partitions.decision(mode, state), mode=mode, unreachable=self.unreachable())
            for listener in self.on_change:
                listener()

    def status(self) -> PartitionStatus:
        raft, now_ms, choice = self._messenger.raft, self._clock(), self.choice
        return PartitionStatus(
            {name: now_ms - round(1000 * raft.absent_s(name)) for name in self.unreachable()},
            self.is_cut_off,
            self.is_paused,
            choice.mode,
            choice.reason,
            partitions.decision(choice.mode, self.state),
            self._decided_at_ms,
        )

    async def _answer(self, _: bool) -> PartitionStatus:
        return self.status()

    async def statuses(self) -> dict[str, PartitionStatus]:
        """The status of every node that answers in time, this one included."""
        nodes = self._messenger.reachable()
        return await self._messenger.call_all(PARTITION_STATUS, True, ASK_TIMEOUT_S, nodes)
