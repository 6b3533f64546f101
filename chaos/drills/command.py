"""`python -m chaos drill`: run one scripted operation or outage on real processes."""

import logging
import sys
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from types import MappingProxyType
from typing import Any

import click

from chaos.drills import identities, membership, non_voters, restored_disks
from chaos.drills.backup import backup
from chaos.drills.drill import Drill
from chaos.drills.hung_disk import hung_disk, hung_event_loop
from chaos.drills.long_stream import long_stream
from chaos.drills.overload.drill import overload
from chaos.drills.overload.plan import KINDS
from chaos.drills.partitions import partition
from chaos.drills.wrong_clock import wrong_clock
from cluster.partitions import MODES

DRILLS: Mapping[str, Callable[..., None]] = MappingProxyType(
    {
        "frozen-non-voters": non_voters.frozen_non_voters,
        "promotion": non_voters.promotion,
        "distant-non-voters": non_voters.distant_non_voters,
        "grow-and-shrink": membership.grow_and_shrink,
        "zone-loss": membership.zone_loss,
        "rolling-restart": membership.rolling_restart,
        "long-stream": long_stream,
        "restored-disk": restored_disks.restored_disk,
        "restored-majority": restored_disks.restored_majority,
        "returning-machine": identities.returning_machine,
        "cloned-disk": identities.cloned_disk,
        "hung-disk": hung_disk,
        "hung-event-loop": hung_event_loop,
        "wrong-clock": wrong_clock,
        "overload": overload,
        "backup": backup,
        **{f"partition-{mode}": partial(partition, mode) for mode in MODES},
    }
)


@click.command(context_settings={"show_default": True})
@click.argument("name", type=click.Choice(list(DRILLS)))
@click.option(
    "--rate", type=click.FloatRange(1, 10_000), default=50, help="Messages/s per publisher."
)
@click.option(
    "--minutes",
    type=click.FloatRange(0, min_open=True),
    help="overload: start rounds for this long.  [default: 30]",
)
@click.option("--seed", type=int, help="overload: what draws the rounds.  [default: a fresh one]")
@click.option("--first-round", type=click.IntRange(1), help="overload: skip the earlier rounds.")
@click.option("--workers", type=click.IntRange(1, 8), help="overload: of each node.  [default: 1]")
@click.option(
    "--kind",
    "kinds",
    type=click.Choice(list(KINDS)),
    multiple=True,
    help="overload: use only this kind of client. It may be repeated.",
)
@click.option("--messages", type=click.IntRange(1000), help="backup: how many.  [default: 1000000]")
def drill(name: str, rate: float, **options: Any) -> None:
    """Run an operation or an outage under load, and check that the cluster keeps its limits.

    The partition drills need root and nftables. A C compiler is needed for hung-disk,
    hung-event-loop, wrong-clock, backup and long-stream, and the last also needs 6 GiB of disk.
    """
    given = {key: value for key, value in options.items() if value not in (None, ())}
    if foreign := [key for key in given if name != ("backup" if key == "messages" else "overload")]:
        raise click.UsageError(f"the drill {name} does not take {foreign[0].replace('_', '-')}")
    logging.getLogger("pika").setLevel(logging.CRITICAL)
    with ExitStack() as stack:
        DRILLS[name](running_drill := Drill(stack, rate, click.echo), **given)
    click.echo("FAILED." if running_drill.failures else "Passed.")
    sys.exit(bool(running_drill.failures))
