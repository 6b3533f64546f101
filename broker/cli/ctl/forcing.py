"""The verb that continues a queue or stream after it has lost its majority."""

import click

from broker.cli.api import path
from broker.cli.ctl.replicas import await_placement
from broker.cli.ctl.verbs import VerbSection
from broker.cli.remote import CommandContext
from broker.model.errors import FatalError

section = VerbSection("Repair")


@section.verb()
@click.argument("queue")
@click.option("--from", "survivor", metavar="NODE", help="Default: the most complete replica's.")
@click.option("--dry-run", is_flag=True, help="Only say what may be lost.")
@click.option("-y", "--yes", is_flag=True, help="Do not ask for confirmation.")
@click.option("--no-wait", is_flag=True, help="Do not wait for the copying.")
def force_queue_online(
    remote: CommandContext, queue: str, survivor: str | None, **flags: bool
) -> None:
    """Continue a queue or stream that has lost its majority for good.

    Confirmed messages that had not reached the survivor are lost. It first says what is at stake.
    """
    route = path("queues/{}/{}/force-online", remote.vhost, queue)
    if flags["dry_run"] or remote.api.get(route)["state"] != "copying":
        plan = remote.api.call("POST", route, {"node": survivor}, {"dry_run": "true"})
        if not remote.out.is_json:
            remote.out.table(plan["survivors"], ["node", "term", "last_index", "messages"])
        elif flags["dry_run"]:
            remote.out.json(plan)
        if plan["missing"]:
            remote.out.warning(f"No usable replica answers on {', '.join(plan['missing'])}.")
        remote.out.warning(plan["warning"])
        if flags["dry_run"]:
            return
        remote.confirm("Are the others gone for good, and shall I go on?", flags["yes"])
        remote.api.call("POST", route, {"node": plan["node"]})
    if not flags["no_wait"]:
        remote.wait("Copying the survivor", 100, lambda: _percent_left(remote, route))
        await_placement(remote, queue)
    remote.out.done(f"Forced queue '{queue}' in vhost '{remote.vhost}' online.")


def _percent_left(remote: CommandContext, route: str) -> int:
    progress = remote.api.get(route)
    if progress["state"] == "lost":
        raise FatalError(progress["reason"])
    return 0 if progress["state"] == "running" else 100 - int(progress.get("percent", 0))
