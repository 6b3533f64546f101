"""Reads an AMQP consumer's arguments: where it starts, what it wants and how it is tracked."""

from typing import NamedTuple

from broker.formats.tables import Table, Timestamp
from broker.model.option_values import BOOLEAN, NAME, interval_ms, one_of
from broker.model.queue_options import Dialect
from broker.queues.arguments import check_arguments, invalid
from broker.queues.base import GENERATED_TAG_PREFIX, ConsumerOptions
from broker.queues.stream.filters import MessageFilter
from broker.queues.stream.operations import StartKind, StartPoint
from broker.queues.stream.rules import offset_base

OFFSET, FILTER, MATCH_TYPE = "x-stream-offset", "x-stream-filter", "x-filter-match-type"
TRACKING = "x-stream-automatic-offset-tracking"
TIMES = "x-stream-times"
MAX_TIME_MS = (1 << 63) - 1

_MATCH_TYPES = one_of("all", "any")
_CHECKS = {
    TRACKING: BOOLEAN._replace(accepts=lambda v: v in ("true", "false") or BOOLEAN.accepts(v)),
    TIMES: BOOLEAN,
    "x-stream-track-on": one_of("ack", "delivery"),
    MATCH_TYPE: _MATCH_TYPES._replace(accepts=lambda v: _MATCH_TYPES.accepts(str(v).lower())),
}


class ConsumerArguments(NamedTuple):
    """Says where a stream's consumer starts, which messages it gets and how it is tracked."""

    start: StartPoint
    filter: MessageFilter | None
    tracked_as: str | None
    tracks_deliveries: bool
    offset_base: int
    shows_times: bool


def parse_consumer_arguments(
    options: ConsumerOptions, dialect: Dialect, subject: object
) -> ConsumerArguments:
    """Raises BrokerError."""
    table, tag = options.arguments, options.tag
    if "x-priority" in table:
        raise invalid("x-priority", subject, "every consumer of a stream reads all of it")
    check_arguments(table, _CHECKS, subject)
    is_named = not tag.startswith(GENERATED_TAG_PREFIX) and NAME.accepts(tag)
    resumes = dialect == "lavinmq" and is_named and table.get(OFFSET) is None
    is_tracked = table.get(TRACKING, resumes) in (True, "true")
    if is_tracked and not is_named:
        raise invalid(TRACKING, subject, "give the consumer a tag, in UTF-8, to remember it by")
    return ConsumerArguments(
        StartPoint(StartKind.FIRST) if resumes else _start(table.get(OFFSET), dialect, subject),
        _filter(table, dialect, subject),
        tag if is_tracked else None,
        table.get("x-stream-track-on") == "delivery",
        offset_base(dialect),
        bool(table.get(TIMES)),
    )


def _start(value: object, dialect: Dialect, subject: object) -> StartPoint:
    match value:
        case None | "next" | b"next":
            return StartPoint(StartKind.NEXT)
        case "first" | b"first":
            return StartPoint(StartKind.FIRST)
        case "last" | b"last":
            return StartPoint(
                StartKind.LAST_SEGMENT if dialect == "lavinmq" else StartKind.LAST_BATCH
            )
        case Timestamp():
            return StartPoint(StartKind.TIME_MS, min(value * 1000, MAX_TIME_MS))
        case int() if value < 0:
            return StartPoint(StartKind.BEFORE_END, -value)
        case int() if not isinstance(value, bool):
            return StartPoint(StartKind.OFFSET, value - offset_base(dialect))
    if (age_ms := interval_ms(value)) is not None:
        return StartPoint(StartKind.AGE_MS, age_ms)
    expected = "first, last, next, a number, a timestamp or an interval such as 1h"
    raise invalid(OFFSET, subject, f"expected {expected}, not {value!r}")


def _filter(table: Table, dialect: Dialect, subject: object) -> MessageFilter | None:
    if table.get(FILTER) is None:
        return None
    match = {"all": all, "any": any}.get(table.get(MATCH_TYPE, "").lower())
    list_match = all if dialect == "lavinmq" else any
    try:
        return MessageFilter(
            table[FILTER], match, list_match, bool(table.get("x-stream-match-unfiltered"))
        )
    except ValueError as error:
        raise invalid(FILTER, subject, str(error)) from None
