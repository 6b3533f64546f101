"""Scenarios that measure how fast messages and clients pass through."""

from concurrent.futures import ThreadPoolExecutor

from chaos.bench.cluster import MIB, WARM_UP_S, BenchCluster, BenchScenario, Metrics
from chaos.bench.programs import amqpload, compiled

TOPIC_BINDINGS = 10_000
FAN_OUT_QUEUES = 100
CHURNING_CLIENTS = 4


def quorum(cluster: BenchCluster) -> Metrics:
    """One quorum queue, 1 KiB, one message per send."""
    with cluster.queue("quorum") as queue:
        return cluster.throughput(queue)


def amqp10(cluster: BenchCluster) -> Metrics:
    """As quorum, in AMQP 1.0. It also reports the load generator's own CPU time."""
    with cluster.queue("amqp10") as queue:
        options = {**queue, "amqp10": True, "vary": True}
        amqpload(**options, seconds=min(WARM_UP_S, cluster.seconds))
        result = cluster.load(**options, seconds=cluster.seconds)
    metrics = {key: result[key] for key in ("delivered_per_s", "cpu_us_per_msg")}
    return metrics | {"generator_cpu_us_per_msg": result["own_cpu_s"] * 1e6 / result["delivered"]}


def quorum_small(cluster: BenchCluster) -> Metrics:
    """One quorum queue, 100 B, coalesced writes."""
    with cluster.queue("small") as queue:
        return cluster.throughput(queue, size=100, coalesce=True)


def quorum_many(cluster: BenchCluster) -> Metrics:
    """30 quorum queues and publishers over all nodes, window 50, single acks."""
    with cluster.queues("many", 30) as queues:
        return cluster.throughput(queues, window=50, prefetch=50, ack_every=1)


def latency(cluster: BenchCluster) -> Metrics:
    """Confirm round trip with window 1; end to end at 2,000 messages/s."""
    with cluster.queue("latency") as queue:
        amqpload(**queue, vary=True, rate=2000, seconds=WARM_UP_S)
        single = amqpload(**queue, vary=True, window=1, seconds=cluster.seconds)
        paced = amqpload(**queue, vary=True, rate=2000, seconds=cluster.seconds)
    return {
        **{key: single[key] for key in ("confirm_p50_ms", "confirm_p99_ms")},
        **{key: paced[key] for key in ("e2e_p50_ms", "e2e_p99_ms")},
    }


def stream(cluster: BenchCluster) -> Metrics:
    """Confirmed 1 KiB writes to a stream, then a replay from the start on a follower."""
    for name, seconds in (("stream-warm-up", WARM_UP_S), ("stream", cluster.seconds)):
        with cluster.queue(name, "stream") as queue:
            write = cluster.load(**queue, mode="publish", vary=True, seconds=seconds)
            replay = cluster.load(
                **queue, mode="consume", from_first=True, count=write["confirmed"]
            )
    return {
        "write_per_s": write["confirmed_per_s"],
        "write_cpu_us_per_msg": write["cpu_us_per_msg"],
        "replay_per_s": replay["delivered_per_s"],
        "replay_cpu_us_per_msg": replay["cpu_us_per_msg"],
    }


def prefetch(cluster: BenchCluster) -> Metrics:
    """A consumer on a follower works off a backlog with prefetch 1, and 10, acking singly."""
    metrics = {}
    for count in (1, 10):
        with cluster.queue(f"prefetch-{count}") as queue:
            amqpload(**queue, mode="publish", vary=True, size=256, coalesce=True, count=60_000)
            result = amqpload(
                **queue, mode="consume", prefetch=count, ack_every=1, seconds=cluster.seconds
            )
        metrics[f"prefetch_{count}_per_s"] = result["delivered_per_s"]
    return metrics


def waiters(cluster: BenchCluster) -> Metrics:
    """50 publishers to one queue, each waiting for every confirm."""
    with cluster.queue("waiters") as queue:
        return cluster.throughput(queue, publishers=50, window=1)


def follower(cluster: BenchCluster) -> Metrics:
    """As quorum, with the publisher on a follower and the consumer on the leader."""
    with cluster.queue("follower") as queue:
        return cluster.throughput(queue, host=queue["consumer_host"], consumer_host=queue["host"])


def topic(cluster: BenchCluster) -> Metrics:
    """A topic exchange with 10,000 wildcard bindings, and another key for each message."""
    with cluster.queue("topic") as queue:
        _bind(cluster, "topic", [("topic", f"key.{number}.*") for number in range(TOPIC_BINDINGS)])
        return cluster.throughput(queue, exchange="topic", keys=TOPIC_BINDINGS)


def fan_out(cluster: BenchCluster) -> Metrics:
    """One publisher with window 100, to 100 quorum queues with a consumer each."""
    with cluster.queues("fan", FAN_OUT_QUEUES) as queues:
        _bind(cluster, "fanout", [(f"fan-{number}", "") for number in range(FAN_OUT_QUEUES)])
        return cluster.throughput(queues, exchange="fanout", publishers=1, window=100)


def _bind(cluster: BenchCluster, kind: str, queues_and_keys: list[tuple[str, str]]) -> None:
    """Declare an exchange that is named after its type, with these bindings."""
    common = {"vhost": "/", "arguments": {}}
    exchange = {**common, "name": kind, "type": kind, "durable": True, "auto_delete": False}
    binding = {**common, "source": kind, "destination_type": "queue"}
    bindings = [{**binding, "destination": q, "routing_key": key} for q, key in queues_and_keys]
    cluster.api("POST", "definitions", {"exchanges": [exchange], "bindings": bindings})


def large(cluster: BenchCluster) -> Metrics:
    """One quorum queue, 1 MiB, window and prefetch 10."""
    with cluster.queue("large") as queue:
        return cluster.throughput(queue, size=MIB, window=10, prefetch=10, ack_every=1)


def features(cluster: BenchCluster) -> Metrics:
    """A queue with a TTL and a dead-letter exchange, and ten publishers of ten priorities."""
    arguments = {"x-message-ttl": 600_000, "x-dead-letter-exchange": "amq.fanout"}
    with cluster.queue("features", arguments=arguments) as queue:
        return cluster.throughput(queue, publishers=10, window=100, priorities=True)


def churn(cluster: BenchCluster) -> Metrics:
    """Four clients that each connect, declare an exclusive queue, consume and close, in a loop."""
    options = {"mode": "churn", "host": cluster.hosts(), "seconds": cluster.seconds}
    with ThreadPoolExecutor(CHURNING_CLIENTS) as pool:
        results = list(pool.map(lambda _: amqpload(**options), range(CHURNING_CLIENTS)))
    return {"connections_per_s": sum(each["connections"] / each["seconds"] for each in results)}


def slow_disk(cluster: BenchCluster) -> Metrics:
    """As quorum, and one confirm at a time, with 2 ms added to every sync."""
    cluster.restart(LD_PRELOAD=str(compiled("slowsync", "-shared", "-fPIC")))
    for node in cluster.nodes:
        node.wait_ready(len(cluster.nodes))
    with cluster.queue("slow") as queue:
        metrics = cluster.throughput(queue)
        single = amqpload(**queue, vary=True, window=1, seconds=cluster.seconds)
    return {**metrics, "confirm_p50_ms": single["confirm_p50_ms"]}


SCENARIOS = [
    *map(BenchScenario, (quorum, quorum_small, quorum_many, latency, stream, prefetch, waiters)),
    *map(BenchScenario, (follower, large, features, churn, fan_out, topic, amqp10)),
    BenchScenario(slow_disk, needs_own_cluster=True),
]
