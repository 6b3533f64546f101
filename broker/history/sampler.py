"""Tells every node which figures have changed, once in each step of the history."""

from collections.abc import Awaitable, Callable
from operator import attrgetter

from msgspec import Struct

from broker.catalog.view import CatalogView
from broker.history.series import STEP_S
from broker.pacing import paced
from cluster.interface import Peers, RaftGroups, Signal
from raft.periods import next_period

# Nodes send these by position, so any change needs new names for the signal and for the copy.
QUEUE_LEVELS = ("messages", "messages_ready", "messages_unacknowledged")
QUEUE_COUNTERS = ("total_published", "total_delivered", "total_redelivered", "total_acknowledged")
QUEUE_FIGURES = QUEUE_LEVELS + QUEUE_COUNTERS
QUEUES_PER_SIGNAL = 500

_INDEX = attrgetter("state.index")


class Changes(Struct):
    """The new figures of some queues that the sender leads, or of the sender's node."""

    queues: dict[int, tuple[str, list[int]]] = {}  # By group: its vhost, and its QUEUE_FIGURES.
    node: dict[str, int] = {}


CHANGES = Signal("history-changes", Changes)

MeasureNode = Callable[[], Awaitable[dict[str, int]]]


class HistorySampler:
    """Reports the queues that this worker leads and, on a primary, its node.

    Only changes are sent, so an idle cluster sends nothing.
    """

    def __init__(
        self,
        peers: Peers,
        groups: RaftGroups,
        catalog: CatalogView,
        own_history: Callable[[str, Changes], None] | None = None,
        measure_node: MeasureNode | None = None,
    ) -> None:
        """Only a primary has the last two."""
        self._peers, self._groups, self._catalog = peers, groups, catalog
        self._own_history, self._measure_node = own_history, measure_node
        self._indexes: dict[int, int] = {}  # How far each replica had got at the last sample.
        self._node: dict[str, int] = {}
        self._must_send_all = False
        peers.on_peer_change.append(self._on_peer_change)

    def _on_peer_change(self, worker: str) -> None:
        """A node that has just been linked may have missed any change."""
        self._must_send_all |= worker in self._peers.reachable()

    async def run(self) -> None:
        while True:
            await next_period(STEP_S)
            if self._must_send_all:
                self._indexes, self._node, self._must_send_all = {}, {}, False
            await self._sample_queues()
            if self._measure_node and (node := await self._measure_node()) != self._node:
                self._node = node
                self._send(Changes(node=node))

    async def _sample_queues(self) -> None:
        """An election adds an entry, so a new leader reports even a queue that is idle."""
        replicas, earlier = self._groups.local_replicas, self._indexes
        self._indexes = dict(zip(replicas, map(_INDEX, replicas.values()), strict=True))
        if self._indexes == earlier:
            return
        changes = Changes()
        async for group, index in paced(self._indexes.items()):
            if index == earlier.get(group):
                continue
            replica, queue = replicas.get(group), self._catalog.now.queues.get(group)
            if replica and queue and replica.is_established:
                figures = replica.machine.figures()
                changes.queues[group] = queue.vhost, [figures.get(n, 0) for n in QUEUE_FIGURES]
            if len(changes.queues) == QUEUES_PER_SIGNAL:
                self._send(changes)
                changes = Changes()
        if changes.queues:
            self._send(changes)

    def _send(self, changes: Changes) -> None:
        for node in self._peers.reachable():
            if node != self._peers.name:
                self._peers.tell(node, CHANGES, changes)
            elif self._own_history:
                self._own_history(node, changes)
