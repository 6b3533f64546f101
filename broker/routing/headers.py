"""Headers exchanges: a binding's arguments are conditions, of which all or any must hold.

Bindings are indexed by condition. One that needs all of its conditions is listed under only one of
them, so a condition that thousands share does not make each message cost thousands of comparisons.
"""

import math
from collections.abc import Hashable, Sequence
from functools import lru_cache
from typing import Final, Generic

from broker.formats.convert import as_plain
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
        self.required = frozenset(self.conditions if mode.startswith("all") else ())
        self.is_unconditional = mode.startswith("all") and not self.conditions
        self.indexed_by: list[_Condition] = []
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
        identity = canonical(arguments)
        if identity not in self._rules:
            self._index(self._rules.setdefault(identity, _Rule(arguments)))
        rule = self._rules[identity]
        rule.destinations.add(destination)
        if rule.is_unconditional:
            self._unconditional.add(destination)

    def _index(self, rule: _Rule[D]) -> None:
        rule.indexed_by = rule.conditions
        if rule.required:
            rarest = min(rule.conditions, key=lambda each: len(self._by_condition.get(each, ())))
            rule.indexed_by = [rarest]
        for condition in rule.indexed_by:
            self._by_condition.setdefault(condition, {})[rule] = None

    def remove(self, key: str, arguments: Table, destination: D) -> None:
        identity = canonical(arguments)
        rule = self._rules[identity]
        rule.destinations.remove(destination)
        if rule.is_unconditional:
            self._unconditional.remove(destination)
        if rule.destinations:
            return
        del self._rules[identity]
        for condition in rule.indexed_by:
            del self._by_condition[condition][rule]
            if not self._by_condition[condition]:
                del self._by_condition[condition]

    def match(self, keys: Sequence[str], properties: bytes) -> list[D]:
        met = _conditions_met(properties)
        indexed = self._by_condition
        shared = met if len(met) <= len(indexed) else met.intersection(indexed)
        candidates = {rule for condition in shared for rule in indexed.get(condition, ())}
        matched = [rule.destinations for rule in candidates if rule.required <= met]
        return union([*matched, self._unconditional] if self._unconditional else matched)


@lru_cache(1)  # A message may pass through many headers exchanges.
def _conditions_met(properties: bytes) -> frozenset[_Condition]:
    try:
        headers = read_headers(as_plain(properties))
    except BrokerError:
        return frozenset()
    equal = [(name, _comparable(value)) for name, value in headers.items() if value is not None]
    return frozenset(equal + [(name, None) for name in headers])


def _comparable(value: object) -> Hashable:
    """1 equals 1.0 but not true, and a string equals a byte array."""
    if isinstance(value, bytes):
        return to_text(value)
    if isinstance(value, bool | list | dict) or (isinstance(value, float) and math.isnan(value)):
        return canonical({"": value})
    return value
