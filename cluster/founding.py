"""How empty nodes become a cluster, and how an empty node finds the one that already exists."""

from collections.abc import Sequence
from random import Random

import trio
from msgspec import Struct
from structlog.typing import FilteringBoundLogger

from cluster.identity import FoundingRecord, new_id
from cluster.messenger import PeerMessenger, Signal
from cluster.registry import NodeRecord

REMINDER_S = 10


class FoundingStatus(Struct):
    """Told to each peer when a link comes up, and again when it changes."""

    node: NodeRecord
    peers: list[str]
    founding: FoundingRecord | None


FOUNDING_STATUS = Signal("standing", FoundingStatus)


class ClusterFounder:
    def __init__(
        self,
        node: NodeRecord,
        peers: Sequence[str],
        founding: FoundingRecord | None,
        messenger: PeerMessenger,
    ) -> None:
        """With no `peers`, it never founds a cluster and only waits to hear of one."""
        self._own = FoundingStatus(node, sorted(peers), founding)
        self._told: FoundingRecord | None = None
        self._messenger = messenger
        self._heard: dict[str, FoundingStatus] = {}
        self._news = trio.lowlevel.ParkingLot()
        messenger.listen(FOUNDING_STATUS, self._on_standing)
        messenger.on_peer_change.append(self._on_peer_change)

    def _on_peer_change(self, name: str) -> None:
        self._heard.pop(name, None)
        self._messenger.tell(name, FOUNDING_STATUS, self._own)

    def _on_standing(self, sender: str, standing: FoundingStatus) -> None:
        self._heard[sender] = standing
        self._news.unpark_all()
        self._part_from_strangers()

    def _part_from_strangers(self) -> None:
        """A link may have come up before either end belonged to a cluster."""
        ours = self._own.founding
        for name, standing in self._heard.items():
            if ours and standing.founding and standing.founding.cluster_id != ours.cluster_id:
                self._messenger.links.disconnect(name)

    def on_admitted(self, founding: FoundingRecord) -> None:
        self._told = founding
        self._news.unpark_all()

    async def find_cluster(self, random: Random, log: FilteringBoundLogger) -> FoundingRecord:
        """The caller stores the result, and then calls `announce`."""
        while not (founding := self._decide(random)):
            with trio.move_on_after(REMINDER_S) as wait:
                await self._news.park()
            if wait.cancelled_caught and self._own.peers:
                log.warning(
                    "a cluster is founded only when all of --peers answer with the same list",
                    waiting_for=self._missing(),
                )
        return founding

    def announce(self, founding: FoundingRecord) -> None:
        self._own.founding = founding
        self._messenger.tell_all(FOUNDING_STATUS, self._own)
        self._part_from_strangers()

    def _missing(self) -> list[str]:
        own = self._own
        agreeing = [own.node.name, *(n for n, s in self._heard.items() if s.peers == own.peers)]
        return [name for name in own.peers if name not in agreeing]

    def _decide(self, random: Random) -> FoundingRecord | None:
        """Only the first of the peers founds, so that there cannot be two foundings."""
        if self._told:
            return self._told
        for standing in self._heard.values():
            if standing.founding:
                return standing.founding
        own = self._own
        if own.peers[:1] != [own.node.name] or self._missing():
            return None
        return FoundingRecord(
            new_id(random), [own.node, *(self._heard[n].node for n in own.peers[1:])]
        )
