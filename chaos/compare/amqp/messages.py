"""Messages on their way through queues: their properties, deliveries, settlements and deaths."""

from collections.abc import Iterator
from functools import partial
from random import Random
from typing import Any

from pika import spec

from chaos.compare.amqp.arguments import QUEUE_TYPES
from chaos.compare.amqp.client import Client, Message, connect, is_refusal, name_of
from chaos.compare.amqp.fields import INTEGERS, OTHER_VALUES, Table, Typed
from chaos.compare.cases import Answer, Answers, Case, Target

QUEUE, DEAD = QUEUES = "compare.messages", "compare.dead"
REPLY_TO = "amq.rabbitmq.reply-to"
DEAD_LETTERS = {"x-dead-letter-exchange": "", "x-dead-letter-routing-key": DEAD}
PROPERTIES: dict[str, list[Any]] = {
    "content_type": ["text/plain", ""],
    "content_encoding": ["gzip"],
    "delivery_mode": [1, 2],
    "priority": [0, 9, 255],
    "correlation_id": ["c-1", "é", "550e8400-e29b-41d4-a716-446655440000"],
    "reply_to": ["replies"],
    "expiration": ["600000"],
    "message_id": ["m-1", "7"],
    "timestamp": [0, 1_700_000_000],
    "type": ["order"],
    "user_id": ["guest"],
    "app_id": ["till"],
}
ODD_MESSAGES = {
    **{
        f"expiration {text!r}": Message(properties={"expiration": text})
        for text in ("", "-1", "+600000", "0600000", " 5", "1.5", "315360000001")
    },
    "another user's id": Message(properties={"user_id": "ann"}),
    "a direct reply without a consumer": Message(properties={"reply_to": REPLY_TO}),
    "delivery mode 3": Message(properties={"delivery_mode": 3}),
    "a cluster id": Message(properties={"cluster_id": "c"}),
    "CC as text": Message(headers={"CC": DEAD}),
    "CC and BCC": Message(headers={"CC": ["nowhere", 5], "BCC": [DEAD]}),
    "an empty body": Message(b""),
    "a body of several frames": Message(bytes(300_000)),
    "a body over 16 MiB": Message(bytes((16 << 20) + 1)),
}
SETTLEMENTS = [
    spec.Basic.Ack(1),
    spec.Basic.Ack(0, multiple=True),
    spec.Basic.Ack(2),
    spec.Basic.Ack(2, multiple=True),
    spec.Basic.Ack(0),
    spec.Basic.Nack(1, requeue=True),
    spec.Basic.Nack(0, multiple=True, requeue=False),
    spec.Basic.Reject(1, requeue=True),
    spec.Basic.Reject(1, requeue=False),
    spec.Basic.Recover(requeue=True),
]


def _declare(client: Client, kind: str, arguments: Table) -> None:
    client.ask("", spec.Queue.Declare(queue=DEAD, durable=True))
    table = {"x-queue-type": kind, **({} if kind == "stream" else DEAD_LETTERS), **arguments}
    client.ask("", spec.Queue.Declare(queue=QUEUE, durable=True), table)
    client.ask("", spec.Basic.Qos(prefetch_count=10))
    client.ask("", spec.Confirm.Select())


def _publish(client: Client, request: str, message: Message) -> Answer:
    publish = spec.Basic.Publish(routing_key=QUEUE, mandatory=True)
    return client.ask(request, publish, then=["basic.*ack"], message=message)


def _consume(client: Client, request: str, queue: str, kind: str = "classic") -> Answer:
    """Wait for the first delivery."""
    start = {"x-stream-offset": "first"} if kind == "stream" else None
    consume = spec.Basic.Consume(queue=queue, consumer_tag=queue)
    return client.ask(request, consume, start, then=["basic.deliver"])


def deliver(kind: str, what: str, message: Message, settlement: Any, target: Target) -> Answers:
    """Publish, consume and settle one message, and follow it if it comes back or dies."""
    with connect(target, QUEUES) as client:
        _declare(client, kind, {})
        yield (answer := _publish(client, f"publish {what}", message))
        if is_refusal(answer):
            return
        yield _consume(client, f"deliver {kind}, {what}", QUEUE, kind)
        requeue = None if kind == "stream" else getattr(settlement, "requeue", None)
        request = f"{name_of(settlement)} {kind}"
        yield client.ask(request, settlement, then=["basic.deliver"] if requeue else [])
        if requeue is False:
            yield _consume(client, f"dead letter of {kind}, {what}", DEAD)


def die(kind: str, arguments: Table, message: Message, target: Target) -> Answers:
    with connect(target, QUEUES) as client:
        _declare(client, kind, arguments)
        yield _publish(client, f"publish to {kind} with a limit", message)
        if "x-delivery-limit" in arguments:
            yield client.ask(f"basic.get {kind}", spec.Basic.Get(queue=QUEUE))
            client.ask("", spec.Basic.Reject(1, requeue=True))
        yield _consume(client, f"dead letter of {kind}", DEAD)


