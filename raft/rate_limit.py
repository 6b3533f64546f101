"""Bounds the rate at which one node fills replicas that do not vote, over all its groups."""

import trio

COPY_BYTES_PER_S = 64 << 20


class CopyRateLimiter:
    def __init__(self) -> None:
        self.bytes_per_s = COPY_BYTES_PER_S
        self._free_at = 0.0

    def charge(self, size_bytes: int) -> float:
        """How long the sender of these bytes must now rest. So senders take turns."""
        now = trio.current_time()
        self._free_at = max(self._free_at, now) + size_bytes / self.bytes_per_s
        return self._free_at - now
