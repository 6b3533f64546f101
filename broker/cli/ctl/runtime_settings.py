"""Verbs that change a running node's log level and limits, until its next start."""

import click

from broker.cli.api import Json, path
from broker.cli.ctl.verbs import VerbSection
from broker.cli.remote import CommandContext
from broker.node.sizes import parse_size

section = VerbSection("Settings of a running node")


def _change(remote: CommandContext, change: Json, field: str, sentence: str) -> None:
    node = remote.node()
    value = remote.api.call("PUT", path("nodes/{}/settings", node), change)[field]
    remote.out.done(f"On '{node}', {sentence.format(value)} until its next start.")


def _size(text: str) -> int:
    try:
        return parse_size(text)
    except ValueError as error:
        raise click.UsageError(f"'{text}' is no size: {error}") from None


def _factor(text: str, most: int, advice: str) -> float:
    try:
        if 0 <= (factor := float(text)) <= most:
            return factor
    except ValueError:
        pass
    raise click.UsageError(f"'{text}' is no number from 0 to {most}, with a point; {advice}")


@section.verb()
@click.argument(
    "level",
    type=click.Choice(("debug", "info", "notice", "warning", "error", "critical", "none"), False),
)
def set_log_level(remote: CommandContext, level: str) -> None:
    """Change how much a node logs."""
    change = {"log_level": "info" if level == "notice" else level}
    _change(remote, change, "log_level", "the log level is {}")


@section.verb()
@click.argument("words", nargs=-1, required=True, metavar="FRACTION | absolute SIZE")
def set_vm_memory_high_watermark(remote: CommandContext, words: tuple[str, ...]) -> None:
    """Change the memory use above which a node blocks publishers. 0 blocks them all."""
    change: Json
    match words:
        case ["absolute", size]:
            change = {"memory_limit_bytes": _size(size)}
        case [fraction]:
            change = {"memory_limit_relative": _factor(fraction, 1, "a size follows `absolute`")}
        case _:
            raise click.UsageError("give a fraction such as 0.6, or `absolute 2GiB`")
    _change(remote, change, "memory_limit_bytes", "the memory limit is {:,} bytes")


@section.verb()
@click.argument("words", nargs=-1, required=True, metavar="SIZE | mem_relative FACTOR")
def set_disk_free_limit(remote: CommandContext, words: tuple[str, ...]) -> None:
    """Change the free disk space below which a node blocks publishers."""
    change: Json
    match words:
        case ["mem_relative", factor]:
            change = {"disk_free_limit_relative": _factor(factor, 1000, "try 1.5")}
        case [size]:
            change = {"disk_free_limit_bytes": _size(size)}
        case _:
            raise click.UsageError("give a size such as 2GB, or `mem_relative 1.5`")
    _change(remote, change, "disk_free_limit_bytes", "the disk limit is {:,} bytes")
