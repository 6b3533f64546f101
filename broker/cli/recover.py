"""`leveret recover`: make a stopped survivor the whole cluster."""

from pathlib import Path

import click

from broker.model.errors import FatalError
from broker.textfiles import printable


@click.command()
@click.argument("data_dir", type=click.Path(path_type=Path))
@click.option("--yes", is_flag=True, help="Do not ask for confirmation.")
def recover(data_dir: Path, yes: bool) -> None:
    """Make a stopped node the whole cluster, after its majority is gone for good.

    Confirmed messages that had not reached this node are lost. It first lists what is at stake.
    """
    from random import SystemRandom

    import structlog
    import trio

    from broker.node import recovery
    from storage.disk import LocalDisk
    from storage.errors import StorageError

    def confirm(consequences: list[str]) -> bool:
        for line in consequences:
            click.echo(printable(line))
        return yes or click.confirm("Are the other nodes stopped for good, and shall I go on?")

    log = structlog.get_logger().bind()
    try:
        is_done = trio.run(recovery.recover, LocalDisk(), data_dir, confirm, SystemRandom(), log)
    except* StorageError as errors:
        raise FatalError(str(errors.exceptions[0])) from None
    if not is_done:
        raise FatalError("nothing was changed")
    click.echo("Recovered. Start this node, and let empty ones --join it.")
