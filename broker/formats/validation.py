"""Checks messages that arrive in their stored form, so that no reader meets a malformed one."""

from collections.abc import Iterable

from broker.formats.properties import inspect_properties
from broker.model.errors import MalformedDataError
from broker.model.message import Message


def require_well_formed(messages: Iterable[Message]) -> None:
    """Raises MalformedDataError for anything that a front end would not have produced."""
    checked_address = checked_properties = None
    for address, properties, _ in messages:
        if address != checked_address:
            key_at = 1 + address[0] if address else 0
            if key_at >= len(address) or len(address) != key_at + 1 + address[key_at]:
                raise MalformedDataError("a message's exchange and routing key are malformed")
        if properties != checked_properties:
            inspect_properties(properties)
        checked_address, checked_properties = address, properties
