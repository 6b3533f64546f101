"""`leveret serve`: one node, with a flag for each setting."""

import gc
import os
from pathlib import Path

import click
import msgspec

from broker.node import settings, sources
from broker.node.setting_values import Option
from broker.node.sizes import MIB


def _flags() -> list[click.Parameter]:
    defaults = {field.name: field.default for field in msgspec.structs.fields(settings.Settings)}
    return [
        click.Option(
            [settings.flag_of(key)],
            metavar=option.metavar,
            is_flag=not option.metavar,
            default=None,  # So that a flag which is left out does not override the other sources.
            help=option.help + _describe_default(option, defaults[key]),
        )
        for key, option in settings.OPTIONS.items()
        if not option.secret
    ]


def _describe_default(option: Option, default: object) -> str:
    if not default or default is msgspec.NODEFAULT:
        return ""
    if option.metavar == "SIZE" and isinstance(default, int):
        return f" Default: {default // MIB}MiB."
    return f" Default: {','.join(default) if isinstance(default, tuple) else default}."


def _secrets() -> str:
    lines = (
        f"  {settings.variable_of(key):24}{option.help}"
        for key, option in settings.OPTIONS.items()
        if option.secret
    )
    return "\b\nSecrets have no flag, because other users can list flags:\n" + "\n".join(lines)


@click.command(params=_flags(), epilog=_secrets())
@click.option(
    "--config",
    type=click.Path(path_type=Path),
    envvar="LEVERET_CONFIG",
    metavar="PATH",
    help="A TOML file of settings, or RabbitMQ's: a .conf file, conf.d or /etc/rabbitmq.",
)
def serve(config: Path | None, **flags: str | None) -> None:
    """Run one node, until SIGTERM or Ctrl-C.

    Each flag is also a variable and a key in the file of --config, in that precedence:
    --data-dir, LEVERET_DATA_DIR, data_dir. A SIZE may have a unit, as in 500MB or 2GiB.
    """
    given = {key: value for key, value in flags.items() if value is not None}
    loaded = sources.load(given, os.environ, config)

    gc.disable()  # Imports make almost no garbage, and collecting would slow them by a tenth.
    from broker.node import logs, process

    log = logs.configure(loaded.log_level, outputs=loaded.log_outputs)
    for remark in loaded.remarks:
        getattr(log, remark.level)(remark.event, settings=remark.settings)
    process.serve(loaded)
