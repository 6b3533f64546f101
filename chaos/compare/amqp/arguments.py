"""The arguments of queues, consumers, exchanges and bindings, with values of every wire type."""

from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any

from pika import spec

from chaos.compare.amqp.client import Message, connect, is_refusal
from chaos.compare.amqp.fields import INTEGERS, OTHER_VALUES, Table, Typed
from chaos.compare.cases import Answers, Case, Target

NAME = "compare.arguments"
QUEUE_TYPES = ("classic", "quorum", "stream")

# Each argument has the first letters of the queue types that take it in RabbitMQ, and two values.
QUEUE_ARGUMENTS: dict[str, tuple[str, Any, Any]] = {
    "x-message-ttl": ("cq", 600_000, 700_000),
    "x-expires": ("cq", 600_000, 700_000),
    "x-max-length": ("cq", 5, 6),
    "x-max-length-bytes": ("cqs", 5000, 6000),
    "x-overflow": ("cq", "reject-publish", "drop-head"),
    "x-dead-letter-exchange": ("cq", "", "amq.fanout"),
    "x-dead-letter-routing-key": ("cq", "a", "b"),
    "x-dead-letter-strategy": ("q", "at-least-once", "at-most-once"),
    "x-delivery-limit": ("q", 5, -1),
    "x-consumer-timeout": ("cqs", 600_000, 700_000),
    "x-single-active-consumer": ("cq", True, False),
    "x-max-priority": ("c", 5, 255),
    "x-queue-mode": ("c", "lazy", "default"),
    "x-queue-version": ("c", 2, 1),
    "x-queue-master-locator": ("c", "client-local", "min-masters"),
    "x-queue-leader-locator": ("cqs", "client-local", "balanced"),
    "x-max-in-memory-length": ("q", 5, 6),
    "x-max-in-memory-bytes": ("q", 5, 6),
    "x-quorum-initial-group-size": ("q", 1, 3),
    "x-max-age": ("s", "7D", "90s"),
    "x-stream-max-segment-size-bytes": ("s", 500_000, 600_000),
    "x-stream-filter-size-bytes": ("cqs", 16, 32),
    "x-initial-cluster-size": ("s", 1, 3),
    "x-ha-policy": ("cqs", "all", "nodes"),
    "x-cache-size": ("cqs", 5, 6),
    "note": ("cqs", "a", "b"),
}
CONSUMER_ARGUMENTS: dict[str, tuple[str, Any, Any]] = {
    "x-priority": ("cq", 5, -5),
    "x-consumer-timeout": ("cqs", 600_000, 700_000),
    "x-cancel-on-ha-failover": ("cqs", True, False),
    "x-stream-offset": ("s", "first", "1h"),
    "x-stream-filter": ("s", "red", ["red", "blue"]),
    "x-stream-match-unfiltered": ("s", True, False),
}
EXCHANGE_ARGUMENTS: dict[str, tuple[str, Any, Any]] = {  # With the type of the exchange.
    "alternate-exchange": ("direct", "amq.fanout", "nowhere"),
    "x-note": ("topic", "a", "b"),
    "hash-header": ("x-consistent-hash", "a", "b"),
    "hash-property": ("x-consistent-hash", "message_id", "timestamp"),
}
BINDING_ARGUMENTS: dict[str, tuple[str, Any, Any]] = {  # With the exchange.
    "x-match": ("amq.headers", "any", "all-with-x"),
    "region": ("amq.match", "eu", "us"),
    "note": ("amq.direct", "a", "b"),
}
# With a tiny value the queue expires at any moment, or RabbitMQ's stream confirms nothing.
UNSTEADY = ("x-expires", "x-stream-max-segment-size-bytes")


def values_for(usual: Any) -> list[Any]:
    """The odd values to try. Text is also sent as a byte array, as some libraries do."""
    as_bytes = [Typed("x", usual.encode())] if isinstance(usual, str) else []
    return [*INTEGERS, *OTHER_VALUES, *as_bytes]


def _described(key: str, kind: str, value: Any, table: dict[str, tuple[str, Any, Any]]) -> str:
    if kind[0] not in table[key][0]:
        return f"{kind}, another type's argument {key}"
    return f"{kind}, {'odd ' if isinstance(value, Typed) else ''}{key}"


def declare_queue(kind: str, key: str, value: Any, other: Any, target: Target) -> Answers:
    """Declare it, use it, and then redeclare it with the `other` value and with none."""
    declare, plain = spec.Queue.Declare(queue=NAME, durable=True), {"x-queue-type": kind}
    if key == "x-dead-letter-routing-key" and kind != "stream":
        plain["x-dead-letter-exchange"] = ""
    what = _described(key, kind, value, QUEUE_ARGUMENTS)
    with connect(target, [NAME]) as client:
        yield (answer := client.ask(f"declare {what}", declare, plain | {key: value}))
        if not client.is_open or (key in UNSTEADY and isinstance(value, Typed)):
            return
        if is_refusal(answer):
            client.ask("", declare, plain)
        for arguments in (plain | {key: value}, plain | {key: other}, plain):
            yield client.ask(f"redeclare {what}", declare, arguments)
            if not client.is_open:
                return
        client.ask("", spec.Confirm.Select())
        publish = spec.Basic.Publish(routing_key=NAME)
        yield client.ask(f"publish to {what}", publish, then=["basic.*ack"], message=Message())


