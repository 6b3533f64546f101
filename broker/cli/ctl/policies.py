"""Verbs about policies and parameters."""

import click

from broker.cli.api import path
from broker.cli.ctl.alterations import preview_policy
from broker.cli.ctl.verbs import Columns, VerbSection, parse_json, parse_object
from broker.cli.remote import CommandContext

section = VerbSection("Policies and parameters")


def _declare_verbs(noun: str, plural: str, route: str) -> None:
    @section.verb(f"set_{noun}".replace(" ", "_"), f"Create or replace the {noun} NAME.")
    @click.argument("name")
    @click.argument("pattern")
    @click.argument("definition")
    @click.option("--priority", type=int, default=0, help="Of those that match, the highest wins.")
    @click.option(
        "--apply-to",
        metavar="KIND",
        help="all, exchanges, queues, classic_queues, quorum_queues or streams.",
    )
    @click.option("--dry-run", is_flag=True, help="Only show what it would change and drop.")
    def set_policy(
        remote: CommandContext,
        name: str,
        pattern: str,
        definition: str,
        priority: int,
        apply_to: str | None,
        dry_run: bool,
    ) -> None:
        keys = parse_object(definition, "the definition")
        policy = {"pattern": pattern, "definition": keys, "priority": priority}
        if apply_to is not None:
            policy["apply-to"] = apply_to
        place = path(route + "/{}/{}", remote.vhost, name)
        if dry_run:
            preview_policy(remote, place, policy)
            return
        remote.api.call("PUT", place, policy)
        remote.out.done(f"Set {noun} '{name}' in vhost '{remote.vhost}'.")

    @section.verb(f"clear_{noun}".replace(" ", "_"), f"Delete the {noun} NAME.")
    @click.argument("name")
    def clear_policy(remote: CommandContext, name: str) -> None:
        remote.api.call("DELETE", path(route + "/{}/{}", remote.vhost, name))
        remote.out.done(f"Cleared {noun} '{name}' in vhost '{remote.vhost}'.")

    columns = Columns("vhost name pattern apply-to definition priority")
    name = f"list_{plural}".replace(" ", "_")
    section.listing(name, f"List a vhost's {plural}.", route + "/{}", columns)


_declare_verbs("policy", "policies", "policies")
_declare_verbs("operator policy", "operator policies", "operator-policies")


@section.verb()
@click.argument("name")
@click.argument("value")
def set_global_parameter(remote: CommandContext, name: str, value: str) -> None:
    """Store a JSON value for the whole cluster."""
    body = {"value": parse_json(value, "the value")}
    remote.api.call("PUT", path("global-parameters/{}", name), body)
    remote.out.done(f"Set global parameter '{name}'.")


@section.verb()
@click.argument("name")
def clear_global_parameter(remote: CommandContext, name: str) -> None:
    """Delete such a value."""
    remote.api.call("DELETE", path("global-parameters/{}", name))
    remote.out.done(f"Cleared global parameter '{name}'.")


section.listing(
    "list_global_parameters", "List such values.", "global-parameters", Columns("name value")
)


@section.verb()
@click.argument("component")
@click.argument("name")
@click.argument("value")
def set_parameter(remote: CommandContext, component: str, name: str, value: str) -> None:
    """Store a JSON value for a component of a vhost."""
    route = path("parameters/{}/{}/{}", component, remote.vhost, name)
    remote.api.call("PUT", route, {"value": parse_json(value, "the value")})
    remote.out.done(f"Set parameter '{name}' in vhost '{remote.vhost}'.")


@section.verb()
@click.argument("component")
@click.argument("name")
def clear_parameter(remote: CommandContext, component: str, name: str) -> None:
    """Delete a component's value from a vhost."""
    remote.api.call("DELETE", path("parameters/{}/{}/{}", component, remote.vhost, name))
    remote.out.done(f"Cleared parameter '{name}' in vhost '{remote.vhost}'.")


@section.verb()
def list_parameters(remote: CommandContext) -> None:
    """List a vhost's parameters."""
    found = [each for each in remote.api.get("parameters") if each["vhost"] == remote.vhost]
    remote.out.table(found, ["component", "name", "value"])
