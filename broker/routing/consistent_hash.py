"""The x-consistent-hash exchange: one destination per message, in proportion to their weights.

A message hashes to a slot, and the slot belongs to the destination that draws the best weighted
score for it (rendezvous hashing). So the order of binding does not matter, a weight costs no
memory, and a new destination takes slots from the others without moving any between them.
"""

import math
import re
from collections.abc import Sequence
from typing import Final, Self

from xxhash import xxh3_64_intdigest

from broker.formats.primitives import to_bytes
from broker.formats.properties import read_headers, read_property
from broker.formats.tables import Table, canonical
from broker.model.errors import BrokerError, InvalidRequestError
from broker.routing.matcher import D, Matcher

_SLOTS: Final = 1 << 16
_HASHABLE_PROPERTIES: Final = ("correlation_id", "message_id", "timestamp")


class ConsistentHashMatcher(Matcher[D]):
    """Routes each message to one destination, chosen by a hash and the bindings' weights.

    A destination is identified by its `repr`, which must be the same on every node. One that is
    bound several times has the largest of its weights. Messages that lack the hashed header or
    property all go to one destination.
    """

    def __init__(self, header: str | None = None, property_name: str | None = None) -> None:
        self._header, self._property_name = header, property_name
        self.reads_properties = header is not None or property_name is not None
        self._weights: dict[D, list[int]] = {}
        self._names: dict[D, bytes] = {}
        self._owners: dict[int, D] = {}  # By slot, filled as messages arrive.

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
        self._weights.setdefault(destination, []).append(int(key))
        self._names[destination] = to_bytes(repr(destination))
        self._owners.clear()

    def remove(self, key: str, arguments: Table, destination: D) -> None:
        self._weights[destination].remove(int(key))
        if not self._weights[destination]:
            del self._weights[destination], self._names[destination]
        self._owners.clear()

    def match(self, keys: Sequence[str], properties: bytes) -> list[D]:
        if not self._weights:
            return []
        hashed = self._hashed_value(properties) if self.reads_properties else to_bytes(keys[0])
        slot = xxh3_64_intdigest(hashed) % _SLOTS
        if slot not in self._owners:
            self._owners[slot] = max(self._weights, key=lambda d: (self._score(d, slot), d))
        return [self._owners[slot]]

    def _score(self, destination: D, slot: int) -> float:
        draw = xxh3_64_intdigest(self._names[destination] + slot.to_bytes(2)) >> 12
        uniform = (draw + 0.5) / 2**52  # Strictly between 0 and 1.
        return math.log(uniform) / max(self._weights[destination])

    def _hashed_value(self, properties: bytes) -> bytes:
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
