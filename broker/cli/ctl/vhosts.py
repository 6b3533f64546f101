"""Verbs about virtual hosts."""

from collections.abc import Callable

import click

from broker.cli.api import path
from broker.cli.ctl.verbs import Columns, VerbSection, parse_object
from broker.cli.remote import CommandContext

section = VerbSection("Virtual hosts")

section.listing(
    "list_vhosts",
    "List vhosts.",
    "vhosts",
    Columns("name", "description tags default_queue_type messages cluster_state tracing"),
)


def _with_metadata(function: Callable[..., None]) -> Callable[..., None]:
    for decorate in (
        click.option("--default-queue-type", metavar="classic|quorum|stream"),
        click.option("--tags", metavar="TAG,..."),
        click.option("--description", metavar="TEXT"),
        click.argument("name", metavar="VHOST"),
    ):
        function = decorate(function)
    return function


def _put(remote: CommandContext, name: str, metadata: dict[str, str | None]) -> None:
    given = {key: value for key, value in metadata.items() if value is not None}
    remote.api.call("PUT", path("vhosts/{}", name), given)


@section.verb()
@_with_metadata
def add_vhost(remote: CommandContext, name: str, **metadata: str | None) -> None:
    """Create a vhost, in which you get every permission."""
    _put(remote, name, metadata)
    remote.out.done(f"Added vhost '{name}'.")


@section.verb()
@_with_metadata
def update_vhost_metadata(remote: CommandContext, name: str, **metadata: str | None) -> None:
    """Change a vhost's description, tags or default queue type."""
    remote.api.get(path("vhosts/{}", name))  # A PUT alone would create a misspelt one.
    _put(remote, name, metadata)
    remote.out.done(f"Updated vhost '{name}'.")


@section.verb()
@click.argument("name", metavar="VHOST")
@click.argument("tags", nargs=-1)
def set_vhost_tags(remote: CommandContext, name: str, tags: tuple[str, ...]) -> None:
    """Replace a vhost's tags."""
    remote.api.get(path("vhosts/{}", name))
    _put(remote, name, {"tags": ",".join(tags)})
    remote.out.done(f"Set the tags of vhost '{name}' to [{', '.join(tags)}].")


@section.verb()
@click.argument("name", metavar="VHOST")
def delete_vhost(remote: CommandContext, name: str) -> None:
    """Delete a vhost and everything in it."""
    remote.api.call("DELETE", path("vhosts/{}", name))
    remote.out.done(f"Deleted vhost '{name}'.")


def _set_tracing(remote: CommandContext, is_traced: bool) -> None:
    remote.api.get(route := path("vhosts/{}", remote.vhost))
    remote.api.call("PUT", route, {"tracing": is_traced})


@section.verb()
def trace_on(remote: CommandContext) -> None:
    """Copy a vhost's publishes and deliveries to its amq.rabbitmq.trace."""
    _set_tracing(remote, True)
    remote.out.done(f"Tracing vhost '{remote.vhost}' on every node, until trace_off.")


@section.verb()
def trace_off(remote: CommandContext) -> None:
    """Stop tracing a vhost."""
    _set_tracing(remote, False)
    remote.out.done(f"Stopped tracing vhost '{remote.vhost}'.")


def _replace_limits(remote: CommandContext, limits: dict[str, object]) -> None:
    for limit, value in limits.items():
        remote.api.call("PUT", path("vhost-limits/{}/{}", remote.vhost, limit), {"value": value})
    for entry in remote.api.get(path("vhost-limits/{}", remote.vhost)):
        for limit in entry["value"].keys() - limits.keys():
            remote.api.call("DELETE", path("vhost-limits/{}/{}", remote.vhost, limit))


@section.verb()
@click.argument("definition")
def set_vhost_limits(remote: CommandContext, definition: str) -> None:
    """Replace a vhost's max-connections and max-queues, given as JSON."""
    _replace_limits(remote, parse_object(definition, "the definition"))
    remote.out.done(f"Set the limits of vhost '{remote.vhost}'.")


@section.verb()
def clear_vhost_limits(remote: CommandContext) -> None:
    """Lift a vhost's limits."""
    _replace_limits(remote, {})
    remote.out.done(f"Cleared the limits of vhost '{remote.vhost}'.")


@section.verb()
@click.option("--global", "everywhere", is_flag=True, help="Those of every vhost.")
def list_vhost_limits(remote: CommandContext, everywhere: bool) -> None:
    """List a vhost's limits."""
    route = "vhost-limits" if everywhere else path("vhost-limits/{}", remote.vhost)
    Columns("vhost limits", fields={"limits": "value"}).show(remote, remote.api.get(route))
