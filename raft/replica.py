"""One replica of a group: its log, its Raft state and its state machine."""

from collections import deque
from collections.abc import Callable, Collection, Sequence
from functools import partial
from random import Random
from typing import Any

import trio
from msgspec import Struct, msgpack

from raft.compaction import LogCompactor
from raft.config import Configuration
from raft.core import RaftCore
from raft.deferral import FollowerDeferral
from raft.disk_admission import DiskAdmission, Encoded, size_of
from raft.inference import INFERENCE_VERSION
from raft.leader_router import KnownLeader, LeaderRouter
from raft.leadership import Leadership
from raft.machine import (
    LEADER,
    EntryReader,
    MachineCodec,
    MachineError,
    MachineType,
    Request,
    as_machine_error,
)
from raft.messages import (
    AppendEntries,
    LeaderAnnouncement,
    LeaderResignation,
    ReadIndexResponse,
)
from raft.notices import NoticeDispatcher
from raft.outbox import PeerOutbox
from raft.progress import BULK_BYTES
from raft.replica_links import ReplicaLinks
from raft.sessions import ReplicatedState
from raft.workers import WorkerId, node_of
from storage.entry import Snapshot
from storage.log import ReplicaLog

APPLY_BYTES_PER_TURN = 1 << 20
REFUSE_ENTRIES_S = 5.0  # Long enough for the leader to stop keeping its log for this replica.
# While the wall clock is behind a group's time, that time runs this slowly, until the two meet.
SLOW_MS_PER_S = 900

WallClock = Callable[[], int]  # Milliseconds since 1970. It may jump either way.


class ReplicaLabel(Struct, frozen=True):
    """Records, beside a replica's log, its kind of group and its first configuration."""

    kind: str
    founders: Configuration  # Empty in a replica that joins a group which already exists.


def _operations_at(log: ReplicaLog, codec: MachineCodec, index: int) -> list[Any]:
    entry = log.entry(index)
    return [] if entry.marked else codec.request(entry.data).operations


