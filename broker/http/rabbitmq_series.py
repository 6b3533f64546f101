"""Which of a node's figures each of RabbitMQ's metrics shows.

The names lack their prefix, which depends on the route. A family is a group of metrics that the
detailed route can be asked for.
"""

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import NamedTuple

from prometheus_client import Metric
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.utils import floatToGoString

from broker.core.counters import AMQP, SIZE_BOUNDS_BYTES, STREAM, ClientCounters
from broker.http.exposition import Sample, labels
from broker.http.node_status import NodeStatus
from broker.http.worker_figures import WorkerFigures


class Series(NamedTuple):
    """One metric, with a sample for each combination of its labels."""

    name: str
    help: str
    samples: Iterable[Sample]


class QueueMetric(NamedTuple):
    """A metric that shows one of the figures which a queue's leader reports."""

    family: str
    name: str
    figure: str
    help: str


COARSE, DETAILS, DELIVERIES = "queue_coarse_metrics", "queue_metrics", "queue_delivery_metrics"
QUEUE_METRICS = [
    QueueMetric(*row)
    for row in (
        (COARSE, "queue_messages_ready", "messages_ready", "Messages that wait for a consumer."),
        (COARSE, "queue_messages_unacked", "messages_unacknowledged", "Delivered, not settled."),
        (COARSE, "queue_messages", "messages", "Messages in the queue."),
        (DETAILS, "queue_consumers", "consumers", "Consumers of the queue."),
        (DETAILS, "queue_messages_bytes", "message_bytes", "The size of all bodies."),
        (DETAILS, "queue_messages_ready_bytes", "message_bytes_ready", "That of those that wait."),
        (
            DETAILS,
            "queue_messages_unacked_bytes",
            "message_bytes_unacknowledged",
            "That of those that are delivered and not settled.",
        ),
        (DETAILS, "queue_messages_persistent", "messages_persistent", "Those that are stored."),
        (DETAILS, "queue_messages_persistent_bytes", "message_bytes_persistent", "Their size."),
        (DETAILS, "stream_segments", "segments", "Segments of the stream."),
        (DELIVERIES, "queue_messages_delivered_ack_total", "total_delivered", "Messages taken."),
        (DELIVERIES, "queue_messages_redelivered_total", "total_redelivered", "Taken again."),
        (DELIVERIES, "queue_messages_acked_total", "total_acknowledged", "Acknowledged."),
        (
            "channel_queue_exchange_metrics",
            "queue_messages_published_total",
            "total_published",
            "Messages stored.",
        ),
        (
            "queue_exchange_metrics",
            "queue_exchange_messages_published_total",
            "total_published",
            "Messages stored.",
        ),
    )
]
RAFT_METRICS = {  # In the order of a replica's positions.
    "raft_term": "The current term.",
    "raft_last_written_index": "The last entry that is synced.",
    "raft_commit_index": "The last entry that is committed.",
    "raft_last_applied": "The last entry that is applied.",
    "raft_snapshot_index": "The last entry that the snapshot covers.",
}
CHURN_METRICS = {
    "connections_opened": "Connections opened.",
    "connections_closed": "Connections closed.",
    "channels_opened": "Channels opened.",
    "channels_closed": "Channels closed.",
    "queues_declared": "Clients' declarations, of new and of existing queues.",
    "queues_created": "Queues created.",
    "queues_deleted": "Queues deleted.",
}
PUBLISH_METRICS = {
    "received": "Messages received from publishers.",
    "received_confirm": "Messages received from publishers that ask for confirms.",
    "routed": "Messages sent to queues, once for each queue.",
    "confirmed": "Messages confirmed.",
    "unroutable_dropped": "Messages dropped because they had no route.",
    "unroutable_returned": "Messages returned because they had no route.",
}
DELIVERY_METRICS = {  # By the name of the count.
    "delivered": ("delivered", "Messages sent to clients."),
    "consume_manual_ack": ("delivered_consume_manual_ack", "Deliveries that need an ack."),
    "consume_auto_ack": ("delivered_consume_auto_ack", "Deliveries that need none."),
    "get_manual_ack": ("delivered_get_manual_ack", "Gets that need an ack."),
    "get_auto_ack": ("delivered_get_auto_ack", "Gets that need none."),
    "get_empty": ("get_empty", "Gets that found no message."),
    "redelivered": ("redelivered", "Messages sent to a client again."),
    "acknowledged": ("acknowledged", "Messages acknowledged."),
}
# RabbitMQ repeats its counts under other names, for channels, exchanges and queues.
PUBLISH_ALIASES = {
    "received": "messages_published",
    "confirmed": "messages_confirmed",
    "unroutable_returned": "messages_unroutable_returned",
    "unroutable_dropped": "messages_unroutable_dropped",
}
DELIVERY_ALIASES = {
    "get_manual_ack": "get_ack",
    "get_auto_ack": "get",
    "get_empty": "get_empty",
    "consume_manual_ack": "messages_delivered_ack",
    "consume_auto_ack": "messages_delivered",
    "redelivered": "messages_redelivered",
    "acknowledged": "messages_acked",
}
# A dashboard adds all of these up, so even those that Leveret never answers must be there.
STREAM_ERRORS = (
    "access_refused",
    "authentication_failure",
    "frame_too_large",
    "internal_error",
    "precondition_failed",
    "publisher_does_not_exist",
    "sasl_authentication_failure_loopback",
    "sasl_challenge",
    "sasl_error",
    "sasl_mechanism_not_supported",
    "stream_already_exists",
    "stream_does_not_exist",
    "stream_not_available",
    "subscription_id_already_exists",
    "subscription_id_does_not_exist",
    "unknown_frame",
    "vhost_access_failure",
)


