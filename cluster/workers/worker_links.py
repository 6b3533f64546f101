"""Keeps the links that involve a secondary worker in step with the links between nodes.

Only primaries compare disks and exchange heartbeats. While two of them are linked, so are all
workers of their nodes. An idle cluster therefore sends nothing over those further links.
"""

from collections.abc import Mapping

from cluster.links import Hello
from cluster.messenger import PeerMessenger
from cluster.workers.messages import LinkedNode
from raft.workers import worker_name


class WorkerLinks:
    """Dials and admits the workers of linked nodes, and disconnects those of any other node."""

    def __init__(self, messenger: PeerMessenger) -> None:
        self._messenger = messenger
        self._nodes: Mapping[str, LinkedNode] = {}

    def accepts(self, hello: Hello) -> bool:
        node = self._nodes.get(hello.worker.node)
        return node is not None and node.boot_id == hello.boot_id

    def follow(self, nodes: Mapping[str, LinkedNode]) -> None:
        if nodes == self._nodes:
            return
        self._nodes, messenger = nodes, self._messenger
        for hello in messenger.linked.values():
            if hello.worker.node != messenger.node and not self.accepts(hello):
                messenger.links.disconnect(hello.name)
        first = 0 if messenger.own.number else 1
        messenger.links.set_worker_addresses(
            {
                worker_name(name, number): node.address
                for name, node in nodes.items()
                for number in range(first, node.worker_count)
            }
        )
