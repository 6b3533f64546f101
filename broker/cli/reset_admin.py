"""`leveret reset_admin`: regain administrator access through a node's data directory."""

import os
import time
from pathlib import Path
from typing import TYPE_CHECKING

import click

from broker.cli.ctl.users import read_password
from broker.model.errors import FatalError

if TYPE_CHECKING:
    from storage.disk import Disk

_MAX_NAME_BYTES = 255
_POLL_S = 0.1


@click.command("reset_admin")
@click.argument("data_dir", type=click.Path(path_type=Path))
@click.argument("user")
@click.option(
    "--timeout",
    type=click.FloatRange(0),
    default=30,
    show_default=True,
    metavar="SECONDS",
    help="How long to wait for a running node.",
)
def reset_admin(data_dir: Path, user: str, timeout: float) -> None:
    """Make USER an administrator with a new password, when nobody can log in as one.

    The password is asked for, or read from a pipe. USER is created if it does not exist, and
    nothing else changes. The node of DATA_DIR may be running, and needs a majority of its cluster.
    """
    from random import SystemRandom

    from broker.auth.passwords import HASHING, PasswordHasher
    from broker.node.admin_reset import leave_request, pending_request
    from storage.directory import MARKER
    from storage.disk import LocalDisk
    from storage.errors import StorageError

    if not (user.isprintable() and 0 < len(user.encode()) <= _MAX_NAME_BYTES) or ":" in user:
        raise FatalError(f"a user's name must be 1 to {_MAX_NAME_BYTES} bytes of text, without ':'")
    _become_owner_of(data_dir / MARKER)
    record = PasswordHasher(SystemRandom(), HASHING).new_user(user, read_password(None), ())
    disk = LocalDisk()
    try:
        leave_request(disk, data_dir, record)
        if not _is_running(disk, data_dir):
            click.echo(f"The node is stopped. It makes '{user}' an administrator when it starts.")
            return
        deadline = time.monotonic() + timeout
        while pending_request(disk, data_dir):
            if time.monotonic() > deadline:
                raise FatalError(
                    "the node has not done it yet, and keeps trying: it needs a majority of its "
                    "cluster, and its log names any other cause"
                )
            time.sleep(_POLL_S)
    except StorageError as error:
        raise FatalError(str(error)) from None
    click.echo(f"'{user}' is now an administrator, with the new password.")


def _become_owner_of(marker: Path) -> None:
    """The node could not read a request that belongs to root."""
    try:
        status = marker.stat()
    except (FileNotFoundError, NotADirectoryError):
        raise FatalError(f"{marker.parent} is not a Leveret data directory") from None
    except OSError as error:
        raise FatalError(f"cannot use {marker.parent}: {error.strerror}") from None
    if os.geteuid() == status.st_uid:
        return
    try:
        os.setegid(status.st_gid)
        os.seteuid(status.st_uid)
    except PermissionError:
        raise FatalError(f"run this as root, or as the node's user ({status.st_uid})") from None


def _is_running(disk: "Disk", data_dir: Path) -> bool:
    try:
        disk.lock(data_dir).close()
    except BlockingIOError:
        return True
    return False
