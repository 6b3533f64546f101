"""Says what a queue's limits would do to messages that an operator is about to put there."""

from collections.abc import Mapping

from msgspec import Struct

from broker.catalog.records import QueueRecord
from broker.catalog.view import CatalogView
from broker.diagnosis.messages import counted_load
from broker.diagnosis.wording import capitalized, count, duration, size, subject
from broker.formats.tables import decode_table
from broker.model.queue_options import EffectiveOptions
from broker.queues.fifo.precedence import rules_now


class Capacity(Struct):
    """How many messages would be too many for a queue, and what would become of them."""

    excess: int
    warnings: list[str]


def capacity_for(
    catalog: CatalogView,
    queue: QueueRecord,
    figures: Mapping[str, int],
    messages: int,
    body_bytes: int,
) -> Capacity:
    """It assumes that no consumer takes any meanwhile, and that all are of the average size."""
    options = EffectiveOptions(
        queue.type, decode_table(queue.arguments), catalog.definition_for(queue)
    )
    it, warnings = capitalized(subject(queue)), []
    if queue.type == "stream":
        held, held_bytes = figures["messages"], figures["message_bytes"]
    else:
        held, held_bytes = counted_load(rules_now(catalog, queue), figures)
    total, total_bytes = held + messages, held_bytes + body_bytes
    limits = [(0, "")]  # Each with the number of messages beyond it.
    if (most := options["max-length"]) is not None:
        limits.append((total - most, f"max-length of {most:,}"))
    if (most_bytes := options["max-length-bytes"]) is not None and total_bytes:
        fitting = total * most_bytes // total_bytes
        limits.append((total - fitting, f"max-length-bytes of {size(most_bytes)}"))
    excess, limit = max(limits)
    if excess:
        fate = _fate(queue, options, excess, messages)
        warnings.append(f"{it} holds {held:,} and has a {limit}. With {messages:,} more, {fate}.")
    if queue.type != "stream" and (ttl_ms := options["message-ttl"]) is not None:
        warnings.append(f"{it} lets a message expire after {duration(ttl_ms / 1000)}.")
    if queue.type != "stream" and (expires_ms := options["expires"]) is not None:
        warnings.append(f"{it} is deleted once it is unused for {duration(expires_ms / 1000)}.")
    return Capacity(excess, warnings)


def _fate(queue: QueueRecord, options: EffectiveOptions, excess: int, arriving: int) -> str:
    if queue.type == "stream":
        return f"it would drop up to {count(excess, 'message')}, a whole segment at a time"
    if options["overflow"] != "drop-head":
        return f"it would refuse {count(min(excess, arriving), 'message')}"
    verb = "drop" if options["dead-letter-exchange"] is None else "dead-letter"
    return f"it would {verb} {count(excess, 'message')}, the oldest first"
