"""Shares a small value of each worker with all other workers."""

from typing import Generic, TypeVar

from cluster.messenger import PeerMessenger, Signal

T = TypeVar("T")


class PeerBroadcast(Generic[T]):
    """Sends this worker's value to the others, and keeps theirs while their links are up."""

    def __init__(self, messenger: PeerMessenger, signal: Signal[T]) -> None:
        self.by_worker: dict[str, T] = {}  # Its own too.
        self._messenger, self._signal = messenger, signal
        messenger.listen(signal, self.by_worker.__setitem__)
        messenger.on_peer_change.append(self._on_peer_change)

    def post(self, value: T) -> None:
        if value != self.by_worker.get(own := self._messenger.name):
            self.by_worker[own] = value
            self._messenger.tell_all(self._signal, value)

    def _on_peer_change(self, worker: str) -> None:
        self.by_worker.pop(worker, None)
        if (own := self.by_worker.get(self._messenger.name)) is not None:
            self._messenger.tell(worker, self._signal, own)
