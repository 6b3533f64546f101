"""Opens what a node has on disk, and decides whether it can still be trusted."""

from dataclasses import dataclass
from random import Random

from msgspec.structs import replace
from structlog.typing import FilteringBoundLogger

from cluster.identity import Identity, load_identity, new_id, save_identity
from cluster.registry import METADATA_GROUP
from storage.directory import DataDirectory
from storage.errors import DamageError, StorageError
from storage.limits import Limits
from storage.store import Store


@dataclass
class Holdings:
    directory: DataDirectory
    identity: Identity
    store: Store
    spool: Store

    def amend_identity(self, **changes: object) -> None:
        if (amended := replace(self.identity, **changes)) != self.identity:
            self.identity = save_identity(self.directory, amended)


def open_holdings(
    directory: DataDirectory, name: str, limits: Limits, random: Random, log: FilteringBoundLogger
) -> Holdings:
    """Damage to the shared log may have taken any vote, so the node then starts over as a new one.

    A node that has nobody to copy from raises the error instead.
    """
    identity = load_identity(directory, name, random)
    if identity.is_recovering:
        raise StorageError(f"`leveret recover` was interrupted in {directory.path}; run it again")
    try:
        store = directory.open_store(log, limits)
        is_rebuilding = identity.loss and store.logs
        if (identity.founding or is_rebuilding) and METADATA_GROUP not in store.logs:
            raise DamageError(directory.path, 0, "its log is missing")
    except DamageError as damage:
        if not identity.others:  # `founding` is no guide: an interrupted rebuild has cleared it.
            raise
        # The new id comes first: the old one must never be seen with an empty store.
        renewed = replace(identity, node_id=new_id(random), founding=None, loss=str(damage))
        identity = save_identity(directory, renewed)
        aside = directory.set_aside_store()
        log.error("rebuilding this node from its peers", cause=str(damage), kept_in=str(aside))
        store = directory.open_store(log, limits)
    if identity.founding is None and any(replica.term for replica in store.logs.values()):
        raise StorageError(f"{directory.path} has replicas, but its identity file is missing")
    return Holdings(directory, identity, store, directory.open_spool(log, limits))
