"""Shares a small value of each node with all of its peers."""

from typing import Generic, TypeVar

from cluster.messenger import PeerMessenger, Signal

T = TypeVar("T")


class PeerBroadcast(Generic[T]):
    """Sends this node's value to its peers, and keeps theirs while their links are up."""

    def __init__(self, messenger: PeerMessenger, signal: Signal[T]) -> None:
        self.by_node: dict[str, T] = {}  # This node's own too.
        self._messenger, self._signal = messenger, signal
        messenger.listen(signal, self.by_node.__setitem__)
        messenger.on_peer_change.append(self._on_peer_change)

    def post(self, value: T) -> None:
        if value != self.by_node.get(own := self._messenger.name):
            self.by_node[own] = value
            self._messenger.tell_all(self._signal, value)

    def _on_peer_change(self, node: str) -> None:
        self.by_node.pop(node, None)
        if (own := self.by_node.get(self._messenger.name)) is not None:
            self._messenger.tell(node, self._signal, own)
