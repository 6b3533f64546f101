"""What a stream's arguments and policies mean, and which of them it refuses."""

import re
from collections.abc import Mapping
from typing import Any, Literal, get_args

from msgspec import Struct

from broker.formats.tables import Table
from broker.queues import arguments
from broker.queues.arguments import Check, integer, one_of

Dialect = Literal["rabbitmq", "lavinmq"]

DEFAULT_SEGMENT_BYTES = 8 << 20
COMPACTION_KEY = "x-stream-compaction-key"

# Longer intervals count as this one, so that a time plus an interval still fits in 64 bits.
LONGEST_INTERVAL_MS = 1 << 62

_DAY_S = 86_400
_UNIT_S = {"Y": 365 * _DAY_S, "M": 30 * _DAY_S, "D": _DAY_S, "h": 3600, "m": 60, "s": 1}


class StreamRules(Struct, frozen=True):
    dialect: Dialect = "rabbitmq"
    segment_bytes: int = DEFAULT_SEGMENT_BYTES
    max_length: int | None = None
    max_length_bytes: int | None = None
    max_age_ms: int | None = None
    is_compacted: bool = False


def offset_base(dialect: Dialect) -> int:
    """What clients call a stream's first offset. Inside, every stream counts from 0."""
    return 1 if dialect == "lavinmq" else 0


def interval_ms(text: object) -> int | None:
    """The length of an interval such as `7D`, if it is one."""
    match = re.fullmatch(r"([0-9]{1,20})([YMDhms])", text) if isinstance(text, str) else None
    return min(int(match[1]) * _UNIT_S[match[2]] * 1000, LONGEST_INTERVAL_MS) if match else None


def _age(value: Any) -> str | None:
    return None if interval_ms(value) else "a number and one of Y, M, D, h, m, s, such as 7D"


CHECKS: dict[str, Check] = {
    "x-max-length": integer(0),
    "x-max-length-bytes": integer(0),
    "x-max-age": _age,
    "x-stream-max-segment-size-bytes": integer(1),
    "x-stream-filter-size-bytes": integer(16, 255),  # Of no effect: filters here are exact.
    "x-stream-dialect": one_of(get_args(Dialect)),
    "x-initial-cluster-size": integer(1),
    COMPACTION_KEY: arguments.name,
    **arguments.PLACEMENT_CHECKS,
}

_NEVER_DEAD = "a stream keeps its messages, so none becomes a dead letter"
_REFUSED = {
    "x-dead-letter-exchange": _NEVER_DEAD,
    "x-dead-letter-routing-key": _NEVER_DEAD,
    "x-dead-letter-strategy": _NEVER_DEAD,
    "x-delivery-limit": _NEVER_DEAD,
    "x-max-priority": "a stream is read in the order in which it was written",
    "x-message-ttl": "a stream drops whole segments; use x-max-age",
    "x-expires": "a stream stays until it is deleted",
    "x-overflow": "a full stream always drops its oldest segment",
    "x-single-active-consumer": "every consumer of a stream reads all of it",
    "x-queue-mode": "a stream is always on disk",
    "x-quorum-initial-group-size": "use x-initial-cluster-size for a stream",
}


def check_arguments(table: Table, subject: object) -> None:
    for key in table:
        if key in _REFUSED:
            raise arguments.invalid(key, subject, _REFUSED[key])
    arguments.check_arguments(table, CHECKS, subject)


def rules_of(table: Table, policy: Mapping[str, Any], default_dialect: Dialect) -> StreamRules:
    """Of an argument's limit and a policy's the lower wins. Otherwise the argument does."""

    def lower(*limits: int | None) -> int | None:
        return min((limit for limit in limits if limit is not None), default=None)

    segment_bytes: int = policy.get("stream-max-segment-size-bytes", DEFAULT_SEGMENT_BYTES)
    return StreamRules(
        dialect=table.get("x-stream-dialect", default_dialect),
        segment_bytes=table.get("x-stream-max-segment-size-bytes", segment_bytes),
        max_length=lower(table.get("x-max-length"), policy.get("max-length")),
        max_length_bytes=lower(table.get("x-max-length-bytes"), policy.get("max-length-bytes")),
        max_age_ms=lower(interval_ms(table.get("x-max-age")), interval_ms(policy.get("max-age"))),
        is_compacted=COMPACTION_KEY in table,
    )
