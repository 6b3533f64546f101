"""Which queues a message reaches."""

from collections.abc import Sequence
from typing import NamedTuple

from broker.amqp.errors import AmqpError, Reply
from broker.amqp.message import split_address
from broker.catalog.records import alternate_of
from broker.catalog.vhost import Exchange, VHost
from broker.queues import replies
from broker.queues.base import Services, Target
from broker.queues.directory import Queues
from broker.queues.waiting_room import delay_ms_of, room_record

CACHED_ROUTES = 10_000


class Route(NamedTuple):
    queues: list[Target]
    reads_properties: bool  # If so, it holds for one message only.


class Router:
    def __init__(self, services: Services, queues: Queues) -> None:
        self.replies = replies.ReplyDesk(services)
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
        rooms: list[Target] = []
        visited, to_visit, reads_properties = {exchange}, [exchange], False
        while to_visit:
            hop = vhost.exchanges.get(to_visit.pop())
            if hop is None:
                continue
            is_delaying = bool(hop.record.group)
            reads_properties |= is_delaying or hop.matcher.reads_properties
            if is_delaying and delay_ms_of(properties):
                rooms.append(self._queues.open(room_record(hop.record)))
                continue
            queues, exchanges = self._next_hops(vhost, hop, keys, properties)
            names.update(dict.fromkeys(queues))
            to_visit += [name for name in exchanges if name not in visited]
            visited.update(exchanges)
        return Route([self._target(vhost, name) for name in names] + rooms, reads_properties)

    def _target(self, vhost: VHost, name: str) -> Target:
        if record := vhost.queues.get(name):
            return self._queues.open(record)
        return replies.ReplyTarget(self.replies, vhost.name, name)

    def _next_hops(
        self, vhost: VHost, exchange: Exchange, keys: list[str], properties: bytes
    ) -> tuple[list[str], list[str]]:
        """The names of queues, and of exchanges."""
        if not exchange.record.name:
            return [k for k in keys if k in vhost.queues or k.startswith(replies.PREFIX)], []
        if matched := exchange.matcher.match(keys, properties):
            queues = [destination.name for destination in matched if destination.is_queue]
            return queues, [destination.name for destination in matched if not destination.is_queue]
        alternate = alternate_of(exchange.arguments)
        if alternate is None:
            alternate = self._catalog.definition_for(exchange.record).get("alternate-exchange")
        return [], [alternate] if isinstance(alternate, str) else []
