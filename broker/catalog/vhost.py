"""One virtual host's exchanges, queues and bindings, with the indexes that routing needs."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import chain

from broker.catalog.mqtt_routes import MqttRoutes
from broker.catalog.records import (
    DEFAULT_VHOST,
    EVENT_EXCHANGE,
    TRACE_EXCHANGE,
    Binding,
    Destination,
    ExchangeRecord,
    Permission,
    PolicyRecord,
    QueueRecord,
    TopicPermission,
    VHostRecord,
    event_exchange,
    not_found,
)
from broker.formats.tables import decode_table
from broker.model.errors import InvalidRequestError
from broker.routing import Matcher, matcher_for

STANDARD_EXCHANGES = {
    "": "direct",
    "amq.direct": "direct",
    "amq.fanout": "fanout",
    "amq.headers": "headers",
    "amq.match": "headers",
    TRACE_EXCHANGE: "topic",
    "amq.topic": "topic",
}
SYSTEM_EXCHANGES = {*STANDARD_EXCHANGES, EVENT_EXCHANGE}  # Definitions leave these out.

Removed = QueueRecord | ExchangeRecord | Binding


class Exchange:
    """Holds an exchange's record and bindings, and the matcher that routes by them."""

    def __init__(self, record: ExchangeRecord) -> None:
        self.record = record
        self.arguments = decode_table(record.arguments)
        self.matcher: Matcher[Destination] = matcher_for(record.type, self.arguments)
        self.bindings: dict[Binding, None] = {}
        self.revision = object()  # Replaced whenever the exchange's routes may have changed.

    def add(self, binding: Binding) -> None:
        table = binding.table
        self.matcher.validate_binding(binding.key, table)
        self.matcher.add(binding.key, table, binding.destination)
        self.bindings[binding], self.revision = None, object()

    def remove(self, bindings: list[Binding]) -> None:
        self.revision = object()
        for binding in bindings:
            del self.bindings[binding]
        if len(bindings) <= len(self.bindings):
            for binding in bindings:
                self.matcher.remove(binding.key, binding.table, binding.destination)
        else:  # It is less work to start again with the rest.
            self.matcher = matcher_for(self.record.type, self.arguments)
            for binding in self.bindings:
                self.matcher.add(binding.key, binding.table, binding.destination)


