"""One virtual host's exchanges, queues and bindings, with the indexes that routing needs."""

from collections.abc import Iterable

from broker.catalog.records import (
    Binding,
    Destination,
    ExchangeRecord,
    Permission,
    PolicyRecord,
    QueueRecord,
    TopicPermission,
    VHostRecord,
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
    "amq.topic": "topic",
}


class Exchange:
    """Holds an exchange's record and bindings, and the matcher that routes by them."""

    def __init__(self, record: ExchangeRecord) -> None:
        self.record = record
        self.arguments = decode_table(record.arguments)
        self.matcher: Matcher[Destination] = matcher_for(record.type, self.arguments)
        self.bindings: dict[Binding, None] = {}


class VHost:
    """Holds one virtual host's exchanges, queues, bindings, policies and permissions."""

    def __init__(self, record: VHostRecord) -> None:
        self.record, self.name = record, record.name
        self.exchanges: dict[str, Exchange] = {}
        self.queues: dict[str, QueueRecord] = {}
        self.policies: dict[tuple[bool, str], PolicyRecord] = {}  # By is_operator and name.
        self.permissions: dict[str, Permission] = {}  # By user.
        self.topic_permissions: dict[tuple[str, str], TopicPermission] = {}  # By user and exchange.
        self._bindings_to: dict[Destination, dict[Binding, None]] = {}
        for name, kind in STANDARD_EXCHANGES.items():
            self.add_exchange(ExchangeRecord(self.name, name, kind))

    def exchange(self, name: str) -> Exchange:
        if name not in self.exchanges:
            raise not_found("exchange", name, self.name)
        return self.exchanges[name]

    def queue(self, name: str) -> QueueRecord:
        if name not in self.queues:
            raise not_found("queue", name, self.name)
        return self.queues[name]

    def bindings(self) -> Iterable[Binding]:
        return (binding for exchange in self.exchanges.values() for binding in exchange.bindings)

    def bindings_to(self, destination: Destination) -> list[Binding]:
        return list(self._bindings_to.get(destination, ()))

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
        for binding in list(exchange.bindings):
            self._detach(binding)
        del self.exchanges[name]
        self._remove_bindings(self.bindings_to(Destination(False, name)))
        return True

    def remove_queue(self, name: str) -> None:
        del self.queues[name]
        self._remove_bindings(self.bindings_to(Destination(True, name)))

    def bind(self, binding: Binding) -> bool:
        source, destination = self.exchange(binding.source), binding.destination
        (self.queue if destination.is_queue else self.exchange)(destination.name)
        if binding in source.bindings:
            return False
        source.matcher.validate_binding(binding.key, binding.table)
        source.matcher.add(binding.key, binding.table, binding.destination)
        source.bindings[binding] = None
        self._bindings_to.setdefault(binding.destination, {})[binding] = None
        return True

    def unbind(self, binding: Binding) -> bool:
        exists = binding in self._bindings_to.get(binding.destination, ())
        if exists:
            self._remove_bindings([binding])
        return exists

    def _remove_bindings(self, bindings: list[Binding]) -> None:
        """Remove bindings, and any auto-delete exchange that loses its last one.

        This can cascade.
        """
        while bindings:
            source = self._detach(bindings.pop())
            if source.record.auto_delete and not source.bindings:
                del self.exchanges[source.record.name]
                bindings += self.bindings_to(Destination(False, source.record.name))

    def _detach(self, binding: Binding) -> Exchange:
        source = self.exchanges[binding.source]
        source.matcher.remove(binding.key, binding.table, binding.destination)
        del source.bindings[binding], self._bindings_to[binding.destination][binding]
        if not self._bindings_to[binding.destination]:
            del self._bindings_to[binding.destination]
        return source
