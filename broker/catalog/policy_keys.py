"""What a policy may say, which queues can follow it, and how an operator's policy caps it."""

from collections.abc import Mapping
from difflib import get_close_matches
from typing import Any

from broker.catalog.patterns import Pattern
from broker.model.errors import BrokerError, InvalidRequestError
from broker.model.option_values import NODE_NAMES, Values, integer
from broker.model.queue_options import FEDERATION_KEYS, POLICY_KEYS, QUEUE_TYPES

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


def check_definition(definition: Definition, is_operator: bool) -> None:
    if not definition:
        raise _invalid("definition", "a policy needs at least one key")
    for name, value in definition.items():
        if name not in POLICY_KEYS:
            similar = get_close_matches(name, POLICY_KEYS, 1)
            hints = "".join(f"; did you mean '{key}'?" for key in similar)
            raise _invalid(name, f"it is not a recognised policy setting{hints}")
        if is_operator and not POLICY_KEYS[name].operator:
            raise _invalid(name, "an operator policy cannot set it")
        _require(name, value, POLICY_KEYS[name].policy_values or POLICY_KEYS[name].values)
    if len(chosen := [key for key in FEDERATION_KEYS if key in definition]) > 1:
        raise _invalid(chosen[1], f"a policy cannot have it together with '{chosen[0]}'")
    Pattern(definition.get("federation-upstream-pattern", ""))
    mode = definition.get("ha-mode")
    if mode in ("exactly", "nodes"):
        _require(
            "ha-params", definition.get("ha-params"), NODE_NAMES if mode == "nodes" else integer(1)
        )
    elif "ha-params" in definition:
        raise _invalid("ha-params", "it needs an ha-mode of exactly or nodes")


def can_follow(kind: str, definition: Definition) -> bool:
    """A queue always follows a policy that asks for its type."""
    if kind == EXCHANGE or definition.get("queue-type") == kind:
        return True
    return all(kind in POLICY_KEYS[name].policy for name in definition)


def merge(user: Definition, operator: Definition) -> Definition:
    merged = {**user, **operator}
    for name in merged:
        if name in user and name in operator and (precedence := POLICY_KEYS[name].operator):
            merged[name] = POLICY_KEYS[name].choose(precedence, user[name], operator[name])
    return merged


def _require(name: str, value: Any, values: Values) -> None:
    if not values.accepts(value):
        raise _invalid(name, f"expected {values.expected}, not {value!r:.80}")


def _invalid(name: str, problem: str) -> BrokerError:
    return InvalidRequestError(f"invalid policy key '{name}': {problem}")
