"""Recovery from a lost majority, told in terms of queues."""

from collections.abc import Callable, Iterator
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path
from random import Random

import trio
from structlog.typing import FilteringBoundLogger

from broker.catalog.catalog import Catalog
from broker.replication import name_of
from cluster.recovery import Prospect, Recovery
from storage.directory import MARKER, DataDirectory
from storage.disk import Disk
from storage.errors import StorageError


async def recover(
    disk: Disk,
    path: Path,
    confirm: Callable[[list[str]], bool],
    random: Random,
    log: FilteringBoundLogger,
) -> bool:
    """Whether `confirm` agreed to the consequences that it was shown. Raises StorageError."""
    if not disk.exists(path / MARKER):
        raise StorageError(f"{path} is not a Leveret data directory")
    with closing(DataDirectory.open(disk, path)) as directory:
        store = directory.open_store(log)
        try:
            recovery = Recovery(directory, store, Catalog())
            if not confirm(list(_consequences(recovery))):
                return False
            async with trio.open_nursery() as nursery:
                nursery.start_soon(store.run)
                await recovery.carry_out(random)
                nursery.cancel_scope.cancel()
            return True
        finally:
            await store.close()


def _consequences(recovery: Recovery[Catalog]) -> Iterator[str]:
    name, metadata = recovery.identity.name, recovery.metadata
    others = ", ".join(other for other in metadata.registry.nodes if other != name)
    yield f"{name} becomes the only node of a new cluster."
    if others:
        yield f"These are forgotten, and can return only with empty data directories: {others}."
    for prospect in recovery.prospects():
        yield f"  {name_of(metadata.catalog, prospect.group.id)}: {_fate(prospect, name)}"


def _fate(prospect: Prospect, name: str) -> str:
    group = prospect.group
    if not prospect.is_held:
        return f"LOST, since there is no copy here (it was on {', '.join(group.holders)})"
    if group.holders == [name]:
        return "kept whole"
    if not prospect.last_write_ms:
        return "kept; whatever had not reached this node is lost"
    last = datetime.fromtimestamp(prospect.last_write_ms / 1000, UTC)
    return f"kept; whatever was confirmed after {last:%Y-%m-%d %H:%M:%S} UTC may be lost"
