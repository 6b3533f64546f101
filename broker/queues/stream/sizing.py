"""The most disk and replication traffic that a stream can need."""

from math import ceil
from typing import NamedTuple

from broker.queues.stream.batches import MESSAGE_OVERHEAD_BYTES
from broker.queues.stream.index import BLOCK_BYTES, BLOCK_ENTRIES
from broker.queues.stream.operations import BATCH_OVERHEAD_BYTES
from broker.queues.stream.rules import StreamRules
from raft.compaction import MAX_RETAINED_BYTES, SNAPSHOT_BYTES_PER_S
from storage.limits import StorageLimits

INDEX_BYTES_PER_RECORD = 64  # For a block or a segment, in a snapshot.


class DiskEstimate(NamedTuple):
    """Itemises the disk that a stream needs on one node, and the leader's replication traffic."""

    retained: int
    overshoot: int  # Retention drops whole segments.
    reclaiming: int  # Dropped, but not yet given back by storage.
    wal: int
    reserve: int
    lagging: int  # What a leader keeps for a follower that is behind.
    replicas: int
    replication_bytes_per_s: int

    @property
    def node_bytes(self) -> int:
        parts = self.retained, self.overshoot, self.reclaiming, self.wal, self.reserve, self.lagging
        return sum(parts)

    @property
    def cluster_bytes(self) -> int:
        return self.replicas * (self.node_bytes - self.lagging) + self.lagging


def plan_for(
    message_bytes: int,
    messages_per_s: float,
    rules: StreamRules,
    replicas: int,
    limits: StorageLimits,
) -> DiskEstimate:
    """The worst case, in which each message has a log entry to itself. `rules` need a limit."""
    stored_bytes = message_bytes + MESSAGE_OVERHEAD_BYTES + BATCH_OVERHEAD_BYTES
    bytes_per_s = stored_bytes * messages_per_s
    targets = (
        rules.max_length_bytes,
        None if rules.max_length is None else rules.max_length * stored_bytes,
        None if rules.max_age_ms is None else ceil(bytes_per_s * rules.max_age_ms / 1000),
    )
    retained = min(target for target in targets if target is not None)
    segment_bytes = max(rules.segment_bytes, stored_bytes)
    block_bytes = min(BLOCK_BYTES, BLOCK_ENTRIES * stored_bytes, segment_bytes)
    snapshot_bytes = INDEX_BYTES_PER_RECORD * (retained // block_bytes + retained // segment_bytes)
    # Space comes back at a snapshot, and a large snapshot is taken less often. The oldest file
    # may be partly dead, and is copied once half of it is.
    awaiting_snapshot = ceil(bytes_per_s * snapshot_bytes / SNAPSHOT_BYTES_PER_S)
    # A WAL file that becomes a segment keeps its headers, and a few records of other groups.
    linked_waste = ceil(retained * limits.link_waste_fraction / (1 - limits.link_waste_fraction))
    partly_dead = limits.segment_bytes * 3 // 2
    return DiskEstimate(
        retained=retained,
        overshoot=segment_bytes,
        reclaiming=awaiting_snapshot + 2 * snapshot_bytes + partly_dead + linked_waste,
        wal=4 * limits.wal_file_bytes + limits.wal_padding_bytes,  # Two files, at twice the size.
        reserve=limits.reserve_bytes,
        lagging=MAX_RETAINED_BYTES if replicas > 1 else 0,
        replicas=replicas,
        replication_bytes_per_s=ceil(bytes_per_s * (replicas - 1)),
    )
