"""`leveret apply`: declare definitions exports and manifests, all or nothing."""

import re
from collections.abc import Iterator, Sequence

import click

from broker.cli import manifests
from broker.cli.api import Json, RefusalError
from broker.cli.documents import Document, read_documents
from broker.cli.manifests import DefinitionEntry
from broker.cli.remote import CommandContext, RemoteCommand, common_options
from broker.model.errors import FatalError

# The cluster names an entry by its position in the request, as in "queues[3] (name 'jobs')".
_LABEL = re.compile(r"(\w+)\[(\d+)\]")
_COMMON_SECTIONS = ("users", "vhosts", "permissions", "policies", "exchanges", "queues", "bindings")
_OTHER_SECTIONS = ("topic_permissions", "parameters", "global_parameters")
_SECTIONS = _COMMON_SECTIONS + _OTHER_SECTIONS

Sections = dict[str, list[DefinitionEntry]]


@click.command(cls=RemoteCommand, params=common_options())
@click.option(
    "-f",
    "--filename",
    "files",
    multiple=True,
    required=True,
    metavar="FILE",
    help="A file, a directory of them, or - for standard input. May be repeated.",
)
@click.option("--dry-run", is_flag=True, help="Check everything, and show what would be created.")
def apply(remote: CommandContext, files: tuple[str, ...], dry_run: bool) -> None:
    """Declare a definitions export or rabbitmq.com/v1beta1 manifests.

    The cluster checks all entries first, so a bad one changes nothing. Nothing is ever deleted.
    Entries that name no vhost go into that of --vhost.
    """
    declare(remote, files, dry_run, is_strict=True)


def declare(
    remote: CommandContext, files: Sequence[str], dry_run: bool, is_strict: bool = False
) -> None:
    """If it `is_strict`, a queue or exchange that exists with other settings is an error."""
    sections: Sections = {}
    for document in [document for file in files for document in read_documents(file)]:
        for entry in _entries(document, remote):
            sections.setdefault(entry.section, []).append(entry)
    if remote.api.get("overview").get("product_name") != "Leveret":
        raise FatalError(f"{remote.api.address} is not Leveret, and may take a dry run for real")
    request = {section: [entry.content for entry in sections[section]] for section in sections}
    request.setdefault("queues", [])  # An empty export is valid too.
    trial = {"dry_run": "true", "strict": str(is_strict).lower()}
    try:
        steps = remote.api.call("POST", "definitions", request, query=trial)
    except RefusalError as error:
        raise FatalError(f"{_located(str(error), sections)} (nothing was changed)") from None
    if not dry_run:
        remote.out.remark("All entries are valid. Declaring them ...")
        try:
            remote.api.call("POST", "definitions", request)
        except RefusalError as error:
            raise FatalError(_located(str(error), sections)) from None
    for step in steps:
        if cause := step.get("skipped"):
            remote.out.remark(f"Skipped {_located(step['entry'], sections)}: {cause}")
    _report(remote, sections, steps, dry_run)


def _entries(document: Document, remote: CommandContext) -> Iterator[DefinitionEntry]:
    content = document.content
    if isinstance(content, dict) and content.keys() & {"apiVersion", "kind", "spec"}:
        return manifests.entries(content, document.place, remote.vhost)
    if isinstance(content, dict) and content.keys() & _SECTIONS:
        return _exported_entries(document, remote.named_vhost)
    raise FatalError(
        f"{document.place}: expected a manifest with apiVersion, kind and spec, "
        f"or definitions with any of {', '.join(_COMMON_SECTIONS)}"
    )


def _exported_entries(document: Document, vhost: str | None) -> Iterator[DefinitionEntry]:
    for section, listed in document.content.items():
        if section in _SECTIONS and not isinstance(listed, list | None):
            raise FatalError(f"{document.place}: '{section}' must be a list")
        for index, content in enumerate(listed if isinstance(listed, list) else ()):
            is_in_a_vhost = section not in ("users", "vhosts", "global_parameters")
            if vhost is not None and is_in_a_vhost and isinstance(content, dict):
                content = {"vhost": vhost, **content}
            yield DefinitionEntry(section, f"{document.place}: {section}[{index}]", content)


def _located(message: str, sections: Sections) -> str:
    """Replace the entry's label in an error message with its location in the user's file."""
    found = _LABEL.search(message)
    if found is None or int(found[2]) >= len(sections.get(found[1], ())):
        return message
    return message.replace(found[0], sections[found[1]][int(found[2])].origin, 1)


def _report(remote: CommandContext, sections: Sections, steps: list[Json], dry_run: bool) -> None:
    results = {step["entry"].partition(" ")[0]: _result(step) for step in steps}
    rows = [
        {
            "section": section,
            "vhost": entry.content.get("vhost"),
            "name": _name(entry.content),
            "result": results.get(f"{section}[{index}]", "exists"),
        }
        for section in _SECTIONS
        for index, entry in enumerate(sections.get(section, ()))
    ]
    remote.out.table(rows, ["section", "vhost", "name", "result"])
    totals = f"{len(rows):,} in all, {sum(row['result'] == 'new' for row in rows):,} new"
    remote.out.remark(f"Dry run: {totals}. Nothing was changed." if dry_run else f"Done: {totals}.")


def _result(step: Json) -> str:
    return "skipped" if "skipped" in step else "new" if step["new"] else "exists"


def _name(entry: Json) -> object:
    if "source" in entry:
        return f"{entry['source']} -> {entry.get('destination')} ({entry.get('routing_key', '')})"
    return entry.get("name", entry.get("user"))
