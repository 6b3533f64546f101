"""Prometheus metrics. Queues' are for the whole cluster, and the rest for the node that answers."""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

import trio
from prometheus_client import Metric, generate_latest
from prometheus_client.core import HistogramMetricFamily

from broker.broker import VERSION, Broker
from broker.catalog.records import QueueRecord
from broker.flow import DISK, MEMORY
from broker.monitoring.vitals import Vitals, own_vitals
from broker.pacing import paced
from broker.status import GroupStatus
from broker.streams.census import take_census
from cluster.alarms import FAULT_KINDS
from storage.latency import BOUNDS_S, Latencies

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"
PREFIX = "leveret_"
SAMPLES_PER_TURN = 1000
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})

Labels = str  # Already as text: the library would escape a queue's again for each of its series.
Sample = tuple[Labels, float]


class Family(NamedTuple):
    name: str  # That of a counter ends in _total.
    help: str
    samples: Iterable[Sample]
    names_things: bool = False  # Its labels are for those who may see all vhosts.
    combine: Callable[[Iterable[float]], float] = sum  # How others get to see it.


QUEUE_FIGURES = {
    "messages": ("queue_messages", "Messages in the queue."),
    "messages_ready": ("queue_messages_ready", "Messages that wait for a consumer."),
    "messages_unacknowledged": ("queue_messages_unacked", "Delivered and not yet settled."),
    "message_bytes": ("queue_messages_bytes", "The size of the messages in the queue."),
    "consumers": ("queue_consumers", "Consumers of the queue."),
    "total_published": ("queue_messages_published_total", "Messages stored."),
    "total_delivered": ("queue_messages_delivered_total", "Deliveries and gets."),
    "total_redelivered": ("queue_messages_redelivered_total", "Deliveries after the first."),
    "total_acknowledged": ("queue_messages_acked_total", "Messages acknowledged."),
    "total_dead_lettered": ("queue_messages_dead_lettered_total", "Messages dead-lettered."),
}


async def exposition(broker: Broker, with_names: bool) -> bytes:
    families: list[Family] = []

    async def add_lag() -> None:
        families.append(await _consumer_lag(broker))

    cluster = broker.services.cluster
    groups = list(cluster.metadata.registry.groups)
    async with trio.open_nursery() as nursery:  # So that a silent node is waited for once.
        nursery.start_soon(add_lag)
        statuses = await broker.status.gather(groups)
    records = paced(list(cluster.catalog.queues.values()))
    queues = [(_labels_of(record), statuses.get(record.group)) async for record in records]
    families += _queue_families(queues)
    families += _group_families([statuses.get(group) for group in groups])
    families += _node_families(broker, await own_vitals(broker))
    parts = [await _render(family, with_names) for family in families]
    histograms = (
        _histogram("confirm_latency", "From publish to confirm.", broker.flow.confirm_latencies),
        _histogram(
            "fsync_latency", "A WAL write with its sync.", cluster.holdings.store.sync_latencies
        ),
    )
    return b"".join([*parts, *map(_text, histograms)])


def _labels_of(record: QueueRecord) -> Labels:
    return _labels(queue=record.name, type=record.type, vhost=record.vhost)


def _queue_families(queues: list[tuple[Labels, GroupStatus | None]]) -> Iterator[Family]:
    running = [(labels, status) for labels, status in queues if status]

    def figures(key: str) -> Iterator[Sample]:
        return ((labels, s.figures[key]) for labels, s in running if key in s.figures)

    for key, (name, help_text) in QUEUE_FIGURES.items():
        yield Family(name, help_text, figures(key), names_things=True)
    yield Family(
        "queue_replica_lag_entries",
        "Committed log entries that a follower has yet to sync.",
        (
            (f"{labels},{_labels(replica=node)}", lag)
            for labels, s in running
            for node, lag in s.lag.items()
        ),
        names_things=True,
        combine=lambda values: max(values, default=0),
    )
    yield Family(
        "queue_unavailable",
        "1 if the queue has no leader that this node can reach.",
        ((labels, status is None) for labels, status in queues),
        names_things=True,
    )
    yield _single("queues", "Queues and streams in the cluster.", len(queues))


def _group_families(statuses: list[GroupStatus | None]) -> Iterator[Family]:
    at_risk = sum(len(s.voters) > 1 and s.spare_voters < 1 for s in statuses if s)
    yield _single("groups_at_risk", "Replicated groups one failure from losing quorum.", at_risk)
    leaderless = statuses.count(None)
    yield _single("groups_without_leader", "Groups with no leader in reach.", leaderless)


