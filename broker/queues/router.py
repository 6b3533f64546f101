"""Which queues a message reaches."""

from collections.abc import Sequence
from typing import NamedTuple

from broker.catalog.records import alternate_of
from broker.catalog.vhost import Exchange, VHost
from broker.catalog.view import CatalogView
from broker.formats.address import split_address
from broker.model.errors import AccessRefusedError
from broker.queues import direct_reply_to
from broker.queues.base import RouteTarget
from broker.queues.delays import delay_ms_of, delay_queue_record
from broker.queues.directory import QueueDirectory

CACHED_ROUTES = 10_000


class Route(NamedTuple):
    """The targets that a message was routed to."""

    queues: list[RouteTarget]
    reads_properties: bool  # If true, the route holds for one message only, and is not cached.


class Router:
    """Follows exchanges and bindings to find a message's queues, and caches the routes."""

    def __init__(
        self, catalog: CatalogView, queues: QueueDirectory, replies: direct_reply_to.DirectReplyTo
    ) -> None:
        self._catalog, self._queues, self._replies = catalog, queues, replies
        self._cache: dict[tuple[str, bytes], Route] = {}
        catalog.on_change.append(self._cache.clear)

    def route_publish(
        self, vhost: str, address: bytes, properties: bytes, more_keys: Sequence[str] = ()
    ) -> Route:
        """Raises BrokerError unless clients may publish to that exchange."""
        if not more_keys and (route := self._cache.get((vhost, address))):
            return route
        name, key = split_address(address)
        exchange = self._catalog.now.vhost(vhost).exchange(name).record
        if exchange.internal:
            raise AccessRefusedError(f"cannot publish to internal {exchange}")
        route = self.route(vhost, name, [key, *more_keys], properties)
        if not more_keys and not route.reads_properties:
            if len(self._cache) >= CACHED_ROUTES:
                self._cache.clear()
            self._cache[vhost, address] = route
        return route

    def route(self, vhost_name: str, exchange: str, keys: list[str], properties: bytes) -> Route:
        """Each exchange is visited once, so cycles end, and each queue gets one copy."""
        vhost = self._catalog.now.vhost(vhost_name)
        names: dict[str, None] = {}
        delay_queues: list[RouteTarget] = []
        visited, to_visit, reads_properties = {exchange}, [exchange], False
        while to_visit:
            hop = vhost.exchanges.get(to_visit.pop())
            if hop is None:
                continue
            is_delaying = bool(hop.record.group)
            reads_properties |= is_delaying or hop.matcher.reads_properties
            if is_delaying and delay_ms_of(properties):
                delay_queues.append(self._queues.open(delay_queue_record(hop.record)))
                continue
            queues, exchanges = self._next_hops(vhost, hop, keys, properties)
            names.update(dict.fromkeys(queues))
            to_visit += [name for name in exchanges if name not in visited]
            visited.update(exchanges)
        return Route([self._target(vhost, name) for name in names] + delay_queues, reads_properties)

    def _target(self, vhost: VHost, name: str) -> RouteTarget:
        if record := vhost.queues.get(name):
            return self._queues.open(record)
        return direct_reply_to.ReplyTarget(self._replies, vhost.name, name)

    def _next_hops(
        self, vhost: VHost, exchange: Exchange, keys: list[str], properties: bytes
    ) -> tuple[list[str], list[str]]:
        """Return the names of the queues and of the exchanges that one exchange routes to."""
        if not exchange.record.name:
            return [
                k for k in keys if k in vhost.queues or k.startswith(direct_reply_to.PREFIX)
            ], []
        if matched := exchange.matcher.match(keys, properties):
            queues = [destination.name for destination in matched if destination.is_queue]
            return queues, [destination.name for destination in matched if not destination.is_queue]
        alternate = alternate_of(exchange.arguments)
        if alternate is None:
            alternate = self._catalog.definition_for(exchange.record).get("alternate-exchange")
        return [], [alternate] if isinstance(alternate, str) else []
