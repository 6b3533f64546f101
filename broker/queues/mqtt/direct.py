"""Delivery at QoS 0, which goes from the publisher's worker to the subscribers' without a log."""

from collections import deque
from collections.abc import Callable, Hashable
from typing import Protocol

from msgspec import Struct

from broker.formats.mqtt import Publication
from broker.queues.mqtt.operations import Subscription
from broker.queues.mqtt.subscriptions import SubscriptionIndex
from cluster.interface import Peers, Signal
from raft.scheduler import BatchScheduler

# Messages are dropped for a worker whose link, or whose own backlog, holds this much.
MAX_BACKLOG_BYTES = 16 << 20
BUSY_BYTES = 256 << 10  # With this much in a worker's backlog, its own publishers wait.


class DirectRun(Struct, array_like=True, gc=False):
    """Messages on their way to the subscribers that get them at QoS 0."""

    vhost: str
    sender: str | None  # The client id, for subscriptions that exclude their own messages.
    publication: Publication


DIRECT_RUNS = Signal("mqtt-direct", list[DirectRun])

# Lets the subscribers of one run share its packets. They choose the keys.
Encodings = dict[Hashable, bytes]


class DirectSubscriber(Protocol):
    """A connection on this worker."""

    def offer(self, publication: Publication, options: Subscription, shared: Encodings) -> None:
        """Send these messages, or drop them if the client is behind. It must not raise."""


class _VHostSubscribers:
    """The connections that subscribe in one vhost, by client id, and their subscriptions."""

    def __init__(self) -> None:
        self.connections: dict[str, DirectSubscriber] = {}
        self.subscriptions = SubscriptionIndex()


class DirectDelivery:
    """Sends messages to every worker, each of which offers them to its own subscribers."""

    def __init__(
        self, peers: Peers, scheduler: BatchScheduler, note_dropped: Callable[[int], None]
    ) -> None:
        """A message is dropped once for each subscriber or worker that does not get it."""
        self.note_dropped = note_dropped
        self._peers, self._scheduler = peers, scheduler
        self._vhosts: dict[str, _VHostSubscribers] = {}
        self._outgoing: list[DirectRun] = []
        self._backlog: deque[tuple[DirectRun, int]] = deque()
        self._backlog_bytes = 0
        peers.listen(DIRECT_RUNS, self._receive)

    def subscribe(
        self, vhost: str, client_id: str, to: DirectSubscriber, name: str, options: Subscription
    ) -> None:
        local = self._vhosts.get(vhost) or self._vhosts.setdefault(vhost, _VHostSubscribers())
        local.connections[client_id] = to
        local.subscriptions.put(name, client_id, options)

    def unsubscribe(self, vhost: str, client_id: str, name: str) -> None:
        if local := self._vhosts.get(vhost):
            local.subscriptions.put(name, client_id, None)

    def forget(self, vhost: str, client_id: str) -> None:
        """Call it for a connection that has ended, after removing its subscriptions."""
        if local := self._vhosts.get(vhost):
            local.connections.pop(client_id, None)
            if not local.connections:
                del self._vhosts[vhost]

    @property
    def is_busy(self) -> bool:
        return self._backlog_bytes > BUSY_BYTES

    def send(self, run: DirectRun) -> None:
        self._outgoing.append(run)
        self._scheduler.soon(self._broadcast)
        self._take(run)

    def _broadcast(self) -> None:
        runs, self._outgoing, peers = self._outgoing, [], self._peers
        for worker in peers.workers():
            if worker == peers.name:
                continue
            if peers.backlog_bytes(worker) < MAX_BACKLOG_BYTES:
                peers.tell(worker, DIRECT_RUNS, runs)
            else:
                self.note_dropped(sum([len(run.publication.payloads) for run in runs]))

    def _receive(self, worker: str, runs: list[DirectRun]) -> None:
        for run in runs:
            self._take(run)

    def _take(self, run: DirectRun) -> None:
        if run.vhost not in self._vhosts:
            return
        if self._backlog_bytes > MAX_BACKLOG_BYTES:
            self.note_dropped(len(run.publication.payloads))
            return
        self._backlog.append((run, size_bytes := run.publication.size_bytes))
        self._backlog_bytes += size_bytes
        self._scheduler.soon(self._offer_some)

    def _offer_some(self) -> None:
        while self._backlog:
            run, size_bytes = self._backlog.popleft()
            self._backlog_bytes -= size_bytes
            if local := self._vhosts.get(run.vhost):
                _offer(run, local)
            if self._backlog and self._scheduler.turn.is_over():
                self._scheduler.next(self._offer_some)
                return


def _offer(run: DirectRun, local: _VHostSubscribers) -> None:
    publication, shared = run.publication, Encodings()
    clients, _ = local.subscriptions.match(publication.topic, run.sender)
    for client_id, options in list(clients.items()):
        if not (publication.qos and options.qos):  # Otherwise the store delivers it.
            local.connections[client_id].offer(publication, options, shared)
