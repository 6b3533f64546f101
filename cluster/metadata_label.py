"""What a node notes beside its replica of the metadata, and so syncs with its WAL."""

from msgspec import field, msgpack
from msgspec.structs import replace

from cluster.registry import METADATA_GROUP
from raft.config import Configuration
from raft.replica import ReplicaLabel
from storage.store import Store


class MetadataLabel(ReplicaLabel, frozen=True, omit_defaults=True):
    """The label of the metadata's replica, with how far this node had got."""

    applied_index: int = 0  # So that a node which starts without a majority knows what exists.
    # How far each secondary worker's WAL is synced, by the id of its store.
    worker_tickets: dict[int, int] = field(default_factory=dict)


def read_label(store: Store) -> MetadataLabel:
    log = store.logs.get(METADATA_GROUP)
    return (
        msgpack.decode(log.label, type=MetadataLabel) if log else MetadataLabel("", Configuration())
    )


def update_label(store: Store, **changes: object) -> None:
    label = read_label(store)
    if METADATA_GROUP in store.logs and (changed := replace(label, **changes)) != label:
        store.relabel(METADATA_GROUP, msgpack.encode(changed))
