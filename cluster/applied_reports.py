"""Each node tells the author of a catalog change once it has applied it, which saves asking."""

from collections.abc import Iterable

import trio

from cluster.messenger import PeerMessenger, Signal

REPORT_WAIT_S = 0.05  # A node that catches up from a snapshot, for example, sends no report.

APPLIED = Signal("applied", int)


class AppliedReports:
    """Sends this node's reports, and keeps the latest index that each peer has reported."""

    def __init__(self, messenger: PeerMessenger) -> None:
        self._messenger = messenger
        self._indexes: dict[str, int] = {}  # By peer, since its link came up.
        self._waiting = trio.lowlevel.ParkingLot()
        messenger.listen(APPLIED, self._on_report)
        messenger.on_peer_change.append(self._on_peer_change)

    def send(self, index: int, authors: Iterable[str]) -> None:
        for author in authors:
            self._messenger.tell(author, APPLIED, index)

    def peers_at(self, index: int) -> list[str]:
        """The peers that are known to have applied the entry at `index`."""
        return [peer for peer, applied in self._indexes.items() if applied >= index]

    async def wait(self, index: int, peers: list[str]) -> None:
        """Wait briefly for these peers to report `index`, unless they never have sent a report."""
        if self._is_awaited(index, peers):
            with trio.move_on_after(REPORT_WAIT_S):
                while self._is_awaited(index, peers):
                    await self._waiting.park()

    def _is_awaited(self, index: int, peers: list[str]) -> bool:
        return any(self._indexes.get(peer, index) < index for peer in peers)

    def _on_report(self, peer: str, index: int) -> None:
        self._indexes[peer] = index
        self._waiting.unpark_all()

    def _on_peer_change(self, peer: str) -> None:
        self._indexes.pop(peer, None)
        self._waiting.unpark_all()