def declare_type(value: Any, target: Target) -> Answers:
    declare = spec.Queue.Declare(queue=NAME, durable=True)
    with connect(target, [NAME]) as client:
        for request in ("declare, odd x-queue-type", "redeclare, odd x-queue-type"):
            if client.is_open:
                yield client.ask(request, declare, {"x-queue-type": value})
            if client.is_open:
                yield client.ask("redeclare with no type, odd x-queue-type", declare)


def consume(kind: str, key: str, values: list[Any], target: Target) -> Answers:
    with connect(target, [NAME]) as client:
        client.ask("", spec.Queue.Declare(queue=NAME, durable=True), {"x-queue-type": kind})
        for value in values:
            what = _described(key, kind, value, CONSUMER_ARGUMENTS)
            client.ask("", spec.Basic.Qos(prefetch_count=1))
            request = spec.Basic.Consume(queue=NAME, consumer_tag="tag")
            yield client.ask(f"consume {what}", request, {key: value})
            if not client.is_open:
                return
            yield client.ask("cancel", spec.Basic.Cancel("tag"))


def declare_exchange(key: str, value: Any, target: Target) -> Answers:
    kind, _, other = EXCHANGE_ARGUMENTS[key]
    declare = spec.Exchange.Declare(exchange=NAME, type=kind, durable=True)
    what = f"exchange, {'odd ' if isinstance(value, Typed) else ''}{key}"
    with connect(target, exchanges=[NAME]) as client:
        yield client.ask(f"declare {what}", declare, {key: value})
        for arguments in ({key: other}, {key: value}, {}):
            if client.is_open:
                yield client.ask(f"redeclare {what}", declare, arguments)


def bind(key: str, bound: Any, sent: Any, target: Target) -> Answers:
    """Bind with one value, and see whether a message with another one in its header is routed."""
    exchange = BINDING_ARGUMENTS[key][0]
    ends: Table = {"queue": NAME, "exchange": exchange, "routing_key": NAME}
    publish = spec.Basic.Publish(exchange=exchange, routing_key=NAME, mandatory=True)
    message = Message(headers={key: sent})
    with connect(target, [NAME]) as client:
        client.ask("", spec.Queue.Declare(queue=NAME, durable=True))
        for method in (spec.Queue.Bind(**ends), spec.Queue.Unbind(**ends)):
            yield client.ask(f"bind or unbind, {key}", method, {key: bound})
            client.ask("", spec.Confirm.Select())
            answer = client.ask(f"route by {key}", publish, then=["basic.ack"], message=message)
            yield answer._replace(sent=f"after a binding with {bound!r}: {answer.sent}")


def fixed() -> Iterator[Case]:
    for kind in QUEUE_TYPES:
        for key, (_, value, other) in QUEUE_ARGUMENTS.items():
            yield partial(declare_queue, kind, key, value, other)
        for key, (_, *values) in CONSUMER_ARGUMENTS.items():
            yield partial(consume, kind, key, [*values, Typed("V", None), Typed("S", "")])
    for kind, key, value in [
        ("classic", "x-message-ttl", Typed("V", None)),
        ("classic", "x-dead-letter-exchange", Typed("I", 1)),
        ("classic", "x-consumer-timeout", Typed("S", "5000")),
        ("classic", "x-cache-size", Typed("S", "5")),
        ("classic", "x-queue-version", Typed("I", 3)),
        ("quorum", "x-max-in-memory-bytes", Typed("I", -1)),
        ("quorum", "x-max-length", Typed("l", 2**63 - 1)),
        ("stream", "x-stream-max-segment-size-bytes", Typed("l", 2**63 - 1)),
    ]:
        yield partial(declare_queue, kind, key, value, QUEUE_ARGUMENTS[key][2])
    yield partial(declare_exchange, "alternate-exchange", Typed("I", 1))
    yield partial(bind, "x-match", Typed("I", 1), "any")
    yield partial(bind, "region", Typed("T", 1), Typed("T", 1))
    for name in ("undefined", "rabbit_quorum_queue", "Quorum", Typed("x", b"quorum")):
        yield partial(declare_type, name)
    for key, (_, value, _) in EXCHANGE_ARGUMENTS.items():
        yield partial(declare_exchange, key, value)


def drawn(random: Random) -> Case:
    kind = random.choices(QUEUE_TYPES, (3, 2, 1))[0]
    table = random.choices(
        (QUEUE_ARGUMENTS, CONSUMER_ARGUMENTS, EXCHANGE_ARGUMENTS, BINDING_ARGUMENTS), (4, 1, 1, 2)
    )[0]
    key, (_, usual, other) = random.choice(list(table.items()))
    first, second = random.sample([usual, other, *values_for(usual)], 2)
    if table is QUEUE_ARGUMENTS:
        return partial(declare_queue, kind, key, first, other)
    if table is CONSUMER_ARGUMENTS:
        return partial(consume, kind, key, [first, second])
    if table is EXCHANGE_ARGUMENTS:
        return partial(declare_exchange, key, first)
    return partial(bind, key, first, random.choice((first, second)))
