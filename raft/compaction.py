"""When a replica takes a snapshot, and how much log it keeps behind it."""

import trio

from raft.core import RaftCore
from raft.machine import as_machine_error
from raft.sessions import ReplicatedState
from storage.entry import Snapshot
from storage.log import ReplicaLog
from storage.state import snapshot_size

SNAPSHOT_BYTES_PER_S = 1 << 20  # Large states are saved less often.
MAX_RETAINED_BYTES = 256 << 20  # Kept for a lagging follower, which then needs no snapshot.


class LogCompactor:
    """Takes a replica's snapshots, and releases the log that no follower still needs."""

    def __init__(self, log: ReplicaLog, core: RaftCore, state: ReplicatedState) -> None:
        self.is_wanted = False
        # By node, the index of the snapshot that is being sent to it.
        self.sending: dict[str, int] = {}
        self._log, self._core, self._state = log, core, state
        self._not_before = 0.0
        self._retained_bytes = 0
        self._is_postponed = False  # The last attempt came too soon, or found no room.
        self._seen_index = 0  # The log's last index at the last attempt or review.

    def capture(self) -> Snapshot:
        index = self._state.index
        with as_machine_error("take a snapshot"):
            return self._state.snapshot(self._log.term_at(index), self._core.config_at(index))

    def compact(self) -> None:
        """Take a snapshot if time and space allow. `is_wanted` stays set while log remains."""
        log, index = self._log, self._state.index
        self.is_wanted = self._is_postponed = True
        self._seen_index = log.last_index
        if trio.current_time() >= self._not_before:
            base_index = self._base_index()
            has_news = index > log.snapshot_index or base_index > log.base_index
            self._is_postponed = has_news and not self._try_save(base_index)
        self.is_wanted = log.base_index < log.last_index

    def retry(self) -> None:
        """Compact what the last attempt left, unless entries keep coming.

        The store asks a busy log for a snapshot whenever it could use one.
        """
        if self._is_postponed or self._seen_index == self._log.last_index:
            self.compact()
        self._seen_index = self._log.last_index

    def _try_save(self, base_index: int) -> bool:
        config, snapshot = self._core.config_at(self._state.index), self.capture()
        if has_room := self._log.has_room_for_snapshot(snapshot, base_index):
            self._log.save_snapshot(snapshot, base_index)
            self._core.rebase(config)
        self._not_before = trio.current_time() + snapshot_size(snapshot) / SNAPSHOT_BYTES_PER_S
        return has_room

    def _base_index(self) -> int:
        log, leadership = self._log, self._core.leadership
        needed = [self._state.index]
        if leadership:
            needed += [
                self.sending.get(node, progress.synced_index)
                for node, progress in leadership.followers.items()
                if leadership.is_responsive(node)
            ]
        lowest = min(index for index in needed if index >= log.base_index)
        if lowest >= log.snapshot_index:
            self._retained_bytes = 0
        else:
            self._retained_bytes += log.appended_bytes
        return lowest if self._retained_bytes <= MAX_RETAINED_BYTES else self._state.index
