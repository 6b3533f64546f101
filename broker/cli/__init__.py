"""The `leveret` command. Each sub-command imports what it needs, so that all start quickly."""

from typing import Any

import click

from broker.cli.dev import dev
from broker.cli.inspect import inspect
from broker.cli.serve import serve
from broker.errors import FatalError
from broker.textfiles import printable


class _Commands(click.Group):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except FatalError as error:
            raise click.ClickException(printable(str(error))) from error


@click.group(
    cls=_Commands,
    commands=[dev, inspect, serve],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(package_name="leveret", message="Leveret %(version)s")
def main() -> None:
    """Leveret, a replicated AMQP 0-9-1 broker that never loses a confirmed message."""
