"""`leveret apply`: declare definitions exports and manifests, all or nothing."""

import os
import re
from collections.abc import Iterator, Sequence

import click

from broker.cli.api import Json, RefusalError, path
from broker.cli.documents import Document, read_documents
from broker.cli.effects import warnings_about
from broker.cli.manifests.conversion import DefinitionEntry, ManifestConverter
from broker.cli.manifests.objects import Manifest, unpack
from broker.cli.output import shown_value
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
@click.option("-R", "--recursive", is_flag=True, help="Also read the directories in a directory.")
@click.option("--dry-run", is_flag=True, help="Check everything, and show what would change.")
@click.option("--alter", is_flag=True, help="Change queues in place if the files differ from them.")
@click.option("--skip-missing-users", is_flag=True, help="Succeed even if a User lacks its Secret.")
def apply(
    remote: CommandContext,
    files: tuple[str, ...],
    recursive: bool,
    dry_run: bool,
    alter: bool,
    skip_missing_users: bool,
) -> None:
    """Declare a definitions export, or manifests of RabbitMQ's topology operator.

    The cluster checks all entries first, so a bad one changes nothing. Nothing is ever deleted.
    Entries that name no vhost go into that of --vhost.
    """
    declare(remote, files, dry_run, recursive, needs_all_users=not skip_missing_users, alters=alter)


def declare(
    remote: CommandContext,
    files: Sequence[str],
    dry_run: bool = False,
    is_recursive: bool = False,
    is_strict: bool = True,
    needs_all_users: bool = True,
    alters: bool = False,
) -> None:
    """Unless it `is_strict`, a queue or exchange that exists with other settings is skipped."""
    sections, converter = _read(remote, files, is_recursive)
    overview = remote.api.get("overview")
    if "leveret_version" not in overview and overview.get("product_name") != "Leveret":
        raise FatalError(f"{remote.api.address} is not Leveret, and may take a dry run for real")
    request = {section: [entry.content for entry in sections[section]] for section in sections}
    request.setdefault("queues", [])  # An empty export is valid too.
    query = {"strict": "true" if is_strict else "false"} | ({"alter": "true"} if alters else {})
    try:
        steps = remote.api.call("POST", "definitions", request, query | {"dry_run": "true"})
    except RefusalError as error:
        raise FatalError(f"{_located(str(error), sections)} (nothing was changed)") from None
    rows = _outcomes(remote, sections, steps)
    for row in rows:
        if alters and (row["section"], row["result"]) == ("queues", "exists") and row["changes"]:
            _warn_of_alteration(remote, row)
    if not dry_run:
        remote.out.remark("All entries are valid. Declaring them ...")
        try:
            remote.api.call("POST", "definitions", request, query)
        except RefusalError as error:
            raise FatalError(_located(str(error), sections)) from None
    _report(remote, rows, converter.skipped, dry_run)
    if converter.lacks_users and needs_all_users:
        raise FatalError(
            "the users and permissions in the warnings above were left out; "
            "add their Secret or User manifests, or give --skip-missing-users"
        )


def _read(
    remote: CommandContext, files: Sequence[str], is_recursive: bool
) -> tuple[Sections, ManifestConverter]:
    """The entries of all files, and the converter, which knows what it left out."""
    entries: list[DefinitionEntry] = []
    manifests: list[Manifest] = []
    for file in files:
        for document in read_documents(file, is_recursive):
            keys = document.content.keys() if isinstance(document.content, dict) else set()
            if keys & {"apiVersion", "kind", "spec"}:
                manifests += unpack(document.content, document.source, document.place)
            elif keys & set(_SECTIONS):
                entries += _exported_entries(document, remote.named_vhost)
            elif os.path.isdir(file) and not document.source.lower().endswith(".json"):
                # Such as the values of a Helm chart.
                remote.out.remark(f"Skipped {document.place}, which is not a manifest.")
            else:
                raise FatalError(
                    f"{document.place}: expected a manifest with apiVersion, kind and spec, "
                    f"or definitions with any of {', '.join(_COMMON_SECTIONS)}"
                )
    converter, sections = ManifestConverter(manifests, remote.vhost, remote.out), Sections()
    for entry in (*entries, *converter.entries()):
        sections.setdefault(entry.section, []).append(entry)
    return sections, converter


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


def _outcomes(remote: CommandContext, sections: Sections, steps: list[Json]) -> list[Json]:
    """One row for each entry. The cluster has no step for a queue or exchange that exists."""
    by_label, rows = {step["entry"].partition(" ")[0]: step for step in steps}, []
    for section in _SECTIONS:
        for index, entry in enumerate(sections.get(section, ())):
            step = by_label.get(f"{section}[{index}]", {"changes": []})
            result = "new" if step.get("new") else "exists"
            if cause := step.get("skipped"):
                result = "skipped"
                remote.out.warning(f"Skipped {entry.origin}: {cause}.")
            place = {"section": section, "vhost": entry.content.get("vhost")}
            outcome = {"result": result, "changes": step.get("changes")}
            rows.append({**place, "name": _name(entry.content), **outcome})
    return rows


def _warn_of_alteration(remote: CommandContext, row: Json) -> None:
    arguments = {
        change["field"].removeprefix("arguments."): change["new"]
        for change in row["changes"]
        if change["field"].startswith("arguments.")
    }
    route = path("queues/{}/{}", row["vhost"] or remote.vhost, row["name"])
    try:
        effect = remote.api.call("PATCH", route, {"arguments": arguments}, {"dry_run": "true"})
        warnings = [*warnings_about(effect)]
    except RefusalError as error:  # An administrator may import into any vhost.
        warnings = [f"Cannot count the messages that it drops: {error}."]
    for warning in warnings:
        remote.out.warning(f"Queue '{row['name']}': {warning}")


def _report(remote: CommandContext, rows: list[Json], skipped: int, dry_run: bool) -> None:
    columns = ["section", "vhost", "name", "result"]
    if remote.out.is_json:
        remote.out.table(rows, [*columns, "changes"])
    elif dry_run:
        remote.out.table([row | {"changes": _describe(row)} for row in rows], [*columns, "changes"])
    else:
        remote.out.table(rows, columns)
    counts = {
        "in all": len(rows),
        "new": sum(row["result"] == "new" for row in rows),
        "changed": sum(row["result"] == "exists" and bool(row["changes"]) for row in rows),
        "skipped": sum(row["result"] == "skipped" for row in rows) + skipped,
    }
    totals = ", ".join(f"{number:,} {label}" for label, number in counts.items())
    remote.out.remark(f"Dry run: {totals}. Nothing was changed." if dry_run else f"Done: {totals}.")


def _describe(row: Json) -> str:
    """As in `priority: 1 -> 5, pattern: "^a" -> "^b"`. A new entry has no earlier values."""
    if row["changes"] is None:
        return "(this node's release cannot say)"
    sides = ["new"] if row["result"] == "new" else ["old", "new"]
    return ", ".join(
        f"{change['field']}: {' -> '.join(shown_value(change[side]) for side in sides)}"
        for change in row["changes"]
    )


def _name(entry: Json) -> object:
    if "source" in entry:
        return f"{entry['source']} -> {entry.get('destination')} ({entry.get('routing_key', '')})"
    return entry.get("name", entry.get("user"))
