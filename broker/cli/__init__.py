"""The `leveret` command. Only the sub-command that is asked for is imported, to start quickly."""

from importlib import import_module
from typing import Any

import click

from broker.model.errors import FatalError
from broker.textfiles import printable

# Each is the function of that name in the module of that name.
COMMANDS = ("apply", "ctl", "dev", "inspect", "plan", "recover", "serve")


class _CommandLineError(click.ClickException):
    """A wrong command line, which is reported on one line with exit status 2."""

    exit_code = 2


class _LazyCommandGroup(click.Group):
    """Imports each sub-command when it is asked for, and formats its errors."""

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = getattr(import_module(f"{__name__}.{cmd_name}"), cmd_name)
        return command

    def invoke(self, ctx: click.Context) -> Any:
        """Every error is one line of plain text, whatever names it quotes."""
        try:
            return super().invoke(ctx)
        except FatalError as error:
            raise click.ClickException(printable(str(error))) from error
        except click.UsageError as error:
            message = " ".join(error.format_message().split()).rstrip(".")
            hint = f"see `{(error.ctx or ctx).command_path} --help`"
            raise _CommandLineError(printable(f"{message} ({hint})")) from error


@click.group(
    cls=_LazyCommandGroup,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="leveret", message="Leveret %(version)s")
def main() -> None:
    """Leveret, a replicated AMQP 0-9-1 broker that never loses a confirmed message."""
