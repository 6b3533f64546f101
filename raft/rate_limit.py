"""The rate limit for filling new replicas."""

import trio

COPY_BYTES_PER_S = 64 << 20


class CopyRateLimiter:
    """Limits how fast a node copies backlogs and snapshots to non-voters, over all groups."""

    def __init__(self) -> None:
        self.bytes_per_s = COPY_BYTES_PER_S
        self._free_at = 0.0

    def charge(self, size_bytes: int) -> float:
        """Count these bytes, and return how long their sender must pause, so senders take turns."""
        now = trio.current_time()
        self._free_at = max(self._free_at, now) + size_bytes / self.bytes_per_s
        return self._free_at - now
