"""The leader's side of Raft: replication, check-quorum, ReadIndex and leadership transfer."""

from collections import deque
from collections.abc import Container
from typing import NamedTuple, Protocol

from raft import inference
from raft.config import Configuration
from raft.log import Log, last_possible_match
from raft.messages import (
    AppendEntries,
    AppendEntriesRejection,
    AppendEntriesResponse,
    CoreMessage,
    LeaderSynced,
    TimeoutNow,
)
from raft.progress import BULK_BYTES, FollowerProgress, PeerWindow, ReplicationMode

APPEND_BYTES = 1 << 20
ENTRY_OVERHEAD_BYTES = 32
TICK_S = 0.025
PROBE_TICKS = 4  # How often a follower that owes an answer is asked again.
UNRESPONSIVE_TICKS = 80  # A follower that is silent for this long fails check-quorum.
TRANSFER_TIMEOUT_TICKS = 40


class PeerLinks(Protocol):
    """The node's links to its peers, as the Raft algorithm uses them."""

    def is_reachable(self, node: str) -> bool: ...
    def is_congested(self, node: str) -> bool: ...
    def has_room_for_bulk(self, node: str) -> bool: ...
    def window_of(self, node: str) -> PeerWindow: ...
    def charge_copy(self, size_bytes: int) -> float: ...
    def post(self, node: str, message: CoreMessage, size_bytes: int = 0) -> None: ...


class PendingRead(NamedTuple):
    """A ReadIndex request that waits until a quorum has confirmed the leader."""

    round: int
    node: str
    token: int
    log_index: int


