"""Listings whose values rabbitmqctl prints as JSON, which Ansible's modules then parse."""

import json

import click

from broker.cli.api import path
from broker.cli.ctl.verbs import Columns, VerbSection
from broker.cli.rabbitmq.context import LocalContext

section = VerbSection("Limits and parameters, as JSON")


def _compact(value: object) -> str:
    return json.dumps(value, separators=(",", ":"))


def _show_limits(remote: LocalContext, kind: str, name: str | None, when_none: str) -> None:
    """The limits of one user or vhost are a bare object, and those of all are a table."""
    found = remote.api.get(f"{kind}-limits" + (path("/{}", name) if name else ""))
    if name is None or remote.out.is_json:
        Columns(f"{kind} limits", fields={"limits": "value"}).show(remote, found)
    else:
        remote.out.line(_compact(found[0]["value"]) if found else when_none)


@section.verb()
@click.option("--user", help="Only this user's.")
@click.option("--global", is_flag=True, expose_value=False, help="Everyone's: the default.")
def list_user_limits(remote: LocalContext, user: str | None) -> None:
    """List users' limits."""
    _show_limits(remote, "user", user, when_none="{}")


@section.verb()
@click.option("--global", "everywhere", is_flag=True, help="Those of every vhost.")
def list_vhost_limits(remote: LocalContext, everywhere: bool) -> None:
    """List a vhost's limits."""
    _show_limits(remote, "vhost", None if everywhere else remote.vhost, when_none="")


@section.verb()
def list_global_parameters(remote: LocalContext) -> None:
    """List the values that are stored for the whole cluster."""
    found = remote.api.get("global-parameters")
    if not remote.out.is_json:
        found = [each | {"value": _compact(each["value"])} for each in found]
    remote.out.table(found, ["name", "value"])
