"""What the catalog knows of a vhost's MQTT store: its group, and which filters have subscribers.

The subscriptions themselves are in the store. Its leader copies only this summary to the catalog,
so that every node can route to them under its routing lease, as it does by bindings.
"""

from msgspec import Struct

from broker.catalog.records import QueueRecord
from broker.model.mqtt_options import STORE_NAME
from broker.routing.mqtt_filters import FilterTable

MQTT_STORE = "mqtt"  # The kind of its Raft group.


class FilterUse(Struct, frozen=True, array_like=True, gc=False):
    """Says who subscribes to a filter. Counts are rounded up, so that they seldom change."""

    at_qos_0: bool = False
    queues: int = 0  # Of the sessions that subscribe at QoS 1 or 2.
    groups: int = 0  # Shared subscriptions.


UNUSED = FilterUse()


class MqttStoreRecord(Struct):
    """A vhost's MQTT store, and how far the catalog has followed its subscriptions."""

    vhost: str
    exchange: str  # Messages that reach it go to MQTT's subscribers too.
    group: int
    version: int = 0  # The store's version of the filters that the catalog has in full.
    revision: int = 0  # Counts the updates of the filters, including the parts of one version.

    def __str__(self) -> str:
        return f"the MQTT store of vhost '{self.vhost}'"

    @property
    def name(self) -> str:
        return STORE_NAME

    @property
    def type(self) -> str:
        return MQTT_STORE

    def as_queue(self) -> QueueRecord:
        """For the code that treats all groups with messages alike."""
        return QueueRecord(self.vhost, STORE_NAME, MQTT_STORE, group=self.group)


class MqttRoutes:
    """Holds a store's record and its filters, and says who subscribes to a topic."""

    def __init__(self, record: MqttStoreRecord) -> None:
        self.record = record
        self.filters: FilterTable[FilterUse] = FilterTable()

    def update(self, uses: dict[str, FilterUse]) -> None:
        for topic_filter, use in uses.items():
            if use == UNUSED:
                self.filters.discard(topic_filter)
            else:
                self.filters.put(topic_filter, use)

    def use_of(self, topic: str) -> FilterUse:
        """The sum over the filters that match the topic."""
        uses = self.filters.match(topic)
        if len(uses) <= 1:
            return uses[0] if uses else UNUSED
        return FilterUse(
            any(use.at_qos_0 for use in uses),
            sum(use.queues for use in uses),
            sum(use.groups for use in uses),
        )
