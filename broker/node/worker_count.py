"""Decides how many worker processes a node runs."""

import math
import os
from contextlib import suppress
from pathlib import Path

from msgspec import msgpack

from broker.core.memory import SMALLEST_BUDGET_BYTES
from broker.model.errors import FatalError
from broker.node.machine_memory import CGROUPS, own_cgroups
from broker.node.sizes import MIB
from cluster.identity import RECORD_NAME, NodeIdentity
from cluster.workers.siblings import MAX_WORKERS
from storage.directory import read_record
from storage.disk import Disk
from storage.errors import StorageError

# With less, a worker could not take a message of the largest size that a node may be set to.
AUTO_MEMORY_BYTES = 1 << 30
ROOM_TO_MOVE_BYTES = 512 * MIB


def wanted_workers(setting: int | None, cpus: int, limit_bytes: int, usable_bytes: int) -> int:
    """`setting` is None for `auto`. Raises FatalError if there is no memory for that many."""
    if setting is None:
        return max(1, min(cpus, limit_bytes // AUTO_MEMORY_BYTES, MAX_WORKERS))
    # A limit that is too low even for one worker is meant to raise the alarm.
    available_bytes = usable_bytes if limit_bytes < SMALLEST_BUDGET_BYTES else limit_bytes
    if setting > (most := max(1, min(available_bytes, usable_bytes) // SMALLEST_BUDGET_BYTES)):
        raise FatalError(
            f"--workers {setting} needs a memory limit of {SMALLEST_BUDGET_BYTES // MIB} MiB for "
            f"each, and this node has memory for {most}"
        )
    return setting


def may_use_workers(disk: Disk, data_dir: Path) -> bool:
    """Whether the node has learnt that its cluster allows them."""
    identity = _identity_in(disk, data_dir)
    return identity is not None and identity.may_use_workers


def count_to_keep(disk: Disk, data_dir: Path) -> int | None:
    """The number of the last start, if the disk may be too full to move replicas between workers.

    `auto` then keeps it, since a node must start for consumers to free its disk.
    """
    identity = _identity_in(disk, data_dir)
    if identity and disk.free_bytes(data_dir) < ROOM_TO_MOVE_BYTES:
        return 1 + len(identity.worker_stores)
    return None


def _identity_in(disk: Disk, data_dir: Path) -> NodeIdentity | None:
    with suppress(StorageError):  # The primary reports any damage.
        if record := read_record(disk, data_dir, RECORD_NAME):
            return msgpack.decode(record, type=NodeIdentity)
    return None


def usable_cpus(root: Path = Path("/")) -> int:
    """The cores that this process may run on, or its lowest CPU quota in whole cores."""
    affinity = getattr(os, "sched_getaffinity", None)
    counts: list[float] = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    own = own_cgroups(root)
    for controller, names in (
        ("", ["cpu.max"]),
        ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]),
    ):
        cgroup = own.get(controller, Path())
        for each in (cgroup, *cgroup.parents):
            with suppress(OSError, ValueError):  # No such cgroup, or "max".
                texts = [(root / CGROUPS / controller / each / name).read_text() for name in names]
                quota, period = map(int, " ".join(texts).split())
                counts += [quota / period] if quota > 0 else []
    return max(1, math.floor(min(counts)))
