"""Reads the filters of a link's source: where a stream is read from, and which messages count."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from broker.core.clients import Json
from broker.formats.amqp10 import Described, Encoded, decode
from broker.formats.amqp10_mapping import table_of
from broker.formats.amqp10_message import PROPERTY_NAMES
from broker.formats.convert import to_format
from broker.formats.tables import Table
from broker.model.message import Message, MessageFormat
from broker.protocols.amqp10.errors import Condition, ConditionError
from broker.protocols.amqp10.fields import MessageFields, is_equal
from broker.protocols.amqp10.sql import parse_sql

MAX_FILTER_FIELDS = 16
MAX_FILTERS_BYTES = 32 << 10

Test = Callable[[MessageFields], bool]

# The filters that are a consumer's arguments in AMQP 0-9-1.
_ARGUMENTS = {
    "rabbitmq:stream-offset-spec": "x-stream-offset",
    "rabbitmq:stream-filter": "x-stream-filter",
    "rabbitmq:stream-match-unfiltered": "x-stream-match-unfiltered",
}
PROPERTIES_FILTER = "amqp:properties-filter"
APPLICATION_FILTER = "amqp:application-properties-filter"
SQL_FILTER = "amqp:sql-filter"
_EXPRESSIONS = {0x173: PROPERTIES_FILTER, 0x174: APPLICATION_FILTER, 0x120: SQL_FILTER}


class SourceFilters:
    """Turns a source's filter set into a consumer's arguments and selector."""

    def __init__(
        self, wanted: dict[str, Encoded], is_stream: bool, now_ms: Callable[[], int]
    ) -> None:
        """Raises BrokerError for a filter that is known and wrong. Others are only `ignored`."""
        self.arguments: Table = {}
        self.applied: dict[str, Encoded] = {}  # The answering attach lists these.
        self._tests: dict[str, Test] = {}
        self._now_ms = now_ms
        if sum([len(name) + len(raw) for name, raw in wanted.items()]) > MAX_FILTERS_BYTES:
            detail = f"a source's filters may take {MAX_FILTERS_BYTES} bytes"
            raise ConditionError(Condition.INVALID_FIELD, detail)
        for name, raw in wanted.items():
            kind, value = _kind_and_value(name, raw)
            if kind in _EXPRESSIONS.values():
                self._add_expression(name, kind, value, is_stream)
            elif kind in _ARGUMENTS and is_stream:
                self.arguments |= table_of({_ARGUMENTS[kind]: value})
            else:
                continue
            self.applied[name] = raw
        self.ignored = [name for name in wanted if name not in self.applied]

    def _add_expression(self, name: str, kind: str, value: object, is_stream: bool) -> None:
        if not is_stream:
            detail = "filter expressions are supported only by streams"
            raise ConditionError(Condition.NOT_IMPLEMENTED, detail)
        try:
            if kind in self._tests:
                raise ValueError("a source may have only one filter of each kind")
            if kind != SQL_FILTER:
                self._tests[kind] = _field_test(value, kind == PROPERTIES_FILTER)
            elif isinstance(value, str):
                self._tests[kind] = parse_sql(value, self._now_ms)
            else:
                raise ValueError("it is not a string")
        except ValueError as error:
            detail = f"bad filter '{name[:80]}': {error}"
            raise ConditionError(Condition.INVALID_FIELD, detail) from None

    @property
    def selector(self) -> Callable[[Message], bool] | None:
        tests = list(self._tests.values())

        def is_wanted(message: Message) -> bool:
            [(_, properties, _)] = to_format([message], MessageFormat.AMQP_1_0)
            with suppress(ValueError):  # A converted message may have too many values.
                fields = MessageFields.of(properties)
                return all(test(fields) for test in tests)
            return False

        return is_wanted if tests else None

    def describe(self) -> list[Json]:
        described = {name: _kind_and_value(name, raw) for name, raw in self.applied.items()}
        return [
            table_of({"name": name, "descriptor": kind, "value": value})
            for name, (kind, value) in described.items()
        ]


def _kind_and_value(name: str, raw: Encoded) -> tuple[str, Any]:
    """Older clients leave out the descriptor, and name the filter after it."""
    value = decode(raw)
    if not isinstance(value, Described):
        return name, value
    descriptor = value.descriptor
    kind = _EXPRESSIONS.get(descriptor, "") if isinstance(descriptor, int) else str(descriptor)
    return kind, value.value


def _field_test(wanted: object, is_properties: bool) -> Test:
    if not (isinstance(wanted, dict) and 1 <= len(wanted) <= MAX_FILTER_FIELDS):
        raise ValueError(f"it must be a map of 1 to {MAX_FILTER_FIELDS} fields")
    for name in wanted:
        if not isinstance(name, str) or (is_properties and name not in PROPERTY_NAMES):
            raise ValueError(f"messages have no field {name!r:.80}")
    matchers = {name: _matcher(value) for name, value in wanted.items()}

    def test(fields: MessageFields) -> bool:
        found = fields.properties if is_properties else fields.application
        return all(name in found and matches(found[name]) for name, matches in matchers.items())

    return test


def _matcher(wanted: object) -> Callable[[object], bool]:
    """A null matches any value. `&p:` begins a prefix, `&s:` a suffix, and `&&` is one `&`."""
    if wanted is None:
        return lambda _: True
    if isinstance(wanted, str) and wanted.startswith("&"):
        modifier, text = wanted[:3], wanted[3:]
        if modifier == "&p:":
            return lambda value: isinstance(value, str) and value.startswith(text)
        if modifier == "&s:":
            return lambda value: isinstance(value, str) and value.endswith(text)
        if not wanted.startswith("&&"):
            raise ValueError(f"{wanted!r:.80} must begin with &p:, &s: or &&")
        wanted = wanted[1:]
    return lambda value: is_equal(value, wanted)
