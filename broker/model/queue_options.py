"""The table of queue options, with one row for each. `Option` explains the columns.

The checks of arguments and policies, redeclares, precedence, the stream protocol's arguments,
`GET /api/queue-options`, the console's forms and the table in docs/queues.md all derive from it.
"""

from collections.abc import Iterable, Mapping
from difflib import get_close_matches
from functools import cache
from typing import Any, Literal, get_args

from broker.model.option_row import Option, Precedence
from broker.model.option_values import (
    AGE,
    BOOLEAN,
    COUNT_OR_NODE_NAMES,
    LIMIT_OR_NONE,
    NAME,
    TIMEOUT_OR_UNSET,
    Values,
    integer,
    milliseconds,
    one_of,
)

Overflow = Literal["drop-head", "reject-publish", "reject-publish-dlx"]
RetryType = Literal["disabled", "all", "failed", "returned"]
Dialect = Literal["rabbitmq", "lavinmq"]

QUEUE_TYPES = ("classic", "quorum", "stream")
TYPE_ARGUMENT = "x-queue-type"
DEFAULT_VOTERS = 3
DEFAULT_SEGMENT_BYTES = 8 << 20

CLASSIC, QUORUM, STREAM = ("classic",), ("quorum",), ("stream",)
FIFO, REPLICATED, ALL = CLASSIC + QUORUM, QUORUM + STREAM, QUEUE_TYPES
LOWER, HIGHER, POLICY = Precedence.LOWER, Precedence.HIGHER, Precedence.POLICY
ARGUMENT, ARGUMENT_ONLY = Precedence.ARGUMENT, Precedence.ARGUMENT_ONLY

_LOCATORS = one_of("client-local", "balanced", "random", "least-leaders", "min-masters")
_PROMOTIONS = one_of("always", "when-synced")
_NO_DEAD_LETTERS = "a stream keeps its messages, so none becomes a dead letter"

