"""Direct exchanges compare the whole key; fanout exchanges ignore it."""

from collections.abc import Sequence

from broker.formats.tables import Table
from broker.routing.matcher import D, Destinations, Matcher, union


class DirectMatcher(Matcher[D]):
    """Routes a message to the destinations whose binding key equals a routing key."""

    def __init__(self) -> None:
        self._by_key: dict[str, Destinations[D]] = {}

    def add(self, key: str, arguments: Table, destination: D) -> None:
        self._by_key.setdefault(key, Destinations()).add(destination)

    def remove(self, key: str, arguments: Table, destination: D) -> None:
        self._by_key[key].remove(destination)
        if not self._by_key[key]:
            del self._by_key[key]

    def match(self, keys: Sequence[str], properties: bytes) -> list[D]:
        return union([self._by_key[key] for key in dict.fromkeys(keys) if key in self._by_key])


class FanoutMatcher(Matcher[D]):
    """Routes every message to all bound destinations."""

    def __init__(self) -> None:
        self._destinations: Destinations[D] = Destinations()

    def add(self, key: str, arguments: Table, destination: D) -> None:
        self._destinations.add(destination)

    def remove(self, key: str, arguments: Table, destination: D) -> None:
        self._destinations.remove(destination)

    def match(self, keys: Sequence[str], properties: bytes) -> list[D]:
        return self._destinations.to_list()