class Leadership:
    """Replicates the log and decides what is committed, for one term as leader."""

    def __init__(self, node: str, log: Log, config: Configuration, peers: PeerLinks) -> None:
        self.first_index = log.last_index + 1  # The first entry of this term.
        self.followers: dict[str, FollowerProgress] = {}
        self.successor: str | None = None  # The target of a leadership transfer.
        self.is_waiting_for_room = False  # The last `replicate` held entries back for a busy peer.
        self.node, self._log, self._peers = node, log, peers
        # By node, an entry whose commit a client there awaits. It stays until it is synced here.
        self.awaited: dict[str, int] = {}
        self._transfer_ticks = 0
        self._ticked_index = 0  # The last index at the last tick.
        self._has_sent_timeout_now = False
        self._read_round = 0
        self._reads: deque[PendingRead] = deque()
        self.reconfigure(config)

    def reconfigure(self, config: Configuration) -> None:
        self._config = config
        earlier = self.followers
        self.followers = {
            node: earlier.get(node)
            or self._new_progress(node, config.voters.get(node, 0), ReplicationMode.STREAMING)
            for node in config.members
            if node != self.node
        }
        for node, progress in earlier.items():
            if node not in self.followers:
                progress.clear_window()

    def _new_progress(self, node: str, incarnation: int, mode: ReplicationMode) -> FollowerProgress:
        next_index = self._log.last_index + 1
        return FollowerProgress(incarnation, next_index, mode, self._peers.window_of(node))

    def end(self) -> None:
        for progress in self.followers.values():
            progress.clear_window()

    def _voting_followers(self) -> list[tuple[str, FollowerProgress]]:
        counts = self._config.counts
        return [(n, p) for n, p in self.followers.items() if counts(n, p.incarnation)]

    def committable_index(self) -> int:
        """The highest entry of this term that a quorum has on disk, or 0.

        Copies of an older term's entry prove nothing: a later leader could still replace it.
        """
        voters, synced = self._config.voters, [self._log.synced_index]
        for node, progress in self.followers.items():
            if voters.get(node) == progress.incarnation:
                synced.append(progress.synced_index)
        index = self._config.reached_by_quorum(synced)
        return index if index >= self.first_index else 0

    def is_responsive(self, node: str) -> bool:
        silent_ticks = self.followers[node].silent_ticks
        return silent_ticks < UNRESPONSIVE_TICKS and self._peers.is_reachable(node)

    def has_quorum(self) -> bool:
        """Check-quorum: whether a majority of the voters is still responsive."""
        responsive = sum(self.is_responsive(node) for node, _ in self._voting_followers())
        return 1 + responsive >= self._config.quorum

    # Responses from followers

    def _note_response(self, node: str, incarnation: int) -> FollowerProgress | None:
        progress = self.followers.get(node)
        if progress is None:
            return None
        if progress.incarnation != incarnation:  # The replica was replaced, and its log is gone.
            progress.clear_window()
            progress = self._new_progress(node, incarnation, ReplicationMode.PROBING)
            self.followers[node] = progress
        progress.silent_ticks = 0
        return progress

    def on_append_response(self, node: str, answer: AppendEntriesResponse) -> None:
        if progress := self._note_response(node, answer.incarnation):
            progress.acknowledged(answer.received_index, answer.synced_index)
            progress.read_round = max(progress.read_round, answer.read_round)

    def on_append_rejection(self, node: str, answer: AppendEntriesRejection) -> None:
        progress = self._note_response(node, answer.incarnation)
        if progress is None or progress.mode is ReplicationMode.SNAPSHOT:
            return
        if (
            progress.mode is ReplicationMode.PROBING
            and answer.previous_index != progress.next_index - 1
        ):
            return  # This rejects an append from before the current probe.
        index = last_possible_match(self._log, answer.hint_index, answer.hint_term)
        progress.synced_index = min(progress.synced_index, index)
        progress.restart(ReplicationMode.PROBING, index + 1)
        progress.backlog_index = self._log.last_index

    def on_no_replica(self, node: str) -> None:
        if progress := self.followers.get(node):
            self.probe(node, self._log.last_index + 1)
            progress.probe_due = False  # Asking again at once would spin.

    def probe(self, node: str, next_index: int) -> None:
        if progress := self.followers.get(node):
            progress.restart(ReplicationMode.PROBING, next_index)

    # Sending

    def replicate(
        self, commit_index: int, awaiting_commit: Container[str], deferred: str = ""
    ) -> None:
        """Send each follower the entries that it lacks.

        Only the nodes in `awaiting_commit` get a message whose sole purpose is a new commit index.
        The follower `deferred` gets nothing, unless it is due for a probe.
        """
        # While a configuration is uncommitted, only its voters get entries. If a demoted voter
        # alone held its demotion, it would neither campaign nor vote for the shorter logs.
        marked = self._log.marked_indexes
        recipients = self._config.voters if marked and marked[-1] > commit_index else self.followers
        last_index, self.is_waiting_for_room = self._log.last_index, False
        for node, progress in self.followers.items():
            is_sent_all = progress.next_index > last_index
            if is_sent_all and not progress.probe_due and node not in awaiting_commit:
                continue
            if (node == deferred and not progress.probe_due) or not self._peers.is_reachable(node):
                continue
            if progress.next_index <= self._log.base_index:
                progress.mode = ReplicationMode.SNAPSHOT
            if progress.mode is ReplicationMode.SNAPSHOT:
                if progress.probe_due:  # Index 0 always matches, and shows that it still follows.
                    self._send(node, progress, 0, commit_index)
                continue
            while progress.next_index <= last_index and node in recipients:
                if not (max_bytes := self._room_bytes(node, progress)):
                    break
                self._send(node, progress, progress.next_index - 1, commit_index, max_bytes)
            owes_commit = (
                node in awaiting_commit
                and progress.inferable_index < commit_index
                and self._owes_commit(progress, commit_index)
            )
            if progress.probe_due or owes_commit:
                self._send(node, progress, progress.next_index - 1, commit_index)
        if self.awaited:
            self._report_sync(commit_index)
        if self.successor is not None and not self._has_sent_timeout_now:
            self._send_timeout_now(self.successor)

    def _report_sync(self, commit_index: int) -> None:
        """Tell the followers that await a synced entry, in place of telling them of its commit.

        One whose disk is behind, or that has yet to learn that the configuration is committed,
        would gain nothing. It is told of the commit as usual.
        """
        log = self._log
        for node in [node for node, index in self.awaited.items() if index <= log.synced_index]:
            index, progress = self.awaited.pop(node), self.followers.get(node)
            if (
                progress
                and progress.mode is ReplicationMode.STREAMING
                and commit_index <= progress.synced_index
                and commit_index < index < progress.next_index
                and inference.has_committed_config(log, progress.sent_commit_index)
                and inference.are_two_of_three_voters(
                    self._config, (self.node, log.incarnation), (node, progress.incarnation)
                )
            ):
                report = LeaderSynced(log.group, log.incarnation, log.term, log.synced_index)
                self._peers.post(node, report)
                progress.inferable_index = min(log.synced_index, progress.next_index - 1)

    def _room_bytes(self, node: str, progress: FollowerProgress) -> int:
        """How large the next append to that follower may be. 0 if there should be none."""
        if not (
            progress.mode is ReplicationMode.STREAMING
            and progress.has_room
            and progress.pause_s < TICK_S
        ):
            return 0
        if self._peers.has_room_for_bulk(node):
            return APPEND_BYTES
        size_bytes = self._log.size_of(progress.next_index) or BULK_BYTES
        if size_bytes + progress.window_bytes < BULK_BYTES and not self._peers.is_congested(node):
            return BULK_BYTES
        self.is_waiting_for_room = True
        return 0

    def is_rate_limited(self, node: str) -> bool:
        """Whether the copy rate limit applies. Voters are exempt, as commits need them."""
        progress = self.followers.get(node)
        return progress is not None and not self._config.counts(node, progress.incarnation)

    @staticmethod
    def _owes_commit(progress: FollowerProgress, commit_index: int) -> bool:
        usable_index = min(commit_index, progress.next_index - 1)
        return (
            progress.mode is ReplicationMode.STREAMING and progress.sent_commit_index < usable_index
        )

    def _send(
        self,
        node: str,
        progress: FollowerProgress,
        previous: int,
        commit_index: int,
        max_bytes: int = 0,
    ) -> None:
        log = self._log
        entries = log.entries(previous + 1, max_bytes) if max_bytes else []
        size_bytes = 0
        for entry in entries:
            size_bytes += len(entry.data) + ENTRY_OVERHEAD_BYTES
        append = AppendEntries(
            log.group,
            log.incarnation,
            log.term,
            previous,
            log.term_at(previous) if previous else 0,
            entries,
            commit_index,
            self._read_round,
            progress.probe_due,
        )
        self._peers.post(node, append, size_bytes)
        if entries:
            progress.sent(entries[-1].index, size_bytes)
            # Only the backlog is rate-limited, or a follower of a busy group would never catch up.
            if previous < progress.backlog_index and self.is_rate_limited(node):
                progress.pause_s = self._peers.charge_copy(size_bytes)
        progress.sent_commit_index = min(commit_index, previous + len(entries))
        progress.probe_due = False

    def is_streaming(self, node: str, index: int) -> bool:
        """Whether the entry at `index` has been sent to `node` in normal replication."""
        progress = self.followers.get(node)
        return bool(
            progress and progress.mode is ReplicationMode.STREAMING and progress.next_index > index
        )

    # Time

    def _owes_answer(self, progress: FollowerProgress) -> bool:
        # Thousands of groups may be waiting for a snapshot transfer. Probing them all would leave
        # no time for the transfers themselves.
        return not progress.awaits_transfer and (
            progress.mode is not ReplicationMode.STREAMING
            or progress.synced_index < self._log.last_index
            or progress.read_round < self._read_round
        )

    def is_idle(self, commit_index: int) -> bool:
        return self.successor is None and not any(
            self._owes_answer(progress) or self._owes_commit(progress, commit_index)
            for node, progress in self.followers.items()
            if self._peers.is_reachable(node)
        )

    def tick(self, commit_index: int) -> None:
        for node, progress in self.followers.items():
            progress.inferable_index = 0  # In case it could not, or its disk has become slow.
            progress.pause_s = max(0, progress.pause_s - TICK_S)
            if self._owes_answer(progress) and self._peers.is_reachable(node):
                progress.silent_ticks += 1
                progress.probe_due |= progress.silent_ticks % PROBE_TICKS == 0
        self._transfer_ticks += 1
        if self._transfer_ticks > TRANSFER_TIMEOUT_TICKS:
            self.successor = None
        # While entries keep coming, the next one carries the commit index.
        is_quiet, self._ticked_index = (
            self._ticked_index == self._log.last_index,
            self._log.last_index,
        )
        self.replicate(commit_index, self.followers if is_quiet else ())

    # Leadership transfer

    def transfer_leadership(self, node: str) -> None:
        self.successor, self._transfer_ticks, self._has_sent_timeout_now = node, 0, False

    def best_successor(self) -> str | None:
        candidates = {
            node: progress.synced_index
            for node, progress in self._voting_followers()
            if progress.mode is ReplicationMode.STREAMING and self.is_responsive(node)
        }
        return max(candidates, key=candidates.__getitem__, default=None)

    def _send_timeout_now(self, successor: str) -> None:
        log = self._log
        if self.followers[successor].synced_index == log.last_index:
            self._peers.post(successor, TimeoutNow(log.group, log.incarnation, log.term))
            self._has_sent_timeout_now = True

    # Linearizable reads (ReadIndex)

    def begin_read(self, node: str, token: int, commit_index: int) -> None:
        """Start a round of probes that confirms this leader for a read.

        The read index is at least this term's first entry, because a new leader does not know which
        entries of earlier terms are committed.
        """
        self._read_round += 1
        self._reads.append(
            PendingRead(self._read_round, node, token, max(commit_index, self.first_index))
        )
        for progress in self.followers.values():
            progress.probe_due = True

    def take_confirmed_reads(self) -> list[PendingRead]:
        """Remove and return the reads whose round of probes a quorum has answered."""
        confirmed = []
        if self._reads:
            rounds = [progress.read_round for _, progress in self._voting_followers()]
            reached = self._config.reached_by_quorum([self._read_round, *rounds])
            while self._reads and self._reads[0].round <= reached:
                confirmed.append(self._reads.popleft())
        return confirmed
