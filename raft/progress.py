"""A leader's view of one follower, and a node's view of what all its leaders have sent."""

from collections import deque
from enum import Enum, auto

WINDOW_BYTES = 8 << 20  # Sent to one follower and not yet on its disk.
WINDOW_APPENDS = 256
BULK_BYTES = 16 << 10  # Smaller writes, such as acks, never wait for room among the larger ones.


class ReplicationMode(Enum):
    """How the leader is bringing one follower up to date."""

    PROBING = auto()  # Looking for the point where the two logs agree.
    STREAMING = auto()  # Sending entries ahead of the answers, within the window.
    SNAPSHOT = auto()  # The entries that the follower lacks have been compacted away.


class PeerWindow:
    """Counts what all of a node's groups together have sent to a peer that it has not synced.

    Each group's own window alone would let thousands of groups fill a slow follower's memory.
    """

    def __init__(self) -> None:
        self.size_bytes = 0


class FollowerProgress:
    """Tracks what the leader has sent to one follower, and what that has acknowledged."""

    def __init__(
        self, incarnation: int, next_index: int, mode: ReplicationMode, peer: PeerWindow
    ) -> None:
        """`clear_window` must be called when it is no longer used."""
        self._peer = peer
        self.incarnation = incarnation  # The incarnation that answered last.
        self.mode = mode
        self.next_index = next_index
        self.synced_index = 0
        self.sent_commit_index = 0
        self.inferable_index = 0  # It can work out by itself when these entries are committed.
        self.read_round = 0
        self.silent_ticks = 0  # Only counted while an answer is due.
        self.probe_due = True
        self.backlog_index = 0  # Entries up to here are a backlog, which may be rate-limited.
        self.pause_s = 0.0  # How long the rate limit delays the next append.
        self.failed_transfers = 0  # Consecutive snapshot transfers that failed.
        self.awaits_transfer = False  # Its snapshot waits behind those of other groups.
        self._window: deque[tuple[int, int]] = deque()  # Each append's last index and size.
        self.window_bytes = 0

    @property
    def has_room(self) -> bool:
        return self.window_bytes < WINDOW_BYTES and len(self._window) < WINDOW_APPENDS

    def restart(self, mode: ReplicationMode, next_index: int) -> None:
        self.mode, self.next_index = mode, next_index
        self.probe_due = mode is ReplicationMode.PROBING
        self.sent_commit_index = self.inferable_index = 0
        self.awaits_transfer = False
        self.clear_window()

    def clear_window(self) -> None:
        self._window.clear()
        self._peer.size_bytes -= self.window_bytes
        self.window_bytes = 0

    def sent(self, last_index: int, size_bytes: int) -> None:
        self.next_index = last_index + 1
        self._window.append((last_index, size_bytes))
        self.window_bytes += size_bytes
        self._peer.size_bytes += size_bytes

    def acknowledged(self, received_index: int, synced_index: int) -> None:
        self.synced_index = max(self.synced_index, synced_index)
        if self.mode is ReplicationMode.PROBING and received_index >= self.next_index - 1:
            self.restart(ReplicationMode.STREAMING, received_index + 1)
        while self._window and self._window[0][0] <= synced_index:
            _, size_bytes = self._window.popleft()
            self.window_bytes -= size_bytes
            self._peer.size_bytes -= size_bytes
