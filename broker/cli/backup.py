"""`leveret backup`: save a running cluster's definitions and messages, or check such a backup."""

from pathlib import Path
from random import SystemRandom

import click
import trio

from broker.cli.backups import files
from broker.cli.backups.client import ClusterClient
from broker.cli.backups.saving import BackupWriter
from broker.cli.backups.verifying import verify
from broker.cli.output import count
from broker.cli.remote import CommandContext, RemoteCommand, common_options
from broker.node.sizes import format_size

_COLUMNS = ["vhost", "name", "kind", "messages"]


@click.command(cls=RemoteCommand, params=common_options())
@click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))
@click.option(
    "--verify", "only_verifies", is_flag=True, help="Check the backup in DIR, and ask no cluster."
)
@click.option(
    "--skip",
    multiple=True,
    metavar="QUEUE",
    help="Leave out the messages of this queue of --vhost. May be repeated.",
)
def backup(
    remote: CommandContext, directory: Path, only_verifies: bool, skip: tuple[str, ...]
) -> None:
    """Save a running cluster's definitions and messages in DIR.

    A later run into the same directory copies only what is new, and then replaces the earlier
    backup. While a node is away, it tries again for --timeout seconds (120).
    """
    if only_verifies:
        _verify(remote, directory)
        return
    out = remote.out
    writer = BackupWriter(
        ClusterClient(remote.api, out.remark, remote.timeout_s), directory, out, SystemRandom()
    )
    results = trio.run(writer.run, [(remote.vhost, name) for name in skip])
    rows = [{**each.queue.row(), "copied_bytes": each.copied_bytes} for each in results]
    out.table(rows, [*_COLUMNS, "copied_bytes"])
    messages = count(sum(each.queue.messages for each in results), "message")
    copied = format_size(sum(each.copied_bytes for each in results))
    out.remark(f"{directory} now holds the definitions and {messages}. This run copied {copied}.")


def _verify(remote: CommandContext, directory: Path) -> None:
    with files.opened(directory, for_writing=False):
        manifest = verify(directory, remote.out)
    remote.out.table([each.row() for each in manifest.queues], _COLUMNS)
    for each in manifest.skipped:
        remote.out.warning(f"The backup was told to skip the messages of {each}.")
    remote.out.remark(f"The backup of {manifest.started_at} is complete and undamaged.")