def single(name: str, help_text: str, value: float) -> Series:
    return Series(name, help_text, [("", value)])


def queue_type_label(kind: str) -> str:
    return f"rabbit_{kind}_queue"


def node_families(status: NodeStatus, figures: WorkerFigures) -> dict[str, list[Series]]:
    """The families whose metrics are totals of the node, on every route."""
    counters, syncs = figures.counters, figures.syncs
    return {
        "connection_churn_metrics": [
            single(f"{name}_total", help_text, getattr(counters.churn, name))
            for name, help_text in CHURN_METRICS.items()
        ],
        "node_coarse_metrics": [
            single("process_open_fds", "Files in use or set aside.", figures.descriptors_used),
            single("process_resident_memory_bytes", "Resident memory.", status.memory_used_bytes),
            single("disk_space_available_bytes", "Free disk space.", status.disk_free_bytes),
        ],
        "node_metrics": [
            single("process_max_fds", "The limit on open files.", figures.descriptor_limit),
            single("resident_memory_limit_bytes", "The memory limit.", status.memory_limit_bytes),
            single(
                "disk_space_available_limit_bytes",
                "Where the disk alarm starts.",
                status.disk_free_limit_bytes,
            ),
            single("erlang_uptime_seconds", "Time since this node started.", status.uptime_s),
        ],
        "node_persister_metrics": [
            single("io_sync_ops_total", "WAL writes, each with its sync.", sum(syncs.counts)),
            single("io_sync_time_seconds_total", "The time that they took.", syncs.total_s),
        ],
        "auth_attempt_metrics": [*_login_series(counters)],
        "channel_exchange_metrics": [*_publish_aliases("channel", counters)],
        "exchange_metrics": [*_publish_aliases("exchange", counters)],
        "channel_queue_metrics": [*delivery_aliases("channel", counters)],
    }


def _login_series(counters: ClientCounters) -> Iterator[Series]:
    logins = [(labels(protocol=protocol), counts) for protocol, counts in counters.logins.items()]
    attempts = [(key, each.succeeded + each.failed) for key, each in logins]
    yield Series("auth_attempts_total", "Attempts to log in.", attempts)
    for outcome in ("succeeded", "failed"):
        samples = [(key, getattr(each, outcome)) for key, each in logins]
        yield Series(f"auth_attempts_{outcome}_total", f"Logins that {outcome}.", samples)


def _publish_aliases(subject: str, counters: ClientCounters) -> Iterator[Series]:
    for name, alias in PUBLISH_ALIASES.items():
        count = getattr(counters.publishes[AMQP], name)
        yield single(f"{subject}_{alias}_total", PUBLISH_METRICS[name], count)


def delivery_aliases(subject: str, counters: ClientCounters) -> Iterator[Series]:
    for name, alias in DELIVERY_ALIASES.items():
        count = sum(getattr(counts, name) for counts in counters.deliveries[AMQP].values())
        yield single(f"{subject}_{alias}_total", DELIVERY_METRICS[name][1], count)


def queue_traffic_totals(counters: ClientCounters) -> Iterator[Series]:
    """Stand in for the sums of the queues' own counters, which would fall when a leader moves."""
    yield from delivery_aliases("queue", counters)
    for name in ("queue_messages_published_total", "queue_exchange_messages_published_total"):
        yield single(name, PUBLISH_METRICS["routed"], counters.publishes[AMQP].routed)


def client_series(figures: WorkerFigures) -> Iterator[Series]:
    """The node's clients, and their traffic by protocol."""
    publishes, deliveries = figures.counters.publishes, figures.counters.deliveries
    for name, help_text in PUBLISH_METRICS.items():
        samples = [(labels(protocol=key), getattr(each, name)) for key, each in publishes.items()]
        yield Series(f"global_messages_{name}_total", help_text, samples)
    for name, (shown, help_text) in DELIVERY_METRICS.items():
        samples = [
            (labels(protocol=protocol, queue_type=queue_type_label(kind)), getattr(counts, name))
            for protocol, by_type in deliveries.items()
            for kind, counts in by_type.items()
        ]
        yield Series(f"global_messages_{shown}_total", help_text, samples)
    for name in STREAM_ERRORS:
        samples = [(labels(protocol=STREAM), figures.counters.stream_errors.get(name, 0))]
        yield Series(f"global_stream_error_{name}_total", "Commands refused that way.", samples)
    publishers = [(labels(protocol=key), each.publishers) for key, each in publishes.items()]
    consumers = [
        (labels(protocol=protocol), sum(counts.consumers for counts in by_type.values()))
        for protocol, by_type in deliveries.items()
    ]
    yield Series("global_publishers", "Open publishers.", publishers)
    yield Series("global_consumers", "Open consumers.", consumers)
    yield single("consumers", "Open consumers.", sum(count for _, count in consumers))
    yield single("connections", "Open client connections.", sum(figures.connections.values()))
    yield single("channels", "Open channels.", sum(figures.channels.values()))


def message_sizes(name: str, counters: ClientCounters) -> Metric:
    histogram = HistogramMetricFamily(name, "The sizes of received bodies.", labels=["protocol"])
    bounds = [*map(floatToGoString, SIZE_BOUNDS_BYTES), "+Inf"]
    for protocol, counts in counters.publishes.items():
        buckets = list(zip(bounds, accumulate(counts.by_size), strict=True))
        histogram.add_metric([protocol], buckets, counts.body_bytes)
    return histogram
