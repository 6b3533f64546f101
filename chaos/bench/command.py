"""`python -m chaos bench`: run scenarios on each broker and compare the results."""

import json
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from typing import Any

import click

from chaos.bench.amqpload import compile_amqpload
from chaos.bench.rig import Metrics, Rig
from chaos.bench.scenarios import SCENARIOS
from chaos.clusters import rabbitmq
from chaos.clusters.base import Cluster, ClusterError
from chaos.clusters.processes import ProcessNode, process_cluster

Results = dict[str, dict[str, Any]]  # By scenario, then by metric. A failure has only "error".

_CLUSTERS: Mapping[str, Callable[[int], AbstractContextManager[Cluster[ProcessNode]]]] = {
    "leveret": process_cluster,
    "rabbitmq": rabbitmq.rabbitmq_cluster,
}
_SCENARIO_HELP = "\b\n" + "\n".join(f"{name:13}{run.__doc__}" for name, run in SCENARIOS.items())


@click.command(epilog=_SCENARIO_HELP, context_settings={"show_default": True})
@click.argument(
    "names", metavar="SCENARIO...", nargs=-1, required=True, type=click.Choice([*SCENARIOS, "all"])
)
@click.option("--broker", type=click.Choice([*_CLUSTERS, "both"]), default="both")
@click.option("--seconds", type=click.FloatRange(0.1, 3600), default=5, help="Per measurement.")
@click.option("--backlog", type=click.IntRange(1), default=1_000_000, help="Messages in a backlog.")
@click.option("--repeat", type=click.IntRange(1, 25), default=1, help="Report the median of these.")
@click.option("--json", "as_json", is_flag=True)
def bench(
    names: tuple[str, ...], broker: str, seconds: float, backlog: int, repeat: int, as_json: bool
) -> None:
    """Put the same loads on three-node clusters of Leveret and RabbitMQ.

    Each measurement gets a new cluster. A ratio above 1 always favours Leveret.
    """
    columns: dict[str, Results] = {kind: {} for kind in _CLUSTERS if broker in (kind, "both")}
    compile_amqpload()
    if "rabbitmq" in columns:
        rabbitmq.install()  # Beforehand, or it would count as boot time.
    for name in SCENARIOS if "all" in names else names:
        for kind, results in columns.items():
            try:
                runs = [_measure(kind, name, seconds, backlog) for _ in range(repeat)]
                results[name] = medians(runs)
            except (ClusterError, OSError) as error:
                results[name] = {"error": str(error)}
            click.echo(f"{kind} {name}: {results[name]}", err=True)
    failed = any("error" in row for results in columns.values() for row in results.values())
    if broker == "both":
        columns["ratio"] = ratios(columns["leveret"], columns["rabbitmq"])
    click.echo(json.dumps(columns) if as_json else table(columns))
    sys.exit(failed)


def _measure(kind: str, scenario: str, seconds: float, backlog: int) -> Metrics:
    started_at_s = time.monotonic()
    with _CLUSTERS[kind](3) as cluster:
        boot_s = time.monotonic() - started_at_s
        return SCENARIOS[scenario](Rig(cluster.nodes, seconds, backlog, boot_s))


def medians(runs: list[Metrics]) -> Metrics:
    return {key: round(statistics.median(run[key] for run in runs), 3) for key in runs[0]}


def ratios(leveret: Results, reference: Results) -> Results:
    """How many times better Leveret is, per metric; None where that would divide by zero."""
    result: Results = {}
    for name, metrics in leveret.items():
        for key, ours in metrics.items():
            if key != "error" and (theirs := reference.get(name, {}).get(key)) is not None:
                top, bottom = (ours, theirs) if key.endswith("_per_s") else (theirs, ours)
                result.setdefault(name, {})[key] = round(top / bottom, 3) if bottom else None
    return result


def table(columns: dict[str, Results]) -> str:
    def cell(value: float | str | None) -> str:
        if isinstance(value, int | float):
            return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"
        return "-" if value is None else "FAILED"

    lines = [f"{'scenario':14}{'metric':24}" + "".join(f"{title:>12}" for title in columns)]
    for name in next(iter(columns.values())):
        row = [results.get(name, {}) for results in columns.values()]
        for key in dict.fromkeys(key for metrics in row for key in metrics):
            lines.append(f"{name:14}{key:24}" + "".join(f"{cell(m.get(key)):>12}" for m in row))
    return "\n".join(lines)
