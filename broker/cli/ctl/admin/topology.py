"""Forms that declare and delete vhosts, queues, streams, exchanges and bindings."""

import re
from typing import Any

import click

from broker.cli.api import Json, RefusalError, path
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
from broker.cli.ctl.verbs import RegexParameter
from broker.cli.remote import CommandContext
from broker.model.errors import FatalError

forms = Forms()

_arguments = json_option("--arguments", default="{}")
_durable = click.option("--durable", type=bool, default=True, show_default=True)
_auto_delete = click.option("--auto-delete", type=bool, default=False, show_default=True)


@forms.add("declare vhost", "vhosts declare")
@name_option
@click.option("--default-queue-type", metavar="classic|quorum|stream")
@click.option("--description")
@click.option("--tracing", is_flag=True)
def declare_vhost(remote: CommandContext, name: str, tracing: bool, **metadata: str | None) -> None:
    """Create or change a vhost."""
    declare(remote, "vhost", path("vhosts/{}", name), {**metadata, "tracing": tracing or None})


def _declare_queue(remote: CommandContext, name: str, body: Json, implied: Json) -> None:
    """`implied` has the arguments that other options stand for."""
    for key, value in implied.items():
        if value is not None and body["arguments"].setdefault(key, value) != value:
            raise FatalError(f"the argument {key} contradicts {value!r}")
    route = path("queues/{}/{}", remote.vhost, name)
    declare(remote, "queue", route, body | {"node": remote.named_node})


@forms.add("declare queue", "queues declare")
@name_option
@click.option("--type", "--queue-type", "kind", metavar="classic|quorum|stream")
@_durable
@_auto_delete
@_arguments
def declare_queue(remote: CommandContext, name: str, kind: str | None, **body: Any) -> None:
    """Create a queue. Without a type, it has the vhost's default."""
    _declare_queue(remote, name, body, {"x-queue-type": kind})


@forms.add("declare stream", "streams declare")
@name_option
@click.option("--expiration", "max_age", metavar="AGE", help="As in 12h or 7D.")
@click.option("--max-length-bytes", type=int)
@click.option("--stream-max-segment-size-bytes", type=int)
@_arguments
def declare_stream(remote: CommandContext, name: str, arguments: Json, **limits: Any) -> None:
    """Create a stream."""
    implied = {f"x-{key.replace('_', '-')}": value for key, value in limits.items()}
    body = {"durable": True, "arguments": arguments}
    _declare_queue(remote, name, body, implied | {"x-queue-type": "stream"})


@forms.add("declare exchange", "exchanges declare")
@name_option
@click.option("--type", default="direct", show_default=True)
@_durable
@_auto_delete
@click.option("--internal", type=bool, default=False, show_default=True)
@_arguments
def declare_exchange(remote: CommandContext, name: str, **body: Any) -> None:
    """Create an exchange."""
    declare(remote, "exchange", path("exchanges/{}/{}", remote.vhost, name), body)


@forms.add("purge queue", "queues purge")
@name_option
def purge_queue(remote: CommandContext, name: str) -> None:
    """Remove a queue's ready messages."""
    remote.api.call("DELETE", path("queues/{}/{}/contents", remote.vhost, name))
    remote.out.done("queue purged")


def _route(remote: CommandContext, noun: str, *name: str) -> str:
    """Of one thing, or without a name of the list of them."""
    kind = {"vhost": "vhosts", "exchange": "exchanges"}.get(noun, "queues")
    names = name if noun == "vhost" else (remote.vhost, *name)
    return path(kind + "/{}" * len(names), *names)


def _add_deletion(noun: str) -> None:
    @forms.add(f"delete {noun}", f"{noun}s delete", help=f"Delete the {noun}.")
    @name_option
    @idempotent_option
    def delete_one(remote: CommandContext, name: str, idempotently: bool) -> None:
        delete(remote, noun, _route(remote, noun, name), idempotently)


def _add_bulk_deletion(noun: str) -> None:
    @forms.add(f"{noun}s delete_multiple", help=f"Delete each {noun} whose name matches.")
    @required("--name-pattern", type=RegexParameter())
    @click.option("--approve", is_flag=True, help="Needed, unless this is a dry run.")
    @click.option("--dry-run", is_flag=True, help="Only list them.")
    @idempotent_option
    def delete_many(remote: CommandContext, name_pattern: re.Pattern[str], **flags: bool) -> None:
        if not (flags["approve"] or flags["dry_run"]):
            raise click.UsageError("this deletes messages, so it needs --approve or --dry-run")
        listed = remote.api.get(_route(remote, noun), columns="name")
        doomed = [each for each in listed if name_pattern.search(each["name"])]
        doomed = [each for each in doomed if (noun, each["name"]) != ("vhost", "/")]
        remote.out.table(doomed, ["name"])
        for each in () if flags["dry_run"] else doomed:
            delete(remote, noun, _route(remote, noun, each["name"]), flags["idempotently"])


for _noun in ("vhost", "queue", "stream", "exchange"):
    _add_deletion(_noun)
for _noun in ("vhost", "queue"):
    _add_bulk_deletion(_noun)


def _add_protection(word: str, method: str) -> None:
    @forms.add(f"vhosts {word}_deletion_protection", help=f"{word.title()} a vhost's protection.")
    @name_option
    def change(remote: CommandContext, name: str) -> None:
        remote.api.call(method, path("vhosts/{}/deletion/protection", name))
        remote.out.done(f"protection {word}d")


_add_protection("enable", "POST")
_add_protection("disable", "DELETE")


# Bindings


def _with_binding(action: Action) -> Action:
    kinds = click.Choice(["queue", "exchange", "q", "e"])
    for decorate in (
        _arguments,
        click.option("--routing-key", default=""),
        click.option("--destination-type", type=kinds, default="queue", show_default=True),
        required("--destination"),
        required("--source"),
    ):
        action = decorate(action)
    return action


def _between(remote: CommandContext, source: str, destination_type: str, destination: str) -> str:
    return path("bindings/{}/e/{}/{}/{}", remote.vhost, source, destination_type[0], destination)


@forms.add("declare binding", "bindings declare", "exchanges bind")
@_with_binding
def bind(remote: CommandContext, routing_key: str, arguments: Json, **ends: str) -> None:
    """Bind a queue or an exchange to an exchange."""
    body = {"routing_key": routing_key, "arguments": arguments}
    remote.api.call("POST", _between(remote, **ends), body)
    remote.out.done("binding declared")


@forms.add("delete binding", "bindings delete", "exchanges unbind")
@_with_binding
@click.option("--properties-key", help="As `list bindings` shows it, instead of the last two.")
@idempotent_option
def unbind(
    remote: CommandContext,
    routing_key: str,
    arguments: Json,
    properties_key: str | None,
    idempotently: bool,
    **ends: str,
) -> None:
    """Remove a binding."""
    route = _between(remote, **ends)
    try:
        key = properties_key or _properties_key(remote.api.get(route), routing_key, arguments)
    except RefusalError as error:
        if error.status != 404 or not idempotently:
            raise
        remote.out.done("binding deleted")
    else:
        delete(remote, "binding", route + path("/{}", key), idempotently)


def _properties_key(bindings: list[Json], routing_key: str, arguments: Json) -> str:
    for binding in bindings:
        if (binding["routing_key"], binding["arguments"]) == (routing_key, arguments):
            return str(binding["properties_key"])
    raise RefusalError(404, "no binding between them has that routing key and those arguments")
