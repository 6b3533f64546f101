"""Prometheus metrics. Queues' are for the whole cluster, and the rest for the node that answers."""

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

import trio
from prometheus_client import Metric
from prometheus_client.core import HistogramMetricFamily

from broker.catalog.catalog import Catalog
from broker.catalog.records import QueueRecord
from broker.core.flow_control import DISK, MEMORY, FlowControl
from broker.core.statistics import GROUPS_PER_CALL, GroupStatistics, GroupStatus
from broker.http.exposition import Labels, Sample, Write, labels, text_of, write_metric
from broker.http.node_status import LocalNode, NodeStatus, NodeStatusReporter
from broker.http.worker_figures import Durations, WorkerFigures
from broker.model.product import VERSION
from broker.pacing import paced
from broker.queues.stream.statistics import StreamStatistics
from cluster.interface import FAULT_KINDS, MetadataView, NodeHealth, Peers
from storage.latency import BOUNDS_S

PREFIX = "leveret_"
SUMMARY_BYTES, STATUS_BYTES = 800, 2000  # What a scrape takes for each group, and to ask for it.


class MetricFamily(NamedTuple):
    """One metric, with a sample for each combination of its labels."""

    name: str  # That of a counter ends in _total.
    help: str
    samples: Iterable[Sample]
    is_per_object: bool = False  # Its labels name queues, which only monitoring users may see.
    combine: Callable[[Iterable[float]], float] = sum  # Makes one sample of all, for other callers.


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
MQTT_FIGURES = {
    "sessions": ("mqtt_sessions", "MQTT sessions, connected or not."),
    "subscriptions": ("mqtt_subscriptions", "MQTT subscriptions that are not shared."),
    "shared_subscriptions": ("mqtt_shared_subscriptions", "Shared MQTT subscriptions."),
    "messages": ("mqtt_stored_messages", "Queued and retained MQTT messages, and wills."),
    "retained_messages": ("mqtt_retained_messages", "Topics with a retained message."),
    "retained_bytes": ("mqtt_retained_bytes", "The size of the retained messages."),
    "dropped_messages": ("mqtt_overflowed_messages_total", "Lost by a full MQTT queue."),
}


def _labels_of(record: QueueRecord) -> Labels:
    return labels(queue=record.name, type=record.type, vhost=record.vhost)


class _QueueSummary(NamedTuple):
    """What a scrape keeps of a queue, since each metric lists all queues before the next begins."""

    labels: Labels
    is_running: bool = False
    figures: tuple[int | None, ...] = (None,) * len(QUEUE_FIGURES)
    lag: tuple[tuple[str, int], ...] = ()


def _summary(record: QueueRecord, status: GroupStatus | None) -> _QueueSummary:
    if status is None:
        return _QueueSummary(_labels_of(record))
    figures = tuple(map(status.figures.get, QUEUE_FIGURES))
    return _QueueSummary(_labels_of(record), True, figures, tuple(status.lag.items()))


def _queue_families(queues: list[_QueueSummary]) -> Iterator[MetricFamily]:
    def figures(index: int) -> Iterator[Sample]:
        return ((q.labels, figure) for q in queues if (figure := q.figures[index]) is not None)

    for index, (name, help_text) in enumerate(QUEUE_FIGURES.values()):
        yield MetricFamily(name, help_text, figures(index), is_per_object=True)
    yield MetricFamily(
        "queue_replica_lag_entries",
        "Committed log entries that a follower has yet to sync.",
        (
            (f"{queue.labels},{labels(replica=node)}", lag)
            for queue in queues
            for node, lag in queue.lag
        ),
        is_per_object=True,
        combine=lambda values: max(values, default=0),
    )
    yield MetricFamily(
        "queue_unavailable",
        "1 if the queue has no leader that this node can reach.",
        ((queue.labels, not queue.is_running) for queue in queues),
        is_per_object=True,
    )
    yield _single("queues", "Queues and streams in the cluster.", len(queues))


def _mqtt_families(stores: dict[str, GroupStatus]) -> Iterator[MetricFamily]:
    for figure, (name, help_text) in MQTT_FIGURES.items():
        samples = [(labels(vhost=vhost), each.figures[figure]) for vhost, each in stores.items()]
        yield MetricFamily(name, help_text, samples, is_per_object=True)


