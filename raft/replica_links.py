"""Routes one replica's messages to the workers that hold the group's other replicas."""

from raft.messages import Message
from raft.outbox import PeerOutbox
from raft.progress import PeerWindow
from raft.workers import WorkerId


class ReplicaLinks:
    """Lets the Raft algorithm address nodes, while links join workers."""

    def __init__(self, group: int, node: str, outbox: PeerOutbox) -> None:
        self.workers: dict[str, str] = {}  # By node, for the links that this replica knows are up.
        self.charge_copy = outbox.charge_copy
        self._group, self._node, self._outbox = group, node, outbox
        for worker in outbox.linked.values():
            self.note_link(worker, is_up=True)

    def note_link(self, worker: WorkerId, is_up: bool) -> bool:
        """Record a change of a link. Returns whether it is this group's link to that node."""
        if worker.node == self._node or not worker.holds(self._group):
            return False
        if is_up:
            self.workers[worker.node] = worker.name
        else:
            self.workers.pop(worker.node, None)
        return True

    def is_reachable(self, node: str) -> bool:
        return self.workers.get(node) in self._outbox.linked

    def is_congested(self, node: str) -> bool:
        return self._outbox.is_congested(self.workers[node])

    def has_room_for_bulk(self, node: str) -> bool:
        return self._outbox.has_room_for_bulk(self.workers[node], node)

    def window_of(self, node: str) -> PeerWindow:
        return self._outbox.windows[node]

    def post(self, node: str, message: Message, size_bytes: int = 0) -> None:
        if worker := self.workers.get(node):
            self._outbox.post(worker, message, size_bytes)
