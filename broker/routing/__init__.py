"""Binding matchers, one per exchange type: pure functions of the bindings and a message."""

from typing import Any, Final

from broker.formats.tables import Table
from broker.model.errors import InvalidRequestError
from broker.routing.consistent_hash import ConsistentHashMatcher
from broker.routing.direct import DirectMatcher, FanoutMatcher
from broker.routing.federation import UPSTREAM_TYPE, UpstreamMatcher
from broker.routing.headers import HeadersMatcher
from broker.routing.matcher import Matcher
from broker.routing.topic import TopicMatcher

__all__ = ["DELAYED_TYPE", "EXCHANGE_TYPES", "Matcher", "matcher_for", "require_exchange_type"]

_MATCHERS: Final[dict[str, type[Matcher[Any]]]] = {
    "direct": DirectMatcher,
    "fanout": FanoutMatcher,
    "topic": TopicMatcher,
    "headers": HeadersMatcher,
    "x-consistent-hash": ConsistentHashMatcher,
}
DELAYED_TYPE: Final = "x-delayed-message"  # It routes as the type that x-delayed-type names.
EXCHANGE_ARGUMENTS = ("x-delayed-type", "hash-header", "x-hash-on", "hash-property")
EXCHANGE_TYPES: Final = (*_MATCHERS, DELAYED_TYPE)
_ONLY_IN_RABBITMQ = (
    "x-local-random",
    "x-random",
    "x-recent-history",
    "x-modulus-hash",
    "x-jms-topic",
)


def require_exchange_type(name: str) -> None:
    if name not in EXCHANGE_TYPES and name != UPSTREAM_TYPE:  # That one is not offered to users.
        detail = f"unknown exchange type '{name}'"
        if name in _ONLY_IN_RABBITMQ:
            detail += f": Leveret lacks this type of RabbitMQ, and has {', '.join(EXCHANGE_TYPES)}"
        raise InvalidRequestError(detail)


def matcher_for(exchange_type: str, arguments: Table | None = None) -> Matcher[Any]:
    """A matcher with no bindings. Raises BrokerError for a bad type or bad exchange arguments."""
    arguments = arguments or {}
    if exchange_type == DELAYED_TYPE:
        exchange_type = arguments.get("x-delayed-type", "")
        if not isinstance(exchange_type, str) or exchange_type not in _MATCHERS:
            detail = f"Invalid argument, 'x-delayed-type' must be one of {', '.join(_MATCHERS)}"
            raise InvalidRequestError(detail)
    if exchange_type == UPSTREAM_TYPE:
        return UpstreamMatcher.for_exchange(arguments)
    require_exchange_type(exchange_type)
    return _MATCHERS[exchange_type].for_exchange(arguments)
