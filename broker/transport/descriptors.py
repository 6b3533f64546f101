"""Shares the process's file descriptors between its clients and its own files and peers."""

from structlog.typing import FilteringBoundLogger

OWN_DESCRIPTORS = 256  # For the two stores, the links to peers, snapshots and listeners.
HTTP_DESCRIPTORS = 32  # So that an operator can still see and close the other connections.


def own_descriptors(limit: int) -> int:
    """How many of the process's `limit` no client may take."""
    return min(OWN_DESCRIPTORS, limit // 2)


class SocketBudget:
    """Counts the clients' sockets, and refuses those that would leave the node too few."""

    def __init__(self, descriptor_limit: int, log: FilteringBoundLogger) -> None:
        self.used = 0
        self._descriptor_limit, self._log = descriptor_limit, log
        self._total = descriptor_limit - own_descriptors(descriptor_limit)
        self._for_messaging = self._total - min(HTTP_DESCRIPTORS, self._total // 8)
        self._has_warned = False

    def take(self, is_http: bool = False) -> bool:
        """Returns whether a new socket may stay open. If so, `release` must follow."""
        if self.used < (self._total if is_http else self._for_messaging):
            self.used += 1
            return True
        if not self._has_warned:
            self._has_warned = True
            self._log.warning(
                "refusing new connections: raise the limit on open files (ulimit -n)",
                connections=self.used,
                open_files_limit=self._descriptor_limit,
            )
        return False

    def release(self) -> None:
        self.used -= 1
        if self.used < self._for_messaging // 2:  # Clients that come and go at the limit log once.
            self._has_warned = False
