"""Reads a queue's arguments into its rules, and refuses those that make no sense."""

from collections.abc import Callable, Collection
from typing import Any, get_args

from broker.catalog.records import QueueRecord
from broker.formats.tables import Table, decode_table
from broker.model.errors import BrokerError, InvalidRequestError
from broker.model.queue_options import Overflow, RetryType

MAX_MILLISECONDS = 315_360_000_000  # Ten years, as in RabbitMQ.
MAX_DEDUPLICATION_KEYS = 1_000_000

Check = Callable[[Any], str | None]  # What was expected, if the value is not that.


def integer(lowest: int, highest: int = (1 << 62) - 1) -> Check:
    def check(value: Any) -> str | None:
        is_valid = isinstance(value, int) and not isinstance(value, bool)
        is_valid = is_valid and lowest <= value <= highest
        return None if is_valid else f"an integer from {lowest} to {highest}"

    return check


def one_of(choices: Collection[str]) -> Check:
    return lambda value: (
        None if isinstance(value, str) and value in choices else f"one of {', '.join(choices)}"
    )


def boolean(value: Any) -> str | None:
    return None if isinstance(value, bool) else "true or false"


def name(value: Any) -> str | None:
    try:
        is_valid = isinstance(value, str) and len(value.encode()) <= 255
    except UnicodeError:
        is_valid = False
    return None if is_valid else "text of at most 255 bytes"


PLACEMENT_CHECKS: dict[str, Check] = {
    "x-queue-leader-locator": one_of(("client-local", "balanced", "random", "least-leaders")),
    "x-non-voters": integer(0),
}
CHECKS: dict[str, Check] = {
    "x-message-ttl": integer(0, MAX_MILLISECONDS),
    "x-expires": integer(1, MAX_MILLISECONDS),
    "x-max-length": integer(0),
    "x-max-length-bytes": integer(0),
    "x-overflow": one_of(get_args(Overflow)),
    "x-dead-letter-exchange": name,
    "x-dead-letter-routing-key": name,
    "x-dead-letter-strategy": one_of(("at-most-once", "at-least-once")),
    "x-delivery-limit": integer(-(1 << 31)),
    "x-delayed-retry-type": one_of(get_args(RetryType)),
    "x-delayed-retry-min": integer(0, MAX_MILLISECONDS),
    "x-delayed-retry-max": integer(0, MAX_MILLISECONDS),
    "x-consumer-timeout": integer(1),
    "x-message-deduplication": boolean,
    "x-deduplication-header": name,
    "x-cache-size": integer(1, MAX_DEDUPLICATION_KEYS),
    "x-cache-ttl": integer(1, MAX_MILLISECONDS),
    "x-max-priority": integer(0, 255),
    "x-single-active-consumer": boolean,
    "x-queue-mode": one_of(("default", "lazy")),
    "x-quorum-initial-group-size": integer(1),
    **PLACEMENT_CHECKS,
}
CONSUMER_CHECKS: dict[str, Check] = {
    "x-priority": integer(-(1 << 31), (1 << 31) - 1),
    "x-consumer-timeout": CHECKS["x-consumer-timeout"],
}


def invalid(key: str, subject: object, problem: str) -> BrokerError:
    return InvalidRequestError(f"invalid arg '{key}' for {subject}: {problem}")


def check_arguments(arguments: Table, checks: dict[str, Check], subject: object) -> None:
    """Arguments without a check are the client's own business."""
    for key, value in arguments.items():
        if key in checks and (expected := checks[key](value)):
            raise invalid(key, subject, f"expected {expected}, not {value!r}")


def check_declaration(record: QueueRecord) -> None:
    arguments = decode_table(record.arguments)
    check_arguments(arguments, CHECKS, record)
    if "x-dead-letter-routing-key" in arguments and "x-dead-letter-exchange" not in arguments:
        raise invalid("x-dead-letter-routing-key", record, "routing_key_but_no_dlx_defined")


def require_lasting(record: QueueRecord) -> None:
    """A replicated queue cannot be tied to one node's or one client's life."""
    for flag, is_set in (
        ("non-durable", not record.durable),
        ("exclusive-owner", record.owner is not None),
        ("auto-delete", record.auto_delete),
    ):
        if is_set:
            raise InvalidRequestError(f"invalid property '{flag}' for {record}")