# fmt: off
_ROWS = (
    # Expiry and length limits
    Option(
        "message-ttl", milliseconds(0),
        "How long a message may wait, in ms",
        argument=FIFO, policy=FIFO, precedence=LOWER, operator=LOWER,
        stream_refusal="a stream drops whole segments; use x-max-age",
        compared=FIFO, policy_values=integer(0),
    ),
    Option(
        "expires", milliseconds(1),
        "Delete the queue after this many ms without a consumer, a get or a declare",
        argument=FIFO, policy=FIFO, precedence=LOWER, operator=LOWER,
        stream_refusal="a stream stays until it is deleted",
        compared=FIFO, policy_values=integer(1),
    ),
    Option(
        "max-length", integer(0),
        "Limit on waiting messages; for a stream, retention by count",
        argument=ALL, policy=ALL, precedence=LOWER, operator=LOWER, compared=FIFO,
    ),
    Option(
        "max-length-bytes", integer(0),
        "Limit on the bodies of waiting messages; for a stream, retention by size",
        argument=ALL, policy=ALL, precedence=LOWER, operator=LOWER, compared=ALL,
    ),
    Option(
        "overflow", one_of(*get_args(Overflow)),
        "What a full queue does with a new message",
        argument=FIFO, policy=FIFO, precedence={"classic": ARGUMENT, "quorum": POLICY},
        default="drop-head", operator=POLICY,
        stream_refusal="a full stream always drops its oldest segment", compared=FIFO,
    ),
    # Dead letters and retries
    Option(
        "dead-letter-exchange", NAME,
        "Where dead letters go; an empty name is the default exchange",
        argument=FIFO, policy=FIFO, precedence=ARGUMENT, stream_refusal=_NO_DEAD_LETTERS,
        compared=FIFO,
    ),
    Option(
        "dead-letter-routing-key", NAME,
        "The routing key that dead letters get in place of their own",
        argument=FIFO, policy=FIFO, precedence=ARGUMENT, stream_refusal=_NO_DEAD_LETTERS,
        compared=FIFO,
    ),
    Option(
        "dead-letter-strategy", one_of("at-most-once", "at-least-once"),
        "Whether a dead letter is kept until its targets have confirmed it",
        argument=FIFO, policy=FIFO, precedence=ARGUMENT, default="at-most-once",
        stream_refusal=_NO_DEAD_LETTERS, compared=QUORUM,
    ),
    Option(
        "delivery-limit", LIMIT_OR_NONE,
        "Failed deliveries that a message survives; -1 is no limit, and loses to any limit",
        argument=FIFO, policy=FIFO, precedence=LOWER, default={"quorum": 20}, operator=LOWER,
        stream_refusal=_NO_DEAD_LETTERS, compared=QUORUM, is_lenient=True,
    ),
    Option(
        "delayed-retry-type", one_of(*get_args(RetryType)),
        "Which returned messages wait before they are delivered again",
        argument=FIFO, policy=FIFO, precedence=POLICY, default="disabled",
    ),
    Option(
        "delayed-retry-min", milliseconds(0),
        "The first wait before a retry, in ms",
        argument=FIFO, policy=FIFO, precedence=LOWER,
    ),
    Option(
        "delayed-retry-max", milliseconds(0),
        "The longest wait before a retry, in ms",
        argument=FIFO, policy=FIFO, precedence=LOWER,
    ),
    Option(
        "consumer-timeout", TIMEOUT_OR_UNSET,
        "How long a delivery may stay unsettled, in ms; 0 is the same as none set",
        argument=FIFO, policy=FIFO, precedence=LOWER, is_lenient=True,
    ),
    # De-duplication
    Option(
        "message-deduplication", BOOLEAN,
        "Turns de-duplication on",
        argument=FIFO, policy=FIFO, precedence=ARGUMENT, default=False,
    ),
    Option(
        "deduplication-header", NAME,
        "The header that holds a message's de-duplication key",
        argument=FIFO, default="x-deduplication-header",
    ),
    Option(
        "cache-size", integer(1, 1_000_000),
        "How many de-duplication keys are remembered",
        argument=FIFO, policy=FIFO, precedence=LOWER, default=10_000,
    ),
    Option(
        "cache-ttl", milliseconds(1),
        "How long a de-duplication key is remembered, in ms",
        argument=FIFO, policy=FIFO, precedence=LOWER,
    ),
    # Delivery
    Option(
        "max-priority", integer(0, 255),
        "The highest priority of a classic queue",
        argument=FIFO, default={"classic": 0}, ignored_by=QUORUM,
        stream_refusal="a stream is read in the order in which it was written", compared=CLASSIC,
    ),
    Option(
        "single-active-consumer", BOOLEAN,
        "Deliver to one consumer at a time",
        argument=FIFO, default=False,
        stream_refusal="every consumer of a stream reads all of it", compared=FIFO,
    ),
    # Streams
    Option(
        "max-age", AGE,
        "Retention by age",
        argument=STREAM, policy=STREAM, precedence=LOWER, compared=STREAM,
    ),
    Option(
        "stream-max-segment-size-bytes", integer(0),
        "The size of a segment, which is the unit of retention",
        argument=STREAM, policy=STREAM, precedence=ARGUMENT, default=DEFAULT_SEGMENT_BYTES,
        compared=STREAM,
    ),
    Option(
        "stream-compaction-key", NAME,
        "Turns compaction on, and names the header that holds a message's key",
        argument=STREAM,
    ),
    Option(
        "stream-dialect", one_of(*get_args(Dialect)),
        "Whose offsets, tracking and filters to follow; the node's setting by default",
        argument=STREAM,
    ),
    # Type and replicas
    Option(
        "queue-type", one_of(*ALL),
        "The type of a new queue",
        argument=ALL, policy=ALL, precedence=ARGUMENT, compared=ALL,
    ),
    Option(
        "quorum-initial-group-size", integer(1),
        "A quorum queue's voters, unless target-group-size is higher",
        argument=FIFO, default={"quorum": DEFAULT_VOTERS}, ignored_by=CLASSIC,
        stream_refusal="use x-initial-cluster-size for a stream", replicas="voters",
        compared=QUORUM,
    ),
    Option(
        "initial-cluster-size", integer(1),
        "A stream's voters, unless target-group-size is higher",
        argument=STREAM, policy=STREAM, precedence=HIGHER, default=DEFAULT_VOTERS,
        replicas="voters", compared=STREAM, policy_values=integer(0),
    ),
    Option(
        "target-group-size", integer(1),
        "Voters, unless another option asks for more",
        policy=REPLICATED, operator=HIGHER, replicas="voters",
    ),
    Option(
        "non-voters", integer(0),
        "Replicas without a vote; a classic queue needs an ha-mode of exactly",
        argument=ALL, policy=ALL, precedence=HIGHER, default=0, operator=HIGHER,
        replicas="non-voters",
    ),
    Option(
        "queue-leader-locator", _LOCATORS,
        "With client-local, the first leader is on the node that declares the queue",
        argument=ALL, policy=ALL, precedence=ARGUMENT_ONLY, ignored_by=CLASSIC, compared=ALL,
    ),
    Option(
        "ha-mode", one_of("all", "exactly", "nodes"),
        "Replicates a durable classic queue",
        policy=CLASSIC, operator=POLICY,
    ),
    Option(
        "ha-params", COUNT_OR_NODE_NAMES,
        "The count for an ha-mode of exactly, or the names for one of nodes",
        policy=CLASSIC, operator=POLICY,
    ),
    # Exchanges. Every queue type is listed, so that no queue passes over a policy for having it.
    Option(
        "alternate-exchange", NAME,
        "For exchanges: where unroutable messages go. The exchange's own argument wins",
        policy=ALL, ignored_by=ALL,
    ),
    # Federation, of exchanges and queues. A policy may have only one of these.
    Option(
        "federation-upstream", NAME,
        "Federates an exchange or a queue with the upstream of this name",
        policy=ALL, ignored_by=STREAM,
    ),
    Option(
        "federation-upstream-set", NAME,
        "Federates it with each upstream of this set. The set `all` has every upstream",
        policy=ALL, ignored_by=STREAM,
    ),
    Option(
        "federation-upstream-pattern", NAME,
        "Federates it with each upstream whose name matches this pattern",
        policy=ALL, ignored_by=STREAM,
    ),
    # These tune RabbitMQ's internals. They are accepted so that its definitions import.
    Option(
        "queue-mode", one_of("default", "lazy"),
        "No effect: bodies always stay on disk until they are wanted",
        argument=FIFO, policy=CLASSIC, ignored_by=ALL,
        stream_refusal="a stream is always on disk", compared=CLASSIC,
    ),
    Option(
        "stream-filter-size-bytes", integer(16, 255),
        "No effect: filters are exact",
        argument=STREAM, policy=STREAM, ignored_by=ALL,
    ),
    Option(
        "queue-version", integer(1, 2),
        "No effect",
        policy=CLASSIC, operator=POLICY, ignored_by=ALL,
    ),
    Option(
        "queue-master-locator", _LOCATORS,
        "No effect",
        policy=CLASSIC, ignored_by=ALL,
    ),
    Option(
        "ha-sync-mode", one_of("manual", "automatic"),
        "No effect",
        policy=CLASSIC, operator=POLICY, ignored_by=ALL,
    ),
    Option(
        "ha-sync-batch-size", integer(1),
        "No effect",
        policy=CLASSIC, ignored_by=ALL,
    ),
    Option(
        "ha-promote-on-shutdown", _PROMOTIONS,
        "No effect",
        policy=CLASSIC, ignored_by=ALL,
    ),
    Option(
        "ha-promote-on-failure", _PROMOTIONS,
        "No effect",
        policy=CLASSIC, ignored_by=ALL,
    ),
    Option(
        "max-in-memory-length", integer(0),
        "No effect",
        policy=FIFO, operator=LOWER, ignored_by=ALL,
    ),
    Option(
        "max-in-memory-bytes", integer(0),
        "No effect",
        policy=FIFO, operator=LOWER, ignored_by=ALL,
    ),
    Option(
        "consumer-disconnected-timeout", integer(0),
        "No effect",
        policy=FIFO, ignored_by=ALL,
    ),
)
# fmt: on

