"""What a policy may say, which queues can follow it, and how an operator's policy caps it."""

import re
from collections.abc import Callable, Mapping
from difflib import get_close_matches
from typing import Any, NamedTuple

from broker.model.errors import BrokerError, InvalidRequestError

MAX_MILLISECONDS = 315_360_000_000  # Ten years, as in RabbitMQ.

QUEUE_TYPES = ("classic", "quorum", "stream")
EXCHANGE = "exchange"
APPLY_TO = {
    "all": (*QUEUE_TYPES, EXCHANGE),
    "queues": QUEUE_TYPES,
    "classic_queues": ("classic",),
    "quorum_queues": ("quorum",),
    "streams": ("stream",),
    "exchanges": (EXCHANGE,),
}

Definition = Mapping[str, Any]


class Values(NamedTuple):
    expected: str
    accepts: Callable[[Any], object]


def _integer(lowest: int, highest: int = (1 << 62) - 1) -> Values:
    return Values(
        f"an integer from {lowest} to {highest}",
        lambda value: type(value) is int and lowest <= value <= highest,
    )


def _one_of(*choices: str) -> Values:
    return Values(f"one of {', '.join(choices)}", lambda value: value in choices)


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and len(value.encode()) <= 255


_NAME = Values("text of at most 255 bytes", _is_name)
_BOOLEAN = Values("true or false", lambda value: isinstance(value, bool))
_AGE = Values(
    "a number and one of the units Y, M, D, h, m and s, such as 7D",
    lambda value: isinstance(value, str) and re.fullmatch(r"[1-9][0-9]{0,19}[YMDhms]", value),
)
_NODES = Values(
    "a list of node names",
    lambda value: isinstance(value, list) and value and all(map(_is_name, value)),
)
_MIRRORS = Values(
    "a count or a list of node names",
    lambda value: _integer(1).accepts(value) or _NODES.accepts(value),
)
_WHEN = _one_of("always", "when-synced")
_LOCATOR = _one_of("client-local", "balanced", "random", "least-leaders", "min-masters")


def _lower(user: int, operator: int) -> int:
    """Below zero means no limit."""
    return max(user, operator) if min(user, operator) < 0 else min(user, operator)


def _operators(user: Any, operator: Any) -> Any:
    return operator


class Key(NamedTuple):
    values: Values
    followers: tuple[str, ...] = QUEUE_TYPES  # Other queues pass over a policy that has this key.
    merge: Callable[[Any, Any], Any] | None = None  # Only keys with one suit an operator policy.


_CLASSIC, _STREAM = ("classic",), ("stream",)
_FIFO, _REPLICATED = ("classic", "quorum"), ("quorum", "stream")

KEYS = {
    "alternate-exchange": Key(_NAME),
    "queue-type": Key(_one_of(*QUEUE_TYPES)),
    "queue-leader-locator": Key(_LOCATOR),
    "max-length": Key(_integer(0), merge=_lower),
    "max-length-bytes": Key(_integer(0), merge=_lower),
    "message-ttl": Key(_integer(0, MAX_MILLISECONDS), _FIFO, _lower),
    "expires": Key(_integer(1, MAX_MILLISECONDS), _FIFO, _lower),
    "overflow": Key(
        _one_of("drop-head", "reject-publish", "reject-publish-dlx"), _FIFO, _operators
    ),
    "delivery-limit": Key(_integer(-(1 << 31)), _FIFO, _lower),
    "dead-letter-exchange": Key(_NAME, _FIFO),
    "dead-letter-routing-key": Key(_NAME, _FIFO),
    "dead-letter-strategy": Key(_one_of("at-most-once", "at-least-once"), _FIFO),
    "consumer-timeout": Key(_integer(1, MAX_MILLISECONDS), _FIFO),
    "delayed-retry-type": Key(_one_of("disabled", "all", "failed", "returned"), _FIFO),
    "delayed-retry-min": Key(_integer(0, MAX_MILLISECONDS), _FIFO),
    "delayed-retry-max": Key(_integer(0, MAX_MILLISECONDS), _FIFO),
    "message-deduplication": Key(_BOOLEAN, _FIFO),
    "cache-size": Key(_integer(1, 1_000_000), _FIFO),
    "cache-ttl": Key(_integer(1, MAX_MILLISECONDS), _FIFO),
    "max-age": Key(_AGE, _STREAM),
    "stream-max-segment-size-bytes": Key(_integer(1, 3_000_000_000), _STREAM),
    "initial-cluster-size": Key(_integer(1), _STREAM),
    "target-group-size": Key(_integer(1), _REPLICATED, max),
    "non-voters": Key(_integer(0), merge=max),
    "ha-mode": Key(_one_of("all", "exactly", "nodes"), _CLASSIC, _operators),
    "ha-params": Key(_MIRRORS, _CLASSIC, _operators),
    # The rest tune RabbitMQ's insides. They are accepted, and change nothing.
    "ha-sync-mode": Key(_one_of("manual", "automatic"), _CLASSIC, _operators),
    "ha-sync-batch-size": Key(_integer(1), _CLASSIC),
    "ha-promote-on-shutdown": Key(_WHEN, _CLASSIC),
    "ha-promote-on-failure": Key(_WHEN, _CLASSIC),
    "queue-master-locator": Key(_LOCATOR, _CLASSIC),
    "queue-mode": Key(_one_of("default", "lazy"), _CLASSIC),
    "queue-version": Key(_integer(1, 2), _CLASSIC, _operators),
    "max-in-memory-length": Key(_integer(0), _FIFO, _lower),
    "max-in-memory-bytes": Key(_integer(0), _FIFO, _lower),
    "consumer-disconnected-timeout": Key(_integer(0), _FIFO),
    "stream-filter-size-bytes": Key(_integer(16, 255), _STREAM),
}


def check_definition(definition: Definition, is_operator: bool) -> None:
    if not definition:
        raise _invalid("definition", "a policy needs at least one key")
    for name, value in definition.items():
        if name not in KEYS:
            hints = "".join(f"; did you mean '{key}'?" for key in get_close_matches(name, KEYS, 1))
            raise _invalid(name, f"it is not a recognised policy setting{hints}")
        if is_operator and not KEYS[name].merge:
            raise _invalid(name, "an operator policy cannot set it")
        _require(name, value, KEYS[name].values)
    mode = definition.get("ha-mode")
    if mode in ("exactly", "nodes"):
        _require(
            "ha-params", definition.get("ha-params"), _NODES if mode == "nodes" else _integer(1)
        )
    elif "ha-params" in definition:
        raise _invalid("ha-params", "it needs an ha-mode of exactly or nodes")


def can_follow(kind: str, definition: Definition) -> bool:
    """A queue always follows a policy that asks for its type."""
    if kind == EXCHANGE or definition.get("queue-type") == kind:
        return True
    return all(kind in KEYS[name].followers for name in definition)


def merge(user: Definition, operator: Definition) -> Definition:
    merged = {**user, **operator}
    for name in merged:
        if name in user and name in operator and (choose := KEYS[name].merge):
            merged[name] = choose(user[name], operator[name])
    return merged


def _require(name: str, value: Any, values: Values) -> None:
    if not values.accepts(value):
        raise _invalid(name, f"expected {values.expected}, not {value!r:.80}")


def _invalid(name: str, problem: str) -> BrokerError:
    return InvalidRequestError(f"invalid policy key '{name}': {problem}")
