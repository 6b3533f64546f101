"""A node's metrics under RabbitMQ's names, for the dashboards and alerts that were made for it.

As in RabbitMQ, a node reports only its own clients and the queues that it leads, so that a sum
over all nodes counts everything once.
"""

from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NamedTuple

import trio

from broker.catalog.catalog import Catalog
from broker.catalog.patterns import Pattern
from broker.catalog.records import QueueRecord
from broker.core.flow_control import DISK, MEMORY, FlowControl
from broker.core.head_timestamps import HeadTimestamps
from broker.core.identity import cluster_name
from broker.http import rabbitmq_series as series
from broker.http.exposition import Labels, Sample, Write, labels, text_of, write_metric
from broker.http.local_queues import QUEUES_PER_CALL, LocalQueues, ReplicaReport, positions_of
from broker.http.node_status import NodeStatusReporter
from broker.http.rabbitmq_series import QUEUE_METRICS, RAFT_METRICS, Series, single
from broker.http.statistics import consumer_capacity, shown_figures
from broker.http.worker_figures import WorkerFigures
from broker.model.product import PRODUCT, RABBITMQ_VERSION, VERSION
from broker.pacing import pace, paced
from broker.queues.stream.statistics import StreamStatistics
from cluster.interface import METADATA_GROUP, MetadataView, NodeHealth, Peers, RaftGroups

PREFIX, DETAILED_PREFIX, CLUSTER_PREFIX = "rabbitmq_", "rabbitmq_detailed_", "rabbitmq_cluster_"
# What a scrape takes for each queue that it passes, lists, or is asking about.
PASSED_BYTES, LISTED_BYTES, REPORT_BYTES = 100, 800, 2000
READING_TIMESTAMPS_S = 2  # What has been read is kept, so the next scrape gets further.
LINK_IS_UP = 3  # As Erlang numbers the states of a link.

RAFT, CONSUMER_COUNT, STREAM_LAG = "ra_metrics", "queue_consumer_count", "stream_consumer_metrics"
QUEUE_FAMILIES = {RAFT, CONSUMER_COUNT, STREAM_LAG, *(each.family for each in QUEUE_METRICS)}
VHOSTS, EXCHANGES, BINDINGS = "vhost_status", "exchange_names", "exchange_bindings"
METADATA_LABELS = labels(module="rabbit_khepri", ra_system="coordination")
QUEUES_LABELS = labels(ra_system="quorum_queues")


class Selection(NamedTuple):
    """What the detailed route is asked for."""

    families: Collection[str]
    vhosts: Collection[str]  # Empty for all.
    queues: Pattern | None

    def has_vhost(self, name: str) -> bool:
        return not self.vhosts or name in self.vhosts

    def has_queue(self, queue: QueueRecord) -> bool:
        if self.queues is None or not self.has_vhost(queue.vhost):
            return self.has_vhost(queue.vhost)
        if (is_match := self.queues.search(queue.name)) is None:
            raise self.queues.too_slow(queue.name)
        return is_match


class _Row(NamedTuple):
    """What a scrape keeps of a queue, since each metric lists all queues before the next begins."""

    labels: Labels
    record: QueueRecord
    positions: tuple[int, ...]
    figures: tuple[int | None, ...] | None  # Only its leader has these two.
    capacity: float | None