async def _consumer_lag(broker: Broker) -> Family:
    cluster = broker.services.cluster
    streams = {g: record for g, record in cluster.catalog.queues.items() if record.type == "stream"}
    lags: dict[tuple[int, str], int] = {}  # Consumers on different channels may share a tag.
    for reading, extent in await take_census(cluster, list(streams)) if streams else ():
        key = reading.group, reading.tag
        lags[key] = max(lags.get(key, 0), extent.lag_of(reading))
    return Family(
        "stream_consumer_lag_messages",
        "Messages that a stream's consumer has yet to read.",
        [
            (f"{_labels_of(streams[g])},{_labels(consumer=tag)}", lag)
            for (g, tag), lag in lags.items()
        ],
        names_things=True,
        combine=lambda values: max(values, default=0),
    )


def _single(name: str, help_text: str, value: float) -> Family:
    return Family(name, help_text, [("", value)])


def _node_families(broker: Broker, vitals: Vitals) -> Iterator[Family]:
    cluster = broker.services.cluster
    lookout, alarms = cluster.lookout, broker.flow.alarms.get(cluster.name, ())
    identity = _labels(node=cluster.name, version=VERSION, zone=broker.settings.zone)
    yield Family("node_info", "The node that answers.", [(identity, 1)])
    yield Family(
        "alarm",
        "1 while a resource is low and publishers are blocked.",
        [(_labels(resource=resource), resource in alarms) for resource in (DISK, MEMORY)],
    )
    yield Family(
        "fault_alarm",
        "1 while the disk is hung, the clock is wrong, or a replica contradicts its leader.",
        [(_labels(fault=kind), kind in cluster.alarms.of(cluster.name)) for kind in FAULT_KINDS],
    )
    yield Family(
        "peer_reachable",
        "1 if this node has a link to that one.",
        [
            (_labels(peer=peer), peer in cluster.messenger.peers)
            for peer in cluster.metadata.registry.nodes
            if peer != cluster.name
        ],
    )
    yield Family(
        "tls_certificate_expiry_timestamp_seconds",
        "When the certificate that clients are shown runs out.",
        [("", expiry)] if (expiry := vitals.certificate_expires_at_s) else [],
    )
    for name, help_text, value in (
        ("unreachable_nodes", "Nodes that this one cannot reach.", len(lookout.unreachable())),
        ("partitioned", "1 while on the minority side of a partition.", lookout.is_cut_off),
        ("paused", "1 while refusing clients because of a partition.", lookout.is_paused),
        ("pauses_total", "Times that this node has paused.", lookout.pauses),
        ("elections_total", "Elections that this node has won.", cluster.elections_won),
        ("replicas", "Replicas on this node.", vitals.replicas),
        ("leaders", "Groups that this node leads.", vitals.leaders),
        ("connections", "Open client connections.", sum(vitals.connections.values())),
        ("channels", "Open channels.", sum(vitals.channels.values())),
        ("unconfirmed_bytes", "Published and not yet confirmed.", broker.flow.unconfirmed_bytes),
        ("login_failures_total", "Failed logins.", broker.services.catalog.logins.failures),
        ("memory_used_bytes", "Resident memory.", vitals.memory_used_bytes),
        ("memory_limit_bytes", "Where the memory alarm starts.", vitals.memory_limit_bytes),
        ("disk_free_bytes", "Free space for the data directory.", vitals.disk_free_bytes),
        ("disk_free_limit_bytes", "Where the disk alarm starts.", vitals.disk_free_limit_bytes),
        ("clock_skew_seconds", "This clock minus the majority's.", cluster.clock.skew_ms / 1000),
        ("uptime_seconds", "Time since this node started.", vitals.uptime_s),
    ):
        yield _single(name, help_text, value)


# The text format


class _Only(NamedTuple):
    metric: Metric

    def collect(self) -> Iterable[Metric]:
        return [self.metric]


def _text(metric: Metric) -> bytes:
    return generate_latest(_Only(metric))


def _labels(**values: str) -> Labels:
    return ",".join(f'{key}="{value.translate(_ESCAPES)}"' for key, value in values.items())


async def _render(family: Family, with_names: bool) -> bytes:
    name, samples = PREFIX + family.name, family.samples
    if family.names_things and not with_names:
        values = [value async for _, value in paced(samples, SAMPLES_PER_TURN)]
        samples = [("", family.combine(values))]
    lines = [
        f"{name}{{{labels}}} {float(value)}\n" if labels else f"{name} {float(value)}\n"
        async for labels, value in paced(samples, SAMPLES_PER_TURN)
    ]
    kind = "counter" if name.endswith("_total") else "gauge"
    comments = _text(Metric(name.removesuffix("_total"), family.help, kind))
    return comments + "".join(lines).encode(errors="replace")


def _histogram(name: str, help_text: str, latencies: Latencies) -> Metric:
    buckets = list(zip([*map(str, BOUNDS_S), "+Inf"], accumulate(latencies.counts), strict=True))
    return HistogramMetricFamily(f"{PREFIX}{name}_seconds", help_text, buckets, latencies.total_s)
