"""Watches which side of a partition this node is on, and tells whoever asks."""

from collections.abc import Awaitable, Callable

import trio
from msgspec import Struct
from structlog.typing import FilteringBoundLogger

from cluster import partitions
from cluster.messenger import Messenger, Procedure
from cluster.registry import METADATA_GROUP, Registry
from raft.group import WallClock

CATCH_UP_TIMEOUT_S = 1.0
ASK_TIMEOUT_S = 0.5


class Sighting(Struct):
    """What one node sees, and what it has made of that."""

    unreachable_since_ms: dict[str, int]
    is_cut_off: bool
    is_paused: bool
    mode: str
    mode_reason: str
    decision: str
    decided_at_ms: int


SIGHTING = Procedure("sighting", bool, Sighting)


class Lookout:
    def __init__(
        self,
        messenger: Messenger,
        registry: Callable[[], Registry],
        catch_up: Callable[[], Awaitable[None]],
        setting: str,
        clock: WallClock,
        log: FilteringBoundLogger,
    ) -> None:
        self.stance = partitions.Stance()
        self.pauses = 0  # Since the node started.
        self._messenger, self._registry, self._catch_up = messenger, registry, catch_up
        self._setting, self._clock, self._log = setting, clock, log
        self._decided_at_ms = clock()
        self._reported: list[str] = []
        messenger.serve(SIGHTING, self._answer)

    @property
    def choice(self) -> partitions.Choice:
        return partitions.resolve(self._setting, self._registry().state.automatic)

    @property
    def is_cut_off(self) -> bool:
        return self.stance.is_cut_off

    @property
    def is_paused(self) -> bool:
        return partitions.is_paused(self.choice.mode, self.stance)

    @property
    def has_leader(self) -> bool:
        return METADATA_GROUP in self._messenger.host.switchboard.leaders

    def unreachable(self) -> list[str]:
        near = (self._messenger.host.node, *self._messenger.peers)
        return [name for name in self._registry().nodes if name not in near]

    async def look(self, elapsed_s: float) -> None:
        """The caller counts a stall of this node as one tick, however long it was."""
        if (unreachable := self.unreachable()) != self._reported:
            self._reported = unreachable
            if unreachable:
                self._log.warning("nodes are unreachable", nodes=unreachable)
            else:
                self._log.info("all nodes are reachable")
        stance = partitions.step(self.stance, self.has_leader, elapsed_s)
        if self.is_cut_off and not stance.is_cut_off:
            with trio.move_on_after(CATCH_UP_TIMEOUT_S):
                await self._catch_up()
                self.adopt(stance)
        else:
            self.adopt(stance)

    def adopt(self, stance: partitions.Stance) -> None:
        is_news, self.stance = stance.is_cut_off != self.is_cut_off, stance
        if is_news:
            self._decided_at_ms = self._clock()
            self.pauses += self.is_paused
            mode = self.choice.mode
            report = self._log.warning if stance.is_cut_off else self._log.info
            report(partitions.decision(mode, stance), mode=mode, unreachable=self.unreachable())

    def sighting(self) -> Sighting:
        host, now_ms, choice = self._messenger.host, self._clock(), self.choice
        return Sighting(
            {name: now_ms - round(1000 * host.absent_s(name)) for name in self.unreachable()},
            self.is_cut_off,
            self.is_paused,
            choice.mode,
            choice.reason,
            partitions.decision(choice.mode, self.stance),
            self._decided_at_ms,
        )

    async def _answer(self, _: bool) -> Sighting:
        return self.sighting()

    async def sightings(self) -> dict[str, Sighting]:
        """Of every node that answers in time, this one included."""
        return await self._messenger.call_all(SIGHTING, True, ASK_TIMEOUT_S)
