"""Lets whoever can write to a node's data directory become an administrator of its cluster.

`leveret reset_admin` leaves a request there, and the node carries it out as an ordinary change.
"""

from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec.structs import replace
from structlog.typing import FilteringBoundLogger

from broker.auth.credentials import LOCAL_OPERATOR
from broker.catalog.changes import PutUser
from broker.catalog.records import UserRecord
from broker.catalog.view import CatalogView
from broker.model.actor import Actor, acting_as
from broker.model.errors import BrokerError, UnavailableError
from raft.periods import next_period
from storage.directory import read_record, remove_record, write_record
from storage.disk import Disk
from storage.errors import StorageError

RECORD_NAME = "reset-admin"
CHECK_EVERY_S = 2
ADMINISTRATOR = "administrator"
DATA_DIRECTORY_ACTOR = Actor(LOCAL_OPERATOR.name, protocol="data-directory")


def leave_request(disk: Disk, data_dir: Path, user: UserRecord) -> None:
    """`user` has the name and the new password's hash. Raises StorageError."""
    write_record(disk, data_dir, RECORD_NAME, msgspec.msgpack.encode(user))


def pending_request(disk: Disk, data_dir: Path) -> bytes | None:
    return read_record(disk, data_dir, RECORD_NAME)


class AdminReset:
    """Looks for a request in the data directory, carries it out, and then removes it."""

    def __init__(
        self, disk: Disk, data_dir: Path, catalog: CatalogView, log: FilteringBoundLogger
    ) -> None:
        self._disk, self._data_dir, self._catalog, self._log = disk, data_dir, catalog, log

    async def run(self) -> None:
        logged_cause = None
        while True:
            try:
                with suppress(UnavailableError):  # The request waits for a majority.
                    await self._carry_out()
            except (StorageError, BrokerError, msgspec.DecodeError) as error:
                if logged_cause != str(error):
                    self._log.error("cannot reset the administrator", cause=str(error))
                logged_cause = str(error)
            await next_period(CHECK_EVERY_S)

    async def _carry_out(self) -> None:
        request = pending_request(self._disk, self._data_dir)
        if request is None or not await self._catalog.catch_up_unless_cut_off():
            return
        user = msgspec.msgpack.decode(request, type=UserRecord)
        current = self._catalog.now.users.get(user.name, user)
        tags = tuple(dict.fromkeys((*current.tags, ADMINISTRATOR)))
        with acting_as(DATA_DIRECTORY_ACTOR):
            await self._catalog.change(PutUser(replace(user, tags=tags, limits=current.limits)))
            await self._catalog.record("administrator.reset", name=user.name)
        self._log.warning("an administrator was reset from the data directory", user=user.name)
        if pending_request(self._disk, self._data_dir) == request:  # Or a new one has replaced it.
            remove_record(self._disk, self._data_dir, RECORD_NAME)
