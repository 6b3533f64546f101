"""Shares the process's file descriptors between its clients and its own files and peers."""

from structlog.typing import FilteringBoundLogger

from broker.core.memory import MemoryBudget

OWN_DESCRIPTORS = 256  # For the two stores, the links to peers, snapshots and listeners.
HTTP_DESCRIPTORS = 32  # So that an operator can still see and close the other connections.


def own_descriptors(limit: int) -> int:
    """How many of the process's `limit` no client may take."""
    return min(OWN_DESCRIPTORS, limit // 2)


class SocketBudget:
    """Counts the clients' sockets, and refuses those for which descriptors or memory are short."""

    def __init__(
        self, descriptor_limit: int, memory: MemoryBudget, log: FilteringBoundLogger
    ) -> None:
        self.used = 0
        self.descriptor_limit, self._memory, self._log = descriptor_limit, memory, log
        self._total = descriptor_limit - own_descriptors(descriptor_limit)
        self._total = min(self._total, memory.most_connections)
        self._for_messaging = self._total - min(HTTP_DESCRIPTORS, self._total // 8)
        self._has_warned = False

    @property
    def used_descriptors(self) -> int:
        """The clients' sockets, and what is set aside for the node's own files and peers."""
        return self.used + own_descriptors(self.descriptor_limit)

    @property
    def lacks_descriptors(self) -> bool:
        return self.used >= self._for_messaging and self._total < self._memory.most_connections

    def take(self, is_http: bool = False) -> bool:
        """Returns whether a new socket may stay open. If so, `release` must follow."""
        is_starved = self._memory.is_nearly_full and not is_http
        if self.used < (self._total if is_http else self._for_messaging) and not is_starved:
            self.used += 1
            return True
        if not self._has_warned:
            self._has_warned = True
            self._warn(is_starved or self._total == self._memory.most_connections)
        return False

    def _warn(self, lacks_memory: bool) -> None:
        if lacks_memory:
            self._log.warning(
                "refusing new connections: give the node more memory (--memory-limit-bytes)",
                connections=self.used,
                memory_limit_bytes=self._memory.limit_bytes,
            )
        else:
            self._log.warning(
                "refusing new connections: raise the limit on open files (ulimit -n)",
                connections=self.used,
                open_files_limit=self.descriptor_limit,
            )

    def release(self) -> None:
        self.used -= 1
        if self.used < self._for_messaging // 2:  # Clients that come and go at the limit log once.
            self._has_warned = False