def delete_while_consuming(kind: str, target: Target) -> Answers:
    with connect(target, QUEUES) as client:
        _declare(client, kind, {})
        yield client.ask(f"consume {kind}, no tag", spec.Basic.Consume(queue=QUEUE))
        deletion = spec.Queue.Delete(queue=QUEUE)
        yield client.ask(f"delete {kind} while consuming", deletion, then=["basic.cancel"])


def consume_twice(kind: str, what: str, first: Table, second: Table, target: Target) -> Answers:
    with connect(target, QUEUES) as client:
        _declare(client, kind, {})
        for fields in (first, second):
            if client.is_open:
                consume = spec.Basic.Consume(**{"queue": QUEUE, **fields})
                yield client.ask(f"consume {kind}, {what}", consume)


def get_or_consume(kind: str, what: str, arguments: Table, qos: Any, target: Target) -> Answers:
    with connect(target, QUEUES) as client:
        _declare(client, kind, arguments)
        client.ask("", qos)
        yield client.ask(f"consume {kind}, {what}", spec.Basic.Consume(queue=QUEUE))
        if client.is_open and kind != "stream":
            yield client.ask(f"basic.get {kind}, {what}", spec.Basic.Get(queue=QUEUE))


def transact(kind: str, ending: Any, target: Target) -> Answers:
    with connect(target, QUEUES) as client:
        client.ask("", spec.Queue.Declare(queue=QUEUE, durable=True), {"x-queue-type": kind})
        yield client.ask("tx.select", spec.Tx.Select())
        publish = spec.Basic.Publish(routing_key=QUEUE)
        yield client.ask("publish in a transaction", publish, message=Message())
        yield client.ask(name_of(ending), ending)
        yield client.ask(f"basic.get {kind}", spec.Basic.Get(queue=QUEUE, no_ack=True))


def reply_directly(target: Target) -> Answers:
    with connect(target, QUEUES) as client:
        _declare(client, "classic", {})
        yield client.ask("consume replies", spec.Basic.Consume(queue=REPLY_TO, no_ack=True))
        yield _publish(client, "publish a request", Message(properties={"reply_to": REPLY_TO}))
        yield client.ask("get a request", spec.Basic.Get(queue=QUEUE, no_ack=True))
        for no_ack in (True, False):
            yield client.ask("consume replies", spec.Basic.Consume(queue=REPLY_TO, no_ack=no_ack))
        gone = spec.Queue.Declare(queue=f"{REPLY_TO}.gone", passive=True)
        yield client.ask("look for a caller", gone)


def fixed() -> Iterator[Case]:
    every_type = {f"h{n}": value for n, value in enumerate(INTEGERS + OTHER_VALUES)}
    full = Message(b"m", {name: values[-1] for name, values in PROPERTIES.items()}, every_type)
    for kind in QUEUE_TYPES:
        for settlement in SETTLEMENTS:
            yield partial(deliver, kind, "a message", Message(), settlement)
        yield partial(deliver, kind, "a message", full, spec.Basic.Reject(1, requeue=False))
        yield partial(delete_while_consuming, kind)
        yield partial(consume_twice, kind, "one tag", {"consumer_tag": "t"}, {"consumer_tag": "t"})
        yield partial(consume_twice, kind, "exclusive", {"exclusive": True}, {})
        yield partial(consume_twice, kind, "exclusive", {}, {"exclusive": True})
        yield partial(consume_twice, kind, "no-ack", {"no_local": True}, {"no_ack": True})
        yield partial(get_or_consume, kind, "no prefetch", {}, spec.Basic.Qos())
        yield partial(get_or_consume, kind, "global prefetch", {}, spec.Basic.Qos(0, 5, True))
    for kind in QUEUE_TYPES[:2]:
        single = {"x-single-active-consumer": True}
        yield partial(get_or_consume, kind, "single active", single, spec.Basic.Qos())
        yield partial(die, kind, {"x-max-length-bytes": 0}, Message())
        yield partial(die, kind, {"x-message-ttl": 1}, Message())
        yield partial(die, kind, {}, Message(properties={"expiration": "1"}))
        yield from (partial(transact, kind, end) for end in (spec.Tx.Commit(), spec.Tx.Rollback()))
    yield partial(die, "quorum", {"x-delivery-limit": 0}, Message())
    binary = Message(headers={"x-mine": Typed("x", b"bytes")})
    yield partial(deliver, "stream", "a message", binary, spec.Basic.Ack(1))
    for what, message in ODD_MESSAGES.items():
        yield partial(deliver, "classic", what, message, spec.Basic.Ack(1))
    yield reply_directly


def drawn(random: Random) -> Case:
    names = random.sample(list(PROPERTIES), random.randint(0, len(PROPERTIES)))
    keys = random.sample(["a", "b", "x-mine", "é"], random.randint(0, 3))
    headers = {key: random.choice(INTEGERS + OTHER_VALUES) for key in keys}
    body = random.randbytes(random.choice((0, 1, 100, 5000)))
    message = Message(body, {n: random.choice(PROPERTIES[n]) for n in names}, headers or None)
    kind = random.choices(QUEUE_TYPES, (3, 2, 1))[0]
    return partial(deliver, kind, "a message", message, random.choice(SETTLEMENTS))
