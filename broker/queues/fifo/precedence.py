"""Makes a queue's rules from its arguments and its policy. The table of options says which wins."""

from collections.abc import Mapping
from typing import Any

from broker.catalog.records import QueueRecord
from broker.catalog.view import CatalogView
from broker.formats.tables import decode_table
from broker.model.queue_options import EffectiveOptions
from broker.queues.fifo.rules import DeduplicationRule, QueueRules, RetryRule
from broker.routing import DELAYED_TYPE

QUORUM_MAX_PRIORITY = 31
QUORUM_DEFAULT_PRIORITY = 4


def rules_now(catalog: CatalogView, record: QueueRecord) -> QueueRules:
    if record.type == DELAYED_TYPE:
        return QueueRules(dead_letter_exchange=record.name, dead_letter_at_least_once=True)
    return rules_of(record, catalog.definition_for(record))


def rules_of(record: QueueRecord, policy: Mapping[str, Any]) -> QueueRules:
    options = EffectiveOptions(record.type, decode_table(record.arguments), policy)
    is_classic, limit = record.type == "classic", options["delivery-limit"]
    return QueueRules(
        is_classic=is_classic,
        auto_delete=record.auto_delete,
        single_active_consumer=options["single-active-consumer"],
        max_priority=options["max-priority"] if is_classic else QUORUM_MAX_PRIORITY,
        default_priority=0 if is_classic else QUORUM_DEFAULT_PRIORITY,
        message_ttl_ms=options["message-ttl"],
        expires_ms=options["expires"],
        max_length=options["max-length"],
        max_length_bytes=options["max-length-bytes"],
        overflow=options["overflow"],
        delivery_limit=None if limit is None or limit < 0 else limit,
        dead_letter_exchange=options["dead-letter-exchange"],
        dead_letter_routing_key=options["dead-letter-routing-key"],
        dead_letter_at_least_once=options["dead-letter-strategy"] == "at-least-once",
        retry=_retry(options),
        deduplication=_deduplication(options),
        consumer_timeout_ms=options["consumer-timeout"],
    )


def _retry(options: EffectiveOptions) -> RetryRule | None:
    retry_type, min_ms = options["delayed-retry-type"], options["delayed-retry-min"]
    if retry_type == "disabled" or not min_ms:
        return None
    return RetryRule(retry_type, min_ms, options["delayed-retry-max"] or min_ms)


def _deduplication(options: EffectiveOptions) -> DeduplicationRule | None:
    if not options["message-deduplication"]:
        return None
    return DeduplicationRule(
        options["deduplication-header"], options["cache-size"], options["cache-ttl"]
    )
