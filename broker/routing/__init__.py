"""Binding matchers, one per exchange type: pure functions of the bindings and a message."""

from typing import Any, Final

from broker.amqp.errors import AmqpError, Reply
from broker.amqp.fields import Table
from broker.routing.consistent_hash import ConsistentHashMatcher
from broker.routing.direct import DirectMatcher, FanoutMatcher
from broker.routing.headers import HeadersMatcher
from broker.routing.matcher import Matcher
from broker.routing.topic import TopicMatcher

__all__ = ["EXCHANGE_TYPES", "Matcher", "matcher_for", "validate_binding"]

_MATCHERS: Final[dict[str, type[Matcher[Any]]]] = {
    "direct": DirectMatcher,
    "fanout": FanoutMatcher,
    "topic": TopicMatcher,
    "headers": HeadersMatcher,
    "x-consistent-hash": ConsistentHashMatcher,
}
EXCHANGE_TYPES: Final = tuple(_MATCHERS)


def matcher_for(exchange_type: str, arguments: Table | None = None) -> Matcher[Any]:
    """A matcher with no bindings. Raises AmqpError for a bad type or bad exchange arguments."""
    return _matcher_class(exchange_type).for_exchange(arguments or {})


def validate_binding(exchange_type: str, key: str, arguments: Table) -> None:
    """Raise AmqpError unless an exchange of this type can have such a binding."""
    _matcher_class(exchange_type).validate_binding(key, arguments)


def _matcher_class(exchange_type: str) -> type[Matcher[Any]]:
    if exchange_type not in _MATCHERS:
        raise AmqpError(Reply.PRECONDITION_FAILED, f"unknown exchange type '{exchange_type}'")
    return _MATCHERS[exchange_type]
