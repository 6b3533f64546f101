"""`leveret plan`: estimate the disk space that a stream can need."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

import click

from broker.node.sizes import format_size, parse_size

if TYPE_CHECKING:
    from broker.queues.stream.sizing import DiskEstimate

_MAX_COUNT = 10**18


def _size(_context: click.Context, _parameter: click.Parameter, text: str | None) -> int | None:
    try:
        return None if text is None else parse_size(text)
    except ValueError as error:
        raise click.BadParameter(str(error)) from None


@click.command()
@click.option(
    "--message-size",
    metavar="SIZE",
    required=True,
    callback=_size,
    help="Body, properties and routing key, such as 1KiB.",
)
@click.option("--rate", type=float, required=True, help="Messages a second.")
@click.option("--max-age", metavar="INTERVAL", help="Retention by age, such as 7D.")
@click.option("--max-length", type=click.IntRange(0, _MAX_COUNT), help="Retention by count.")
@click.option("--max-length-bytes", metavar="SIZE", callback=_size, help="Retention by size.")
@click.option("--segment-size", metavar="SIZE", callback=_size, default="8MiB", show_default=True)
@click.option("--replicas", type=click.IntRange(1, 1000), default=3, show_default=True)
def plan(
    message_size: int,
    rate: float,
    max_age: str | None,
    max_length: int | None,
    max_length_bytes: int | None,
    segment_size: int,
    replicas: int,
) -> None:
    """Print the most disk and replication traffic that a stream can need."""
    from broker.model.option_values import interval_ms
    from broker.queues.stream.rules import StreamRules
    from broker.queues.stream.sizing import plan_for
    from storage.limits import StorageLimits

    if not 0 < rate <= _MAX_COUNT:
        raise click.BadParameter("expected a number above 0", param_hint="'--rate'")
    max_age_ms = interval_ms(max_age)
    if max_age is not None and not max_age_ms:
        expected = "expected a number and one of Y, M, D, h, m, s, such as 7D"
        raise click.BadParameter(expected, param_hint="'--max-age'")
    if max_age is None and max_length is None and max_length_bytes is None:
        raise click.UsageError(
            "a stream without retention grows for ever: "
            "give --max-age, --max-length or --max-length-bytes"
        )
    rules = StreamRules("rabbitmq", segment_size, max_length, max_length_bytes, max_age_ms)
    for line in _lines(plan_for(message_size, rate, rules, replicas, StorageLimits())):
        click.echo(line)


def _lines(plan: "DiskEstimate") -> Iterator[str]:
    for label, size_bytes in (
        ("Disk per node, at worst", plan.node_bytes),
        ("  retained messages", plan.retained),
        ("  segment overshoot", plan.overshoot),
        ("  dropped, not yet reclaimed", plan.reclaiming),
        ("  kept for a lagging follower", plan.lagging),
        ("  WAL, shared by all queues", plan.wal),
        ("  reserve, shared by all queues", plan.reserve),
        ("Disk for the cluster, at worst", plan.cluster_bytes),
    ):
        yield f"{label:<34}{format_size(size_bytes, 8)}"
    yield f"{'Replication, out of the leader':<34}{format_size(plan.replication_bytes_per_s, 8)}/s"
