"""Forms about policies and parameters."""

from collections.abc import Callable
from typing import Any

import click

from broker.cli.api import Json, path
from broker.cli.ctl.admin.forms import (
    Action,
    Forms,
    declare,
    delete,
    idempotent_option,
    json_option,
    name_option,
    required,
)
from broker.cli.remote import CommandContext

forms = Forms()

_ONE, _IN_VHOST, _ALL = "/{}/{}", "/{}", ""  # The ends of the routes to policies.
_TERMS = ("pattern", "apply-to", "priority", "definition")
_OVERRIDE_PRIORITY_STEP, _BLANKET_PRIORITY = 100, -20

_definition = json_option("--definition", required=True)
_apply_to = click.option("--apply-to", "--applies-to", metavar="KIND")
_value = json_option("--value", is_object=False, required=True)
_component = required("--component")

Edit = Callable[..., Json]  # It takes a definition and the form's options.


def _put(remote: CommandContext, route: str, policy: Json) -> None:
    target = path(route + "/{}/{}", policy["vhost"], policy["name"])
    declare(remote, "policy", target, {key: policy[key] for key in _TERMS})


def _patched(current: Json, definition: Json) -> Json:
    return current | definition


def _with_key(current: Json, definition_key: str, new_value: Any) -> Json:
    return current | {definition_key: new_value}


def _without_keys(current: Json, definition_keys: str) -> Json:
    unwanted = [key.strip() for key in definition_keys.split(",")]
    return {key: value for key, value in current.items() if key not in unwanted}


def _add_edit(
    spelling: str, route: str, scope: str, edit: Edit, *options: Callable[[Action], Action]
) -> None:
    def change(remote: CommandContext, **given: Any) -> None:
        names = [remote.vhost, given.pop("name", "")][: scope.count("{}")]
        found = remote.api.get(path(route + scope, *names))
        for policy in found if isinstance(found, list) else [found]:
            if (definition := edit(policy["definition"], **given)) != policy["definition"]:
                _put(remote, route, policy | {"definition": definition})

    action: Action = change
    for decorate in (*options, *([name_option] if scope == _ONE else [])):
        action = decorate(action)
    forms.add(spelling, help="Change some keys of definitions, and keep the others.")(action)


def _add_forms(noun: str, plural: str) -> None:
    route = plural.replace("_", "-")
    spellings = f"declare {noun}", f"{plural} declare", f"{plural} set", f"{plural} update"

    @forms.add(*spellings, help="Create or replace a policy.")
    @name_option
    @required("--pattern")
    @_definition
    @_apply_to
    @click.option("--priority", type=int, default=0)
    def declare_policy(remote: CommandContext, apply_to: str | None, **policy: Any) -> None:
        _put(remote, route, {**policy, "vhost": remote.vhost, "apply-to": apply_to})

    @forms.add(f"delete {noun}", f"{plural} delete", help="Delete a policy.")
    @name_option
    @idempotent_option
    def delete_policy(remote: CommandContext, name: str, idempotently: bool) -> None:
        delete(remote, "policy", path(route + _ONE, remote.vhost, name), idempotently)

    new = required("--definition-key"), json_option("--new-value", is_object=False, required=True)
    keys = required("--definition-keys", metavar="KEY,...")
    _add_edit(f"{plural} patch", route, _ONE, _patched, _definition)
    _add_edit(f"{plural} update_definition", route, _ONE, _with_key, *new)
    _add_edit(f"{plural} update_definitions_of_all_in", route, _IN_VHOST, _with_key, *new)
    _add_edit(f"{plural} update_definitions_of_all", route, _ALL, _with_key, *new)
    _add_edit(f"{plural} delete_definition_keys", route, _ONE, _without_keys, keys)
    _add_edit(f"{plural} delete_definition_keys_from_all_in", route, _IN_VHOST, _without_keys, keys)
    _add_edit(f"{plural} delete_definition_keys_from_all", route, _ALL, _without_keys, keys)


_add_forms("policy", "policies")
_add_forms("operator_policy", "operator_policies")


@forms.add("policies declare_override")
@name_option
@click.option("--override-name", help="Default: overrides.NAME.")
@_definition
def declare_override(
    remote: CommandContext, name: str, override_name: str | None, definition: Json
) -> None:
    """Copy a policy with a higher priority and further keys."""
    policy = remote.api.get(path("policies/{}/{}", remote.vhost, name))
    policy["name"] = override_name or f"overrides.{name}"
    policy["priority"] += _OVERRIDE_PRIORITY_STEP
    policy["definition"] |= definition
    _put(remote, "policies", policy)


@forms.add("policies declare_blanket")
@name_option
@_apply_to
@_definition
def declare_blanket(remote: CommandContext, apply_to: str | None, **policy: Any) -> None:
    """Create a policy for whatever no other policy matches."""
    others = remote.api.get(path("policies/{}", remote.vhost))
    priority = min([_BLANKET_PRIORITY, *(other["priority"] - 1 for other in others)])
    terms = {"pattern": ".*", "apply-to": apply_to, "priority": priority}
    _put(remote, "policies", {**policy, **terms, "vhost": remote.vhost})


# Parameters


@forms.add("declare parameter", "parameters declare", "parameters set")
@_component
@name_option
@_value
def declare_parameter(remote: CommandContext, component: str, name: str, value: Any) -> None:
    """Store a JSON value for a component of a vhost."""
    route = path("parameters/{}/{}/{}", component, remote.vhost, name)
    declare(remote, "parameter", route, {"value": value})


@forms.add("delete parameter", "parameters delete", "parameters clear")
@_component
@name_option
@idempotent_option
def delete_parameter(remote: CommandContext, component: str, name: str, idempotently: bool) -> None:
    """Delete such a value."""
    route = path("parameters/{}/{}/{}", component, remote.vhost, name)
    delete(remote, "parameter", route, idempotently)


@forms.add("global_parameters declare", "global_parameters set")
@name_option
@_value
def declare_global_parameter(remote: CommandContext, name: str, value: Any) -> None:
    """Store a JSON value for the whole cluster."""
    declare(remote, "parameter", path("global-parameters/{}", name), {"value": value})


@forms.add("global_parameters delete", "global_parameters clear")
@name_option
@idempotent_option
def delete_global_parameter(remote: CommandContext, name: str, idempotently: bool) -> None:
    """Delete such a value."""
    delete(remote, "parameter", path("global-parameters/{}", name), idempotently)
