"""Publishes what happens in the cluster to `amq.rabbitmq.event`, as RabbitMQ's plugin does."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

from broker.auth.credentials import Principal
from broker.catalog.audit_log import Event
from broker.catalog.records import EVENT_EXCHANGE
from broker.catalog.view import CatalogView
from broker.core.internal_publisher import InternalMessages, InternalPublisher
from broker.formats.footprints import footprint_bytes
from broker.formats.properties import NO_PROPERTIES, replace_properties
from broker.formats.tables import Table
from broker.model.actor import Actor
from broker.model.errors import AccessRefusedError, BrokerError
from cluster.interface import METADATA_GROUP, Peers, RaftGroups

EVENT_COST_BYTES = 1000  # Besides its details.
LARGEST_PROPERTIES_BYTES = 32 << 10  # They must fit into one frame of any usual consumer.
READER_TAGS = frozenset({"monitoring", "administrator"})


class EventExchange:
    """Publishes the events that arise on this worker, while anything is bound to the exchange.

    Every worker applies every change of the catalog, but only its author publishes the events.
    """

    def __init__(
        self,
        peers: Peers,
        groups: RaftGroups,
        catalog: CatalogView,
        publisher: InternalPublisher,
        now_ms: Callable[[], int],
        is_open: bool,
    ) -> None:
        self.node, self._worker, self._groups = peers.node, peers.name, groups
        self._catalog, self._vhost = catalog, catalog.vhost_defaults.event_vhost
        self._publisher, self._now_ms, self._is_open = publisher, now_ms, is_open
        catalog.on_recorded.append(self._on_recorded)
        catalog.on_change.append(self.follow_catalog)

    def follow_catalog(self) -> None:
        """Call this once the node has caught up, so that older changes are not published again.

        A snapshot or a rebuilt replica brings another catalog object, so each change calls it too.
        """
        self._catalog.now.on_events = self._on_changed

    def require_reader(self, principal: Principal) -> None:
        """Events tell of every vhost and user, which a permission in one vhost must not reveal."""
        if not (self._is_open or READER_TAGS.intersection(principal.tags)):
            raise AccessRefusedError(
                f"user '{principal.name}' needs the tag monitoring or administrator to bind "
                f"'{EVENT_EXCHANGE}', unless the node runs with --open-events"
            )

    @property
    def is_bound(self) -> bool:
        vhost = self._catalog.now.vhosts.get(self._vhost)
        exchange = vhost.exchanges.get(EVENT_EXCHANGE) if vhost else None
        return exchange is not None and bool(exchange.bindings)

    def publish(self, key: str, details: dict[str, Any], user: str | None = None) -> None:
        """`details` must hold no secret. `user` is the one who has caused the event, if any."""
        if self.is_bound:
            self._submit([Event(key, details)], user, footprint_bytes(details))

    def on_alarm(self, resource: str, is_set: bool) -> None:
        key = "alarm.set" if is_set else "alarm.cleared"
        self.publish(key, {"source": resource, "node": self.node})

    def _on_recorded(self, event: Event, actor: Actor) -> None:
        self.publish(event.key, event.details, actor.user)

    def _on_changed(self, events: Iterable[Event], actor: Actor, author: str | None) -> None:
        """The end of a failed node's queues has no author, so the metadata's leader stands in."""
        if self.is_bound and self._worker == (author or self._groups.leader_of(METADATA_GROUP)):
            self._submit(events, actor.user, 0)

    def _submit(self, events: Iterable[Event], user: str | None, size_bytes: int) -> None:
        messages = self._messages(events, user, self._now_ms())
        self._publisher.submit(messages, EVENT_COST_BYTES + size_bytes)

    def _messages(
        self, events: Iterable[Event], user: str | None, time_ms: int
    ) -> Iterator[InternalMessages]:
        for event in events:
            headers = {**event.details, "user_who_performed_action": user}
            if event.key in ("queue.created", "queue.deleted"):
                headers["type"] = f"rabbit_{headers['type']}_queue"
            present = {name: value for name, value in headers.items() if value is not None}
            yield InternalMessages(self._vhost, event.key, _properties(present, time_ms), [b""])


def _properties(headers: Table, time_ms: int) -> bytes:
    """A client's table, such as its arguments, is left out if it is too large or too deep."""

    def with_headers(kept: Table) -> bytes:
        stamped = kept | {"timestamp_in_ms": time_ms}
        return replace_properties(
            NO_PROPERTIES, headers=stamped, delivery_mode=2, timestamp=time_ms // 1000
        )

    with suppress(BrokerError):
        if len(properties := with_headers(headers)) <= LARGEST_PROPERTIES_BYTES:
            return properties
    tables = [name for name, value in headers.items() if isinstance(value, dict)]
    others = {name: value for name, value in headers.items() if name not in tables}
    return with_headers(others | {"omitted": ", ".join(tables)})