class Replica:
    """Connects one group's log, Raft core and state machine on this node.

    It proposes forwarded requests, applies committed entries and announces changes of leadership.
    """

    def __init__(
        self,
        log: ReplicaLog,
        label: ReplicaLabel,
        machine_type: MachineType,
        leader_router: LeaderRouter,
        outbox: PeerOutbox,
        clock: WallClock,
        random: Random,
    ) -> None:
        self.id, self.log, self.kind_name = log.group, log, label.kind
        self.machine = machine_type.create()
        self.state = ReplicatedState(self.machine, machine_type.codec)
        self.leadership: Leadership | None = None  # The leadership that has been announced.
        # The applied index at the last proposal to abandon nodes. A stalled log gets no repeats.
        self.abandoned_at = 0
        # Its term and last index when it last advanced on a node with a routing lease.
        self.leased_until = 0, 0
        self.is_deleted = False  # Then it does nothing more while it waits to be stopped.
        snapshot = log.read_snapshot()
        config = self._restore(snapshot) if snapshot else label.founders
        self.links = ReplicaLinks(self.id, leader_router.node, outbox)
        self.core = RaftCore(leader_router.node, log, config, self.links, random)
        self.compactor = LogCompactor(log, self.core, self.state)
        # A bound method here would make a reference cycle, and a deleted replica would then be
        # freed only by a full garbage collection.
        self.operations_at: EntryReader = partial(_operations_at, log, machine_type.codec)
        self.notices = NoticeDispatcher(
            self.id, self.state, self.operations_at, leader_router, outbox, self.links
        )
        self._machine_type, self._clock = machine_type, clock
        self._leader_router, self._outbox = leader_router, outbox
        self._leadership_term = 0
        self._elected_at = 0.0
        self._deferral: FollowerDeferral | None = None
        self._read_at: dict[str, float] = {}
        self._keeps_following = False
        self._was_down = log.last_index > 0
        self._refuses_until: float | None = None
        self._admission = DiskAdmission(log, machine_type)
        self._known_time = 0, trio.current_time()
        self._held_requests: deque[Encoded] = deque()
        self._last_notified: Collection[str] = ()  # The workers that the last commit concerned.

    @property
    def is_established(self) -> bool:
        """Whether it leads, and has applied everything that earlier leaders committed."""
        return self.leadership is not None and self.state.index >= self.leadership.first_index

    @property
    def first_candidate(self) -> str | None:
        """The node that should start the group's first election. None once a term has begun."""
        return None if self.log.term else next(iter(self.core.config.voters), None)

    @property
    def resumes_after_downtime(self) -> bool:
        """Whether the whole group was down with this node, and has had no leader since."""
        return self._was_down and len(self.core.config.members) == 1

    def now_ms(self) -> int:
        """The time that an entry would get. It moves on even after a clock has been set back."""
        now_s, (known_ms, known_at_s) = trio.current_time(), self._known_time
        estimated_ms = known_ms + int((now_s - known_at_s) * SLOW_MS_PER_S)
        now_ms = max(self._clock(), self.state.time_ms, estimated_ms)
        if now_ms > estimated_ms:
            self._known_time = now_ms, now_s
        return now_ms

    def suspend(self, is_suspended: bool, keeps_following: bool) -> None:
        """A suspended replica does not lead. Unless it keeps following, it takes no entries."""
        self.core.suspend(is_suspended)
        self._keeps_following = keeps_following
        if client := self._leader_router.clients.get(self.id):
            client.request_missed_notices()

    @property
    def is_falling_behind(self) -> bool:
        """Whether it refuses entries, because its disk is hung or full."""
        if self.core.is_suspended and not self._keeps_following:
            return True
        return self._refuses_until is not None and trio.current_time() < self._refuses_until

    def refuses(self, append: AppendEntries) -> bool:
        """Whether to refuse this append because the disk is hung or has no room for it.

        If a majority refuses, the leader fails check-quorum, and they elect one of themselves.
        """
        if self.is_falling_behind:
            return True
        if not append.entries or self._admission.fits(append):
            return False
        self._refuses_until = trio.current_time() + REFUSE_ENTRIES_S
        if client := self._leader_router.clients.get(self.id):
            client.request_missed_notices()
        return True

    def may_wait_for_sync(self, append: AppendEntries) -> bool:
        """Whether acting on `append` can wait for the WAL sync that is under way."""
        if append.probe or self.leadership or self.log.synced_index == self.log.last_index:
            return False
        is_awaited = self._machine_type.read_locally or self.id in self._leader_router.clients
        return not is_awaited or self.state.index >= self.core.commit_index

    @property
    def waits_for_followers(self) -> bool:
        """Whether this replica leads, and can commit nothing more until a follower answers."""
        core = self.core
        if not (core.leadership and core.leadership is self.leadership) or core.leadership.awaited:
            return False
        return core.leadership.committable_index() <= core.commit_index

    # Reads

    def begin_read(self, worker: str, token: int) -> None:
        if self.core.leadership:
            self._read_at[worker] = trio.current_time()
            self.core.leadership.begin_read(worker, token, self.core.commit_index)

    def last_read_at(self, node: str) -> float:
        """The latest time at which `node` may have asked any leader for a read index."""
        return max(self._elected_at, self._read_at.get(node, self._elected_at))

    # Proposals

    def accept(self, term: int, request: Encoded) -> None:
        """Queue a request for proposal.

        A request for another term is dropped. Its client resends it when it learns of this term.
        """
        if self.core.leadership and term == self.log.term:
            self._held_requests.append(request)

    def let_infer_next_commit(self, worker: str) -> None:
        """Help followers infer the commit of the request that `worker` has sent.

        It is for that worker, and for those that the last commit concerned, since their consumers
        will probably get the next message too. On a busy disk it costs more than it saves. A
        ReadIndex knows only of the leader's commits, so it is also not for groups that serve reads.
        """
        if (
            (leadership := self.core.leadership)
            and not (self._held_requests or self.log.unsynced_bytes)
            and not self._machine_type.read_locally
            and self._leader_router.version >= INFERENCE_VERSION
        ):
            for node, holder in self.links.workers.items():
                if holder == worker or holder in self._last_notified:
                    leadership.awaited[node] = self.log.last_index + 1

    def withhold_inference(self) -> None:
        """Let no follower infer the commit of what is not synced yet, so the leader knows first."""
        if leadership := self.core.leadership:
            leadership.awaited.clear()

    def propose_as_leader(
        self, operations: Sequence[Any] = (), abandoned: dict[str, int] | None = None
    ) -> None:
        """Propose outside any session. There is no answer, and no retry after a new term."""
        request = Request(self._leader_router.version, LEADER, 0, 0, 0, list(operations), abandoned)
        self.accept(self.log.term, msgpack.encode(request))

    def _propose(self, leadership: Leadership) -> None:
        admission = self._admission
        if leadership.successor is None:
            time_ms = self.now_ms()
            if admission.waiting and not self._is_disk_behind:
                for request in admission.take_admitted():
                    self._append(request, time_ms)
            while self._held_requests and self._may_propose(self._held_requests[0]):
                if admitted := admission.admit(self._held_requests.popleft()):
                    self._append(admitted, time_ms)

    def _append(self, request: Encoded, time_ms: int) -> None:
        self.core.propose(request if isinstance(request, bytes) else request.join(), time_ms)

    def _may_propose(self, request: Encoded) -> bool:
        """Large requests wait while the disk is behind, since the WAL would hold a copy of each."""
        return size_of(request) < BULK_BYTES or not self._is_disk_behind

    @property
    def _is_disk_behind(self) -> bool:
        return self.log.unsynced_bytes >= self._outbox.most_unsynced_bytes

    @property
    def is_waiting_for_room(self) -> bool:
        """Whether it holds work back for its disk or for a link."""
        if self.notices.is_blocked and self.state.pending_nodes:
            return True
        leadership = self.leadership
        holds_requests = self._held_requests or self._admission.waiting
        return bool(leadership and (leadership.is_waiting_for_room or holds_requests))

    @property
    def waits_for_disk_space(self) -> bool:
        return bool(self._admission.waiting)

    # One turn

    def advance(self, on_elected: Callable[["Replica"], None]) -> None:
        core, known_index = self.core, self.core.commit_index
        core.advance()
        has_inferred = core.commit_index > known_index and not core.leadership
        if has_inferred and self.id not in self._leader_router.busy_groups:
            self._outbox.send_all()  # A publisher on another node waits for our acknowledgement.
        if core.leadership is not self.leadership:
            self.end_leadership()
            if core.leadership:
                on_elected(self)
                self._was_down = False
                self._begin_leadership(core.leadership)
        if self._was_down and len(core.config.members) > 1:
            self._was_down = False  # The group outlived the restart, on its other replicas.
        if self.state.index < core.commit_index:
            self._apply()
            self._last_notified = [*self.state.pending_nodes]
        leadership = core.leadership
        if leadership:
            if self._held_requests or self._admission.waiting:
                self._propose(leadership)
            self._replicate(leadership)
            for read in leadership.take_confirmed_reads():
                self._leader_router.send(
                    read.node, ReadIndexResponse(self.id, read.token, read.log_index)
                )
        if self.state.pending_nodes:
            self.notices.serve(leadership)

    def _replicate(self, leadership: Leadership) -> None:
        core, deferral = self.core, self._deferral
        if self._machine_type.read_locally or deferral is None:
            core.replicate(leadership.followers)  # Each may have readers that wait for a commit.
            return
        awaiting_commit = set(map(node_of, self.state.pending_nodes))
        waiting = [*sorted(awaiting_commit), *leadership.awaited]
        core.replicate(awaiting_commit, deferral.deferred(core.config, core.commit_index, waiting))

    def _apply(self) -> None:
        state, commit_index = self.state, self.core.commit_index
        budget_bytes = APPLY_BYTES_PER_TURN
        while state.index < commit_index and budget_bytes > 0:
            entry = self.log.entry(state.index + 1)
            budget_bytes -= len(entry.data) + 1000  # Small entries cost time too.
            try:
                state.apply(entry)
            except Exception as error:
                raise MachineError(f"entry {entry.index} cannot be applied: {error!r}") from error
            if state.index < commit_index and self._leader_router.scheduler.turn.is_over():
                return

    def install(self, snapshot: Snapshot) -> None:
        """Restore the state from the leader's snapshot, which has just replaced the log."""
        self.core.rebase(self._restore(snapshot))

    def _restore(self, snapshot: Snapshot) -> Configuration:
        with as_machine_error("restore a snapshot"):
            return self.state.restore(snapshot)

    def _begin_leadership(self, leadership: Leadership) -> None:
        self.leadership, self._leadership_term = leadership, self.log.term
        self._elected_at = trio.current_time()
        self._deferral = FollowerDeferral(leadership, self.log)
        for worker in self.state.sessions:
            self.notices.resend_to(worker)
        self._outbox.broadcast(LeaderAnnouncement(self.id, self._leadership_term))
        self._leader_router.on_leader_announced(
            self.id, KnownLeader(self._leader_router.worker, self._leadership_term)
        )

    def end_leadership(self) -> None:
        if self.leadership:
            self.leadership.end()
            self.leadership = self._deferral = None
            self._held_requests.clear()
            self._admission.waiting.clear()
            # A deleted group needs no successor, and its clients hear of that from the metadata.
            broadcast = self._outbox.broadcast_later if self.is_deleted else self._outbox.broadcast
            broadcast(LeaderResignation(self.id, self._leadership_term))
            self._leader_router.on_resigned(
                self.id, KnownLeader(self._leader_router.worker, self._leadership_term)
            )

    def on_link_up(self, worker: WorkerId) -> None:
        if self.links.note_link(worker, is_up=True):
            self.core.on_link_up(worker.node)
        if self.leadership:
            self._outbox.post(worker.name, LeaderAnnouncement(self.id, self._leadership_term))
            self.notices.resend_to(worker.name)

    def on_link_down(self, worker: WorkerId) -> None:
        if self.links.note_link(worker, is_up=False):
            self.core.on_link_down(worker.node)
