"""Topic exchanges: in a binding key, `*` stands for one word and `#` for any number of them.

The patterns form a trie, which a key walks along all its possible paths at once. No node is
visited twice for one word, so the cost is at most words times nodes, whatever the patterns.
"""

from collections.abc import Sequence
from typing import Generic

from broker.formats.tables import Table
from broker.routing.matcher import D, Destinations, Matcher, union


class _Node(Generic[D]):
    """One word of a binding key in the trie, with the destinations whose key ends there."""

    __slots__ = ("children", "destinations", "is_hash")

    def __init__(self, is_hash: bool) -> None:
        self.is_hash = is_hash
        self.children: dict[str, _Node[D]] = {}
        self.destinations: Destinations[D] = Destinations()


class TopicMatcher(Matcher[D]):
    """Routes a message by matching its routing keys against wildcard binding keys."""

    def __init__(self) -> None:
        self._root: _Node[D] = _Node(is_hash=False)

    def add(self, key: str, arguments: Table, destination: D) -> None:
        node = self._root
        for word in _pattern(key):
            if word not in node.children:
                node.children[word] = _Node(is_hash=word == "#")
            node = node.children[word]
        node.destinations.add(destination)

    def remove(self, key: str, arguments: Table, destination: D) -> None:
        node, path = self._root, []
        for word in _pattern(key):
            path.append((node, word))
            node = node.children[word]
        node.destinations.remove(destination)
        while path and not node.children and not node.destinations:
            node, word = path.pop()
            del node.children[word]

    def match(self, keys: Sequence[str], properties: bytes) -> list[D]:
        ends = {node: None for key in keys for node in self._walk(key)}
        return union([node.destinations for node in ends if node.destinations])

    def _walk(self, key: str) -> dict[_Node[D], None]:
        """The nodes whose patterns match the key, as an ordered set."""
        reached = {self._root: None}
        if skipped := self._root.children.get("#"):
            reached[skipped] = None
        for word in _words(key):
            before, reached = reached, {}
            for node in before:
                if node.is_hash:
                    reached[node] = None
                for child in (node.children.get(word), node.children.get("*")):
                    if child:
                        reached[child] = None
                        if skipped := child.children.get("#"):  # It may stand for no word at all.
                            reached[skipped] = None
            if not reached:
                break
        return reached


def _words(key: str) -> list[str]:
    return key.split(".") if key else []


def _pattern(key: str) -> list[str]:
    """The words of a binding key. `#.#` means `#`, so the walk never has to skip two in a row."""
    words = _words(key)
    return [word for i, word in enumerate(words) if not (i and word == words[i - 1] == "#")]
