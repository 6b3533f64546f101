"""`leveret migrate`: bring a running RabbitMQ's or LavinMQ's definitions and messages over."""

import click
import trio

from broker.cli.remote import CommandContext, RemoteCommand, common_options


@click.command(cls=RemoteCommand, params=common_options())
@click.option(
    "--from",
    "from_url",
    required=True,
    metavar="URL",
    envvar="LEVERET_FROM",
    help="The old cluster's management API: http://USER:PASSWORD@HOST:15672. Or LEVERET_FROM.",
)
@click.option(
    "--from-amqp",
    metavar="URI",
    envvar="LEVERET_FROM_AMQP",
    help="Its AMQP address. Default: LEVERET_FROM_AMQP, or the same host and login.",
)
@click.option(
    "--from-stream",
    metavar="HOST:PORT",
    help="Its stream port, or none to read streams over AMQP. Default: the same host.",
)
@click.option("--from-cacert", metavar="FILE", help="The CA to trust for the old cluster.")
@click.option("--follow", is_flag=True, help="Keep moving new messages until Ctrl-C.")
@click.option("--dry-run", is_flag=True, help="Change nothing, and report what would happen.")
@click.option("--yes", is_flag=True, help="Start without asking.")
def migrate(
    remote: CommandContext,
    from_url: str,
    from_amqp: str | None,
    from_stream: str | None,
    from_cacert: str | None,
    follow: bool,
    dry_run: bool,
    yes: bool,
) -> None:
    """Bring definitions and messages over from RabbitMQ or LavinMQ, into the cluster of --url.

    A message leaves its old queue only once Leveret has confirmed it. Streams are copied with their
    offsets, and stay as they are. It can be interrupted and run again.
    """
    # These import much of the broker, which `leveret --help` should not wait for.
    from broker.cli.backups.client import ClusterClient
    from broker.cli.migration.migration import Migration
    from broker.cli.migration.old_cluster import OldCluster
    from broker.cli.migration.report import Report
    from broker.cli.migration.survey import take_survey

    if remote.named_vhost is not None:
        raise click.UsageError("a migration takes every vhost, so it has no use for --vhost")
    out, report = remote.out, Report(remote.out)
    old = OldCluster(from_url, from_amqp, from_stream, from_cacert, remote.timeout_s)
    target = ClusterClient(remote.api, out.remark, remote.timeout_s)
    survey = trio.run(take_survey, old, target, out)
    report.show_plan(old, survey, with_table=dry_run or not (yes or out.is_json))
    if dry_run:
        out.remark("This was a dry run. Nothing was changed.")
        return
    remote.confirm(f"Move this into {target.address}, and empty the old cluster's queues?", yes)
    trio.run(Migration(old, target, survey, report).run, follow)
