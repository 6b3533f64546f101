"""Headers exchanges: a binding's arguments are conditions, of which all or any must hold.

Bindings are indexed by condition, so a message costs only those that share a header with it.
"""

import math
from collections.abc import Hashable, Sequence
from typing import Final, Generic

from broker.formats.primitives import to_text
from broker.formats.properties import read_headers
from broker.formats.tables import Table, canonical
from broker.model.errors import BrokerError, InvalidRequestError
from broker.routing.matcher import D, Destinations, Matcher, union

_MODES: Final = ("all", "any", "all-with-x", "any-with-x")

_Condition = tuple[str, Hashable]  # A header's name and value. None asks only that it be present.


class _Rule(Generic[D]):
    """Holds the conditions and destinations of all bindings that have the same arguments."""

    def __init__(self, arguments: Table) -> None:
        mode = arguments.get("x-match", "all")
        self.conditions: list[_Condition] = [
            (name, _comparable(value))
            for name, value in arguments.items()
            if name != "x-match" and (mode.endswith("-with-x") or not name.startswith("x-"))
        ]
        self.hits_needed = len(self.conditions) if mode.startswith("all") else 1
        self.destinations: Destinations[D] = Destinations()


class HeadersMatcher(Matcher[D]):
    """Routes a message by comparing its headers with each binding's arguments."""

    reads_properties = True

    def __init__(self) -> None:
        self._rules: dict[bytes, _Rule[D]] = {}
        self._by_condition: dict[_Condition, dict[_Rule[D], None]] = {}
        self._unconditional: Destinations[D] = Destinations()

    @staticmethod
    def validate_binding(key: str, arguments: Table) -> None:
        mode = arguments.get("x-match", "all")
        if mode in _MODES:
            return
        if isinstance(mode, str):
            problem = f"value {mode!r}; expected all, any, all-with-x, or any-with-x"
        else:
            problem = f"type {type(mode).__name__} (value {mode!r}); expected longstr"
        raise InvalidRequestError(f"Invalid x-match field {problem}")

    def add(self, key: str, arguments: Table, destination: D) -> None:
        rule = self._rules.setdefault(canonical(arguments), _Rule(arguments))
        rule.destinations.add(destination)
        if not rule.hits_needed:
            self._unconditional.add(destination)
        for condition in rule.conditions:
            self._by_condition.setdefault(condition, {})[rule] = None

    def remove(self, key: str, arguments: Table, destination: D) -> None:
        identity = canonical(arguments)
        rule = self._rules[identity]
        rule.destinations.remove(destination)
        if not rule.hits_needed:
            self._unconditional.remove(destination)
        if rule.destinations:
            return
        del self._rules[identity]
        for condition in rule.conditions:
            del self._by_condition[condition][rule]
            if not self._by_condition[condition]:
                del self._by_condition[condition]

    def match(self, keys: Sequence[str], properties: bytes) -> list[D]:
        hits: dict[_Rule[D], int] = {}
        for condition in _conditions_met(properties):
            for rule in self._by_condition.get(condition, ()):
                hits[rule] = hits.get(rule, 0) + 1
        matched = [rule.destinations for rule, count in hits.items() if count >= rule.hits_needed]
        return union([*matched, self._unconditional] if self._unconditional else matched)


def _conditions_met(properties: bytes) -> list[_Condition]:
    try:
        headers = read_headers(properties)
    except BrokerError:
        return []
    equal = [(name, _comparable(value)) for name, value in headers.items() if value is not None]
    return [*equal, *((name, None) for name in headers)]


def _comparable(value: object) -> Hashable:
    """As in RabbitMQ, 1 equals 1.0 but not true, and a string equals a byte array."""
    if isinstance(value, bytes):
        return to_text(value)
    if isinstance(value, bool | list | dict) or (isinstance(value, float) and math.isnan(value)):
        return canonical({"": value})
    return value
