"""Every size and period of the store. None is part of the format, so tests may shrink them."""

from msgspec import Struct

KIB = 1024
MIB = 1024 * KIB


class StorageLimits(Struct, frozen=True, kw_only=True):
    """Sets the sizes of a store's files and caches, and the periods of its maintenance."""

    # The WAL rolls, and a checkpoint starts, at whichever of these comes first. While a
    # checkpoint runs, writes wait once the new file reaches twice this size.
    wal_file_bytes: int = 64 * MIB
    wal_file_records: int = 50_000
    # Zeros written ahead of small batches, whose syncs then need not grow the file.
    wal_padding_bytes: int = 256 * KIB

    segment_bytes: int = 8 * MIB
    segment_entries: int = 16_384
    # A WAL file becomes a group's segment if the group needs all but this much of it. It must be
    # under a half, so that no two groups can claim one file.
    link_waste_fraction: float = 1 / 32
    inline_snapshot_bytes: int = 4 * KIB  # A larger snapshot gets a file of its own.
    reclaim_bytes: int = 4 * MIB  # A checkpoint that gives back this much starts early.
    compaction_bytes: int = 64 * MIB  # The most that one checkpoint copies between segments.
    reserve_bytes: int = 8 * MIB
    block_bytes: int = 4 * KIB  # What a file may take on the disk beyond its size.

    entry_cache_bytes: int = 8 * MIB
    index_cache_bytes: int = 4 * MIB
    open_files: int = 64

    maintenance_period_s: float = 2.0
    idle_batch_after_s: float = 0.1
    full_retry_s: float = 0.25
    install_timeout_s: float = 10.0  # How long a snapshot that is being received waits for room.
