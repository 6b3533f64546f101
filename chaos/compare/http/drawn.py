"""Random sequences of requests about a few oddly named things, which may or may not exist."""

from collections.abc import Callable
from functools import partial
from random import Random

from chaos.compare.cases import Answer, Answers, Case, Target
from chaos.compare.http.client import PREFIX, Client, Request
from chaos.compare.http.world import get, message

REQUESTS_PER_CASE = 60
ODD_NAMES = ["plain", "a b", "a/b", "a+b", "50%", "%2F", "é✓", "a.b#", "q?x=1", "A", "x" * 200]
ROUTING_KEYS = ["", "a", "a.b", "a.*", "#"]
QUEUE_ARGUMENTS: list[dict[str, object]] = [
    {},
    {"x-queue-type": "classic", "x-max-priority": 3},
    {"x-queue-type": "quorum"},
    {"x-max-length": 2},
    {"x-max-length": 1, "x-overflow": "reject-publish"},
    {"x-message-ttl": 3_600_000, "x-single-active-consumer": True},
    {"x-message-ttl": "soon"},
]
DEFINITIONS = [{"message-ttl": 3_600_000}, {"expires": 3_600_000}, {"max-length": -1}]
READS = """
    queues/V queues/V/Q queues/V/Q/bindings exchanges/V/X exchanges/V/X/bindings/source
    exchanges/V/X/bindings/destination bindings/V bindings/V/e/X/q/Q bindings/V/e/X/e/Y
    bindings/V/e/X/q/Q/a policies/V policies/V/Q definitions/V vhosts/V queues/V?page=1&page_size=2
"""
DELETIONS = """
    queues/V/Q queues/V/Q/contents exchanges/V/X exchanges/V/X?if-unused=true policies/V/Q
    bindings/V/e/X/q/Q/a bindings/V/e/X/q/Q/~ bindings/V/e/X/e/Y/a
"""

Step = tuple[Request, dict[str, str]]  # With the names that it uses.


def _put_queue(random: Random) -> Request:
    flags = {"durable": random.random() < 0.8, "auto_delete": random.random() < 0.1}
    return Request("PUT queues/V/Q", {**flags, "arguments": random.choice(QUEUE_ARGUMENTS)})


def _put_exchange(random: Random) -> Request:
    flags = {"durable": random.random() < 0.8, "internal": random.random() < 0.1}
    return Request("PUT exchanges/V/X", {"type": random.choice(["direct", "topic"]), **flags})


def _put_policy(random: Random) -> Request:
    body = {
        "pattern": random.choice(["", "^a", "[%/]"]),
        "definition": random.choice(DEFINITIONS),
        "priority": random.randrange(-1, 3),
        "apply-to": random.choice(["all", "queues", "classic_queues"]),
    }
    return Request("PUT policies/V/Q", body)


def _bind(random: Random) -> Request:
    destination = random.choice(["q/Q", "q/Q", "e/Y"])
    return Request(
        f"POST bindings/V/e/X/{destination}", {"routing_key": random.choice(ROUTING_KEYS)}
    )


def _publish(random: Random) -> Request:
    exchange, key = random.choice([("amq.default", "Q"), ("X", random.choice(ROUTING_KEYS))])
    properties = {"delivery_mode": random.choice([1, 2]), "message_id": str(random.random())}
    body = message(routing_key=key, properties=properties, payload=random.choice(ODD_NAMES))
    return Request(f"POST exchanges/V/{exchange}/publish", body)


def _get(random: Random) -> Request:
    encoding = random.choice(["auto", "base64"])
    return Request("POST queues/V/Q/get", get(count=random.randint(1, 3), encoding=encoding))


WEIGHTS: dict[Callable[[Random], Request], int] = {
    _put_queue: 4,
    _put_exchange: 3,
    _put_policy: 1,
    _bind: 4,
    _publish: 4,
    _get: 2,
    lambda random: Request(f"GET {random.choice(READS.split())}"): 8,
    lambda random: Request(f"DELETE {random.choice(DELETIONS.split())}"): 3,
}


def case(random: Random) -> Case:
    vhost, names = f"{PREFIX} {random.choice(ODD_NAMES)}", random.sample(ODD_NAMES, 2)
    steps = [
        (draw(random), {word: random.choice(names) for word in "QXY"})
        for draw in random.choices(list(WEIGHTS), list(WEIGHTS.values()), k=REQUESTS_PER_CASE)
    ]
    return partial(_run, vhost, steps)


def _without_types(answer: Answer) -> Answer:
    """RabbitMQ's statistics may still describe a policy or a queue that has just been replaced."""
    kept = {name: each for name, each in answer.aspects.items() if not name.startswith("field ")}
    return answer._replace(aspects=kept)


def _run(vhost: str, steps: list[Step], target: Target) -> Answers:
    client = Client(target, {"V": vhost})
    try:
        yield client.ask(Request("PUT vhosts/V"))
        for request, names in steps:
            client.names |= names
            yield _without_types(client.ask(request))
    finally:
        client.send(Request("DELETE vhosts/V"))
