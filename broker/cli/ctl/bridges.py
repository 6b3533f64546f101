"""Verbs about shovels and federation. `set_parameter` defines them."""

import click

from broker.cli.api import Json, path
from broker.cli.ctl.verbs import Columns, VerbSection
from broker.cli.remote import CommandContext
from broker.model.errors import FatalError

section = VerbSection("Shovels and federation")

SHOVEL, UPSTREAM = "shovel", "federation-upstream"

_SHOVEL_COLUMNS = Columns(
    "vhost name state node source destination forwarded termination_reason",
    "type last_changed source_queue source_exchange destination_queue destination_exchange "
    "pending remaining exactly_once",
    {
        "termination_reason": "reason",
        "last_changed": "timestamp",
        **{
            f"{name}{ending}": f"{field}{ending or '_uri'}"
            for name, field in (("source", "src"), ("destination", "dest"))
            for ending in ("", "_protocol", "_queue", "_exchange", "_exchange_key")
        },
    },
)
_LINK_COLUMNS = Columns(
    "id vhost type exchange queue upstream status node uri error",
    "upstream_exchange upstream_queue last_changed forwarded pending",
    {"last_changed": "timestamp"},
)


def _listed(remote: CommandContext, route: str, ending: str = "") -> list[Json]:
    """As in RabbitMQ, these listings cover all vhosts unless one is named."""
    vhost = "" if remote.named_vhost is None else path("/{}", remote.vhost)
    found: list[Json] = remote.api.get(route + vhost + ending)
    return found


@section.verb(epilog=_SHOVEL_COLUMNS.describe())
@click.argument("chosen", nargs=-1, metavar="[COLUMN]...")
def shovel_status(remote: CommandContext, chosen: tuple[str, ...]) -> None:
    """List the cluster's shovels."""
    _SHOVEL_COLUMNS.show(remote, _listed(remote, "shovels"), chosen)


@section.verb()
@click.argument("name")
def restart_shovel(remote: CommandContext, name: str) -> None:
    """Make a shovel connect anew."""
    remote.api.call("DELETE", path("shovels/vhost/{}/{}/restart", remote.vhost, name))
    remote.out.done(f"Restarted shovel '{name}' in vhost '{remote.vhost}'.")


@section.verb()
@click.argument("name")
@click.option("--force", is_flag=True, expose_value=False, hidden=True)
def delete_shovel(remote: CommandContext, name: str) -> None:
    """Delete a shovel. Its queues stay."""
    remote.api.call("DELETE", path("shovels/vhost/{}/{}", remote.vhost, name))
    remote.out.done(f"Deleted shovel '{name}' in vhost '{remote.vhost}'.")


@section.verb(epilog=_LINK_COLUMNS.describe())
@click.argument("chosen", nargs=-1, metavar="[COLUMN]...")
@click.option("--only-down", is_flag=True, help="Only those that have failed or are stopped.")
def federation_status(remote: CommandContext, chosen: tuple[str, ...], only_down: bool) -> None:
    """List the cluster's federation links."""
    links = _listed(remote, "federation-links", "/state/down" if only_down else "")
    _LINK_COLUMNS.show(remote, links, chosen)


@section.verb()
@click.argument("link_id")
def restart_federation_link(remote: CommandContext, link_id: str) -> None:
    """Make a link connect anew. federation_status shows its id."""
    found = [link for link in _listed(remote, "federation-links") if link["id"] == link_id]
    if not found:
        raise FatalError(f"there is no federation link with the id '{link_id}'")
    place = found[0]["vhost"], link_id, found[0]["node"] or "any"
    remote.api.call("DELETE", path("federation-links/vhost/{}/{}/{}/restart", *place))
    remote.out.done(f"Restarted federation link {link_id}.")


def _declare_verbs(action: str, done: str) -> None:
    def switch(remote: CommandContext, component: str, vhost: str, name: str) -> None:
        remote.api.call("POST", path("parameters/{}/{}/{}/" + action, component, vhost, name))
        remote.out.done(f"{done} {component.replace('-', ' ')} '{name}' in vhost '{vhost}'.")

    @section.verb(f"{action}_shovel", f"{action.title()} a shovel.")
    @click.argument("name")
    def switch_shovel(remote: CommandContext, name: str) -> None:
        switch(remote, SHOVEL, remote.vhost, name)

    @section.verb(f"{action}_federation_upstream", f"{action.title()} all links to an upstream.")
    @click.argument("name")
    def switch_upstream(remote: CommandContext, name: str) -> None:
        switch(remote, UPSTREAM, remote.vhost, name)

    help = f"{action.title()} all shovels and links, of every vhost unless one is named."

    @section.verb(f"{action}_bridges", help)
    def switch_all(remote: CommandContext) -> None:
        due = [
            (component, each["vhost"], each["name"])
            for component in (SHOVEL, UPSTREAM)
            for each in _listed(remote, f"parameters/{component}")
            if each.get("stopped", False) != (action == "stop")
        ]
        for bridge in due:
            switch(remote, *bridge)
        if not due:
            remote.out.remark(f"There is no shovel or federation upstream to {action}.")


_declare_verbs("start", "Started")
_declare_verbs("stop", "Stopped")
