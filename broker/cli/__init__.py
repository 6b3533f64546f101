"""The `leveret` command. Only the sub-command that is asked for is imported, to start quickly."""

from importlib import import_module
from typing import Any, NoReturn

import click

from broker.model.errors import FatalError
from broker.textfiles import printable

# Each is the function of that name in the module of that name.
COMMANDS = (
    "apply",
    "backup",
    "ctl",
    "dev",
    "inspect",
    "migrate",
    "plan",
    "recover",
    "reset_admin",
    "restore",
    "serve",
)
# RabbitMQ's commands, each with its module in broker/cli/rabbitmq/. A link of that name runs it.
RABBITMQ_COMMANDS = {
    "rabbitmqctl": "rabbitmqctl",
    "rabbitmq-diagnostics": "rabbitmqctl",
    "rabbitmq-queues": "rabbitmqctl",
    "rabbitmq-streams": "rabbitmqctl",
    "rabbitmq-upgrade": "rabbitmqctl",
    "rabbitmq-plugins": "plugins",
    "rabbitmqadmin": "rabbitmqadmin",
}


class _LazyCommandGroup(click.Group):
    """Imports each sub-command when it is asked for, and formats its errors."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return [*COMMANDS, *RABBITMQ_COMMANDS]

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self.list_commands(ctx):
            return None
        name = RABBITMQ_COMMANDS.get(cmd_name, cmd_name)
        package = f"{__name__}.rabbitmq" if cmd_name in RABBITMQ_COMMANDS else __name__
        command: click.Command = getattr(import_module(f"{package}.{name}"), name)
        return command

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        if ctx.info_name in RABBITMQ_COMMANDS:
            args, ctx.info_name = [ctx.info_name, *args], "leveret"
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except FatalError as error:
            _fail(ctx, str(error), error)
        except click.UsageError as error:
            message = " ".join(error.format_message().split()).rstrip(".")
            _fail(ctx, f"{message} (see `{(error.ctx or ctx).command_path} --help`)", error)


def _fail(ctx: click.Context, message: str, error: Exception) -> NoReturn:
    """Every error is one line of plain text, whatever names it quotes."""
    click.echo(f"Error: {printable(message)}", err=True)
    ctx.exit(_exit_status(ctx, error))


def _exit_status(ctx: click.Context, error: Exception) -> int:
    if ctx.invoked_subcommand not in RABBITMQ_COMMANDS:
        return 2 if isinstance(error, click.UsageError) else 1
    from broker.cli.rabbitmq.context import exit_status

    return exit_status(error)


@click.group(
    cls=_LazyCommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="leveret", message="Leveret %(version)s")
def main() -> None:
    """Leveret, a replicated message broker that never loses a confirmed message."""
