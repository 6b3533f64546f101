"""The kinds of value that an option or an argument can take, and their checks."""

import re
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

MAX_INTEGER = (1 << 63) - 1
MAX_MILLISECONDS = 315_360_000_000  # Ten years, as in RabbitMQ.

# Longer intervals count as this one, so that a time plus an interval still fits in 64 bits.
LONGEST_INTERVAL_MS = 1 << 62

_DAY_S = 86_400
_UNIT_S = {"Y": 365 * _DAY_S, "M": 30 * _DAY_S, "D": _DAY_S, "h": 3600, "m": 60, "s": 1}


class Values(NamedTuple):
    """Describes a set of valid values, and tests whether a value is in it."""

    type: Literal["integer", "boolean", "choice", "text", "age", "other"]
    expected: str  # Completes "expected ..." in a refusal.
    accepts: Callable[[Any], bool]
    lowest: int | None = None
    highest: int | None = None
    choices: tuple[str, ...] = ()
    sort_key: Callable[[Any], Any] = lambda value: value  # Says which of two values is the lower.


def integer(lowest: int, highest: int = MAX_INTEGER) -> Values:
    def accepts(value: Any) -> bool:
        return type(value) is int and lowest <= value <= highest  # Not a boolean or a timestamp.

    return Values("integer", f"an integer from {lowest} to {highest}", accepts, lowest, highest)


def milliseconds(lowest: int) -> Values:
    return integer(lowest, MAX_MILLISECONDS)


def one_of(*choices: str) -> Values:
    expected = f"one of {', '.join(choices)}"
    return Values("choice", expected, lambda value: value in choices, choices=choices)


def interval_ms(text: object) -> int | None:
    """The length of an interval such as `7D`, if it is one."""
    match = re.fullmatch(r"([0-9]{1,20})([YMDhms])", text) if isinstance(text, str) else None
    return min(int(match[1]) * _UNIT_S[match[2]] * 1000, LONGEST_INTERVAL_MS) if match else None


def _is_name(value: Any) -> bool:
    try:
        return isinstance(value, str) and len(value.encode()) <= 255
    except UnicodeError:
        return False


ANY_INTEGER = integer(-MAX_INTEGER - 1)
BOOLEAN = Values("boolean", "true or false", lambda value: isinstance(value, bool))
NAME = Values("text", "text of at most 255 bytes", _is_name)
AGE = Values(
    "age",
    "a number and one of Y, M, D, h, m, s, such as 7D",
    lambda value: bool(interval_ms(value)),
    sort_key=interval_ms,
)
# A negative number means no limit, so it sorts after every limit.
LIMIT_OR_NONE = ANY_INTEGER._replace(sort_key=lambda value: (value < 0, abs(value)))
# Zero stands for no value, so it sorts after every timeout.
TIMEOUT_OR_UNSET = integer(0)._replace(sort_key=lambda value: (value == 0, value))
NODE_NAMES = Values(
    "other",
    "a list of node names",
    lambda value: isinstance(value, list) and bool(value) and all(map(_is_name, value)),
)
COUNT_OR_NODE_NAMES = Values(
    "other",
    "a count or a list of node names",
    lambda value: integer(1).accepts(value) or NODE_NAMES.accepts(value),
)
