"""Verbs that export and import definitions."""

import json
import os
from pathlib import Path

import click

from broker.cli.api import path
from broker.cli.ctl.verbs import VerbSection
from broker.cli.remote import CommandContext
from broker.model.errors import FatalError

section = VerbSection("Definitions")

_format = click.option("--format", type=click.Choice(["json"]), expose_value=False, hidden=True)


@section.verb()
@click.argument("file", metavar="FILE|-")
@_format
def export_definitions(remote: CommandContext, file: str) -> None:
    """Save users, vhosts, policies and topology; with --vhost, one vhost's."""
    vhost = remote.named_vhost
    definitions = remote.api.get("definitions" if vhost is None else path("definitions/{}", vhost))
    if file == "-":
        remote.out.json(definitions)
        return
    try:
        _save_privately(Path(file), json.dumps(definitions, indent=2) + "\n")
    except OSError as error:
        raise FatalError(f"cannot write {file}: {error.strerror}") from error
    remote.out.done(f"Exported the definitions to {file}.")


def _save_privately(target: Path, text: str) -> None:
    """Write the file atomically and readable only by its owner, since it holds password hashes."""
    import tempfile  # Slow to import, and no other verb needs it.

    if target.exists() and not target.is_file():  # A pipe or a device must not be replaced.
        target.write_text(text)
        return
    target = target.resolve()
    descriptor, partial = tempfile.mkstemp(dir=target.parent, prefix=".definitions-")
    try:
        with open(descriptor, "w") as file:
            file.write(text)
            file.flush()
            os.fsync(descriptor)
        os.replace(partial, target)
    finally:
        Path(partial).unlink(missing_ok=True)


@section.verb()
@click.argument("file", metavar="[FILE]", default="-")
@_format
def import_definitions(remote: CommandContext, file: str) -> None:
    """Declare what FILE or standard input holds, as `leveret apply` does."""
    from broker.cli.apply import declare

    declare(remote, [file], is_strict=False)
