"""How one queue behaves. Rules reach its machine through the log, like everything else."""

from msgspec import Struct

from broker.model.queue_options import Overflow, RetryType


class RetryRule(Struct, frozen=True):
    """Which returned messages wait before they are delivered again, and for how long."""

    type: RetryType
    min_ms: int
    max_ms: int

    def delay_ms(self, has_failed: bool, failures: int) -> int:
        if self.type not in ("all", "failed" if has_failed else "returned"):
            return 0
        return min(self.min_ms * max(1, failures), self.max_ms)


class DeduplicationRule(Struct, frozen=True):
    """Says which header identifies a message, and how many keys are remembered for how long."""

    header: str
    max_keys: int
    ttl_ms: int | None


class QueueRules(Struct, frozen=True):
    """Holds the settings by which a classic or quorum queue's state machine works."""

    is_classic: bool = False  # Returned messages resume their place; transient ones may be lost.
    auto_delete: bool = False
    single_active_consumer: bool = False
    max_priority: int = 0
    default_priority: int = 0
    message_ttl_ms: int | None = None
    expires_ms: int | None = None
    max_length: int | None = None
    max_length_bytes: int | None = None
    overflow: Overflow = "drop-head"
    delivery_limit: int | None = None
    dead_letter_exchange: str | None = None
    dead_letter_routing_key: str | None = None
    dead_letter_at_least_once: bool = False
    retry: RetryRule | None = None
    deduplication: DeduplicationRule | None = None
    consumer_timeout_ms: int | None = None

    def lane_of(self, priority: int | None) -> int:
        return min(self.default_priority if priority is None else priority, self.max_priority)
