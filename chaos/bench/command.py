"""`python -m chaos bench`: run scenarios on each broker and compare the results."""

import sys
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path

import click

from chaos.bench import (
    comparison,
    footprint,
    logins,
    mqtt,
    shovels,
    steps,
    stream_protocol,
    traffic,
    workers,
)
from chaos.bench.cluster import BenchCluster, BenchScenario, Metrics
from chaos.clusters import rabbitmq
from chaos.clusters.base import Cluster, ClusterError
from chaos.clusters.processes import ProcessNode, process_cluster

SCENARIOS = {
    each.name: each
    for module in (traffic, stream_protocol, shovels, mqtt, footprint, logins, steps, workers)
    for each in module.SCENARIOS
}

_CLUSTERS: Mapping[str, Callable[[BenchScenario], AbstractContextManager[Cluster[ProcessNode]]]] = {
    "leveret": lambda scenario: process_cluster(protocols=scenario.protocols),
    "rabbitmq": lambda scenario: rabbitmq.rabbitmq_cluster(
        protocols=scenario.protocols, plugins=scenario.rabbitmq_plugins
    ),
}
_HELP = "\b\n" + "\n".join(f"{name:17}{each.run.__doc__}" for name, each in SCENARIOS.items())


@click.command(epilog=_HELP, context_settings={"show_default": True})
@click.argument("names", metavar="[SCENARIO]...", nargs=-1, type=click.Choice(list(SCENARIOS)))
@click.option("--broker", type=click.Choice([*_CLUSTERS, "both"]), default="both")
@click.option("--seconds", type=click.FloatRange(0.1, 2400), default=5, help="Per measurement.")
@click.option(
    "--scale",
    type=click.FloatRange(0.001, 10),
    default=1,
    help="Multiplies backlogs, idle queues and connections.",
)
@click.option("--repeat", type=click.IntRange(1, 25), default=1, help="Report the median of these.")
@click.option(
    "--chart", type=click.Path(dir_okay=False, path_type=Path), default="reports/bench.svg"
)
def bench(
    names: tuple[str, ...], broker: str, seconds: float, scale: float, repeat: int, chart: Path
) -> None:
    """Put the same loads on three-node clusters of Leveret and RabbitMQ.

    Without names it runs every scenario but soak, logins, steps and workers. A ratio above 1
    favours Leveret.

    `steps` sums over all nodes and threads, for two kinds of commit: a lone publish on the leader
    (confirm), and a delivery at prefetch 1 on a follower (ack). Its calls include those of built-in
    functions, and its system calls are those that Python code makes, so not a lock's.
    """
    chosen = [SCENARIOS[name] for name in dict.fromkeys(names)]
    chosen = chosen or [each for each in SCENARIOS.values() if not each.is_by_name_only]
    brokers = [kind for kind in _CLUSTERS if broker in (kind, "both")]
    if "rabbitmq" in brokers:
        rabbitmq.install()  # Beforehand, or it would count as boot time.
    rounds: list[comparison.Round] = [
        {kind: _measure(kind, chosen, seconds, scale) for kind in brokers} for _ in range(repeat)
    ]
    rows = comparison.compare(rounds)
    click.echo(comparison.table(rows))
    if broker == "both":
        chart.parent.mkdir(parents=True, exist_ok=True)
        chart.write_text(comparison.chart(rows))
        click.echo(f"The chart is in {chart}")
    if any(len(results) < len(chosen) for each in rounds for results in each.values()):
        sys.exit("Some scenarios failed: the lines above the table say why.")


def _measure(
    kind: str, chosen: list[BenchScenario], seconds: float, scale: float
) -> dict[str, Metrics]:
    """Scenarios share a cluster until one fails, or needs its own."""
    results, cluster = {}, None
    with ExitStack() as stack:
        for scenario in chosen:
            try:
                if cluster is None or scenario.needs_own_cluster:
                    stack.close()
                    started_at_s = time.monotonic()
                    nodes = stack.enter_context(_CLUSTERS[kind](scenario)).nodes
                    cluster = BenchCluster(nodes, seconds, scale, time.monotonic() - started_at_s)
                results[scenario.name] = metrics = scenario.run(cluster)
                outcome = ", ".join(f"{key} {value:.6g}" for key, value in metrics.items())
            except (ClusterError, OSError) as error:
                outcome = f"FAILED: {error}"
            click.echo(f"{kind} {scenario.name}: {outcome}", err=True)
            if scenario.needs_own_cluster or scenario.name not in results:
                cluster = None
    return results
