"""The stores of a node's secondary workers, and moving replicas when their number changes.

The primary does all of this at a start, before another worker opens anything.
"""

from collections.abc import Iterator, Mapping
from contextlib import ExitStack, closing

from msgspec.structs import replace
from structlog.typing import FilteringBoundLogger

from cluster.identity import NodeIdentity, save_identity
from raft.workers import holder_number
from storage.directory import DataDirectory
from storage.errors import DamageError
from storage.limits import StorageLimits


class WorkerStores:
    """Checks the workers' stores, and makes them hold the right groups for a number of workers.

    Its methods raise StorageError.
    """

    def __init__(
        self, directory: DataDirectory, limits: StorageLimits, log: FilteringBoundLogger
    ) -> None:
        self._directory, self._limits, self._log = directory, limits, log

    def check(self, identity: NodeIdentity, tickets: Mapping[int, int]) -> None:
        """Raise DamageError unless each listed store exists, and its WAL has reached its ticket.

        Otherwise a replica could vote again without what it has promised.
        """
        for number, store_id in enumerate(identity.worker_stores, 1):
            path = self._directory.worker_path(number)
            if number not in self._directory.worker_numbers():
                raise DamageError(path, 0, "the directory is missing")
            with closing(self._directory.open_worker(number)) as directory:
                ticket = directory.read_last_ticket()
                if directory.store_id != store_id:
                    raise DamageError(path, 0, "it does not have the store that was made there")
                if ticket < tickets.get(store_id, 0):
                    raise DamageError(path, 0, "it is an older copy")

    def is_arranged(self, identity: NodeIdentity, count: int) -> bool:
        has_right_stores = self._directory.worker_numbers() == [*range(1, count)]
        is_listed = len(identity.worker_stores) == count - 1
        return has_right_stores and is_listed and not identity.is_redistributing

    async def arrange(self, identity: NodeIdentity, count: int) -> NodeIdentity:
        """Move every replica to its worker. If interrupted, it must run again, with any count.

        No store may be open.
        """
        self._drop_unlisted(identity)
        identity = self._save(identity, is_redistributing=True)
        while len(identity.worker_stores) < count - 1:
            identity = self._add_store(identity)
        with ExitStack() as stack:
            numbers = range(1, len(identity.worker_stores) + 1)
            opened = (stack.enter_context(closing(self._directory.open_worker(n))) for n in numbers)
            directories = [self._directory, *opened]
            for source in directories:
                await self._move_out(source, directories[:count])
        identity = self._save(identity, worker_stores=identity.worker_stores[: count - 1])
        self._drop_unlisted(identity)
        return self._save(identity, is_redistributing=False)

    def _save(self, identity: NodeIdentity, **changes: object) -> NodeIdentity:
        return save_identity(self._directory, replace(identity, **changes))

    def _drop_unlisted(self, identity: NodeIdentity) -> None:
        """Such a directory is empty if `arrange` left it. Otherwise it is of an earlier node id."""
        for number in self._directory.worker_numbers():
            if number <= len(identity.worker_stores):
                continue
            if kept_in := self._directory.drop_worker(number, is_empty=identity.is_redistributing):
                self._log.warning("kept a worker's files", kept_in=str(kept_in))

    def _add_store(self, identity: NodeIdentity) -> NodeIdentity:
        store_id, stores = identity.last_store_id + 1, identity.worker_stores
        with closing(self._directory.open_worker(len(stores) + 1)) as directory:
            directory.create_store(store_id)
        return self._save(identity, worker_stores=(*stores, store_id), last_store_id=store_id)

    async def _move_out(self, source: DataDirectory, targets: list[DataDirectory]) -> None:
        for target, groups in _misplaced(source, targets):
            self._log.info("moving replicas", count=len(groups), to=str(target.path))
            for directory in (source, target):
                await directory.empty_wal(self._log, self._limits)
            source.move_replicas(groups, target)


def _misplaced(
    source: DataDirectory, targets: list[DataDirectory]
) -> Iterator[tuple[DataDirectory, list[int]]]:
    stored = source.stored_groups()
    for number, target in enumerate(targets):
        groups = [group for group in stored if holder_number(group, len(targets)) == number]
        if groups and target is not source:
            yield target, groups
