"""Opens what a node has on disk, and decides whether it can still be trusted."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from random import Random

from msgspec.structs import replace
from structlog.typing import FilteringBoundLogger

from cluster.identity import NodeIdentity, load_identity, new_id, save_identity
from cluster.metadata_label import read_label
from cluster.registry import METADATA_GROUP
from cluster.startup_check import StartupVerdict
from cluster.sync_marks import Boot, StoredMarks, load_marks
from cluster.workers.siblings import RestartNeeded
from cluster.workers.stores import WorkerStores
from storage.directory import DataDirectory
from storage.errors import DamageError, StorageError
from storage.limits import StorageLimits
from storage.store import Store

_ANY_TICKET = 1 << 62  # A damaged WAL is rebuilt anyway, so it need not count as behind.

AskPeers = Callable[[NodeIdentity, StoredMarks], Awaitable[StartupVerdict]]


@dataclass
class WorkerStorage:
    """Everything that one running worker keeps in its directory."""

    directory: DataDirectory
    identity: NodeIdentity
    boot_id: int  # The same for all workers of the node.
    store: Store
    spool: Store

    @property
    def synced_ticket(self) -> int:
        return max(self.store.last_written_ticket, self.store.first_ticket)


@dataclass
class NodeStorage(WorkerStorage):
    """The primary's storage, with the records that concern the whole node."""

    marks: StoredMarks

    def amend_identity(self, **changes: object) -> None:
        if (amended := replace(self.identity, **changes)) != self.identity:
            self.identity = save_identity(self.directory, amended)


async def open_node_storage(
    directory: DataDirectory,
    name: str,
    worker_count: int,
    ask_peers: AskPeers,
    limits: StorageLimits,
    random: Random,
    log: FilteringBoundLogger,
) -> NodeStorage:
    """Open the stores, after checking them against what the peers remember.

    A damaged or outdated WAL may have lost a vote, so the node then starts over with a new id.
    Raises StorageError if the node must not run, or has no peer to copy from.
    """
    identity, boot_id = load_identity(directory, name, random), new_id(random)
    _check_usable(directory, identity)
    if worker_count > 1 and not identity.may_use_workers:
        raise RestartNeeded("the data directory has changed since the workers were started")
    loss, workers = "", WorkerStores(directory, limits, log)
    try:
        boot = Boot(boot_id, directory.read_last_ticket())
    except DamageError as damage:
        if not identity.others:  # `founding` is no guide: an interrupted rebuild has cleared it.
            raise
        boot, loss = Boot(boot_id, _ANY_TICKET), str(damage)
    marks = load_marks(directory, identity.node_id, boot, log)

    if identity.founding and identity.others:
        verdict = await ask_peers(identity, marks)
        if verdict is StartupVerdict.DUPLICATE:
            # Stored, or the copy would take over the next time that its original is down.
            _check_usable(directory, save_identity(directory, replace(identity, is_copy=True)))
        if verdict is StartupVerdict.BEHIND and not loss:
            loss = f"{name} came back with an older copy of its data directory"

    if not loss:
        store = directory.open_store(log, limits)
        loss = _find_loss(directory, identity, store) or _find_worker_loss(workers, identity, store)
    if loss:
        identity = _start_over(directory, identity, loss, random, log)
        store = directory.open_store(log, limits)
        marks = load_marks(directory, identity.node_id, Boot(boot_id, 0), log)
    if not workers.is_arranged(identity, worker_count):
        await store.close()
        identity = await workers.arrange(identity, worker_count)
        store = directory.open_store(log, limits)
    spool = directory.open_spool(log, limits)
    return NodeStorage(directory, identity, boot_id, store, spool, marks)


def _start_over(
    directory: DataDirectory,
    identity: NodeIdentity,
    loss: str,
    random: Random,
    log: FilteringBoundLogger,
) -> NodeIdentity:
    # The new id comes first: the old one must never be seen with an empty store.
    renewed = replace(identity, node_id=new_id(random), founding=None, loss=loss, is_new=True)
    identity = save_identity(directory, replace(renewed, worker_stores=(), is_redistributing=False))
    aside = directory.set_aside_store()
    log.error("rebuilding this node from its peers", cause=loss, kept_in=str(aside))
    return identity


def _check_usable(directory: DataDirectory, identity: NodeIdentity) -> None:
    if identity.is_recovering:
        raise StorageError(f"`leveret recover` was interrupted in {directory.path}; run it again")
    if identity.is_copy:
        raise StorageError(
            f"{directory.path} is a copy of the data directory of {identity.name}, and was "
            "started while that node was running. To add a node, start it with an empty "
            "directory and a name of its own."
        )


def _find_loss(directory: DataDirectory, identity: NodeIdentity, store: Store) -> str:
    """Why an intact store cannot be used under this identity, or nothing if it can."""
    is_rebuilding = identity.loss and store.logs
    if (identity.founding or is_rebuilding) and METADATA_GROUP not in store.logs:
        damage = DamageError(directory.path, 0, "its log is missing")
        if not identity.others:
            raise damage
        return str(damage)
    if identity.founding is None and any(replica.term for replica in store.logs.values()):
        if not identity.loss:
            raise StorageError(f"{directory.path} has replicas, but its identity file is missing")
        return identity.loss  # A rebuild was interrupted before it had set the store aside.
    return ""


def _find_worker_loss(workers: WorkerStores, identity: NodeIdentity, store: Store) -> str:
    """Without peers, an older copy breaks no promise, and there is nothing to rebuild from."""
    try:
        workers.check(identity, read_label(store).worker_tickets if identity.others else {})
    except DamageError as damage:
        if not identity.others:
            raise
        return str(damage)
    return ""
