"""Fields that describe RabbitMQ's Erlang runtime and stores. Tools require them, so they are fixed.

docs/http-api.md lists them.
"""

import platform
import ssl

from broker.http.calls import Json
from broker.http.statistics import with_rates


def _zeros(names: str) -> Json:
    return dict.fromkeys(names.split(), 0)


RUNTIME: Json = {
    "erlang_version": "0.0.0",
    "erlang_full_version": f"No Erlang: Python {platform.python_version()}",
    "crypto_lib_version": ssl.OPENSSL_VERSION,
}
PROCESS: Json = {
    "reductions": 0,
    "reductions_details": {"rate": 0.0},
    "garbage_collection": _zeros(
        "fullsweep_after max_heap_size min_bin_vheap_size min_heap_size minor_gcs"
    ),
}
OVERVIEW: Json = {
    "statistics_db_event_queue": 0,
    "node_tags": {},
}
MESSAGE_STATS = with_rates(_zeros("disk_reads disk_writes"), {})
NODE: Json = {
    **_zeros("run_queue net_ticktime"),
    "proc_total": 1 << 20,  # Monitors divide `proc_used` by it.
    **with_rates(
        _zeros(
            "proc_used gc_num gc_bytes_reclaimed context_switches io_read_count io_read_bytes "
            "io_write_count io_write_bytes io_sync_count io_seek_count io_reopen_count "
            "mnesia_ram_tx_count mnesia_disk_tx_count msg_store_read_count msg_store_write_count "
            "queue_index_read_count queue_index_write_count"
        )
        | {f"io_{call}_avg_time": 0.0 for call in ("read", "write", "sync", "seek")},
        {},
    ),
    "metrics_gc_queue_length": _zeros(
        "connection_closed channel_closed consumer_deleted exchange_deleted queue_deleted "
        "vhost_deleted node_node_deleted channel_consumer_deleted"
    ),
    "ra_open_file_metrics": _zeros("ra_log_wal ra_log_segment_writer"),
    **{name: [] for name in ("cluster_links", "config_files", "log_files")},
}
MEMORY_PARTS = _zeros(
    "connection_readers connection_writers connection_channels connection_other queue_procs "
    "quorum_queue_procs quorum_queue_dlx_procs stream_queue_procs stream_queue_coordinator_procs "
    "stream_queue_replica_reader_procs plugins metadata_store other_proc metrics mgmt_db mnesia "
    "quorum_ets metadata_store_ets other_ets binary msg_index code atom allocated_unused "
    "reserved_unallocated"
)
# No body is kept in memory, and so none is ever paged out.
QUEUE: Json = _zeros(
    "memory messages_ram messages_ready_ram messages_unacknowledged_ram message_bytes_ram "
    "messages_paged_out message_bytes_paged_out"
)
CHANNEL: Json = {**PROCESS, **_zeros("cached_segments pending_raft_commands")}
