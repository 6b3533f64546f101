"""The MQTT stores that this worker has in use."""

import trio

from broker.catalog.changes import DeclareMqttStore, PlacementRequest
from broker.catalog.mqtt_routes import MQTT_STORE, MqttStoreRecord
from broker.catalog.vhost import VHost
from broker.catalog.view import CatalogView
from broker.formats.mqtt_mapping import TopicMapping
from broker.model.errors import UnavailableError
from broker.model.mqtt_options import MqttOptions
from broker.queues.mqtt import operations as op
from broker.queues.mqtt.direct import DirectDelivery
from broker.queues.mqtt.handle import MqttStoreHandle
from broker.queues.mqtt.target import MqttTarget
from cluster.interface import NodeHealth, RaftGroups


class MqttDirectory:
    """Creates a vhost's store for its first client, and opens one handle for each store."""

    def __init__(
        self,
        groups: RaftGroups,
        health: NodeHealth,
        catalog: CatalogView,
        direct: DirectDelivery,
        options: MqttOptions,
        voters: int,
    ) -> None:
        self.topics = TopicMapping(options.sparkplug)
        self._groups, self._health, self._catalog, self._direct = groups, health, catalog, direct
        self._options, self._voters = options, voters
        self._open: dict[int, tuple[MqttStoreHandle, MqttTarget]] = {}
        self._configured: set[int] = set()  # The stores that have been sent this node's options.
        self._declarations: dict[str, trio.Event] = {}  # Those under way, by vhost.
        groups.on_deleted.append(self._forget)
        catalog.on_change.append(self._on_catalog_change)
        health.on_check.append(self._give_up_during_outages)

    async def declare(self, vhost: str) -> MqttStoreHandle:
        """The vhost's store, which is created if it is missing.

        Only a node that serves MQTT calls this, so the options of the other nodes have no effect.
        """
        if self._groups.machine_version < op.MQTT_VERSION:
            detail = "MQTT must wait until every node is upgraded, and the upgrade is not held"
            raise UnavailableError(detail)
        while vhost in self._declarations:
            await self._declarations[vhost].wait()
        routes = self._catalog.now.vhost(vhost).mqtt
        if routes and routes.record.group in self._configured:
            return self.open(routes.record)
        while not routes or routes.record.exchange != self._options.exchange:
            await self._declare(vhost)
            routes = self._catalog.now.vhost(vhost).mqtt
        self._configured.add(routes.record.group)
        (store := self.open(routes.record)).submit(op.Configure(self._options.limits))
        return store

    async def _declare(self, vhost: str) -> None:
        placement = PlacementRequest(MQTT_STORE, self._voters, self._health.working_nodes(), None)
        self._declarations[vhost] = done = trio.Event()
        try:
            await self._catalog.change(DeclareMqttStore(vhost, self._options.exchange, placement))
        finally:
            del self._declarations[vhost]
            done.set()

    def open(self, record: MqttStoreRecord) -> MqttStoreHandle:
        """`record` must be in the catalog now."""
        if record.group not in self._open:
            store = MqttStoreHandle(record, self._groups, self._catalog)
            self._open[record.group] = (
                store,
                MqttTarget(record.as_queue(), store, self._direct, self.topics),
            )
        return self._open[record.group][0]

    def target_of(self, vhost: VHost) -> MqttTarget:
        assert vhost.mqtt is not None
        return self._open[self.open(vhost.mqtt.record).group][1]

    def has_subscribers(self, vhost: VHost, keys: list[str]) -> bool:
        return any(self.target_of(vhost).subscribed_topics(keys))

    def _forget(self, group: int) -> None:
        self._open.pop(group, None)
        self._configured.discard(group)

    def _on_catalog_change(self) -> None:
        for store, _ in self._open.values():
            store.on_catalog_change()

    def _give_up_during_outages(self) -> None:
        if self._open and self._groups.may_have_outages:
            for store, _ in list(self._open.values()):
                store.give_up_if_down()
