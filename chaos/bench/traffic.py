"""Scenarios that measure how fast messages and clients pass through."""

from concurrent.futures import ThreadPoolExecutor

from chaos.bench.programs import amqpload, compiled
from chaos.bench.rig import MIB, WARM_UP_S, Metrics, Rig, Scenario

TOPIC_BINDINGS = 10_000
FAN_OUT_QUEUES = 100
CHURNING_CLIENTS = 4


def quorum(rig: Rig) -> Metrics:
    """One quorum queue, 1 KiB, one message per send."""
    with rig.queue("quorum") as queue:
        return rig.throughput(queue)


def quorum_small(rig: Rig) -> Metrics:
    """One quorum queue, 100 B, coalesced writes."""
    with rig.queue("small") as queue:
        return rig.throughput(queue, size=100, coalesce=True)


def quorum_many(rig: Rig) -> Metrics:
    """30 quorum queues and publishers over all nodes, window 50, single acks."""
    with rig.queues("many", 30) as queues:
        return rig.throughput(queues, window=50, prefetch=50, ack_every=1)


def latency(rig: Rig) -> Metrics:
    """Confirm round trip with window 1; end to end at 2,000 messages/s."""
    with rig.queue("latency") as queue:
        amqpload(**queue, vary=True, rate=2000, seconds=WARM_UP_S)
        single = amqpload(**queue, vary=True, window=1, seconds=rig.seconds)
        paced = amqpload(**queue, vary=True, rate=2000, seconds=rig.seconds)
    return {
        **{key: single[key] for key in ("confirm_p50_ms", "confirm_p99_ms")},
        **{key: paced[key] for key in ("e2e_p50_ms", "e2e_p99_ms")},
    }


def stream(rig: Rig) -> Metrics:
    """Confirmed 1 KiB writes to a stream, then a replay from the start on a follower."""
    for name, seconds in (("stream-warm-up", WARM_UP_S), ("stream", rig.seconds)):
        with rig.queue(name, "stream") as queue:
            write = rig.load(**queue, mode="publish", vary=True, seconds=seconds)
            replay = rig.load(**queue, mode="consume", from_first=True, count=write["confirmed"])
    return {
        "write_per_s": write["confirmed_per_s"],
        "write_cpu_us_per_msg": write["cpu_us_per_msg"],
        "replay_per_s": replay["delivered_per_s"],
        "replay_cpu_us_per_msg": replay["cpu_us_per_msg"],
    }


def prefetch(rig: Rig) -> Metrics:
    """A consumer on a follower works off a backlog with prefetch 1, and 10, acking singly."""
    metrics = {}
    for count in (1, 10):
        with rig.queue(f"prefetch-{count}") as queue:
            amqpload(**queue, mode="publish", vary=True, size=256, coalesce=True, count=60_000)
            result = amqpload(
                **queue, mode="consume", prefetch=count, ack_every=1, seconds=rig.seconds
            )
        metrics[f"prefetch_{count}_per_s"] = result["delivered_per_s"]
    return metrics


def waiters(rig: Rig) -> Metrics:
    """50 publishers to one queue, each waiting for every confirm."""
    with rig.queue("waiters") as queue:
        return rig.throughput(queue, publishers=50, window=1)


def follower(rig: Rig) -> Metrics:
    """As quorum, with the publisher on a follower and the consumer on the leader."""
    with rig.queue("follower") as queue:
        return rig.throughput(queue, host=queue["consumer_host"], consumer_host=queue["host"])


def topic(rig: Rig) -> Metrics:
    """A topic exchange with 10,000 wildcard bindings, and another key for each message."""
    with rig.queue("topic") as queue:
        _bind(rig, "topic", [("topic", f"key.{number}.*") for number in range(TOPIC_BINDINGS)])
        return rig.throughput(queue, exchange="topic", keys=TOPIC_BINDINGS)


def fan_out(rig: Rig) -> Metrics:
    """One publisher with window 100, to 100 quorum queues with a consumer each."""
    with rig.queues("fan", FAN_OUT_QUEUES) as queues:
        _bind(rig, "fanout", [(f"fan-{number}", "") for number in range(FAN_OUT_QUEUES)])
        return rig.throughput(queues, exchange="fanout", publishers=1, window=100)


def _bind(rig: Rig, kind: str, queues_and_keys: list[tuple[str, str]]) -> None:
    """Declare an exchange that is named after its type, with these bindings."""
    common = {"vhost": "/", "arguments": {}}
    exchange = {**common, "name": kind, "type": kind, "durable": True, "auto_delete": False}
    binding = {**common, "source": kind, "destination_type": "queue"}
    bindings = [{**binding, "destination": q, "routing_key": key} for q, key in queues_and_keys]
    rig.api("POST", "definitions", {"exchanges": [exchange], "bindings": bindings})


def large(rig: Rig) -> Metrics:
    """One quorum queue, 1 MiB, window and prefetch 10."""
    with rig.queue("large") as queue:
        return rig.throughput(queue, size=MIB, window=10, prefetch=10, ack_every=1)


def features(rig: Rig) -> Metrics:
    """A queue with a TTL and a dead-letter exchange, and ten publishers of ten priorities."""
    arguments = {"x-message-ttl": 600_000, "x-dead-letter-exchange": "amq.fanout"}
    with rig.queue("features", arguments=arguments) as queue:
        return rig.throughput(queue, publishers=10, window=100, priorities=True)


def churn(rig: Rig) -> Metrics:
    """Four clients that each connect, declare an exclusive queue, consume and close, in a loop."""
    options = {"mode": "churn", "host": rig.hosts(), "seconds": rig.seconds}
    with ThreadPoolExecutor(CHURNING_CLIENTS) as pool:
        results = list(pool.map(lambda _: amqpload(**options), range(CHURNING_CLIENTS)))
    return {"connections_per_s": sum(each["connections"] / each["seconds"] for each in results)}


def slow_disk(rig: Rig) -> Metrics:
    """As quorum, and one confirm at a time, with 2 ms added to every sync."""
    rig.restart(LD_PRELOAD=str(compiled("slowsync", "-shared", "-fPIC")))
    for node in rig.nodes:
        node.wait_ready(len(rig.nodes))
    with rig.queue("slow") as queue:
        metrics = rig.throughput(queue)
        single = amqpload(**queue, vary=True, window=1, seconds=rig.seconds)
    return {**metrics, "confirm_p50_ms": single["confirm_p50_ms"]}


SCENARIOS = [
    *map(Scenario, (quorum, quorum_small, quorum_many, latency, stream, prefetch, waiters)),
    *map(Scenario, (follower, large, features, churn, fan_out, topic)),
    Scenario(slow_disk, needs_own_cluster=True),
]
