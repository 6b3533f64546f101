"""MQTT's topic filters: `+` stands for one level of a topic, and `#` for all remaining levels."""

from collections.abc import Iterator
from typing import Generic, TypeVar

SHARE_PREFIX = "$share/"
MAX_TOPIC_BYTES = 1024  # Also of a filter.

V = TypeVar("V")


def has_wildcards(text: str) -> bool:
    return "+" in text or "#" in text


def topic_fault(topic: str) -> str | None:
    """Why no message can be published to this topic, if that is so."""
    if has_wildcards(topic):
        return "a topic must not contain '+' or '#'"
    return _length_fault("a topic", topic)


def filter_fault(text: str) -> str | None:
    """Why this cannot be subscribed to, if that is so. It may name a shared subscription."""
    group, topic_filter = split_shared(text)
    if group is not None and (not group or has_wildcards(group) or not topic_filter):
        return "a shared subscription has the form $share/GROUP/FILTER, with no wildcard in GROUP"
    *leading, last = topic_filter.split("/")
    if any(has_wildcards(level) and level != "+" for level in leading) or (
        has_wildcards(last) and len(last) > 1
    ):
        return "'+' must be a whole level of a filter, and '#' its whole last level"
    return _length_fault("a filter", text)


def _length_fault(what: str, text: str) -> str | None:
    if 0 < len(text.encode()) <= MAX_TOPIC_BYTES:
        return None
    return f"{what} must be 1 to {MAX_TOPIC_BYTES} bytes long"


def split_shared(text: str) -> tuple[str | None, str]:
    """The group of a shared subscription, or None for any other, and the topic filter."""
    if not text.startswith(SHARE_PREFIX):
        return None, text
    group, _, topic_filter = text.removeprefix(SHARE_PREFIX).partition("/")
    return group, topic_filter


def matches(topic_filter: str, topic: str) -> bool:
    if topic[0] == "$" and topic_filter[0] in "+#":
        return False
    wanted, levels = topic_filter.split("/"), topic.split("/")
    if wanted[-1] == "#":
        del wanted[-1]
        del levels[len(wanted) :]
    if len(wanted) != len(levels):
        return False
    return all(each in (level, "+") for each, level in zip(wanted, levels, strict=True))


class _Level:
    """One level of the wildcard filters in the trie, with the filter that ends there."""

    __slots__ = ("children", "filter")

    def __init__(self) -> None:
        self.children: dict[str, _Level] = {}
        self.filter = ""


class FilterTable(Generic[V]):
    """Maps valid topic filters to values, and finds the values whose filters match a topic.

    Only filters with wildcards are in the trie, since the others can be looked up.
    """

    def __init__(self) -> None:
        self.values: dict[str, V] = {}  # For reading only.
        self._root = _Level()

    def __iter__(self) -> Iterator[str]:
        return iter(self.values)

    def put(self, topic_filter: str, value: V) -> None:
        if topic_filter not in self.values and has_wildcards(topic_filter):
            node = self._root
            for level in topic_filter.split("/"):
                node = node.children.get(level) or node.children.setdefault(level, _Level())
            node.filter = topic_filter
        self.values[topic_filter] = value

    def discard(self, topic_filter: str) -> None:
        if self.values.pop(topic_filter, None) is None or not has_wildcards(topic_filter):
            return
        node, path = self._root, []
        for level in topic_filter.split("/"):
            path.append((node, level))
            node = node.children[level]
        node.filter = ""
        while path and not (node.children or node.filter):
            node, level = path.pop()
            del node.children[level]

    def match(self, topic: str) -> list[V]:
        """The order depends only on which filters there are. The topic must be valid."""
        values = self.values
        found = [values[topic]] if topic in values else []
        if not self._root.children:
            return found
        nodes, takes_wildcards = [self._root], topic[0] != "$"
        for level in topic.split("/"):
            reached = []
            for node in nodes:
                children = node.children
                if level in children:
                    reached.append(children[level])
                if takes_wildcards and "+" in children:
                    reached.append(children["+"])
                if takes_wildcards and "#" in children:
                    found.append(values[children["#"].filter])
            if not reached:
                return found
            nodes, takes_wildcards = reached, True
        for node in nodes:
            if node.filter:
                found.append(values[node.filter])
            if "#" in node.children:  # It matches its parent level too.
                found.append(values[node.children["#"].filter])
        return found
