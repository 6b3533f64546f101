"""`python -m chaos run`: inject faults into a real cluster, and account for every message."""

import logging
import secrets
import sys
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from pathlib import Path

import click

from chaos.clusters.base import Cluster, Node
from chaos.clusters.containers import container_cluster
from chaos.clusters.namespaces import namespace_cluster
from chaos.clusters.processes import process_cluster
from chaos.experiment import ExperimentPlan, run_experiment
from chaos.nemesis import FaultRecord
from chaos.report import figures, render
from chaos.workloads import WORKLOADS

_BACKENDS: Mapping[str, Callable[[int], AbstractContextManager[Cluster[Node]]]] = {
    "processes": process_cluster,
    "namespaces": namespace_cluster,
    "containers": container_cluster,
}


@click.command(context_settings={"show_default": True})
@click.option("--backend", type=click.Choice(list(_BACKENDS)), default="processes")
@click.option("--nodes", type=click.IntRange(3, 9), default=3)
@click.option("--faults", type=click.IntRange(0, 1000), default=10, help="How many in all.")
@click.option(
    "--fault", "kinds", multiple=True, metavar="KIND", help="Only these; may be repeated."
)
@click.option(
    "--workload",
    "workloads",
    type=click.Choice(list(WORKLOADS)),
    multiple=True,
    help="Only these, beside quorum; may be repeated.",
)
@click.option(
    "--rate", type=click.FloatRange(1, 10_000), default=200, help="Messages/s per publisher."
)
@click.option("--seed", type=int, help="Repeats the choices, though not the timing, of a run.")
@click.option("--report", "path", type=click.Path(path_type=Path), default="reports/chaos.html")
def run(
    backend: str,
    nodes: int,
    faults: int,
    kinds: tuple[str, ...],
    workloads: tuple[str, ...],
    rate: float,
    seed: int | None,
    path: Path,
) -> None:
    """Inject faults into a real cluster under load, check the guarantees and write a report.

    Faults strike the leader of a quorum queue. All back ends have kill, freeze and kill-all.
    With root, namespaces adds partition, one-way and bridge, and containers adds disconnect.

    For fifty leader kills: --fault kill --faults 50
    """
    logging.getLogger("pika").setLevel(logging.CRITICAL)
    seed = secrets.randbelow(10**6) if seed is None else seed
    title = f"{nodes} nodes on {backend}, {faults} faults, seed {seed}"
    path.parent.mkdir(parents=True, exist_ok=True)
    click.echo(title)
    with _BACKENDS[backend](nodes) as cluster:
        plan = ExperimentPlan(seed, faults, kinds, workloads or tuple(WORKLOADS), rate)
        result = run_experiment(cluster, plan, _announce)
    path.write_text(render(title, result), encoding="utf-8")
    for name, history in result.outcome.histories.items():
        counts = (f"{count:,} {what}" for what, count in figures.totals(history).items())
        click.echo(f"{name}: {', '.join(counts)}")
    failures = result.failures()
    click.echo("\n".join([*failures, f"{'FAILED' if failures else 'Passed'}. Report: {path}"]))
    sys.exit(bool(failures))


def _announce(fault: FaultRecord) -> None:
    click.echo(f"  {fault.kind} {fault.victim} for {fault.healed_at_s - fault.began_at_s:.1f} s")
