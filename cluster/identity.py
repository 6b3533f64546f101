"""Who this node is and which cluster it belongs to, as kept in its data directory."""

from contextlib import suppress
from pathlib import Path
from random import Random

from msgspec import Struct, msgpack

from cluster.network import Address
from cluster.registry import NodeRecord
from storage.directory import DataDirectory, read_record
from storage.disk import Disk
from storage.errors import StorageError

RECORD_NAME = "identity"


class FoundingRecord(Struct, frozen=True):
    """Records a cluster's id and its founders.

    It lists their node ids, so that a founder which learns of it late still recognizes itself.
    """

    cluster_id: int
    nodes: list[NodeRecord]


class NodeIdentity(Struct, frozen=True):
    """Records who this node is, which cluster it is in, and where the other members are."""

    name: str
    node_id: int  # It changes when the node loses its data, so that its old votes do not count.
    founding: FoundingRecord | None = None
    loss: str = ""  # Why the data of its previous node id was lost.
    others: dict[str, Address] = {}  # The other members, to be dialled before the log is read.
    is_recovering: bool = False  # `leveret recover` has begun and not finished.
    is_new: bool = False  # The cluster has not registered this id yet.
    is_copy: bool = False  # It was started beside its original, and may never run again.
    may_use_workers: bool = False  # Every node runs a release that knows of them.
    worker_stores: tuple[int, ...] = ()  # The id of each secondary worker's store.
    last_store_id: int = 0
    is_redistributing: bool = False  # Replicas are being moved between those stores.


def new_id(random: Random) -> int:
    return random.randrange(1, 1 << 63)


def save_identity(directory: DataDirectory, identity: NodeIdentity) -> NodeIdentity:
    directory.write_record(RECORD_NAME, msgpack.encode(identity))
    return identity


def stored_name(disk: Disk, data_directory: Path) -> str | None:
    """The name of the directory's node. Any fault is left for the node's start to report."""
    with suppress(StorageError):
        if record := read_record(disk, data_directory, RECORD_NAME):
            return msgpack.decode(record, type=NodeIdentity).name
    return None


def load_identity(directory: DataDirectory, name: str, random: Random) -> NodeIdentity:
    """Read the identity, or create one. A new id is stored before any peer can learn it."""
    record = directory.read_record(RECORD_NAME)
    if record is None:
        return save_identity(directory, NodeIdentity(name, new_id(random), is_new=True))
    identity = msgpack.decode(record, type=NodeIdentity)
    if identity.name != name:
        raise StorageError(
            f"{directory.path} belongs to the node {identity.name}, not to {name}; "
            f"start it with --name {identity.name}, or choose another --data-dir"
        )
    return identity
