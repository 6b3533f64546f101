"""The verb that reads the audit log."""

import time

import click

from broker.cli.ctl.verbs import Columns, IntervalParameter, VerbSection
from broker.cli.remote import CommandContext

section = VerbSection("Audit log")

_COLUMNS = Columns(
    "time user peer_host protocol action vhost name count details",
    "id node section timestamp first_timestamp",
)


@section.verb(epilog=_COLUMNS.describe())
@click.argument("columns", nargs=-1, metavar="[COLUMN]...")
@click.option("--user", help="Only what this user did.")
@click.option("--action", metavar="PREFIX", help="As in queue.deleted, or policy.")
@click.option("--object", metavar="NAME", help="Only about this queue, user, policy and so on.")
@click.option("--section", metavar="administration|topology|temporary|logins")
@click.option("--since", "age_ms", type=IntervalParameter(), help="As in 30m, 12h or 7D.")
@click.option("--limit", type=click.IntRange(1), help="Only the newest so many.")
def list_audit_log(
    remote: CommandContext, columns: tuple[str, ...], age_ms: int | None, **filters: object
) -> None:
    """List who changed what, oldest first. Without --vhost it covers all vhosts."""
    since_ms = None if age_ms is None else max(0, time.time_ns() // 1_000_000 - age_ms)
    given = {**filters, "vhost": remote.named_vhost, "since": since_ms}
    query = {key: str(value) for key, value in given.items() if value is not None}
    _COLUMNS.show(remote, remote.api.get("audit", **query)[::-1], columns)