class VHost:
    """Holds one virtual host's exchanges, queues, bindings, policies and permissions."""

    def __init__(
        self, record: VHostRecord, orphaned_groups: list[int], removed: list[Removed]
    ) -> None:
        """The vhost appends to `orphaned_groups` the group of each delayed exchange it removes.

        It appends to `removed` every exchange and binding that it removes.
        """
        self._removed = removed
        self.record, self.name, self._orphaned_groups = record, record.name, orphaned_groups
        self.exchanges: dict[str, Exchange] = {}
        self.queues: dict[str, QueueRecord] = {}
        self.policies: dict[tuple[bool, str], PolicyRecord] = {}  # By is_operator and name.
        self.permissions: dict[str, Permission] = {}  # By user.
        self.topic_permissions: dict[tuple[str, str], TopicPermission] = {}  # By user and exchange.
        self.mqtt: MqttRoutes | None = None  # From its first MQTT client on.
        self._bindings_to: dict[Destination, dict[Binding, None]] = {}
        for name, kind in STANDARD_EXCHANGES.items():
            self.add_exchange(
                ExchangeRecord(self.name, name, kind, internal=name == TRACE_EXCHANGE)
            )
        if self.name == DEFAULT_VHOST:
            self.add_exchange(event_exchange(self.name))
        self._default_exchange = self.exchanges[""]  # It routes by the names of the queues.

    def exchange(self, name: str) -> Exchange:
        if name not in self.exchanges:
            raise not_found("exchange", name, self.name)
        return self.exchanges[name]

    def queue(self, name: str) -> QueueRecord:
        if name not in self.queues:
            raise not_found("queue", name, self.name)
        return self.queues[name]

    def queue_or_mqtt_store(self, name: str) -> QueueRecord:
        if self.mqtt and name == self.mqtt.record.name:
            return self.mqtt.record.as_queue()
        return self.queue(name)

    def bindings(self) -> Iterable[Binding]:
        return chain.from_iterable(exchange.bindings for exchange in self.exchanges.values())

    def bindings_to(self, destination: Destination) -> list[Binding]:
        return list(self._bindings_to.get(destination, ()))

    def note_mqtt_change(self) -> None:
        """Invalidate the cached routes that lead through the MQTT exchange."""
        if self.mqtt and (exchange := self.exchanges.get(self.mqtt.record.exchange)):
            exchange.revision = object()

    def require_within_queue_limit(self, queue: str, count: int = 1) -> None:
        limit = self.record.limits.get("max-queues")
        if limit is not None and len(self.queues) + count > limit:
            raise InvalidRequestError(
                f'cannot declare queue "{queue}": '
                f'queue limit in vhost "{self.name}" ({limit}) is reached',
            )

    def remove_topic_permissions(self, user: str, exchange: str | None = None) -> bool:
        keys = [
            key for key in self.topic_permissions if key[0] == user and exchange in (None, key[1])
        ]
        for key in keys:
            del self.topic_permissions[key]
        return bool(keys)

    def add_exchange(self, record: ExchangeRecord) -> bool:
        """Return whether the exchange is new. An existing one must be equivalent."""
        if existing := self.exchanges.get(record.name):
            existing.record.require_equivalent(record)
            return False
        self.exchanges[record.name] = Exchange(record)
        return True

    def remove_exchange(self, name: str, if_unused: bool) -> bool:
        exchange = self.exchanges.get(name)
        if exchange is None:
            return False
        if if_unused and exchange.bindings:
            raise InvalidRequestError(f"{exchange.record} in use")
        for binding in exchange.bindings:
            self._forget_at_destination(binding)
        self._removed += exchange.bindings
        self._drop(exchange)
        self._remove_bindings_to(Destination(False, name))
        return True

    def add_queue(self, record: QueueRecord) -> None:
        self.queues[record.name] = record
        self._default_exchange.revision = object()

    def remove_queue(self, name: str) -> None:
        del self.queues[name]
        self._default_exchange.revision = object()
        self._remove_bindings_to(Destination(True, name))

    def bind(self, binding: Binding) -> bool:
        source, destination = self.exchange(binding.source), binding.destination
        (self.queue if destination.is_queue else self.exchange)(destination.name)
        if binding in source.bindings:
            return False
        source.add(binding)
        self._bindings_to.setdefault(destination, {})[binding] = None
        return True

    def unbind(self, binding: Binding) -> bool:
        if binding not in self._bindings_to.get(binding.destination, ()):
            return False
        self._forget_at_destination(binding)
        if self._remove_from_source(binding.source, [binding]):
            self._remove_bindings_to(Destination(False, binding.source))
        return True

    def _remove_bindings_to(self, destination: Destination) -> None:
        """This cascades, as an auto-delete exchange that loses its last binding is removed."""
        destinations = [destination]
        while destinations:
            by_source: defaultdict[str, list[Binding]] = defaultdict(list)
            for binding in self._bindings_to.pop(destinations.pop(), ()):
                by_source[binding.source].append(binding)
            for name, bindings in by_source.items():
                if self._remove_from_source(name, bindings):
                    destinations.append(Destination(False, name))

    def _remove_from_source(self, name: str, bindings: list[Binding]) -> bool:
        """Remove the bindings, and return whether their exchange was auto-deleted as a result."""
        source = self.exchanges[name]
        source.remove(bindings)
        self._removed += bindings
        if is_unused := source.record.auto_delete and not source.bindings:
            self._drop(source)
        return is_unused

    def _forget_at_destination(self, binding: Binding) -> None:
        bindings = self._bindings_to[binding.destination]
        del bindings[binding]
        if not bindings:
            del self._bindings_to[binding.destination]

    def _drop(self, exchange: Exchange) -> None:
        del self.exchanges[exchange.record.name]
        self._removed.append(exchange.record)
        if exchange.record.group:
            self._orphaned_groups.append(exchange.record.group)
