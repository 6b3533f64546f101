"""`python -m chaos simulate`."""

import logging
import re
import secrets
import sys
import time
from collections.abc import Iterable, Iterator
from itertools import count

import click

from chaos.sim import simulation
from chaos.sim.scenario import discover


def _parse_range(_context: click.Context, _option: click.Parameter, text: str | None) -> object:
    if text is None:
        return None
    match = re.fullmatch(r"([0-9]{1,18})-([0-9]{1,18})", text)
    if match is None or int(match[1]) > int(match[2]):
        raise click.BadParameter("expected the first and the last seed, as in 1-2000")
    return range(int(match[1]), int(match[2]) + 1)


@click.command(context_settings={"show_default": True})
@click.option("--seed", type=click.IntRange(0), help="Run this one, and print its trace.")
@click.option("--seeds", callback=_parse_range, metavar="A-B", help="Run all of these.")
@click.option("--minutes", type=click.FloatRange(0, min_open=True), help="Run new seeds this long.")
@click.option("--scenario", metavar="NAME", help="Default: each seed chooses its own.")
@click.option("--workers", type=click.IntRange(1, 8), default=1, help="Of each node.")
@click.option("--timeline", type=click.IntRange(1), default=30, help="Lines shown of a failure.")
def simulate(
    seed: int | None,
    seeds: range | None,
    minutes: float | None,
    scenario: str | None,
    workers: int,
    timeline: int,
) -> None:
    """Run whole clusters under faults on a virtual clock, and check every guarantee."""
    if [seed, seeds, minutes].count(None) != 2:
        raise click.UsageError("give exactly one of --seed, --seeds and --minutes")
    if scenario is not None and scenario not in discover():
        raise click.UsageError(f"there is no scenario {scenario!r}; try {', '.join(discover())}")
    logging.getLogger("pika").setLevel(logging.CRITICAL)
    if seed is not None:
        result = simulation.simulate(seed, scenario, workers)
        click.echo(result.report(timeline))
        click.echo(f"{result.confirmed} messages confirmed, trace {result.trace or 'cut short'}")
        sys.exit(bool(result.failures))
    sys.exit(not _all_pass(seeds or _fresh_seeds(minutes or 0), scenario, workers, timeline))


def _fresh_seeds(minutes: float) -> Iterator[int]:
    deadline, numbers = time.monotonic() + 60 * minutes, count(secrets.randbelow(10**9))
    while time.monotonic() < deadline:
        yield next(numbers)


def _all_pass(seeds: Iterable[int], scenario: str | None, workers: int, timeline: int) -> bool:
    failed, total, confirmed, started_s = [], 0, 0, time.process_time()
    for total, seed in enumerate(seeds, 1):
        result = simulation.simulate(seed, scenario, workers)
        confirmed += result.confirmed
        if result.failures:
            failed.append(seed)
            click.echo(result.report(timeline) + "\n")
        if total % 100 == 0:
            click.echo(f"{total} seeds so far, {len(failed)} failed", err=True)
    click.echo(
        f"{total - len(failed)} of {total} seeds passed, with {confirmed:,} messages confirmed, "
        f"in {time.process_time() - started_s:.0f} s of CPU."
    )
    if failed:
        click.echo(f"FAILED: {' '.join(map(str, failed))}")
    return not failed
