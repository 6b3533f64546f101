"""One worker's client of one vhost's MQTT store."""

from itertools import count
from typing import Any, Protocol

import trio

from broker.catalog.mqtt_routes import FilterUse, MqttRoutes, MqttStoreRecord
from broker.catalog.view import CatalogView
from broker.model.errors import BrokerError, ForcedCloseError, QueueUnavailableError
from broker.queues.base import CALL_TIMEOUT_S, results_in_time
from broker.queues.mqtt import operations as op
from cluster.interface import RaftGroups
from raft.client import GONE, REQUEST_BYTES, OnResult

# An operation counts as larger than it is, so that a request is full before it would be slow to
# apply. Reading one message decodes its whole entry, which is why entries also stay small.
SIZE_WEIGHT = 4
RECIPIENT_WEIGHT_BYTES = 200
COPY_WEIGHT_BYTES = 2
OPERATION_WEIGHT_BYTES = REQUEST_BYTES // 1000


class SessionTakenOverError(ForcedCloseError):
    """Another connection has logged in with the same MQTT client id."""


class ConnectionListener(Protocol):
    """Takes the store's notices for one connection. Its methods must not raise."""

    def on_delivery(self, delivery: op.Delivery) -> None: ...
    def on_ended(self, error: BrokerError) -> None: ...


def weight_of(publish: op.Publish, use: FilterUse) -> int:
    publication, recipients = publish.publication, use.queues + use.groups
    per_recipient = RECIPIENT_WEIGHT_BYTES + COPY_WEIGHT_BYTES * len(publication.payloads)
    return SIZE_WEIGHT * publication.size_bytes + recipients * per_recipient


class MqttStoreHandle:
    """Sends this worker's operations to a store in order, and passes notices to its connections."""

    def __init__(self, record: MqttStoreRecord, groups: RaftGroups, catalog: CatalogView) -> None:
        self.group, self.vhost, self._subject = record.group, record.vhost, str(record)
        self._groups, self._catalog = groups, catalog
        self._client = groups.client(record.group, op.CODEC)
        self._client.on_notice = self._on_notice
        self._numbers = count(1)
        self._listeners: dict[int, ConnectionListener] = {}  # Those that the store has connected.
        self._unanswered: dict[object, OnResult] = {}
        self._routed_version = 0  # Every node that may confirm a publish has this version.
        self._is_confirming_routes = False
        self._routes_changed = trio.lowlevel.ParkingLot()

    def __str__(self) -> str:
        return self._subject

    @property
    def routes(self) -> MqttRoutes | None:
        """None once the vhost is deleted."""
        return self._catalog.now.mqtt_stores.get(self.group)

    @property
    def exchange(self) -> str:
        return routes.record.exchange if (routes := self.routes) else ""

    def outage(self) -> str | None:
        return self._groups.outage(self.group, self._subject)

    # Operations

    def submit(
        self, operation: op.Operation, on_result: OnResult | None = None, weight_bytes: int = 0
    ) -> None:
        """`on_result` gets GONE if the store is deleted, or if the outcome is unknown."""
        weight_bytes += OPERATION_WEIGHT_BYTES
        if on_result is None:
            self._client.submit(operation, None, weight_bytes)
            return
        self._unanswered[key := object()] = on_result

        def answer(result: Any) -> None:
            if self._unanswered.pop(key, None):
                on_result(result)

        self._client.submit(operation, answer, weight_bytes)

    async def call(
        self, operation: op.Operation, on_result: OnResult | None = None, weight_bytes: int = 0
    ) -> Any:
        """Return the operation's result. `on_result` sees it before any later notice."""
        if outage := self.outage():
            raise QueueUnavailableError(outage)
        results = await results_in_time(
            lambda take: self.submit(operation, take, weight_bytes), on_result
        )
        if not results or results[0] is GONE:
            raise QueueUnavailableError(self.outage() or f"{self._subject} did not answer")
        return results[0]

    def give_up_if_down(self) -> None:
        """During an outage, end the connections, so that clients try another node."""
        if (self._listeners or self._unanswered) and (outage := self.outage()):
            self._end_all(QueueUnavailableError(outage))
            unanswered, self._unanswered = self._unanswered, {}
            for on_result in unanswered.values():
                on_result(GONE)

    # Connections

    def new_connection(self) -> int:
        return next(self._numbers)

    def listen(self, connection: int, listener: ConnectionListener) -> None:
        self._listeners[connection] = listener

    def forget(self, connection: int) -> None:
        self._listeners.pop(connection, None)

    def _on_notice(self, notice: Any) -> None:
        if isinstance(notice, op.Deliveries):
            for delivery in notice.deliveries:
                if listener := self._listeners.get(delivery.connection):
                    listener.on_delivery(delivery)
        elif isinstance(notice, op.ConnectionEnded):
            if listener := self._listeners.pop(notice.connection, None):
                listener.on_ended(
                    SessionTakenOverError("another connection has taken over this client id")
                    if notice.is_taken_over
                    else ForcedCloseError("an operator has deleted or restored this session")
                )
        elif notice is GONE:
            self._end_all(ForcedCloseError(f"{self} is deleted, or was forced online"))
            self.on_catalog_change()
        else:
            self._end_all(QueueUnavailableError("this node was unreachable for too long"))

    def _end_all(self, error: BrokerError) -> None:
        listeners, self._listeners = self._listeners, {}
        for listener in listeners.values():
            listener.on_ended(error)

    # Routes

    def on_catalog_change(self) -> None:
        self._routes_changed.unpark_all()

    async def wait_until_routed(self, version: int) -> None:
        """Wait until no node can confirm a publish without that version of the filters."""
        with trio.move_on_after(CALL_TIMEOUT_S):
            while (routes := self.routes) and not self._catalog.is_cut_off:
                if self._routed_version >= version:
                    return
                if self._is_confirming_routes or routes.record.version < version:
                    await self._routes_changed.park()
                else:
                    await self._confirm_routes(routes.record.version)
        raise QueueUnavailableError("the subscription has not reached all nodes in time")

    async def _confirm_routes(self, version: int) -> None:
        """One subscriber asks the other nodes, on behalf of all that wait."""
        self._is_confirming_routes = True
        try:
            await self._catalog.wait_for_other_nodes()
            self._routed_version = version
        finally:
            self._is_confirming_routes = False
            self._routes_changed.unpark_all()