OPTIONS = {option.name: option for option in _ROWS}
ARGUMENTS = {option.argument_name: option for option in _ROWS if option.argument}
POLICY_KEYS = {option.name: option for option in _ROWS if option.policy}
FEDERATION_KEYS = tuple(name for name in POLICY_KEYS if name.startswith("federation-"))


@cache
def argument_values(kind: str) -> Mapping[str, Values]:
    """The arguments that a queue of this type checks, after `x-queue-type` has chosen the type."""
    return {
        option.argument_name: option.values
        for option in _ROWS
        if kind in option.argument and option.argument_name != TYPE_ARGUMENT
    }


@cache
def refused_arguments(kind: str) -> Mapping[str, str]:
    """The arguments that a queue of this type refuses whatever their value, and the reasons."""
    return {o.argument_name: o.stream_refusal for o in _ROWS if o.stream_refusal and kind in STREAM}


def compared_arguments(kind: str) -> tuple[str, ...]:
    """The arguments that a redeclare of a queue of this type must repeat."""
    return tuple(o.argument_name for o in _ROWS if kind in o.compared)


def ignored_arguments(kind: str, arguments: Mapping[str, Any]) -> Mapping[str, Values]:
    """The invalid arguments that do not stop a declaration, and what each should have been."""
    return {
        key: values
        for key, values in argument_values(kind).items()
        if key in arguments and OPTIONS[key[2:]].is_lenient and not values.accepts(arguments[key])
    }


def hint(key: str, known: Iterable[str]) -> str:
    """Words that name the known key which a mistyped one is closest to, if it is close to any."""
    return "".join(f" (did you mean '{each}'?)" for each in get_close_matches(key, list(known), 1))


def why_without_effect(kind: str, key: str, value: object) -> str | None:
    """A queue takes any argument, so a mistyped one would otherwise look like a success."""
    if (option := ARGUMENTS.get(key)) is None:
        return f"it is not an option of any queue{hint(key, ARGUMENTS)}"
    if kind not in option.argument or kind in option.ignored_by:
        return f"it has no effect on the type {kind}"
    return None if option.values.accepts(value) else f"it is not {option.values.expected}"


class EffectiveOptions:
    """Gives one queue's value of each option: from its arguments, its policy or the default.

    An invalid argument counts as absent. A queue holds one if the option is lenient, or was added
    to the table after the queue was declared.
    """

    def __init__(self, kind: str, arguments: Mapping[str, Any], policy: Mapping[str, Any]) -> None:
        known = argument_values(kind)
        self._arguments = {k: v for k, v in arguments.items() if k in known and known[k].accepts(v)}
        self._kind, self._policy = kind, policy

    def __getitem__(self, name: str) -> Any:
        option = OPTIONS[name]
        value = option.given(self._kind, self._arguments, self._policy)
        return option.default_for(self._kind) if value is None else value
