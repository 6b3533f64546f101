"""Where stream clients find each node, and which of them must hear that a stream has changed."""

from collections.abc import Callable

from msgspec import Struct

from broker.queues.base import Services
from broker.streams.handle import Stream
from cluster.messenger import Signal
from cluster.network import Address

Follower = Callable[[Stream], None]


class Endpoints(Struct):
    plain: Address | None
    secure: Address | None


ENDPOINTS = Signal("stream-endpoints", Endpoints)


class _Followed:
    def __init__(self) -> None:
        self.state: object = None
        self.followers: dict[Follower, None] = {}


class Atlas:
    def __init__(self, services: Services) -> None:
        settings, cluster = services.settings, services.cluster
        self._cluster = cluster
        own = Endpoints(settings.stream_address(False), settings.stream_address(True))
        self._endpoints = {cluster.name: own}
        self._followed: dict[Stream, _Followed] = {}
        cluster.messenger.listen(ENDPOINTS, self._endpoints.__setitem__)
        cluster.messenger.on_peer_change.append(self._on_peer_change)
        cluster.on_watch.append(self._review)
        cluster.on_metadata_change.append(self._review)

    def _on_peer_change(self, node: str) -> None:
        self._endpoints.pop(node, None)
        self._cluster.messenger.tell(node, ENDPOINTS, self._endpoints[self._cluster.name])

    def endpoints(self, is_secure: bool) -> dict[str, Address]:
        """Of this node, and of the others that take clients."""
        nodes, own = self._cluster.metadata.registry.nodes, self._cluster.name
        return {
            name: address
            for name, each in self._endpoints.items()
            if name == own or (name in nodes and nodes[name].is_in_service)
            if (address := each.secure if is_secure else each.plain)
        }

    def leader_of(self, group: int) -> str | None:
        return self._cluster.leader_of(group)

    def replicas_of(self, group: int) -> list[str]:
        record = self._cluster.metadata.registry.groups.get(group)
        return record.nodes if record else []

    # Changes

    def follow(self, stream: Stream, follower: Follower) -> None:
        """Call it when the stream's leader, its availability or anyone's rights have changed."""
        self._followed.setdefault(stream, _Followed()).followers[follower] = None
        self._followed[stream].state = None  # It may have changed since the follower looked.

    def unfollow(self, stream: Stream, follower: Follower) -> None:
        if followed := self._followed.get(stream):
            followed.followers.pop(follower, None)
            if not followed.followers:
                del self._followed[stream]

    def _review(self) -> None:
        catalog = self._cluster.catalog
        for stream, followed in list(self._followed.items()):
            group = stream.record.group
            exists, leader = group in catalog.queues, self.leader_of(group)
            state = exists, leader, leader or stream.outage(), catalog.access_version
            if state != followed.state:
                followed.state = state
                for follower in list(followed.followers):
                    follower(stream)