def _group_families(at_risk: int, leaderless: int) -> Iterator[MetricFamily]:
    yield _single("groups_at_risk", "Replicated groups one failure from losing quorum.", at_risk)
    yield _single("groups_without_leader", "Groups with no leader in reach.", leaderless)


def _single(name: str, help_text: str, value: float) -> MetricFamily:
    return MetricFamily(name, help_text, [("", value)])


async def _write_family(write: Write, family: MetricFamily, with_names: bool) -> None:
    name, samples = PREFIX + family.name, family.samples
    if family.is_per_object and not with_names:
        values = [value async for _, value in paced(samples)]
        samples = [("", family.combine(values))]
    await write_metric(write, name, family.help, samples)


def _histogram(name: str, help_text: str, latencies: Durations) -> Metric:
    buckets = list(zip([*map(str, BOUNDS_S), "+Inf"], accumulate(latencies.counts), strict=True))
    return HistogramMetricFamily(f"{PREFIX}{name}_seconds", help_text, buckets, latencies.total_s)


class MetricsCollector:
    """Gathers the figures of the cluster's queues and of this node, in Prometheus's text format."""

    def __init__(
        self,
        node: LocalNode,
        reporter: NodeStatusReporter,
        groups: GroupStatistics,
        streams: StreamStatistics,
        flow: FlowControl,
        health: NodeHealth,
        metadata: MetadataView[Catalog],
        peers: Peers,
    ) -> None:
        self._node, self._reporter = node, reporter
        self._groups, self._streams = groups, streams
        self._flow, self._health = flow, health
        self._metadata, self._peers = metadata, peers

    def needed_bytes(self) -> int:
        groups = len(self._metadata.registry.groups)
        return groups * SUMMARY_BYTES + min(groups, GROUPS_PER_CALL) * STATUS_BYTES

    async def write_exposition(self, write: Write, with_names: bool) -> None:
        families: list[MetricFamily] = []

        async def add_lag() -> None:
            families.append(await self._consumer_lag())

        async with trio.open_nursery() as nursery:  # So that a silent node is waited for once.
            nursery.start_soon(add_lag)
            of_groups = await self._cluster_families()
        status, figures = await self._reporter.own()
        for family in (*families, *of_groups, *self._node_families(status, figures)):
            await _write_family(write, family, with_names)
        histograms = (
            _histogram("confirm_latency", "From publish to confirm.", figures.confirms),
            _histogram("fsync_latency", "A WAL write with its sync.", figures.syncs),
            _histogram("event_loop_lag", "One turn of the event loop.", figures.turns),
        )
        await write(b"".join(map(text_of, histograms)))

    async def _cluster_families(self) -> list[MetricFamily]:
        groups, survey = list(self._metadata.registry.groups), self._groups.survey()
        queues: list[_QueueSummary] = []
        stores: dict[str, GroupStatus] = {}  # Those of MQTT, by vhost.
        at_risk = leaderless = 0
        for start in range(0, len(groups), GROUPS_PER_CALL):
            statuses = await survey.gather(batch := groups[start : start + GROUPS_PER_CALL])
            leaderless += len(batch) - len(statuses)
            at_risk += sum(len(s.voters) > 1 and s.spare_voters < 1 for s in statuses.values())
            queues += [
                _summary(record, statuses.get(group))
                async for group in paced(batch)
                if (record := self._metadata.catalog.queues.get(group))
            ]
            for group, status in statuses.items():
                if routes := self._metadata.catalog.mqtt_stores.get(group):
                    stores[routes.record.vhost] = status
        return [
            *_queue_families(queues),
            *_mqtt_families(stores),
            *_group_families(at_risk, leaderless),
        ]

    async def _consumer_lag(
        self,
    ) -> MetricFamily:
        records = paced(list(self._metadata.catalog.queues.values()))
        streams = {record.group: record async for record in records if record.type == "stream"}
        found = await self._streams.consumers(list(streams)) if streams else []
        lags: dict[tuple[int, str], int] = {}  # Consumers on different channels may share a tag.
        async for progress, extent in paced(found):
            key = progress.group, progress.tag
            lags[key] = max(lags.get(key, 0), extent.lag_of(progress))
        return MetricFamily(
            "stream_consumer_lag_messages",
            "Messages that a stream's consumer has yet to read.",
            (
                (f"{_labels_of(streams[g])},{labels(consumer=tag)}", lag)
                for (g, tag), lag in lags.items()
            ),
            is_per_object=True,
            combine=lambda values: max(values, default=0),
        )

    def _node_families(self, status: NodeStatus, figures: WorkerFigures) -> Iterator[MetricFamily]:
        health, alarms = self._health, self._flow.alarms.get(self._node.name, ())
        identity = labels(node=self._node.name, version=VERSION, zone=self._node.zone)
        yield MetricFamily("node_info", "The node that answers.", [(identity, 1)])
        yield MetricFamily(
            "alarm",
            "1 while a resource is low and publishers are blocked.",
            [(labels(resource=resource), resource in alarms) for resource in (DISK, MEMORY)],
        )
        yield MetricFamily(
            "fault_alarm",
            "1 while the disk is hung, the clock is wrong, or a replica contradicts its leader.",
            [
                (labels(fault=kind), kind in health.fault_alarms(self._node.name))
                for kind in FAULT_KINDS
            ],
        )
        yield MetricFamily(
            "peer_reachable",
            "1 if this node has a link to that one.",
            [
                (labels(peer=peer), peer in self._peers.reachable())
                for peer in self._metadata.registry.nodes
                if peer != self._node.name
            ],
        )
        yield MetricFamily(
            "tls_certificate_expiry_timestamp_seconds",
            "When the certificate that clients are shown runs out.",
            [("", expiry)] if (expiry := status.certificate_expires_at_s) else [],
        )
        yield MetricFamily(
            "memory_share_used_bytes",
            "What is charged to one share of the memory budget.",
            [(labels(share=name), size) for name, size in figures.share_used_bytes.items()],
        )
        yield MetricFamily(
            "memory_share_limit_bytes",
            "The size of one share of the memory budget.",
            [(labels(share=name), size) for name, size in figures.share_limit_bytes.items()],
        )
        for name, help_text, value in (
            ("longest_turn_seconds", "The event loop's longest turn.", figures.longest_turn_s),
            ("longest_turn_cpu_seconds", "The most CPU in one turn.", figures.longest_turn_cpu_s),
            (
                "unreachable_nodes",
                "Nodes that this one cannot reach.",
                len(health.unreachable_nodes()),
            ),
            (
                "partitioned",
                "1 while on the minority side of a partition.",
                health.is_cut_off,
            ),
            ("paused", "1 while refusing clients because of a partition.", health.is_paused),
            ("pauses_total", "Times that this node has paused.", health.pause_count),
            ("elections_total", "Elections that this node has won.", figures.elections_won),
            ("workers", "Worker processes of this node.", status.workers),
            ("replicas", "Replicas on this node.", status.replicas),
            ("leaders", "Groups that this node leads.", status.leaders),
            ("connections", "Open client connections.", sum(status.connections.values())),
            ("channels", "Open channels.", sum(status.channels.values())),
            ("unconfirmed_bytes", "Published and not yet confirmed.", figures.unconfirmed_bytes),
            ("login_failures_total", "Failed logins.", figures.login_failures),
            (
                "mqtt_dropped_messages_total",
                "Not sent to an MQTT subscriber that was behind, or whose size limit is lower.",
                figures.counters.mqtt_dropped,
            ),
            ("memory_used_bytes", "Resident memory.", status.memory_used_bytes),
            ("memory_limit_bytes", "Where the memory alarm starts.", status.memory_limit_bytes),
            ("disk_free_bytes", "Free space for the data directory.", status.disk_free_bytes),
            ("disk_free_limit_bytes", "Where the disk alarm starts.", status.disk_free_limit_bytes),
            ("clock_skew_seconds", "This clock minus the majority's.", health.clock_skew_ms / 1000),
            ("uptime_seconds", "Time since this node started.", status.uptime_s),
        ):
            yield _single(name, help_text, value)
