"""What a node's primary worker and its secondaries tell each other. All run the same release."""

import struct

from msgspec import Struct

from cluster.messenger import Procedure, Signal
from cluster.network import Address
from cluster.partitions import PartitionState
from raft.periods import SHORTEST_PERIOD_S
from storage.entry import Entry

EXCHANGE_S = SHORTEST_PERIOD_S  # How often the primary sends its state, and so asks for reports.
RESTART_AFTER_S = 10.0  # How long beyond the silence timeout a worker may stay silent.

# The first bytes from the primary: the node's id and its boot id. The stores may now be opened.
START = struct.Struct(">QQ")


class LinkedNode(Struct, frozen=True):
    """Another node to which the primary has a link."""

    boot_id: int
    worker_count: int
    address: Address


class NodeState(Struct, tag="state"):
    """All that the primary has decided or found out for the whole node."""

    peers: dict[str, LinkedNode]
    has_joined: bool
    has_caught_up: bool
    lease_expires_at: float  # The workers of a machine read the same monotonic clock.
    partition: PartitionState
    clock_offset_ms: int | None
    times_abandoned: int
    promised_bytes: int  # Disk space that the other workers need for their own writes.


class MetadataSnapshot(Struct, tag="snapshot"):
    """Replaces a secondary's copy of the metadata."""

    index: int
    state: bytes


class MetadataEntries(Struct, tag="entries"):
    """The next committed entries of the metadata."""

    entries: list[Entry]


Update = NodeState | MetadataSnapshot | MetadataEntries


class WorkerUpdate(Struct):
    """Wraps an update for encoding. Their order matters: a lease covers the entries before it."""

    update: Update


class WorkerReport(Struct):
    """A secondary's answer to each state, which also shows that it is alive."""

    ticket: int  # How far its WAL is synced.
    promised_bytes: int


UPDATE = Signal("worker-update", WorkerUpdate)
REPORT = Signal("worker-report", WorkerReport)
# The two steps of a clean stop. All workers take the first before any takes the second.
LEAVE = Procedure("worker-leave", bool, bool)
CLOSE_STORE = Procedure("worker-close-store", bool, bool)
