"""Topic exchanges: in a binding key, `*` stands for one word and `#` for any number of them.

The patterns form a trie. Matching a key visits each node at most once, whatever the patterns. Each
visit carries a bit set of *places*: bit `n` is set if the pattern up to that node matches the key's
first `n` words.
"""

from collections.abc import Sequence
from typing import Generic

from broker.formats.tables import Table
from broker.routing.matcher import D, Destinations, Matcher, union


class _Node(Generic[D]):
    """One word of a binding key in the trie, with the destinations whose key ends there."""

    __slots__ = ("children", "destinations")

    def __init__(self) -> None:
        self.children: dict[str, _Node[D]] = {}
        self.destinations: Destinations[D] | None = None


class TopicMatcher(Matcher[D]):
    """Routes a message by matching its routing keys against wildcard binding keys."""

    def __init__(self) -> None:
        self._root: _Node[D] = _Node()
        self._literals: dict[str, int] = {}  # How many nodes have each word that is no wildcard.

    def add(self, key: str, arguments: Table, destination: D) -> None:
        node = self._root
        for word in _words(key):
            if word not in node.children:
                node.children[word] = _Node()
                self._count(word, 1)
            node = node.children[word]
        if node.destinations is None:
            node.destinations = Destinations()
        node.destinations.add(destination)

    def remove(self, key: str, arguments: Table, destination: D) -> None:
        node, path = self._root, []
        for word in _words(key):
            path.append((node, word))
            node = node.children[word]
        if node.destinations:
            node.destinations.remove(destination)
        while path and not node.children and not node.destinations:
            node, word = path.pop()
            del node.children[word]
            self._count(word, -1)

    def _count(self, word: str, step: int) -> None:
        if word not in ("*", "#") and (count := self._literals.pop(word, 0) + step):
            self._literals[word] = count

    def match(self, keys: Sequence[str], properties: bytes) -> list[D]:
        if len(keys) == 1:
            return union(self._walk(keys[0]))
        return union(
            list({found: None for key in dict.fromkeys(keys) for found in self._walk(key)})
        )

    def _walk(self, key: str) -> list[Destinations[D]]:
        """The destinations of each pattern that matches the key, in no particular order."""
        places_of: dict[str, int] = {}  # The places before each word that some pattern names.
        end = 1
        for word in _words(key):
            if word in self._literals:
                places_of[word] = places_of.get(word, 0) | end
            end <<= 1
        found, to_visit = [], [(self._root, 1)]
        while to_visit:
            node, places = to_visit.pop()
            if places >= end and node.destinations:
                found.append(node.destinations)
            if not (children := node.children):
                continue
            if "#" in children:  # It reaches every place from the first one on.
                to_visit.append((children["#"], 2 * end - (places & -places)))
            if "*" in children and (before := places & (end - 1)):
                to_visit.append((children["*"], before << 1))
            for word in children if len(children) < len(places_of) else places_of:
                if word in children and (before := places & places_of.get(word, 0)):
                    to_visit.append((children[word], before << 1))
        return found


def _words(key: str) -> list[str]:
    return key.split(".") if key else []
