"""Tracks each node's address for stream clients, and watches streams for changes."""

from collections import deque
from collections.abc import Callable

from msgspec import Struct

from broker.catalog.catalog import Catalog
from broker.queues.stream.handle import StreamHandle
from cluster.interface import MetadataView, NodeHealth, Peers, Signal
from cluster.network import Address
from raft.scheduler import BatchScheduler

StreamListener = Callable[[StreamHandle], None]


class StreamEndpoints(Struct):
    """The addresses at which one node takes stream clients, without TLS and with it."""

    plain: Address | None
    secure: Address | None


ENDPOINTS = Signal("stream-endpoints", StreamEndpoints)


class StreamLocator:
    """Knows the address at which each node takes stream clients."""

    def __init__(self, peers: Peers, metadata: MetadataView[Catalog], own: StreamEndpoints) -> None:
        self.node, self._peers, self._metadata = peers.node, peers, metadata
        self._endpoints = {self.node: own}
        peers.listen(ENDPOINTS, self._endpoints.__setitem__)
        peers.on_peer_change.append(self._on_peer_change)

    def _on_peer_change(self, node: str) -> None:
        if node != self.node:
            self._endpoints.pop(node, None)
        if self._peers.name == self.node:  # The primary speaks for all workers.
            self._peers.tell(node, ENDPOINTS, self._endpoints[self.node])

    def endpoints(self, is_secure: bool) -> dict[str, Address]:
        """Return the addresses of this node, and of the other nodes that are in service."""
        nodes = self._metadata.registry.nodes
        return {
            name: address
            for name, each in self._endpoints.items()
            if name == self.node or (name in nodes and nodes[name].is_in_service)
            if (address := each.secure if is_secure else each.plain)
        }


class _WatchedStream:
    """A stream's listeners, and the state that they were last told of."""

    def __init__(self, state: object) -> None:
        self.state = state
        self.listeners: dict[StreamListener, None] = {}


class StreamWatcher:
    """Calls listeners when a stream's leader or availability, or anyone's rights, have changed."""

    def __init__(
        self, metadata: MetadataView[Catalog], health: NodeHealth, scheduler: BatchScheduler
    ) -> None:
        self._metadata, self._scheduler = metadata, scheduler
        self._watched: dict[StreamHandle, _WatchedStream] = {}
        self._unchecked: deque[StreamHandle] = deque()  # What is left of the current pass.
        self._untold: deque[tuple[StreamHandle, StreamListener]] = deque()
        self._needs_pass = False
        health.on_check.append(self._check_all)
        metadata.on_change.append(self._check_all)

    def watch(self, stream: StreamHandle, listener: StreamListener) -> None:
        if stream not in self._watched:
            self._watched[stream] = _WatchedStream(self._state_of(stream))
        self._watched[stream].listeners[listener] = None
        self._untold.append((stream, listener))  # It may have changed since the listener looked.
        self._scheduler.soon(self._check_some)

    def unwatch(self, stream: StreamHandle, listener: StreamListener) -> None:
        if watched := self._watched.get(stream):
            watched.listeners.pop(listener, None)
            if not watched.listeners:
                del self._watched[stream]

    def _check_all(self) -> None:
        if self._watched:
            self._needs_pass = True
            self._check_some()

    def _check_some(self) -> None:
        """Changes that come during a pass over the streams share the next pass."""
        while self._untold or self._unchecked or self._needs_pass:
            if self._untold:
                self._tell(*self._untold.popleft())
            elif self._unchecked:
                self._check(self._unchecked.popleft())
            else:
                self._unchecked, self._needs_pass = deque(self._watched), False
            if self._scheduler.turn.is_over():
                self._scheduler.next(self._check_some)
                return

    def _state_of(self, stream: StreamHandle) -> object:
        catalog, leader = self._metadata.catalog, stream.leader
        exists = stream.record.group in catalog.queues
        return exists, leader, leader or stream.outage(), catalog.access_version

    def _check(self, stream: StreamHandle) -> None:
        watched = self._watched.get(stream)
        if watched and (state := self._state_of(stream)) != watched.state:
            watched.state = state
            self._untold += [(stream, listener) for listener in watched.listeners]

    def _tell(self, stream: StreamHandle, listener: StreamListener) -> None:
        if (watched := self._watched.get(stream)) and listener in watched.listeners:
            listener(stream)
