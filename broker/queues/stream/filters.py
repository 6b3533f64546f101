"""Filters a stream's messages by filter value, header or location, with no false positives."""

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

from broker.formats.amqp10_mapping import FILTER_HEADER
from broker.formats.primitives import to_bytes
from broker.formats.tables import Table
from broker.queues.stream.batches import headers_of
from broker.queues.stream.geo import SHAPES, number_within

LATITUDE_HEADER, LONGITUDE_HEADER = "x-geo-lat", "x-geo-lon"
MAX_CRITERIA = 1000
_HEADER_NAME = FILTER_HEADER.encode()

Combiner = Callable[[Iterable[bool]], bool]


class _Criterion(NamedTuple):
    """One condition on a message's headers."""

    holds: Callable[[Table], bool]
    required_bytes: bytes  # The condition cannot hold for properties that lack these bytes.


class MessageFilter:
    """Decides from a message's headers whether an AMQP consumer of a stream gets it."""

    def __init__(
        self, wanted: Any, match: Combiner | None, list_match: Combiner, match_unfiltered: bool
    ) -> None:
        """`match` combines all criteria. Without it, `list_match` combines a list's items.

        All criteria within one item must then hold. Raises ValueError.
        """
        self._groups = [_criteria(item) for item in (wanted if type(wanted) is list else [wanted])]
        self._outer, self._inner = match or list_match, match or all
        self._required_bytes = [
            criterion.required_bytes for group in self._groups for criterion in group
        ]
        self._match_unfiltered = match_unfiltered
        if not self._groups or not all(self._groups) or len(self._required_bytes) > MAX_CRITERIA:
            raise ValueError(f"it needs 1 to {MAX_CRITERIA} criteria, none of them empty")

    def accepts(self, properties: bytes) -> bool:
        if not self._match_unfiltered and not any(
            map(properties.__contains__, self._required_bytes)
        ):
            return False  # Far cheaper than decoding the headers.
        headers = headers_of(properties)
        if self._match_unfiltered and headers.get(FILTER_HEADER) is None:
            return True
        return self._outer(
            self._inner(criterion.holds(headers) for criterion in group) for group in self._groups
        )


def _criteria(item: object) -> list[_Criterion]:
    if isinstance(item, str):
        return [_by_value(value) for value in _values(item)]
    if isinstance(item, dict):
        return [
            _by_location(key, value) if key in SHAPES else _by_header(key, value)
            for key, value in item.items()
        ]
    raise ValueError(f"expected text, a table or a list of them, not {item!r}")


def filter_values(properties: bytes) -> list[str]:
    """Return a message's whole filter header, and each comma-separated value in it."""
    text = headers_of(properties).get(FILTER_HEADER) if _HEADER_NAME in properties else None
    return [text, *_values(text)] if isinstance(text, str) and text else []


def _values(text: object) -> list[str]:
    parts = text.split(",") if isinstance(text, str) else []
    return [value for part in parts if (value := part.strip())]


def _by_value(value: str) -> _Criterion:
    return _Criterion(lambda headers: value in _values(headers.get(FILTER_HEADER)), to_bytes(value))


def _by_header(name: str, value: object) -> _Criterion:
    def holds(headers: Table) -> bool:
        found = headers.get(name)
        return name in headers and found == value and (type(found) is bool) == (type(value) is bool)

    return _Criterion(holds, to_bytes(value if isinstance(value, str) else name))


def _by_location(kind: str, table: object) -> _Criterion:
    if not isinstance(table, dict):
        raise ValueError(f"{kind} must be a table, not {table!r}")
    shape = SHAPES[kind](table)

    def holds(headers: Table) -> bool:
        lat = number_within(headers.get(LATITUDE_HEADER), -90, 90)
        lon = number_within(headers.get(LONGITUDE_HEADER), -180, 180)
        return lat is not None and lon is not None and shape(lat, lon)

    return _Criterion(holds, LATITUDE_HEADER.encode())
