"""`leveret ctl`: the verbs of RabbitMQ's command-line tools, over the management API."""

from difflib import get_close_matches

import click

from broker.cli.ctl import (
    clients,
    definitions,
    health,
    messages,
    nodes,
    policies,
    replicas,
    topology,
    users,
    vhosts,
)
from broker.cli.remote import common_options

SECTIONS = [
    module.section
    for module in (
        topology,
        messages,
        replicas,
        nodes,
        health,
        clients,
        users,
        vhosts,
        policies,
        definitions,
    )
]

_ADVICE_FOR_MISSING_VERBS = {
    "join_cluster": "start an empty node with `leveret serve --join HOST:PORT`",
    "reset": "stop the node, run forget_cluster_node, and move its data directory aside",
    "force_boot": "nodes start in any order; if a majority is gone, see `leveret recover --help`",
    "stop": "send the node SIGTERM",
    "shutdown": "send the node SIGTERM",
    "stop_app": "use drain",
    "start_app": "use revive",
}


class _CtlGroup(click.Group):
    """Looks up `ctl` verbs, suggests one for an unknown name, and groups them in the help."""

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        name = cmd_name.replace("-", "_")
        if name in self.commands or ctx.resilient_parsing:
            return self.commands.get(name)
        close = get_close_matches(name, self.commands, n=1)
        advice = _ADVICE_FOR_MISSING_VERBS.get(name) or (
            f"did you mean {close[0]}?" if close else ""
        )
        problem = f"there is no verb '{cmd_name}'"
        raise click.UsageError(f"{problem}; {advice}" if advice else problem, ctx)

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        for section in SECTIONS:
            with formatter.section(section.title):
                verbs = section.verbs.items()
                formatter.write_dl(
                    [(name, verb.get_short_help_str(90)) for name, verb in verbs], 36
                )


@click.group(
    cls=_CtlGroup,
    params=common_options(),
    commands={name: verb for section in SECTIONS for name, verb in section.verbs.items()},
    invoke_without_command=True,
    subcommand_metavar="VERB [ARGUMENTS]...",
)
@click.pass_context
def ctl(ctx: click.Context) -> None:
    """Operate a cluster, with the verbs of rabbitmqctl.

    Those of rabbitmq-queues, rabbitmq-streams and rabbitmq-upgrade are here too. Options may
    stand before or after the verb. The login comes from the URL, or else from LEVERET_USER and
    LEVERET_PASSWORD.
    """
    if ctx.invoked_subcommand is None:
        click.echo(ctx.get_help())


@ctl.command("help")
@click.argument("verb", required=False)
@click.pass_context
def help_(ctx: click.Context, verb: str | None) -> None:
    """Explain a verb."""
    assert ctx.parent is not None
    command = ctl.get_command(ctx.parent, verb) if verb else None
    click.echo((click.Context(command, ctx.parent, verb) if command else ctx.parent).get_help())
