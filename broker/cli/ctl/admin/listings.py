"""Forms that list and show things."""

from typing import Any, NamedTuple

import click

from broker.cli.api import Json, path
from broker.cli.ctl.admin.forms import Action, Forms, name_option, required
from broker.cli.ctl.verbs import Columns
from broker.cli.remote import CommandContext, given_options

forms = Forms()

_POLICY_COLUMNS = "vhost name apply-to definition pattern priority"
_PAGE_SIZE = 100


class _Listing(NamedTuple):
    """Where the API lists something, and which columns are shown by default."""

    route: str
    columns: str
    by_vhost: bool = False  # Whether the route may end in a vhost.


_LISTINGS = {
    "bindings": _Listing("bindings", "source destination routing_key", True),
    "channels": _Listing("channels", "name user"),
    "connections": _Listing("connections", "name user channels"),
    "consumers": _Listing("consumers", "queue.name consumer_tag ack_required prefetch_count", True),
    "deprecated_features": _Listing("deprecated-features", "name deprecation_phase"),
    "exchanges": _Listing("exchanges", "name type", True),
    "feature_flags": _Listing("feature-flags", "name state"),
    "global_parameters": _Listing("global-parameters", "name value"),
    "nodes": _Listing("nodes", "name type mem_used"),
    "operator_policies": _Listing("operator-policies", _POLICY_COLUMNS, True),
    "parameters": _Listing("parameters", "vhost name component value"),
    "permissions": _Listing("permissions", "vhost configure read user write"),
    "policies": _Listing("policies", _POLICY_COLUMNS, True),
    "queues": _Listing("queues", "name messages", True),
    "user_limits": _Listing("user-limits", "user value"),
    "users": _Listing("users", "name hashing_algorithm password_hash tags"),
    "vhost_limits": _Listing("vhost-limits", "vhost value", True),
    "vhosts": _Listing("vhosts", "name messages"),
}


def _with_columns(action: Action) -> Action:
    action = click.option("--columns", default="", metavar="COLUMN,...")(action)
    return click.argument("chosen", nargs=-1, metavar="[COLUMN]...")(action)


def _show(
    remote: CommandContext, items: list[Json], default: str, chosen: tuple[str, ...], columns: str
) -> None:
    if remote.out.is_json and not (chosen or columns):
        remote.out.json(items)
    else:
        Columns(default).show(remote, items, (*chosen, columns))


def _fetch(remote: CommandContext, listing: _Listing, vhost: str | None) -> list[Json]:
    """Of one vhost or of all, in the order that rabbitmqadmin's options ask for."""
    given = given_options(click.get_current_context())
    order = {key: str(given[key]).lower() for key in ("sort", "sort_reverse") if key in given}
    scope = path("/{}", vhost) if listing.by_vhost and vhost is not None else ""
    items = remote.api.get(listing.route + scope, **order)
    return [item for item in items if vhost is None or item.get("vhost", vhost) == vhost]


def _add(
    spellings: str, listing: _Listing, *filters: str, in_vhost: bool = False, **fixed: str
) -> None:
    """Each of `filters` has an option's names. The first is the field by which it selects."""

    @_with_columns
    @click.option("--page", type=click.IntRange(1))
    @click.option("--page-size", type=click.IntRange(1))
    def show(remote: CommandContext, chosen: tuple[str, ...], columns: str, **given: Any) -> None:
        page, size = given.pop("page"), given.pop("page_size")
        wanted = fixed | {key.replace("_", "-"): v for key, v in given.items() if v is not None}
        items = _fetch(remote, listing, remote.vhost if in_vhost else remote.named_vhost)
        items = [item for item in items if all(item.get(key) == wanted[key] for key in wanted)]
        if page or size:
            start = ((page or 1) - 1) * (size or _PAGE_SIZE)
            items = items[start : start + (size or _PAGE_SIZE)]
        _show(remote, items, listing.columns, chosen, columns)

    for names in filters:
        show = click.option(*names.split())(show)
    forms.add(*spellings.split(", "), help=f"Columns by default: {listing.columns}.")(show)


for _noun, _listing in _LISTINGS.items():
    _filters = {"parameters": ["--component"], "user_limits": ["--user --username"]}.get(_noun, [])
    _add(f"list {_noun}", _listing, *_filters)
    if _noun != "consumers":
        _add(f"{_noun} list", _listing, *_filters, in_vhost=_noun in ("queues", "exchanges"))
_add("streams list", _LISTINGS["queues"], in_vhost=True, type="stream")
_add("users permissions", _LISTINGS["permissions"])
_add("users limits", _LISTINGS["user_limits"], "--user --username")
_add("parameters list_all", _LISTINGS["parameters"])
_add("parameters list_in", _LISTINGS["parameters"], "--component", in_vhost=True)
_SHOVELS = _Listing("shovels", "vhost name state node src_uri dest_uri", True)
_add("shovels list_all", _SHOVELS)
_add("shovels list", _SHOVELS, in_vhost=True)
_add("federation list_all_upstreams", _LISTINGS["parameters"], component="federation-upstream")
_add("federation list_all_links", _Listing("federation-links", "id vhost type upstream status uri"))
for _noun in ("policies", "operator_policies"):
    _add(f"{_noun} list_in", _LISTINGS[_noun], "--apply-to --applies-to", in_vhost=True)
_add(
    "list deprecated_features_in_use, deprecated_features list_used",
    _Listing("deprecated-features/used", "name deprecation_phase"),
)


@forms.add("list user_connections", "users connections", "connections list_of_user")
@required("--username", "-u", "user")
@_with_columns
def list_user_connections(remote: CommandContext, user: str, **selection: Any) -> None:
    """List one user's connections."""
    found = remote.api.get(path("connections/username/{}", user))
    _show(remote, found, "name user vhost node", **selection)


@forms.add("queues show", "streams show")
@name_option
@_with_columns
def show_queue(remote: CommandContext, name: str, **selection: Any) -> None:
    """Show one queue or stream."""
    queue = remote.api.get(path("queues/{}/{}", remote.vhost, name))
    _show(remote, [queue], "name type durable arguments policy messages consumers", **selection)


@forms.add("show overview")
@_with_columns
def show_overview(remote: CommandContext, **selection: Any) -> None:
    """Show the cluster's totals."""
    columns = "rabbitmq_version cluster_name queue_totals.messages object_totals.queues"
    _show(remote, [remote.api.get("overview")], columns, **selection)


@forms.add("show churn")
def show_churn(remote: CommandContext) -> None:
    """Show how many connections, channels and queues have come and gone."""
    churn = remote.api.get("overview").get("churn_rates", {})
    remote.out.record({key: value for key, value in churn.items() if not key.endswith("_details")})


@forms.add("show endpoint")
def show_endpoint(remote: CommandContext) -> None:
    """Show the address that commands go to."""
    remote.out.line(remote.api.address)
