"""Forms about definitions, connections, health and the cluster as a whole."""

import click

from broker.cli.api import path
from broker.cli.ctl import clients, definitions, health, nodes, replicas
from broker.cli.ctl.admin.forms import (
    Forms,
    delete,
    idempotent_option,
    name_option,
    required,
    run_verb,
)
from broker.cli.remote import CommandContext

forms = Forms()

_CLOSE_REASON = "Closed via management plugin"

_stdout = click.option("--stdout", is_flag=True, expose_value=False, help="The default.")


@forms.add("export")
@click.argument("file")
def export(remote: CommandContext, file: str) -> None:
    """Save all definitions, or with --vhost one vhost's."""
    run_verb(definitions.export_definitions, remote, file=file)


@forms.add("import")
@click.argument("file")
def import_(remote: CommandContext, file: str) -> None:
    """Declare what a definitions file holds."""
    run_verb(definitions.import_definitions, remote, file=file)


def _add_transfers(exporting: list[str], importing: list[str], is_one_vhost: bool) -> None:
    @forms.add(*exporting, help=f"Save {'one vhost' if is_one_vhost else 'the cluster'}.")
    @click.option("--file", default="-")
    @_stdout
    def export_definitions(remote: CommandContext, file: str) -> None:
        remote.named_vhost = remote.vhost if is_one_vhost else None
        run_verb(definitions.export_definitions, remote, file=file)

    @forms.add(*importing, help="Declare what a definitions file holds.")
    @click.option("--file")
    @click.option("--stdin", is_flag=True)
    def import_definitions(remote: CommandContext, file: str | None, stdin: bool) -> None:
        if (file is not None) == stdin:
            raise click.UsageError("give either --file or --stdin")
        remote.named_vhost = remote.vhost if is_one_vhost else remote.named_vhost
        run_verb(definitions.import_definitions, remote, file="-" if file is None else file)


_add_transfers(
    ["definitions export", "export definitions"],
    ["definitions import", "import definitions"],
    False,
)
_add_transfers(["definitions export_from_vhost"], ["definitions import_into_vhost"], True)


@forms.add("close connection", "connections close")
@name_option
@idempotent_option
def close_connection(remote: CommandContext, name: str, idempotently: bool) -> None:
    """Close the connection of that name."""
    delete(remote, "connection", path("connections/{}", name), idempotently, "closed")


@forms.add("close user_connections", "connections close_of_user")
@required("--username", "-u", "user")
@click.option("--idempotently", is_flag=True, expose_value=False, hidden=True)
def close_user_connections(remote: CommandContext, user: str) -> None:
    """Close a user's connections, on all nodes."""
    run_verb(clients.close_all_user_connections, remote, user=user, explanation=_CLOSE_REASON)


@forms.add("rebalance queues", "queues rebalance")
def rebalance(remote: CommandContext) -> None:
    """Spread the leaders evenly over the nodes."""
    run_verb(replicas.rebalance, remote)


@forms.add("feature_flags enable", "feature_flags enable_all")
@click.option("--name", default="all")
def enable_feature_flag(remote: CommandContext, name: str) -> None:
    """Change nothing, since all feature flags are always enabled."""
    run_verb(nodes.enable_feature_flag, remote, flag=name)


def _add_check(word: str, verb: str, *options: click.Option) -> None:
    check = health.section.verbs[verb]

    @forms.add(f"health_check {word}", help=check.help)
    def run(remote: CommandContext, **given: object) -> None:
        run_verb(check, remote, **given)

    run.params += options


_add_check("local_alarms", "check_local_alarms")
_add_check("cluster_wide_alarms", "check_alarms")
_add_check("node_is_quorum_critical", "check_if_node_is_quorum_critical")
_add_check(
    "port_listener", "check_port_listener", click.Option(["--port"], type=int, required=True)
)
_add_check(
    "protocol_listener", "check_protocol_listener", click.Option(["--protocol"], required=True)
)
