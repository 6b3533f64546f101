"""Recovers a node from a lost majority, and lists what that means for each queue."""

from collections.abc import Callable, Iterator
from contextlib import AsyncExitStack, closing
from datetime import UTC, datetime
from pathlib import Path
from random import Random

import trio
from msgspec import msgpack
from structlog.typing import FilteringBoundLogger

from broker.catalog.catalog import Catalog
from broker.catalog.view import CatalogView
from broker.model.actor import acting_as
from broker.node.admin_reset import DATA_DIRECTORY_ACTOR
from cluster.identity import RECORD_NAME, NodeIdentity
from cluster.recovery import ClusterRecovery, GroupRecoveryPlan
from cluster.workers.stores import WorkerStores
from storage.directory import MARKER, DataDirectory, read_record, remove_record, write_record
from storage.disk import Disk
from storage.errors import StorageError
from storage.limits import StorageLimits

NOTE_RECORD = "recovered"


async def recover(
    disk: Disk,
    path: Path,
    confirm: Callable[[list[str]], bool],
    random: Random,
    log: FilteringBoundLogger,
) -> bool:
    """Recover if `confirm` accepts the consequences, and return whether it did.

    Raises StorageError.
    """
    if not disk.exists(path / MARKER):
        raise StorageError(f"{path} is not a Leveret data directory")
    async with AsyncExitStack() as stack:
        directory = stack.enter_context(closing(DataDirectory.open(disk, path)))
        stores = []
        for each in [directory, *await _worker_directories(directory, stack, log)]:
            stores.append(store := each.open_store(log))
            stack.push_async_callback(store.close)
        recovery = ClusterRecovery(directory, stores, Catalog())
        if not confirm(list(_consequences(recovery))):
            return False
        write_record(disk, path, NOTE_RECORD, msgpack.encode(_details(recovery)))
        async with trio.open_nursery() as nursery:
            for store in stores:
                nursery.start_soon(store.run)
            await recovery.apply(random)
            nursery.cancel_scope.cancel()
        return True


async def audit_recovery(
    disk: Disk, path: Path, catalog: CatalogView, log: FilteringBoundLogger
) -> None:
    """Record a recovery at the node's next start, when the cluster has a log and a time again."""
    try:
        if (note := read_record(disk, path, NOTE_RECORD)) is not None:
            with acting_as(DATA_DIRECTORY_ACTOR):
                await catalog.record("cluster.recovered", **msgpack.decode(note))
            remove_record(disk, path, NOTE_RECORD)
    except StorageError as error:  # A node that has just been recovered must serve all the same.
        log.error("cannot add the recovery to the audit log", cause=str(error))


def _details(recovery: ClusterRecovery[Catalog]) -> dict[str, object]:
    lost = sum(not plan.is_held for plan in recovery.plan_groups())
    return {"name": recovery.identity.name, "forgotten": _others(recovery), "lost_queues": lost}


def _others(recovery: ClusterRecovery[Catalog]) -> list[str]:
    return [name for name in recovery.metadata.registry.nodes if name != recovery.identity.name]


async def _worker_directories(
    directory: DataDirectory, stack: AsyncExitStack, log: FilteringBoundLogger
) -> list[DataDirectory]:
    if (record := directory.read_record(RECORD_NAME)) is None:
        return []
    identity = msgpack.decode(record, type=NodeIdentity)
    workers = WorkerStores(directory, StorageLimits(), log)
    workers.check(identity, {})
    if identity.is_redistributing:  # A replica may be in two stores.
        identity = await workers.arrange(identity, 1 + len(identity.worker_stores))
    numbers = range(1, len(identity.worker_stores) + 1)
    return [stack.enter_context(closing(directory.open_worker(number))) for number in numbers]


def _consequences(recovery: ClusterRecovery[Catalog]) -> Iterator[str]:
    name, metadata = recovery.identity.name, recovery.metadata
    yield f"{name} becomes the only node of a new cluster."
    if others := ", ".join(_others(recovery)):
        yield f"These are forgotten, and can return only with empty data directories: {others}."
    for plan in recovery.plan_groups():
        yield f"  {metadata.catalog.describe_group(plan.group.id)}: {_outcome(plan, name)}"


def _outcome(plan: GroupRecoveryPlan, name: str) -> str:
    group = plan.group
    if not plan.is_held:
        return f"LOST, since there is no copy here (it was on {', '.join(group.holders)})"
    if group.holders == [name]:
        return "kept whole"
    if not plan.last_write_ms:
        return "kept; whatever had not reached this node is lost"
    last = datetime.fromtimestamp(plan.last_write_ms / 1000, UTC)
    return f"kept; whatever was confirmed after {last:%Y-%m-%d %H:%M:%S} UTC may be lost"
