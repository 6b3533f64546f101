"""`leveret restore`: load a backup, or one queue of it, into a running cluster."""

from pathlib import Path

import click
import trio

from broker.cli.backups.client import ClusterClient
from broker.cli.backups.restoring import Restore
from broker.cli.output import count
from broker.cli.remote import CommandContext, RemoteCommand, common_options
from broker.model.errors import FatalError


@click.command(cls=RemoteCommand, params=common_options())
@click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))
@click.option(
    "--queue", metavar="NAME", help="Only this queue or stream of --vhost, with its bindings."
)
@click.option("--merge", is_flag=True, help="Add the messages even to a queue that holds some.")
def restore(remote: CommandContext, directory: Path, queue: str | None, merge: bool) -> None:
    """Load the backup in DIR into a running cluster of any size.

    The backup and the cluster are checked before anything changes. If it is interrupted, run it
    again: it continues where it stopped, and loads no message twice.
    """
    out = remote.out
    if queue is None and remote.named_vhost is not None:
        raise click.UsageError("--vhost only says where --queue is; without that, all is restored")
    job = Restore(ClusterClient(remote.api, out.remark, remote.timeout_s), directory, out, merge)
    results = trio.run(job.run, None if queue is None else (remote.vhost, queue))
    rows = [{**each.queue.row(), "result": each.result} for each in results]
    out.table(rows, ["vhost", "name", "kind", "messages", "result"])
    if missing := [each.queue for each in results if not each.is_complete]:
        raise FatalError(
            f"all else was restored, but not the messages of {', '.join(map(str, missing))}"
        )
    loaded = [each.queue for each in results if each.result != "restored earlier"]
    if len(loaded) < len(results):
        out.remark("To load a queue from the same backup once more, purge or delete it first.")
    out.remark(f"Done: {count(sum(queue.messages for queue in loaded), 'message')}.")
