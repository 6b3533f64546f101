"""Finds the peers that reach every node which this one does, and more.

A node needs a link to a group's leader, so in a partial partition those peers should lead.
"""

import trio

from cluster.broadcast import PeerBroadcast
from cluster.messenger import PeerMessenger, Signal

# Links to a node that starts or dies do not all change at the same instant.
STEADY_S = 2.0
MISSED_S = 0.5

STEADY_LINKS = Signal("steady-links", list[str])


class ConnectivityMonitor:
    """Exchanges lists of stable links with the peers, to find better connected nodes."""

    def __init__(self, messenger: PeerMessenger) -> None:
        self._messenger = messenger
        self._links = PeerBroadcast(messenger, STEADY_LINKS)
        self._changed_at: dict[str, float] = {}
        messenger.on_peer_change.append(self._on_peer_change)

    def steady_s(self, node: str) -> float:
        """For how long the link to `node` has stayed up, or stayed down."""
        return trio.current_time() - self._changed_at.get(node, 0)

    def announce(self) -> None:
        """Tell the peers which links are stable.

        Called regularly, once this node is fit to lead.
        """
        if self._messenger.own.number == 0:
            self._links.post([n for n in self._messenger.peers if self.steady_s(n) >= STEADY_S])

    def better_connected_peers(self) -> list[str]:
        raft = self._messenger.raft
        near = {raft.node, *self._messenger.peers}
        return [
            peer
            for peer, links in self._links.by_worker.items()
            if near <= {peer, *links} and any(raft.absent_s(node) >= MISSED_S for node in links)
        ]

    def _on_peer_change(self, node: str) -> None:
        self._changed_at[node] = trio.current_time()
        if self._messenger.name in self._links.by_worker:
            self.announce()
