"""Makes a queue's rules from its arguments and its policy, with RabbitMQ's precedence."""

from collections.abc import Mapping
from typing import Any

from broker.catalog.records import QueueRecord
from broker.catalog.view import CatalogView
from broker.formats.tables import Table, decode_table
from broker.queues.arguments import MAX_DEDUPLICATION_KEYS
from broker.queues.fifo.rules import DeduplicationRule, QueueRules, RetryRule
from broker.routing import DELAYED_TYPE

QUORUM_MAX_PRIORITY = 31
QUORUM_DEFAULT_PRIORITY = 4
QUORUM_DELIVERY_LIMIT = 20
DEDUPLICATION_HEADER = "x-deduplication-header"
DEDUPLICATION_KEYS = 10_000


class _Sources:
    """Both have been checked, so their values are of the right types."""

    def __init__(self, arguments: Table, policy: Mapping[str, Any]) -> None:
        self._arguments, self._policy = arguments, policy

    def given(self, key: str) -> list[Any]:
        both = self._arguments.get(f"x-{key}"), self._policy.get(key)
        return [value for value in both if value is not None]

    def lower(self, key: str, default: Any = None) -> Any:
        return min(self.given(key), default=default)

    def argument_first(self, key: str, default: Any = None) -> Any:
        return next(iter(self.given(key)), default)

    def policy_first(self, key: str, default: Any = None) -> Any:
        return next(reversed(self.given(key)), default)


def rules_now(catalog: CatalogView, record: QueueRecord) -> QueueRules:
    if record.type == DELAYED_TYPE:
        return QueueRules(dead_letter_exchange=record.name, dead_letter_at_least_once=True)
    return rules_of(record, catalog.definition_for(record))


def rules_of(record: QueueRecord, policy: Mapping[str, Any]) -> QueueRules:
    arguments, is_classic = decode_table(record.arguments), record.type == "classic"
    sources = _Sources(arguments, policy)
    choose_overflow = sources.argument_first if is_classic else sources.policy_first
    return QueueRules(
        is_classic=is_classic,
        auto_delete=record.auto_delete,
        single_active_consumer=arguments.get("x-single-active-consumer", False),
        max_priority=arguments.get("x-max-priority", 0) if is_classic else QUORUM_MAX_PRIORITY,
        default_priority=0 if is_classic else QUORUM_DEFAULT_PRIORITY,
        message_ttl_ms=sources.lower("message-ttl"),
        expires_ms=sources.lower("expires"),
        max_length=sources.lower("max-length"),
        max_length_bytes=sources.lower("max-length-bytes"),
        overflow=choose_overflow("overflow", "drop-head"),
        delivery_limit=_delivery_limit(sources, is_classic),
        dead_letter_exchange=sources.argument_first("dead-letter-exchange"),
        dead_letter_routing_key=sources.argument_first("dead-letter-routing-key"),
        dead_letter_at_least_once=sources.argument_first("dead-letter-strategy") == "at-least-once",
        retry=_retry(sources),
        deduplication=_deduplication(sources, arguments),
        consumer_timeout_ms=sources.lower("consumer-timeout"),
    )


def _delivery_limit(sources: _Sources, is_classic: bool) -> int | None:
    limits = sources.given("delivery-limit") or ([] if is_classic else [QUORUM_DELIVERY_LIMIT])
    return min((limit for limit in limits if limit >= 0), default=None)


def _retry(sources: _Sources) -> RetryRule | None:
    retry_type = sources.policy_first("delayed-retry-type", "disabled")
    min_ms = sources.lower("delayed-retry-min")
    if retry_type == "disabled" or not min_ms:
        return None
    return RetryRule(retry_type, min_ms, sources.lower("delayed-retry-max") or min_ms)


def _deduplication(sources: _Sources, arguments: Table) -> DeduplicationRule | None:
    if not sources.argument_first("message-deduplication"):
        return None
    return DeduplicationRule(
        arguments.get("x-deduplication-header", DEDUPLICATION_HEADER),
        min(sources.lower("cache-size", DEDUPLICATION_KEYS), MAX_DEDUPLICATION_KEYS),
        sources.lower("cache-ttl"),
    )
