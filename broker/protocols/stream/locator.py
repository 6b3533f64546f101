"""Tracks each node's address for stream clients, and watches streams for changes."""

from collections.abc import Callable

from msgspec import Struct

from broker.catalog.catalog import Catalog
from broker.queues.stream.handle import StreamHandle
from cluster.interface import MetadataView, NodeHealth, Peers, Signal
from cluster.network import Address

StreamListener = Callable[[StreamHandle], None]


class StreamEndpoints(Struct):
    """The addresses at which one node takes stream clients, without TLS and with it."""

    plain: Address | None
    secure: Address | None


ENDPOINTS = Signal("stream-endpoints", StreamEndpoints)


class StreamLocator:
    """Knows the address at which each node takes stream clients."""

    def __init__(self, peers: Peers, metadata: MetadataView[Catalog], own: StreamEndpoints) -> None:
        self.node, self._peers, self._metadata = peers.name, peers, metadata
        self._endpoints = {self.node: own}
        peers.listen(ENDPOINTS, self._endpoints.__setitem__)
        peers.on_peer_change.append(self._on_peer_change)

    def _on_peer_change(self, node: str) -> None:
        self._endpoints.pop(node, None)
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

    def __init__(self) -> None:
        self.state: object = None
        self.listeners: dict[StreamListener, None] = {}


class StreamWatcher:
    """Calls listeners when a stream's leader or availability, or anyone's rights, have changed."""

    def __init__(self, metadata: MetadataView[Catalog], health: NodeHealth) -> None:
        self._metadata = metadata
        self._watched: dict[StreamHandle, _WatchedStream] = {}
        health.on_check.append(self._notify_of_changes)
        metadata.on_change.append(self._notify_of_changes)

    def watch(self, stream: StreamHandle, listener: StreamListener) -> None:
        self._watched.setdefault(stream, _WatchedStream()).listeners[listener] = None
        self._watched[stream].state = None  # It may have changed since the listener looked.

    def unwatch(self, stream: StreamHandle, listener: StreamListener) -> None:
        if watched := self._watched.get(stream):
            watched.listeners.pop(listener, None)
            if not watched.listeners:
                del self._watched[stream]

    def _notify_of_changes(self) -> None:
        catalog = self._metadata.catalog
        for stream, watched in list(self._watched.items()):
            exists, leader = stream.record.group in catalog.queues, stream.leader
            state = exists, leader, leader or stream.outage(), catalog.access_version
            if state != watched.state:
                watched.state = state
                for listener in list(watched.listeners):
                    listener(stream)