class RabbitMQMetrics:
    """Writes the answer of each of RabbitMQ's metrics routes."""

    def __init__(
        self,
        reporter: NodeStatusReporter,
        queues: LocalQueues,
        streams: StreamStatistics,
        timestamps: HeadTimestamps,
        flow: FlowControl,
        health: NodeHealth,
        groups: RaftGroups,
        metadata: MetadataView[Catalog],
        peers: Peers,
        cluster_id: Callable[[], int],
    ) -> None:
        self._reporter, self._queues, self._streams = reporter, queues, streams
        self._timestamps, self._flow, self._health, self._groups = timestamps, flow, health, groups
        self._metadata, self._peers, self._cluster_id = metadata, peers, cluster_id

    def needed_bytes(self, lists_queues: bool) -> int:
        count = len(self._metadata.catalog.queues)
        each_bytes = PASSED_BYTES + LISTED_BYTES * lists_queues
        return count * each_bytes + min(count, QUEUES_PER_CALL) * REPORT_BYTES

    # The routes. Each gathers all that could fail before it writes.

    async def write_totals(self, write: Write) -> None:
        levels = {each: 0 for each in QUEUE_METRICS if not each.name.endswith("_total")}
        led: list[QueueRecord] = []

        def add(queue: QueueRecord, report: ReplicaReport) -> None:
            if report.figures is not None:
                led.append(queue)
                shown = shown_figures(queue, report.figures)
                for each in levels:
                    levels[each] += shown.get(each.figure, 0)

        await self._queues.survey(list(self._metadata.catalog.queues.values()), add)
        lag = max((await self._stream_lags(led)).values(), default=0)
        figures = await self._write_node(write, "aggregated", len(led))
        totals = [single(each.name, each.help, total) for each, total in levels.items()]
        totals += [_lag_series([("", lag)]), *series.queue_traffic_totals(figures.counters)]
        await _write_all(write, PREFIX, [*totals, *self._raft_series([], figures)])

    async def write_per_object(self, write: Write) -> None:
        rows, of_queues = await self._queue_series(Selection(QUEUE_FAMILIES, (), None))
        led = sum(row.figures is not None for row in rows)
        figures = await self._write_node(write, "per-object", led)
        await _write_all(write, PREFIX, [*of_queues, *self._raft_series(rows, figures)])

    async def write_detailed(self, write: Write, wanted: Selection) -> None:
        rows, found = await self._queue_series(wanted)
        status, figures = await self._reporter.own()
        of_node = series.node_families(status, figures)
        of_node[RAFT] = [*self._raft_series(rows, figures)]
        found += [each for name in of_node if name in wanted.families for each in of_node[name]]
        await _write_all(write, PREFIX, self._identity("detailed"))
        await _write_all(write, DETAILED_PREFIX, found)
        await _write_all(write, CLUSTER_PREFIX, self._catalog_series(wanted))
        for name in wanted.families:
            if name not in (*QUEUE_FAMILIES, *of_node, VHOSTS, EXCHANGES, BINDINGS):
                await write(f"# Leveret has no metrics for {labels(family=name)}\n".encode())

    async def write_memory_breakdown(self, write: Write) -> None:
        status, _ = await self._reporter.own()
        total = single("memory_other_system_bytes", "Resident memory.", status.memory_used_bytes)
        await _write_all(write, PREFIX, [*self._identity("memory-breakdown"), total])

    # The node

    async def _write_node(self, write: Write, endpoint: str, led: int) -> WorkerFigures:
        status, figures = await self._reporter.own()
        for part in (
            self._identity(endpoint),
            *series.node_families(status, figures).values(),
            series.client_series(figures),
            self._health_series(figures),
            [single("queues", "Queues that this node leads.", led)],
        ):
            await _write_all(write, PREFIX, part)
        await write(text_of(series.message_sizes(f"{PREFIX}message_size_bytes", figures.counters)))
        peers = [peer for peer in self._peers.reachable() if peer != self._peers.node]
        links = [(labels(peer=peer, type="normal"), LINK_IS_UP) for peer in peers]
        await write_metric(write, "erlang_vm_dist_node_state", "3 for each link that is up.", links)
        return figures

    def _identity(self, endpoint: str) -> Iterator[Series]:
        build = labels(
            product_name=PRODUCT, product_version=VERSION, rabbitmq_version=RABBITMQ_VERSION
        )
        identity = labels(
            rabbitmq_node=self._peers.node,
            rabbitmq_cluster=cluster_name(self._metadata),
            rabbitmq_cluster_permanent_id=f"rabbitmq-cluster-id-{self._cluster_id():x}",
            rabbitmq_endpoint=endpoint,
        )
        yield Series("build_info", "The release of the node that answers.", [(build, 1)])
        yield Series("identity_info", "The node that answers, and its cluster.", [(identity, 1)])

    def _health_series(self, figures: WorkerFigures) -> Iterator[Series]:
        alarms = self._flow.alarms.get(self._peers.node, ())
        yield single("alarms_memory_used_watermark", "1 during a memory alarm.", MEMORY in alarms)
        yield single("alarms_free_disk_space_watermark", "1 during a disk alarm.", DISK in alarms)
        yield single(
            "alarms_file_descriptor_limit",
            "1 while the limit on open files keeps clients out.",
            figures.workers_out_of_descriptors > 0,
        )
        yield single(
            "unreachable_cluster_peers_count",
            "Nodes that this one cannot reach.",
            len(self._health.unreachable_nodes()),
        )

    def _raft_series(self, rows: list[_Row], figures: WorkerFigures) -> Iterator[Series]:
        def positions(index: int) -> Iterator[Sample]:
            if metadata := self._groups.local_replicas.get(METADATA_GROUP):
                yield METADATA_LABELS, positions_of(metadata)[index]
            yield from ((r.labels, r.positions[index]) for r in rows if r.record.type == "quorum")

        for index, (name, help_text) in enumerate(RAFT_METRICS.items()):
            yield Series(name, help_text, positions(index))
        latency = [(QUEUES_LABELS, figures.latest_confirm_s)]
        for name in ("raft_commit_latency_seconds", "raft_max_commit_latency_seconds"):
            yield Series(name, "How long the latest confirm took.", latency)

    # Queues, exchanges and vhosts

    async def _queue_series(self, wanted: Selection) -> tuple[list[_Row], list[Series]]:
        rows = await self._rows(wanted) if QUEUE_FAMILIES.intersection(wanted.families) else []

        def figures(index: int) -> Iterator[Sample]:
            found = ((row.labels, row.figures[index]) for row in rows if row.figures)
            return ((its_labels, figure) for its_labels, figure in found if figure is not None)

        found = [
            Series(each.name, each.help, figures(index))
            for index, each in enumerate(QUEUE_METRICS)
            if each.family in wanted.families
            or (each.figure == "consumers" and CONSUMER_COUNT in wanted.families)
        ]
        if {series.COARSE, series.DETAILS, CONSUMER_COUNT}.intersection(wanted.families):
            found.append(Series("queue_info", "A queue with a replica here.", map(_info, rows)))
        if series.DETAILS in wanted.families:
            found += await self._waiting_series([row for row in rows if row.figures])
        if STREAM_LAG in wanted.families:
            lags = await self._stream_lags([row.record for row in rows if row.figures])
            samples = ((r.labels, lags[r.record.group]) for r in rows if r.record.group in lags)
            found.append(_lag_series(samples))
        return rows, found

    async def _rows(self, wanted: Selection) -> list[_Row]:
        rows: list[_Row] = []
        names = [each.figure for each in QUEUE_METRICS]

        def add(queue: QueueRecord, report: ReplicaReport) -> None:
            shown, capacity = None, None
            if report.figures is not None:
                shown = tuple(map(shown_figures(queue, report.figures).get, names))
                capacity = consumer_capacity(queue, report.figures)
            its_labels = labels(vhost=queue.vhost, queue=queue.name)
            rows.append(_Row(its_labels, queue, report.positions, shown, capacity))

        queues = paced(list(self._metadata.catalog.queues.values()))
        await self._queues.survey([each async for each in queues if wanted.has_queue(each)], add)
        return rows

    async def _waiting_series(self, led: list[_Row]) -> list[Series]:
        """Whether each queue's consumers keep up, and how old its oldest message is."""
        stamps: dict[int, int] = {}
        with trio.move_on_after(READING_TIMESTAMPS_S):
            for start in range(0, len(led), QUEUES_PER_CALL):
                groups = [row.record.group for row in led[start : start + QUEUES_PER_CALL]]
                stamps |= await self._timestamps.gather(groups)
        oldest = ((r.labels, stamps[r.record.group]) for r in led if r.record.group in stamps)
        return [
            Series("queue_head_message_timestamp", "That of the oldest message.", oldest),
            *(
                Series(name, "1 if consumers keep up.", ((r.labels, r.capacity or 0) for r in led))
                for name in ("queue_consumer_capacity", "queue_consumer_utilisation")
            ),
        ]

    async def _stream_lags(self, queues: list[QueueRecord]) -> dict[int, int]:
        """The greatest lag among each stream's connected consumers, on whichever node."""
        streams = [queue.group for queue in queues if queue.type == "stream"]
        consumers = await self._streams.consumers(streams) if streams else []
        lags: dict[int, int] = {}
        async for consumer, extent in paced(consumers):
            if consumer.node:
                lags[extent.group] = max(lags.get(extent.group, 0), extent.lag_of(consumer))
        return lags

    def _catalog_series(self, wanted: Selection) -> Iterator[Series]:
        catalog = self._metadata.catalog
        vhosts = [vhost for name, vhost in catalog.vhosts.items() if wanted.has_vhost(name)]

        def exchanges(with_bindings: bool) -> Iterator[Sample]:
            for vhost in vhosts:
                for exchange in list(vhost.exchanges.values()):
                    if (record := exchange.record).name:
                        shown = labels(vhost=record.vhost, exchange=record.name, type=record.type)
                        yield shown, len(exchange.bindings) if with_bindings else 1

        running = ((labels(vhost=vhost.record.name), 1) for vhost in vhosts)
        by_family = {
            VHOSTS: Series("vhost_status", "1 for each virtual host.", running),
            BINDINGS: Series("exchange_bindings", "Bindings from the exchange.", exchanges(True)),
            EXCHANGES: Series("exchange_name", "1 for each exchange.", exchanges(False)),
        }
        return (each for family, each in by_family.items() if family in wanted.families)


def _info(row: _Row) -> Sample:
    kind, role = series.queue_type_label(row.record.type), "leader" if row.figures else "follower"
    return f'{row.labels},queue_type="{kind}",membership="{role}"', 1


def _lag_series(samples: Iterable[Sample]) -> Series:
    return Series("stream_consumer_max_offset_lag", "The greatest lag of a consumer.", samples)


async def _write_all(write: Write, prefix: str, found: Iterable[Series]) -> None:
    for name, help_text, samples in found:
        await pace()
        await write_metric(write, prefix + name, help_text, samples)
