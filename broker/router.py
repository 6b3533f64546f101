"""Which queues a message reaches."""

from collections.abc import Sequence
from typing import NamedTuple

from broker.amqp.errors import AmqpError, Reply
from broker.amqp.message import split_address
from broker.catalog.vhost import VHost
from broker.queues.base import Queue, Services
from broker.queues.directory import Queues

CACHED_ROUTES = 10_000


class Route(NamedTuple):
    queues: list[Queue]
    reads_properties: bool  # If so, it holds for one message only.


class Router:
    def __init__(self, services: Services, queues: Queues) -> None:
        self._catalog, self._queues = services.catalog, queues
        self._cache: dict[tuple[str, bytes], Route] = {}
        services.cluster.on_metadata_change.append(self._cache.clear)

    def route_publish(
        self, vhost: str, address: bytes, properties: bytes, more_keys: Sequence[str] = ()
    ) -> Route:
        """Raises AmqpError unless clients may publish to that exchange."""
        if not more_keys and (route := self._cache.get((vhost, address))):
            return route
        name, key = split_address(address)
        exchange = self._catalog.now.vhost(vhost).exchange(name).record
        if exchange.internal:
            raise AmqpError(Reply.ACCESS_REFUSED, f"cannot publish to internal {exchange}")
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
        visited, to_visit, reads_properties = {exchange}, [exchange], False
        while to_visit:
            name = to_visit.pop()
            if name in vhost.exchanges:
                reads_properties |= vhost.exchanges[name].matcher.reads_properties
                queues, exchanges = _next_hops(vhost, name, keys, properties)
                names.update(dict.fromkeys(queues))
                to_visit += [hop for hop in exchanges if hop not in visited]
                visited.update(exchanges)
        return Route([self._queues.open(vhost.queues[name]) for name in names], reads_properties)


def _next_hops(
    vhost: VHost, name: str, keys: list[str], properties: bytes
) -> tuple[list[str], list[str]]:
    """The names of queues, and of exchanges."""
    if not name:
        return [key for key in keys if key in vhost.queues], []
    exchange = vhost.exchanges[name]
    if matched := exchange.matcher.match(keys, properties):
        return [d.name for d in matched if d.is_queue], [d.name for d in matched if not d.is_queue]
    alternate = exchange.arguments.get("alternate-exchange")
    return [], [alternate] if isinstance(alternate, str) else []
