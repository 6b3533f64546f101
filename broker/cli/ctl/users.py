"""Verbs about users and their permissions."""

import hashlib
import os
import sys
import time
from base64 import b64encode
from collections.abc import Iterator
from typing import Any

import click

from broker.cli.api import RefusalError, path
from broker.cli.ctl.verbs import Columns, VerbSection, parse_object
from broker.cli.remote import CommandContext
from broker.model.errors import FatalError
from broker.textfiles import decode_text

section = VerbSection("Users and permissions")

_MAX_PASSWORD_BYTES = 1 << 16
_SALT_BYTES = 4

section.listing(
    "list_users", "List users.", "users", Columns("user tags", "limits", {"user": "name"})
)


def read_password(given: str | None) -> str:
    """Return the given password, or else prompt for it or read it from a pipe.

    An argument is optional because other users can see it in the process list.
    """
    if given is None and sys.stdin.isatty():
        given = click.prompt("Password", hide_input=True, confirmation_prompt=True, err=True)
    elif given is None:
        data = sys.stdin.buffer.read(_MAX_PASSWORD_BYTES)
        given = decode_text(data, "the password").partition("\n")[0]
    if not given:
        raise FatalError("the password is empty; clear_password turns off logins by password")
    return given


def _change(remote: CommandContext, user: str, **changes: object) -> None:
    route = path("users/{}", user)
    current = remote.api.get(route)  # A PUT alone would create a misspelt user.
    remote.api.call("PUT", route, {"tags": current["tags"], **changes})


@section.verb()
@click.argument("user")
@click.argument("password", required=False)
@click.option("--pre-hashed-password", is_flag=True, help="PASSWORD is a salted hash, in base64.")
def add_user(
    remote: CommandContext, user: str, password: str | None, pre_hashed_password: bool
) -> None:
    """Create a user, with no tags or permissions."""
    route = path("users/{}", user)
    try:
        remote.api.get(route)
    except RefusalError as error:
        if error.status != 404:
            raise
    else:
        raise FatalError(f"user '{user}' already exists; change_password changes its password")
    field = "password_hash" if pre_hashed_password else "password"
    remote.api.call("PUT", route, {field: read_password(password), "tags": []})
    remote.out.done(f"Added user '{user}'. It needs set_permissions before it can connect.")


@section.verb()
@click.argument("user")
def delete_user(remote: CommandContext, user: str) -> None:
    """Delete a user and its permissions."""
    remote.api.call("DELETE", path("users/{}", user))
    remote.out.done(f"Deleted user '{user}'.")


@section.verb()
@click.argument("user")
@click.argument("password", required=False)
def change_password(remote: CommandContext, user: str, password: str | None) -> None:
    """Give a user a new password."""
    _change(remote, user, password=read_password(password))
    remote.out.done(f"Changed the password of '{user}'.")


@section.verb()
@click.argument("user")
@click.argument("password", required=False)
@click.option("--queue", "queues", multiple=True, metavar="NAME", help="Show the rights to it.")
@click.option("--exchange", "exchanges", multiple=True, metavar="NAME", help="The same.")
def authenticate_user(
    remote: CommandContext,
    user: str,
    password: str | None,
    queues: tuple[str, ...],
    exchanges: tuple[str, ...],
) -> None:
    """Try a password or a token, and show which backend answers and which rights result."""
    asked = {"vhost": remote.vhost, "queues": queues, "exchanges": exchanges}
    body = {"user": user, "password": read_password(password), **asked}
    found = remote.api.call("POST", "auth/trial", body)
    if remote.out.is_json:
        remote.out.json(found)
    else:
        for line in _trial_lines(found):
            remote.out.line(line)


def _trial_lines(found: dict[str, Any]) -> Iterator[str]:
    yield f"User: {found['name']}"
    yield f"Login checked by: {found['login_backend']}"
    yield f"Rights given by: {found['rights_backend']}"
    if found["expires_at"] is not None:
        yield f"Expires in: {found['expires_at'] / 1000 - time.time():.0f} s"
    yield f"Tags: {', '.join(found['tags']) or 'none'}"
    yield f"Vhosts: {', '.join(found['vhosts']) or 'none'}"
    for rule in found["rules"]:
        yield f"Rule: {rule}"
    for each in found["resources"]:
        yield f"Rights to {each['kind']} {each['name']}: {', '.join(each['rights']) or 'none'}"


@section.verb()
@click.argument("user")
def clear_password(remote: CommandContext, user: str) -> None:
    """Turn off a user's logins by password."""
    _change(remote, user, password_hash="")
    remote.out.done(f"Cleared the password of '{user}'.")


@section.verb()
@click.argument("password", required=False)
def hash_password(remote: CommandContext, password: str | None) -> None:
    """Print a salted hash, for a definitions file. This needs no node."""
    remote.out.line(salted_hash(read_password(password), "sha256"))


