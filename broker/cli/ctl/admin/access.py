"""Forms about users, permissions and limits."""

import click

from broker.cli.api import path
from broker.cli.ctl.admin.forms import (
    Forms,
    declare,
    delete,
    idempotent_option,
    name_option,
    required,
)
from broker.cli.ctl.users import salted_hash
from broker.cli.remote import CommandContext

forms = Forms()

_HASHING_PREFIX = "rabbit_password_hashing_"
_user = required("--user", "--username", "user")
_value = required("--value", type=int)


def _algorithm(_ctx: click.Context, _option: click.Parameter, text: str | None) -> str | None:
    """Version 1 writes rabbit_password_hashing_sha256, and version 2 SHA256 or SHA-256."""
    name = text and text.lower().removeprefix(_HASHING_PREFIX).replace("-", "")
    if name not in (None, "sha256", "sha512", "md5"):
        raise click.BadParameter("it must be SHA256, SHA512 or MD5")
    return name


_hashing = click.option("--hashing-algorithm", "algorithm", callback=_algorithm)


@forms.add("declare user", "users declare")
@name_option
@click.option("--password")
@click.option("--password-hash")
@_hashing
@click.option("--tags", default="", metavar="TAG,...")
def declare_user(
    remote: CommandContext,
    name: str,
    password: str | None,
    password_hash: str | None,
    algorithm: str | None,
    tags: str,
) -> None:
    """Create a user, or replace its password and tags."""
    if (password is None and password_hash is None) or (password and password_hash):
        raise click.UsageError("give either a password or its hash")
    if password:
        password_hash = salted_hash(password, algorithm := algorithm or "sha256")
    hashing = algorithm and _HASHING_PREFIX + algorithm
    body = {"password_hash": password_hash or "", "hashing_algorithm": hashing, "tags": tags}
    declare(remote, "user", path("users/{}", name), body)


@forms.add("delete user", "users delete")
@name_option
@idempotent_option
def delete_user(remote: CommandContext, name: str, idempotently: bool) -> None:
    """Delete a user and its permissions."""
    delete(remote, "user", path("users/{}", name), idempotently)


@forms.add("passwords salt_and_hash")
@click.argument("password")
@_hashing
def salt_and_hash(remote: CommandContext, password: str, algorithm: str | None) -> None:
    """Print a salted hash. This needs no node."""
    remote.out.record({"password_hash": salted_hash(password, algorithm or "sha256")})


@forms.add("declare permission", "declare permissions", "permissions declare")
@_user
@required("--configure")
@required("--write")
@required("--read")
def declare_permission(remote: CommandContext, user: str, **patterns: str) -> None:
    """Let a user use a vhost, as far as three patterns of names allow."""
    declare(remote, "permission", path("permissions/{}/{}", remote.vhost, user), patterns)


@forms.add("delete permission", "delete permissions", "permissions delete")
@_user
@idempotent_option
def delete_permission(remote: CommandContext, user: str, idempotently: bool) -> None:
    """Shut a user out of a vhost."""
    delete(remote, "permission", path("permissions/{}/{}", remote.vhost, user), idempotently)


@forms.add("declare vhost_limit", "vhost_limits declare")
@name_option
@_value
def declare_vhost_limit(remote: CommandContext, name: str, value: int) -> None:
    """Set max-connections or max-queues."""
    declare(remote, "vhost_limit", path("vhost-limits/{}/{}", remote.vhost, name), {"value": value})


@forms.add("delete vhost_limit", "vhost_limits delete")
@name_option
@idempotent_option
def delete_vhost_limit(remote: CommandContext, name: str, idempotently: bool) -> None:
    """Lift one of a vhost's limits."""
    delete(remote, "vhost_limit", path("vhost-limits/{}/{}", remote.vhost, name), idempotently)


@forms.add("declare user_limit", "user_limits declare")
@_user
@name_option
@_value
def declare_user_limit(remote: CommandContext, user: str, name: str, value: int) -> None:
    """Set max-connections or max-channels."""
    declare(remote, "user_limit", path("user-limits/{}/{}", user, name), {"value": value})


@forms.add("delete user_limit", "user_limits delete")
@_user
@name_option
@idempotent_option
def delete_user_limit(remote: CommandContext, user: str, name: str, idempotently: bool) -> None:
    """Lift one of a user's limits."""
    delete(remote, "user_limit", path("user-limits/{}/{}", user, name), idempotently)
