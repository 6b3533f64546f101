"""The columns of the table in `queue_options.py`, and how a row chooses between two values."""

from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass
from enum import Enum
from typing import Any, Literal

from broker.model.option_values import Values


class Precedence(Enum):
    """Says which value wins when two sources set the same option."""

    LOWER = "lower"
    HIGHER = "higher"
    ARGUMENT = "argument"
    POLICY = "policy"  # Between a policy and an operator policy, this means the operator's.
    ARGUMENT_ONLY = "argument-only"  # The policy's value is ignored, even if it is the only one.


@dataclass(frozen=True)
class Option:
    """Defines one queue option: its values, where it can be set, and which setting wins."""

    name: str  # The policy key. The argument is this with `x-` in front.
    values: Values
    meaning: str
    _: KW_ONLY
    # The queue types that check the argument. Others keep it unchecked, like an unknown argument.
    argument: tuple[str, ...] = ()
    # The queue types that can follow a policy with this key. Others pass over that policy.
    policy: tuple[str, ...] = ()
    # Between the argument and the policy. This and the default may be given for each queue type.
    precedence: Precedence | Mapping[str, Precedence] = Precedence.ARGUMENT
    default: Any = None
    # Between a policy and an operator policy. None if an operator policy cannot set the key.
    operator: Precedence | None = None
    policy_values: Values | None = None  # If a policy may have values that the argument may not.
    # The queue types of which a redeclare must repeat the argument. They are RabbitMQ's.
    compared: tuple[str, ...] = ()
    is_lenient: bool = False  # RabbitMQ takes any value, so an invalid argument is only ignored.
    ignored_by: tuple[str, ...] = ()  # The queue types that accept it and do nothing with it.
    stream_refusal: str | None = None  # Why a stream refuses the argument, if it does.
    replicas: Literal["voters", "non-voters"] | None = None  # What it is the number of.

    @property
    def argument_name(self) -> str:
        return f"x-{self.name}"

    def precedence_for(self, kind: str) -> Precedence:
        if isinstance(self.precedence, Precedence):
            return self.precedence
        return self.precedence[kind]

    def default_for(self, kind: str) -> Any:
        return self.default.get(kind) if isinstance(self.default, Mapping) else self.default

    def given(self, kind: str, arguments: Mapping[str, Any], policy: Mapping[str, Any]) -> Any:
        """The value that wins for a queue of this type, or None if neither source has one."""
        argument = arguments.get(self.argument_name) if self.argument else None
        return self.choose(self.precedence_for(kind), argument, policy.get(self.name))

    def choose(self, precedence: Precedence, own: Any, from_policy: Any) -> Any:
        """Each of the two values is valid, or None if it was not set."""
        if from_policy is None or precedence is Precedence.ARGUMENT_ONLY:
            return own
        if own is None or precedence is Precedence.POLICY:
            return from_policy
        if precedence is Precedence.ARGUMENT:
            return own
        pick = min if precedence is Precedence.LOWER else max
        return pick(own, from_policy, key=self.values.sort_key)
