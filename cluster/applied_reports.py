"""Each worker tells the author of a catalog change once it has applied it, which saves asking."""

from collections.abc import Iterable

import trio

from cluster.messenger import PeerMessenger, Signal
from raft.workers import worker_name

REPORT_WAIT_S = 0.05  # A node that catches up from a snapshot, for example, sends no report.

APPLIED = Signal("applied", int)


class AppliedReports:
    """Sends this worker's reports, and keeps the latest index that each peer has reported."""

    def __init__(self, messenger: PeerMessenger) -> None:
        self._messenger = messenger
        self._indexes: dict[str, int] = {}  # By peer, since its link came up.
        self._waiting = trio.lowlevel.ParkingLot()
        messenger.listen(APPLIED, self._on_report)
        messenger.on_peer_change.append(self._on_peer_change)

    def send(self, index: int, authors: Iterable[str]) -> None:
        for author in authors:
            if author in self._messenger.linked:
                self._messenger.tell(author, APPLIED, index)

    def nodes_at(self, index: int) -> list[str]:
        """The nodes whose workers, apart from this one, have all reported the entry at `index`."""
        return [
            node
            for node in self._messenger.reachable()
            if all(self._indexes.get(worker, 0) >= index for worker in self._workers_of(node))
        ]

    def _workers_of(self, node: str) -> list[str]:
        if node == self._messenger.node:
            return self._messenger.siblings
        return [worker_name(node, n) for n in range(self._messenger.peers[node].worker_count)]

    async def wait(self, index: int, nodes: list[str]) -> None:
        """Wait briefly for these nodes to report `index`, unless they never have sent a report."""
        peers = [worker for node in nodes for worker in self._workers_of(node)]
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
