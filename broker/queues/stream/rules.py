"""What a stream's arguments and policy mean. The table of options says which of them wins."""

from collections.abc import Mapping
from typing import Any

from msgspec import Struct

from broker.formats.tables import Table
from broker.model.option_values import interval_ms
from broker.model.queue_options import DEFAULT_SEGMENT_BYTES, OPTIONS, Dialect, EffectiveOptions

COMPACTION_KEY = OPTIONS["stream-compaction-key"].argument_name


class StreamRules(Struct, frozen=True):
    """Holds the settings by which a stream's state machine works."""

    dialect: Dialect = "rabbitmq"
    segment_bytes: int = DEFAULT_SEGMENT_BYTES
    max_length: int | None = None
    max_length_bytes: int | None = None
    max_age_ms: int | None = None
    is_compacted: bool = False


def offset_base(dialect: Dialect) -> int:
    """What clients call a stream's first offset. Inside, every stream counts from 0."""
    return 1 if dialect == "lavinmq" else 0


def rules_of(table: Table, policy: Mapping[str, Any], default_dialect: Dialect) -> StreamRules:
    options = EffectiveOptions("stream", table, policy)
    return StreamRules(
        dialect=options["stream-dialect"] or default_dialect,
        segment_bytes=options["stream-max-segment-size-bytes"],
        max_length=options["max-length"],
        max_length_bytes=options["max-length-bytes"],
        max_age_ms=interval_ms(options["max-age"]),
        is_compacted=options["stream-compaction-key"] is not None,
    )
