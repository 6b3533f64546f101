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

    def capture(self) -> Snapshot:
        index = self._state.index
        with as_machine_error("take a snapshot"):
            return self._state.snapshot(self._log.term_at(index), self._core.config_at(index))

    def compact(self) -> None:
        """Take a snapshot if time and space allow. `is_wanted` stays set while log remains."""
        log, index = self._log, self._state.index
        self.is_wanted = True
        if trio.current_time() >= self._not_before:
            base_index = self._base_index()
            if index > log.snapshot_index or base_index > log.base_index:
                config, snapshot = self._core.config_at(index), self.capture()
                if log.has_room_for_snapshot(snapshot, base_index):
                    log.save_snapshot(snapshot, base_index)
                    self._core.rebase(config)
                pause_s = snapshot_size(snapshot) / SNAPSHOT_BYTES_PER_S
                self._not_before = trio.current_time() + pause_s
        self.is_wanted = log.base_index < log.last_index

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
