"""Sequences of methods on a few queues and exchanges, which may or may not exist."""

from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any, NamedTuple

from pika import spec

from chaos.compare.amqp.client import Message, connect, name_of
from chaos.compare.amqp.fields import Table
from chaos.compare.cases import Answers, Case, Target

STEPS = 30
CLASSIC, OTHER, QUORUM, STREAM = QUEUES = [
    f"compare.{n}" for n in ("a", "b é/", "quorum", "stream")
]
EXCHANGES = ["compare.x", "compare.y"]
ODD_QUEUES = ["amq.mine", f"{CLASSIC}\r\n", "amq.rabbitmq.reply-to"]
STANDARD_EXCHANGES = ["", "amq.direct", "amq.topic", "amq.rabbitmq.trace", "amq.mine"]
EXCHANGE_TYPES = ["direct", "fanout", "topic", "headers"]
KEYS = ["", "a", "a.b", "a.*", "#", "#.b", "a..b", CLASSIC]


class Step(NamedTuple):
    """One method, and what sets it apart from an ordinary one of its kind."""

    method: Any
    arguments: Table | None = None
    note: str = ""


def _type_of(queue: str) -> str:
    return {QUORUM: "quorum", STREAM: "stream"}.get(queue, "classic")


def run(steps: list[Step], target: Target) -> Answers:
    with connect(target, QUEUES, EXCHANGES) as client:
        for method, arguments, note in steps:
            request = name_of(method)
            queue = getattr(method, "queue", "")
            if kind := queue and _type_of(queue):
                request += f" {kind}, line break" if "\n" in queue else f" {kind}"
            request += f", {note}" if note else ""
            if isinstance(method, spec.Basic.Publish):
                client.ask("", spec.Confirm.Select())
                answer = client.ask(request, method, then=["basic.ack"], message=Message())
            else:
                answer = client.ask(request, method, arguments)
            if kind != "classic" and not isinstance(method, spec.Basic.Get | spec.Queue.Purge):
                # RabbitMQ takes these counts from a replica's statistics, which can lag.
                counted = answer.aspects.items()
                answer = answer._replace(aspects={k: v for k, v in counted if "_count" not in k})
            yield answer
            if not client.is_open:
                return


def _declare(queue: str, **flags: Any) -> Step:
    method = spec.Queue.Declare(queue=queue, **{"durable": True, **flags})
    return Step(method, {"x-queue-type": _type_of(queue)})


def fixed() -> Iterator[Case]:
    method: Any
    for queue in (CLASSIC, QUORUM, STREAM):
        for last in (
            Step(spec.Queue.Delete(queue=queue, if_empty=True), note="if-empty"),
            Step(spec.Queue.Delete(queue=queue, if_unused=True), note="if-unused"),
            Step(spec.Queue.Purge(queue=queue)),
            Step(spec.Basic.Get(queue=queue, no_ack=True)),
        ):
            yield partial(run, [_declare(queue), last])
        for flag in ("durable", "exclusive", "auto_delete"):
            yield partial(run, [_declare(queue, **{flag: flag != "durable"}), _declare(queue)])
        unnamed = spec.Queue.Declare(durable=True), {"x-queue-type": _type_of(queue)}
        yield partial(
            run, [Step(*unnamed, f"no name, {_type_of(queue)}"), Step(spec.Queue.Delete())]
        )
    yield partial(run, [_declare(CLASSIC, exclusive=True, durable=d) for d in (True, False)])
    for method in (spec.Queue.Bind(exchange="amq.direct"), spec.Queue.Declare(passive=True)):
        yield partial(
            run, [Step(method, note="no name"), _declare(CLASSIC), Step(method, note="no name")]
        )
    for method in (spec.Basic.Get(queue=ODD_QUEUES[1]), spec.Queue.Purge(queue=ODD_QUEUES[1])):
        yield partial(run, [Step(method), _declare(ODD_QUEUES[1]), Step(method)])
    for kind in ("ring", "", "x-random", "x-local-random"):
        yield partial(
            run, [Step(spec.Exchange.Declare(exchange=EXCHANGES[0], type=kind), note="odd type")]
        )


def _drawn_step(random: Random) -> Step:
    def rarely() -> bool:
        return random.random() < 0.12

    queue = random.choice(ODD_QUEUES) if rarely() else random.choices(QUEUES, (8, 5, 4, 1))[0]
    source, destination = (
        random.choice(STANDARD_EXCHANGES if rarely() else EXCHANGES) for _ in "12"
    )
    key, is_quiet = random.choice(KEYS), rarely()
    to_queue: Table = {"queue": queue, "exchange": source, "routing_key": key}
    to_exchange: Table = {"destination": destination, "source": source, "routing_key": key}
    condition = random.choice(("if_unused", "if_empty")) if rarely() else ""
    exchange_flags: Table = {"durable": not rarely(), "auto_delete": rarely(), "internal": rarely()}
    exchange_type = random.choice(EXCHANGE_TYPES) if rarely() or key == "#" else "topic"
    queue_flags = {"durable": not rarely(), "auto_delete": rarely(), "exclusive": rarely()}
    deletion = spec.Queue.Delete(queue=queue, **({condition: True} if condition else {}))
    weighted = [
        (6, _declare(queue, passive=rarely(), nowait=is_quiet, **queue_flags)),
        (5, Step(spec.Exchange.Declare(0, source, exchange_type, rarely(), **exchange_flags))),
        (5, Step(spec.Queue.Bind(**to_queue, nowait=is_quiet))),
        (1, Step(spec.Queue.Unbind(**to_queue))),
        (2, Step(spec.Exchange.Bind(**to_exchange, nowait=is_quiet))),
        (1, Step(spec.Exchange.Unbind(**to_exchange))),
        (5, Step(spec.Basic.Publish(exchange=source, routing_key=key, mandatory=True))),
        (2, Step(spec.Basic.Publish(routing_key=queue, mandatory=not is_quiet))),
        (3, Step(spec.Basic.Get(queue=queue, no_ack=True))),
        (1, Step(spec.Queue.Purge(queue=queue))),
        (1, Step(deletion, note=condition.replace("_", "-"))),
        (1, Step(spec.Exchange.Delete(exchange=source, if_unused=rarely()))),
    ]
    weights, steps = zip(*weighted, strict=True)
    step: Step = random.choices(steps, weights)[0]
    return step


def drawn(random: Random) -> Case:
    steps = [_drawn_step(random) for _ in range(STEPS)]
    # A binding between two standard exchanges would outlast the case.
    return partial(run, [step for step in steps if not _is_lasting(step.method)])


def _is_lasting(method: Any) -> bool:
    ends = (method.source, method.destination) if isinstance(method, spec.Exchange.Bind) else ()
    return bool(ends) and not set(ends) & set(EXCHANGES)
