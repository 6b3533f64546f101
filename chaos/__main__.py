"""`python -m chaos`: the tools that test and measure whole clusters."""

import signal
import sys

import click

from chaos.bench.command import bench
from chaos.clusters.base import ClusterError
from chaos.compare.command import compare
from chaos.drills.command import drill
from chaos.run import run
from chaos.sim.command import simulate


@click.group(
    commands=[simulate, run, drill, bench, compare],
    context_settings={"help_option_names": ["-h", "--help"]},
)
def main() -> None:
    """Test and measure whole clusters."""
    # Unwind as after Ctrl-C, so that no node is left running.
    signal.signal(signal.SIGTERM, lambda *_: signal.raise_signal(signal.SIGINT))
    signal.signal(signal.SIGINT, signal.default_int_handler)


if __name__ == "__main__":
    try:
        main(prog_name="python -m chaos")
    except ClusterError as error:
        sys.exit(f"Error: {error}")
    except BaseExceptionGroup as group:
        if group.split(KeyboardInterrupt)[1] is not None:
            raise
        sys.exit("Aborted!")
