"""The x-consistent-hash exchange: one destination per message, in proportion to their weights.

A message hashes to a slot, and the slot belongs to the destination that draws the best weighted
score for it (rendezvous hashing). So the order of binding does not matter, a weight costs no
memory, and a new destination takes slots from the others without moving any between them.
"""

import math
import re
from array import array
from collections import Counter
from collections.abc import Sequence
from typing import Final, Generic, Self

from xxhash import xxh3_64_intdigest

from broker.formats.convert import as_plain
from broker.formats.primitives import to_bytes
from broker.formats.properties import read_headers, read_property
from broker.formats.tables import Table, canonical
from broker.model.errors import BrokerError, InvalidRequestError
from broker.routing.matcher import D, Matcher

_SLOTS: Final = 1 << 16
_HASHABLE_PROPERTIES: Final = ("correlation_id", "message_id", "timestamp")


class _SlotTable(Generic[D]):
    """Finds the destination that owns a slot, and remembers it in at most four bytes."""

    def __init__(self, weights: dict[D, int]) -> None:
        self._destinations = list(weights)
        self._owners = array("B" if len(weights) < 256 else "I", [0]) * _SLOTS  # Counted from 1.
        self._by_weight: dict[int, dict[bytes, int]] = {}  # Each one's number, by its name.
        for number, (destination, weight) in enumerate(weights.items(), 1):
            self._by_weight.setdefault(weight, {})[to_bytes(repr(destination))] = number

    def owner_of(self, slot: int) -> D:
        if not self._owners[slot]:
            self._owners[slot] = max(self._best(weight, slot) for weight in self._by_weight)[2]
        return self._destinations[self._owners[slot] - 1]

    def _best(self, weight: int, slot: int) -> tuple[float, D, int]:
        """The best score among those with one weight, which goes to the highest draw."""
        numbers, suffix = self._by_weight[weight], slot.to_bytes(2)
        draws = [xxh3_64_intdigest(name + suffix) for name in numbers]
        number = list(numbers.values())[draws.index(draw := max(draws))]
        uniform = ((draw >> 12) + 0.5) / 2**52  # Strictly between 0 and 1.
        return math.log(uniform) / weight, self._destinations[number - 1], number


class ConsistentHashMatcher(Matcher[D]):
    """Routes each message to one destination, chosen by a hash and the bindings' weights.

    A destination is identified by its `repr`, which must be the same on every node. One that is
    bound several times has the largest of its weights. Messages that lack the hashed header or
    property all go to one destination.
    """

    def __init__(self, header: str | None = None, property_name: str | None = None) -> None:
        self._header, self._property_name = header, property_name
        self.reads_properties = header is not None or property_name is not None
        self._weights: dict[D, Counter[int]] = {}  # Of each destination's bindings.
        self._slots: _SlotTable[D] | None = None  # Made when a message arrives.

    @classmethod
    def for_exchange(cls, arguments: Table) -> Self:
        # x-hash-on is LavinMQ's name for the same argument.
        header = arguments.get("hash-header", arguments.get("x-hash-on"))
        property_name = arguments.get("hash-property")
        if header is not None and property_name is not None:
            raise _invalid("hash-header and hash-property are mutually exclusive")
        if property_name is not None and property_name not in _HASHABLE_PROPERTIES:
            raise _invalid(f"Unsupported property: {property_name}")
        if header is not None and not isinstance(header, str):
            raise _invalid(f"hash-header must be a string, not {header!r}")
        return cls(header, property_name)

    @staticmethod
    def validate_binding(key: str, arguments: Table) -> None:
        if not re.fullmatch("[+-]?[0-9]{1,255}", key):
            raise _invalid(f"The binding key must be an integer: {key!r}")
        if int(key) < 1:
            raise _invalid("The binding key must be greater than 0")

    def add(self, key: str, arguments: Table, destination: D) -> None:
        self._weights.setdefault(destination, Counter())[int(key)] += 1
        self._slots = None

    def remove(self, key: str, arguments: Table, destination: D) -> None:
        weights, weight = self._weights[destination], int(key)
        weights[weight] -= 1
        if not weights[weight]:
            del weights[weight]
        if not weights:
            del self._weights[destination]
        self._slots = None

    def match(self, keys: Sequence[str], properties: bytes) -> list[D]:
        if not self._weights:
            return []
        if self._slots is None:
            self._slots = _SlotTable({each: max(counts) for each, counts in self._weights.items()})
        hashed = self._hashed_value(properties) if self.reads_properties else to_bytes(keys[0])
        return [self._slots.owner_of(xxh3_64_intdigest(hashed) % _SLOTS)]

    def _hashed_value(self, properties: bytes) -> bytes:
        properties = as_plain(properties)
        try:
            if self._property_name is not None:
                value = read_property(properties, self._property_name)
            else:
                value = read_headers(properties).get(self._header or "")
        except BrokerError:
            value = None
        return canonical({"": value})


def _invalid(detail: str) -> BrokerError:
    return InvalidRequestError(detail)
