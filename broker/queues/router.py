"""Which queues a message reaches."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, Protocol

from broker.catalog.records import Destination, ExchangeRecord, alternate_of
from broker.catalog.vhost import Exchange, VHost
from broker.catalog.view import CatalogView
from broker.formats.address import split_address
from broker.model.errors import AccessRefusedError
from broker.queues import direct_reply_to
from broker.queues.base import RouteTarget
from broker.queues.delays import delay_ms_of, delay_queue_record
from broker.queues.directory import QueueDirectory

CACHED_ROUTES = 10_000
CACHED_REFERENCES = 200_000  # To queues and exchanges, in all cached routes together.
DELETED_QUEUES_KEPT = 100  # A route that is never used again would keep their handles for ever.
MQTT_SUBSCRIBERS = "amq.mqtt-subscribers"  # Stands for them among the names of queues.


class MqttSubscribers(Protocol):
    """Knows the subscribers of a vhost that has an MQTT store."""

    def has_subscribers(self, vhost: VHost, keys: list[str]) -> bool: ...
    def target_of(self, vhost: VHost) -> RouteTarget: ...


class Route(NamedTuple):
    """The targets that a message was routed to."""

    queues: list[RouteTarget]
    reads_properties: bool  # If true, the route holds for one message only, and is not cached.


class _CachedRoute(NamedTuple):
    """A route, with the versions of all that it was derived from."""

    route: Route
    policy_version: int  # A policy may name an alternate exchange.
    revisions: dict[str, object]  # Of each exchange on the way. None for a missing one.

    @property
    def references(self) -> int:
        return len(self.route.queues) + len(self.revisions)


def require_public(exchange: ExchangeRecord) -> None:
    if exchange.internal:
        raise AccessRefusedError(f"cannot publish to internal {exchange}")


def _revision_of(vhost: VHost, name: str) -> object:
    exchange = vhost.exchanges.get(name)
    return exchange.revision if exchange else None


class Router:
    """Follows exchanges and bindings to find a message's queues, and caches the routes."""

    def __init__(
        self,
        catalog: CatalogView,
        queues: QueueDirectory,
        replies: direct_reply_to.DirectReplyTo,
        copy_target: Callable[[VHost, str], RouteTarget | None],
        mqtt: MqttSubscribers,
        skips_mqtt: bool = False,
    ) -> None:
        """`copy_target` knows the reserved routing keys by which messages are copied to streams.

        `skips_mqtt` is for MQTT's publishers, which reach its subscribers by their exact topics.
        """
        self._mqtt, self._skips_mqtt = mqtt, skips_mqtt
        self._copy_target = copy_target
        self._catalog, self._queues, self._replies = catalog, queues, replies
        self._cache: dict[tuple[str, bytes], _CachedRoute] = {}
        self._cached_references = 0
        # The cached routes that have been checked since the last change of the metadata.
        self._checked: dict[tuple[str, bytes], Route] = {}
        self._deleted_queues = 0  # Since the cache was last empty.
        catalog.on_change.append(self._checked.clear)
        queues.on_closed.append(self._on_queue_closed)

    def route_publish(
        self, vhost: str, address: bytes, properties: bytes, more_keys: Sequence[str] = ()
    ) -> Route:
        """Raises BrokerError unless clients may publish to that exchange."""
        if not more_keys and (route := self._checked.get((vhost, address))):
            return route
        if not more_keys and (route := self._check_cached(vhost, address)):
            return route
        name, key = split_address(address)
        require_public(self._catalog.now.vhost(vhost).exchange(name).record)
        route, revisions = self._follow(vhost, name, [key, *more_keys], properties)
        if not more_keys and not route.reads_properties:
            cached = _CachedRoute(route, self._catalog.now.policy_version, revisions)
            self._remember((vhost, address), cached)
        return route

    def route(self, vhost: str, exchange: str, keys: list[str], properties: bytes) -> Route:
        return self._follow(vhost, exchange, keys, properties)[0]

    def _check_cached(self, vhost_name: str, address: bytes) -> Route | None:
        """Return the cached route, unless something that it depends on has changed."""
        catalog, key = self._catalog.now, (vhost_name, address)
        if (cached := self._cache.get(key)) is None:
            return None
        vhost = catalog.vhosts.get(vhost_name)
        if (
            vhost
            and cached.policy_version == catalog.policy_version
            and all(_revision_of(vhost, name) is was for name, was in cached.revisions.items())
        ):
            self._checked[key] = cached.route
            return cached.route
        self._cached_references -= self._cache.pop(key).references
        return None

    def _remember(self, key: tuple[str, bytes], cached: _CachedRoute) -> None:
        references = cached.references
        self._cached_references += references
        if len(self._cache) >= CACHED_ROUTES or self._cached_references > CACHED_REFERENCES:
            self._forget_all()
            self._cached_references = references
        self._cache[key], self._checked[key] = cached, cached.route

    def _on_queue_closed(self) -> None:
        self._deleted_queues += 1
        if self._deleted_queues > DELETED_QUEUES_KEPT:
            self._forget_all()

    def _forget_all(self) -> None:
        self._cache.clear()
        self._checked.clear()
        self._cached_references = self._deleted_queues = 0

    def _follow(
        self, vhost_name: str, exchange: str, keys: list[str], properties: bytes
    ) -> tuple[Route, dict[str, object]]:
        """Return the route, and the revision of each exchange on the way."""
        vhost = self._catalog.now.vhost(vhost_name)
        names, delaying, reads_properties, revisions = self.reach(vhost, exchange, keys, properties)
        if self._skips_mqtt:
            names.pop(MQTT_SUBSCRIBERS, None)
        targets = [self._target(vhost, name) for name in names]
        for record in delaying:
            targets.append(self._queues.open(delay_queue_record(record)))
        return Route(targets, reads_properties), revisions

    def reach(
        self, vhost: VHost, exchange: str, keys: list[str], properties: bytes
    ) -> tuple[dict[str, None], list[ExchangeRecord], bool, dict[str, object]]:
        """Follow the bindings, without opening any queue.

        Returns the queues' names, the exchanges that delay the message, whether its properties were
        read, and the revision of each exchange on the way.

        Each exchange is visited once, so cycles end, and each queue gets one copy.
        """
        names: dict[str, None] = {}
        delaying: list[ExchangeRecord] = []
        visited: dict[str, object] = {exchange: None}
        to_visit, reads_properties = [exchange], False
        while to_visit:
            hop = vhost.exchanges.get(to_visit.pop())
            if hop is None:
                continue
            visited[hop.record.name] = hop.revision
            is_delaying = bool(hop.record.group)
            reads_properties |= is_delaying or hop.matcher.reads_properties
            if is_delaying and delay_ms_of(properties):
                delaying.append(hop.record)
                continue
            queues, exchanges = self._next_hops(vhost, hop, keys, properties)
            names.update(dict.fromkeys(queues))
            for name in exchanges:
                if name not in visited:
                    visited[name] = None
                    to_visit.append(name)
        return names, delaying, reads_properties, visited

    def _target(self, vhost: VHost, name: str) -> RouteTarget:
        if record := vhost.queues.get(name):
            return self._queues.open(record)
        if name == MQTT_SUBSCRIBERS:
            return self._mqtt.target_of(vhost)
        if target := self._copy_target(vhost, name):
            return target
        return direct_reply_to.ReplyTarget(self._replies, vhost.name, name)

    def _next_hops(
        self, vhost: VHost, exchange: Exchange, keys: list[str], properties: bytes
    ) -> tuple[list[str], list[str]]:
        """Return the names of the queues and of the exchanges that one exchange routes to."""
        if not exchange.record.name:
            return [
                key
                for key in keys
                if key in vhost.queues
                or key.startswith(direct_reply_to.PREFIX)
                or self._copy_target(vhost, key)
            ], []
        matched = exchange.matcher.match(keys, properties)
        is_for_mqtt = vhost.mqtt and vhost.mqtt.record.exchange == exchange.record.name
        if is_for_mqtt and self._mqtt.has_subscribers(vhost, keys):
            matched.append(Destination(True, MQTT_SUBSCRIBERS))
        if matched:
            queues = [destination.name for destination in matched if destination.is_queue]
            return queues, [destination.name for destination in matched if not destination.is_queue]
        alternate = alternate_of(exchange.arguments)
        if alternate is None:
            alternate = self._catalog.definition_for(exchange.record).get("alternate-exchange")
        return [], [alternate] if isinstance(alternate, str) else []
