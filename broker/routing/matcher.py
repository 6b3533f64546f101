"""What the matchers have in common."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, Generic, Protocol, Self, TypeVar

from broker.formats.tables import Table


class Destination(Protocol):
    """What a matcher needs of a destination: it can be hashed and sorted."""

    def __hash__(self) -> int: ...

    def __lt__(self, other: Any, /) -> bool: ...


D = TypeVar("D", bound=Destination)


class Matcher(ABC, Generic[D]):
    """Holds one exchange's bindings, and finds the destinations of a message.

    The result never depends on the order in which the bindings were made.
    """

    reads_properties: bool = False  # If not, answers may be cached by routing key.

    @classmethod
    def for_exchange(cls, arguments: Table) -> Self:
        return cls()

    @staticmethod
    def validate_binding(key: str, arguments: Table) -> None:
        """Raise BrokerError for a binding that `add` cannot take. Most types take any."""

    @abstractmethod
    def add(self, key: str, arguments: Table, destination: D) -> None:
        """Add a valid binding that is not there yet."""

    @abstractmethod
    def remove(self, key: str, arguments: Table, destination: D) -> None:
        """Remove a binding that is there."""

    @abstractmethod
    def match(self, keys: Sequence[str], properties: bytes) -> list[D]:
        """Where a message goes: a new list, sorted and without repeats.

        `keys` is the routing key followed by those of CC and BCC. Malformed headers count as none.
        """


class Destinations(Generic[D]):
    """Counts the bindings to each destination, and keeps it until the last one is removed."""

    __slots__ = ("_bindings", "_sorted")

    def __init__(self) -> None:
        self._bindings: dict[D, int] = {}
        self._sorted: list[D] | None = None

    def __bool__(self) -> bool:
        return bool(self._bindings)

    def __iter__(self) -> Iterator[D]:
        return iter(self._bindings)

    def add(self, destination: D) -> None:
        self._bindings[destination] = self._bindings.get(destination, 0) + 1
        self._sorted = None

    def remove(self, destination: D) -> None:
        self._bindings[destination] -= 1
        if not self._bindings[destination]:
            del self._bindings[destination]
            self._sorted = None

    def to_list(self) -> list[D]:
        if self._sorted is None:
            self._sorted = sorted(self._bindings)
        return self._sorted.copy()


def union(groups: Sequence[Destinations[D]]) -> list[D]:
    if len(groups) == 1:
        return groups[0].to_list()
    return sorted(dict.fromkeys(chain.from_iterable(groups)))
