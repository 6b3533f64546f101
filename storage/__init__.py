"""The data directory: a shared write-ahead log, segments and snapshots. Internal."""