def salted_hash(password: str, algorithm: str) -> str:
    salt = os.urandom(_SALT_BYTES)
    digest = hashlib.new(algorithm, salt + os.fsencode(password)).digest()
    return b64encode(salt + digest).decode()


@section.verb()
@click.argument("user")
@click.argument("tags", nargs=-1)
def set_user_tags(remote: CommandContext, user: str, tags: tuple[str, ...]) -> None:
    """Replace a user's tags, such as administrator or monitoring."""
    _change(remote, user, tags=",".join(tags))
    remote.out.done(f"Set the tags of '{user}' to [{', '.join(tags)}].")


# Permissions


def _grant(remote: CommandContext, vhosts: list[str], user: str, patterns: dict[str, str]) -> None:
    for vhost in vhosts:
        remote.api.call("PUT", path("permissions/{}/{}", vhost, user), patterns)
    remote.out.done(f"Set the permissions of '{user}' in {', '.join(map(repr, vhosts))}.")


@section.verb()
@click.argument("user")
@click.argument("configure")
@click.argument("write")
@click.argument("read")
def set_permissions(remote: CommandContext, user: str, **patterns: str) -> None:
    """Let a user use a vhost, as far as three patterns of names allow."""
    _grant(remote, [remote.vhost], user, patterns)


@section.verb()
@click.argument("user")
@click.argument("configure")
@click.argument("write")
@click.argument("read")
def set_permissions_globally(remote: CommandContext, user: str, **patterns: str) -> None:
    """The same, in every vhost that exists now."""
    _grant(remote, [vhost["name"] for vhost in remote.api.get("vhosts")], user, patterns)


@section.verb()
@click.argument("user")
def clear_permissions(remote: CommandContext, user: str) -> None:
    """Shut a user out of a vhost."""
    remote.api.call("DELETE", path("permissions/{}/{}", remote.vhost, user))
    remote.out.done(f"Cleared the permissions of '{user}' in '{remote.vhost}'.")


section.listing(
    "list_permissions",
    "List who may use a vhost.",
    "vhosts/{}/permissions",
    Columns("user configure write read"),
)


@section.verb()
@click.argument("user")
def list_user_permissions(remote: CommandContext, user: str) -> None:
    """List the vhosts that a user may use."""
    permissions = remote.api.get(path("users/{}/permissions", user))
    remote.out.table(permissions, ["vhost", "configure", "write", "read"])


@section.verb()
@click.argument("user")
@click.argument("exchange")
@click.argument("write")
@click.argument("read")
def set_topic_permissions(remote: CommandContext, user: str, **permission: str) -> None:
    """Limit a user's routing keys on a topic exchange."""
    remote.api.call("PUT", path("topic-permissions/{}/{}", remote.vhost, user), permission)
    remote.out.done(f"Set the topic permissions of '{user}' on '{permission['exchange']}'.")


@section.verb()
@click.argument("user")
@click.argument("exchange", required=False)
def clear_topic_permissions(remote: CommandContext, user: str, exchange: str | None) -> None:
    """Lift those limits, on one exchange or on all."""
    route = path("topic-permissions/{}/{}", remote.vhost, user)
    remote.api.call("DELETE", route if exchange is None else route + path("/{}", exchange))
    remote.out.done(f"Cleared topic permissions of '{user}' in '{remote.vhost}'.")


section.listing(
    "list_topic_permissions",
    "List a vhost's topic permissions.",
    "vhosts/{}/topic-permissions",
    Columns("user exchange write read"),
)


@section.verb()
@click.argument("user")
def list_user_topic_permissions(remote: CommandContext, user: str) -> None:
    """List a user's topic permissions."""
    permissions = remote.api.get(path("users/{}/topic-permissions", user))
    remote.out.table(permissions, ["vhost", "exchange", "write", "read"])


# Limits


@section.verb()
@click.argument("user")
@click.argument("definition")
def set_user_limits(remote: CommandContext, user: str, definition: str) -> None:
    """Set max-connections or max-channels, given as JSON."""
    for limit, value in parse_object(definition, "the definition").items():
        remote.api.call("PUT", path("user-limits/{}/{}", user, limit), {"value": value})
    remote.out.done(f"Set the limits of '{user}'.")


@section.verb()
@click.argument("user")
@click.argument("limit", metavar="LIMIT|all")
def clear_user_limits(remote: CommandContext, user: str, limit: str) -> None:
    """Lift one of a user's limits, or all."""
    for name in remote.api.get(path("users/{}", user))["limits"] if limit == "all" else [limit]:
        remote.api.call("DELETE", path("user-limits/{}/{}", user, name))
    remote.out.done(f"Cleared limits of '{user}'.")


@section.verb()
@click.option("--user", help="Only this user's.")
@click.option("--global", is_flag=True, expose_value=False, help="Everyone's: the default.")
def list_user_limits(remote: CommandContext, user: str | None) -> None:
    """List users' limits."""
    limits = remote.api.get("user-limits" if user is None else path("user-limits/{}", user))
    Columns("user limits", fields={"limits": "value"}).show(remote, limits)
