"""Finds the subscribers of a topic."""

from broker.catalog.mqtt_routes import UNUSED, FilterUse
from broker.queues.mqtt.operations import Subscription
from broker.routing.mqtt_filters import FilterTable


class _Subscribers:
    """The subscriptions to one filter."""

    __slots__ = ("at_qos_0", "by_client", "shared")

    def __init__(self) -> None:
        self.by_client: dict[str, Subscription] = {}
        self.at_qos_0 = 0
        self.shared: tuple[str, ...] = ()  # The names of shared subscriptions.


def _rounded_up(count: int) -> int:
    """To a power of two."""
    return 1 << (count - 1).bit_length() if count else 0


class SubscriptionIndex:
    """Indexes subscriptions by their filters: a store's, or those of one worker's clients."""

    def __init__(self) -> None:
        self.filters: FilterTable[_Subscribers] = FilterTable()
        self.count = 0

    def put(self, topic_filter: str, client_id: str, subscription: Subscription | None) -> None:
        """Add or replace a client's subscription. None removes it."""
        subscribers = self._subscribers_of(topic_filter)
        if former := subscribers.by_client.pop(client_id, None):
            subscribers.at_qos_0 -= not former.qos
            self.count -= 1
        if subscription:
            subscribers.by_client[client_id] = subscription
            subscribers.at_qos_0 += not subscription.qos
            self.count += 1
        self._file(topic_filter, subscribers)

    def put_shared(self, topic_filter: str, name: str, exists: bool) -> None:
        subscribers = self._subscribers_of(topic_filter)
        others = tuple(each for each in subscribers.shared if each != name)
        subscribers.shared = (*others, name) if exists else others
        self._file(topic_filter, subscribers)

    def _subscribers_of(self, topic_filter: str) -> _Subscribers:
        return self.filters.values.get(topic_filter) or _Subscribers()

    def _file(self, topic_filter: str, subscribers: _Subscribers) -> None:
        if subscribers.by_client or subscribers.shared:
            self.filters.put(topic_filter, subscribers)
        else:
            self.filters.discard(topic_filter)

    def use_of(self, topic_filter: str) -> FilterUse:
        if (found := self.filters.values.get(topic_filter)) is None:
            return UNUSED
        queues = _rounded_up(len(found.by_client) - found.at_qos_0)
        return FilterUse(found.at_qos_0 > 0, queues, _rounded_up(len(found.shared)))

    def match(self, topic: str, sender: str | None) -> tuple[dict[str, Subscription], list[str]]:
        """The clients that get a message, and the shared subscriptions, each in no fixed order.

        A client gets it once, with the merged options of its matching subscriptions. The caller
        must not change the result.
        """
        matched = self.filters.match(topic)
        shared = [name for subscribers in matched for name in subscribers.shared]
        if len(matched) == 1 and sender not in matched[0].by_client:
            return matched[0].by_client, shared
        clients: dict[str, Subscription] = {}
        for subscribers in matched:
            for client_id, each in subscribers.by_client.items():
                if not (each.no_local and client_id == sender):
                    other = clients.get(client_id)
                    clients[client_id] = other.merged_with(each) if other else each
        return clients, shared
