"""Names the likely mistakes in a declaration or a policy that is valid, and so is accepted."""

from collections.abc import Iterator
from typing import Any

from broker.catalog.records import (
    ALTERNATE_ARGUMENTS,
    ExchangeRecord,
    PolicyRecord,
    QueueRecord,
    alternate_of,
)
from broker.catalog.vhost import VHost
from broker.diagnosis.replicas import USEFUL_VOTERS, should_outlive_a_failure
from broker.diagnosis.wording import count, subject
from broker.formats.tables import decode_table
from broker.model.option_row import Option
from broker.model.queue_options import ARGUMENTS, OPTIONS, hint, why_without_effect
from broker.routing import EXCHANGE_ARGUMENTS
from cluster.interface import Registry


def in_queue(record: QueueRecord, vhost: VHost, registry: Registry) -> Iterator[str]:
    for key, value in decode_table(record.arguments).items():
        if reason := why_without_effect(record.type, key, value):
            yield f"'{key}' changes nothing: {reason}."
    yield from in_queue_values(record, vhost, registry)


def in_queue_values(record: QueueRecord, vhost: VHost, registry: Registry) -> Iterator[str]:
    """The mistakes in the arguments that do have an effect."""
    for key, value in decode_table(record.arguments).items():
        if not why_without_effect(record.type, key, value):
            yield from _in_value(option := ARGUMENTS[key], value, vhost, registry)
            is_few = option.replicas == "voters" and value < USEFUL_VOTERS
            if is_few and should_outlive_a_failure(record, registry):
                yield few_voters(record, value)


def few_voters(record: QueueRecord, voters: int) -> str:
    return f"With {count(voters, 'voter')}, the failure of one node can stop {subject(record)}."


def in_exchange(record: ExchangeRecord, vhost: VHost) -> Iterator[str]:
    arguments = decode_table(record.arguments)
    known = *ALTERNATE_ARGUMENTS, *EXCHANGE_ARGUMENTS
    for key in (key for key in arguments if key not in known):
        yield f"'{key}' changes nothing: it is not an option of any exchange{hint(key, known)}."
    yield from _in_target("alternate", alternate_of(arguments), vhost)


def in_policy(policy: PolicyRecord, vhost: VHost, registry: Registry) -> Iterator[str]:
    if not policy.pattern:
        yield "The pattern is empty, so it matches every name."
    for key, value in decode_table(policy.definition).items():
        yield from _in_value(OPTIONS[key], value, vhost, registry)


def _in_value(option: Option, value: Any, vhost: VHost, registry: Registry) -> Iterator[str]:
    if option.name.endswith("-exchange"):
        yield from _in_target(option.name.removesuffix("-exchange"), value, vhost)
    elif option.replicas:
        nodes = len(registry.nodes)
        if value > (nodes if option.replicas == "voters" else nodes - 1):
            wanted = count(value, option.replicas.removesuffix("s"))
            yield f"A cluster of {count(nodes, 'node')} has no room for {wanted}."


def _in_target(use: str, name: object, vhost: VHost) -> Iterator[str]:
    if isinstance(name, str) and name not in vhost.exchanges:
        yield f"The {use} exchange '{name}' does not exist, so nothing sent to it reaches a queue."
