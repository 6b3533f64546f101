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
    """Tells a peer which cluster this node is in, or with whom it expects to found one.

    It is sent when a link comes up, and again when it changes.
    """

    node: NodeRecord
    peers: list[str]
    founding: FoundingRecord | None


FOUNDING_STATUS = Signal("standing", FoundingStatus)


class ClusterFounder:
    """Founds a cluster once all configured peers agree, or learns of one that exists."""

    def __init__(
        self,
        node: NodeRecord,
        peers: Sequence[str],
        founding: FoundingRecord | None,
        messenger: PeerMessenger,
    ) -> None:
        """With no `peers`, it never founds a cluster and only waits to hear of one."""
        self._own = FoundingStatus(node, sorted(peers), founding)
        self._admitted_to: FoundingRecord | None = None
        self._messenger = messenger
        self._peer_statuses: dict[str, FoundingStatus] = {}
        self._changed = trio.lowlevel.ParkingLot()
        messenger.listen(FOUNDING_STATUS, self._on_status)
        messenger.on_peer_change.append(self._on_peer_change)

    def _on_peer_change(self, name: str) -> None:
        self._peer_statuses.pop(name, None)
        self._messenger.tell(name, FOUNDING_STATUS, self._own)

    def _on_status(self, sender: str, status: FoundingStatus) -> None:
        self._peer_statuses[sender] = status
        self._changed.unpark_all()
        self._disconnect_other_clusters()

    def _disconnect_other_clusters(self) -> None:
        """Drop links to other clusters, which can form before either end has joined one."""
        ours = self._own.founding
        for name, status in self._peer_statuses.items():
            if ours and status.founding and status.founding.cluster_id != ours.cluster_id:
                self._messenger.links.disconnect(name)

    def expect(self, peers: Sequence[str]) -> None:
        """Change the list, which is as safe as a restart with another one."""
        if sorted(peers) != self._own.peers:
            self._own.peers = sorted(peers)
            self._messenger.tell_all(FOUNDING_STATUS, self._own)
            self._changed.unpark_all()

    def on_admitted(self, founding: FoundingRecord) -> None:
        self._admitted_to = founding
        self._changed.unpark_all()

    async def find_cluster(self, random: Random, log: FilteringBoundLogger) -> FoundingRecord:
        """Wait until a cluster is found or founded. The caller stores it and calls `announce`."""
        while not (founding := self._decide(random)):
            with trio.move_on_after(REMINDER_S) as wait:
                await self._changed.park()
            if wait.cancelled_caught and self._own.peers:
                log.warning(
                    "a cluster is founded only when all of --peers answer with the same list",
                    waiting_for=self._missing(),
                )
        return founding

    def announce(self, founding: FoundingRecord) -> None:
        self._own.founding = founding
        self._messenger.tell_all(FOUNDING_STATUS, self._own)
        self._disconnect_other_clusters()

    def _missing(self) -> list[str]:
        own = self._own
        agreeing = [
            own.node.name,
            *(n for n, s in self._peer_statuses.items() if s.peers == own.peers),
        ]
        return [name for name in own.peers if name not in agreeing]

    def _decide(self, random: Random) -> FoundingRecord | None:
        """Only the peer whose name sorts first founds, so that two clusters cannot arise."""
        if self._admitted_to:
            return self._admitted_to
        for status in self._peer_statuses.values():
            if status.founding:
                return status.founding
        own = self._own
        if own.peers[:1] != [own.node.name] or self._missing():
            return None
        return FoundingRecord(
            new_id(random), [own.node, *(self._peer_statuses[n].node for n in own.peers[1:])]
        )
