"""Checks the arguments of a queue or a consumer, and refuses those that make no sense."""

from collections.abc import Mapping

from broker.catalog.records import QueueRecord
from broker.formats.tables import Table, decode_table
from broker.model.errors import BrokerError, InvalidRequestError
from broker.model.option_values import ANY_INTEGER, BOOLEAN, Values
from broker.model.queue_options import (
    OPTIONS,
    argument_values,
    ignored_arguments,
    refused_arguments,
)

CONSUMER_CHECKS = {"x-priority": ANY_INTEGER}
# RabbitMQ passes over other values of these, so they are not refused.
_LENIENT_CONSUMER_CHECKS = {
    "x-consumer-timeout": OPTIONS["consumer-timeout"].values,
    "x-stream-match-unfiltered": BOOLEAN,
    "x-stream-filter": Values(
        "other", "text, a list or a table", lambda value: isinstance(value, str | list | dict)
    ),
}


def invalid(key: str, subject: object, problem: str) -> BrokerError:
    return InvalidRequestError(f"invalid arg '{key}' for {subject}: {problem}")


def check_arguments(arguments: Table, checks: Mapping[str, Values], subject: object) -> None:
    """Arguments without a check are the client's own business."""
    for key, value in arguments.items():
        if key in checks and not checks[key].accepts(value):
            raise invalid(key, subject, f"expected {checks[key].expected}, not {value!r}")


def drop_ignored_consumer_arguments(arguments: Table) -> list[str]:
    """Remove the arguments that are to be ignored, and return the causes."""
    causes = []
    for key, values in _LENIENT_CONSUMER_CHECKS.items():
        if key in arguments and not values.accepts(arguments[key]):
            del arguments[key]
            causes.append(f"'{key}' is not {values.expected}")
    return causes


def check_declaration(record: QueueRecord) -> None:
    arguments = decode_table(record.arguments)
    refused = refused_arguments(record.type)
    for key in arguments:
        if key in refused:
            raise invalid(key, record, refused[key])
    ignored = ignored_arguments(record.type, arguments)
    obeyed = {key: value for key, value in arguments.items() if key not in ignored}
    check_arguments(obeyed, argument_values(record.type), record)
    if "x-dead-letter-routing-key" in arguments and "x-dead-letter-exchange" not in arguments:
        raise invalid("x-dead-letter-routing-key", record, "routing_key_but_no_dlx_defined")


def require_lasting(record: QueueRecord) -> None:
    """A replicated queue cannot be tied to one node's or one client's life."""
    for flag, is_set in (
        ("auto-delete", record.auto_delete),
        ("exclusive-owner", record.owner is not None),
        ("non-durable", not record.durable),
    ):
        if is_set:
            raise InvalidRequestError(f"invalid property '{flag}' for {record}")
