"""Drives all of a worker's groups from one Trio task. An idle group costs no timer or message."""

from collections.abc import Iterable, Mapping
from random import Random
from typing import Protocol

import trio
from msgspec import msgpack
from structlog.typing import FilteringBoundLogger

from raft import messages as m
from raft.core import SafetyError
from raft.first_elections import FirstElections
from raft.group_backlog import GroupBacklog
from raft.leader_router import LeaderRouter
from raft.leadership import TICK_S
from raft.machine import MachineError, MachineType
from raft.outbox import PeerOutbox, Transport
from raft.periods import SHORTEST_PERIOD_S, next_period
from raft.replica import Replica, ReplicaLabel, WallClock
from raft.scheduler import BatchScheduler, Job
from raft.snapshot_transfers import SnapshotTransfers
from raft.turns import paced
from raft.workers import WorkerId, node_of
from storage.errors import DamageError, ShortageError, StorageError
from storage.log import ReplicaLog
from storage.store import Store

REVIEW_S = SHORTEST_PERIOD_S
ABANDON_AFTER_S = 3.0  # How long an unreachable node keeps what it holds, such as deliveries.
MAX_EARLY_REQUESTS = 1024
LINKING_VERSION = 2  # From this machine version on, no release that lacks linked segments can run.

GROUP_FAULTS = (StorageError, MachineError, SafetyError)


class ReplicaObserver(Protocol):
    """Is told when a local replica is elected, makes progress or fails."""

    def on_elected(self, replica: Replica) -> None:
        """The replica has become leader. What it proposes now precedes every client request."""

    def on_advanced(self, replica: Replica) -> None: ...

    def on_failed(self, log: ReplicaLog, error: Exception) -> None:
        """The replica has been stopped. Its data is untouched."""


class MultiRaft:
    """Runs all of a worker's replicas, and feeds them messages, ticks and storage events."""

    def __init__(
        self,
        own: WorkerId,
        boot_id: int,
        machine_types: Mapping[str, MachineType],
        transport: Transport,
        observer: ReplicaObserver,
        clock: WallClock,
        random: Random,
        log: FilteringBoundLogger,
    ) -> None:
        self.own, self.node = own, own.node
        self.replicas: dict[int, Replica] = {}
        self.urgent_group = 0  # This group goes first when work on all groups takes several turns.
        self.scheduler = BatchScheduler()
        self.outbox = PeerOutbox(transport, self.scheduler)
        self.leader_router = LeaderRouter(own, boot_id, self.scheduler, self.outbox, self.receive)
        self.snapshot_transfers = SnapshotTransfers(self, transport, self.outbox.rate_limiter, log)
        self._first_elections = FirstElections(self.replicas, self.leader_router, self.touch)
        self._machine_types, self._observer = machine_types, observer
        self._clock, self._random = clock, random
        self._touched: dict[int, Replica] = {}
        self._ticking: dict[int, Replica] = {}
        self._to_review: dict[int, Replica] = {}
        # These wait for the disk, file descriptors or a busy peer, and are retried.
        self._blocked: dict[int, Replica] = {}
        # By group, the links that have gone up (True) or down since its replica last acted.
        self._link_changes: dict[int, tuple[tuple[WorkerId, bool], ...]] = {}
        # Wake-ups and ticks can concern every replica at once. They have backlogs of their own, so
        # that they do not delay the replicas in `_touched`.
        self._to_wake = GroupBacklog(self.scheduler, self._wake)
        self._to_tick = GroupBacklog(self.scheduler, self._tick)
        self._short_of_space: dict[int, None] = {}
        self._ticker = trio.lowlevel.ParkingLot()
        self._reviewer = trio.lowlevel.ParkingLot()
        self._early_requests: dict[int, tuple[str, m.RequestVote]] = {}
        self._started_at = trio.current_time()
        self._down_since: dict[str, float] = {}

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        async with trio.open_nursery() as self._nursery:
            self._nursery.start_soon(self._tick_forever)
            self._nursery.start_soon(self._review_forever)
            task_status.started()
            await self.scheduler.run()

    # Replicas

    def attach_store(self, store: Store) -> None:
        store.on_synced = lambda logs: self.scheduler.directly_after(self._on_synced, logs)
        store.defer_writes_with(self.scheduler.defer_write)
        store.link_segments_when(lambda: self.leader_router.version >= LINKING_VERSION)
        store.on_snapshots_wanted = self._on_snapshots_wanted
        store.on_damage = self._on_damage

    def start(self, log: ReplicaLog, may_campaign: bool = True) -> None:
        label = msgpack.decode(log.label, type=ReplicaLabel)
        parts = self.leader_router, self.outbox, self._clock, self._random
        try:
            replica = self.replicas[log.group] = Replica(
                log, label, self._machine_types[label.kind], *parts
            )
        except GROUP_FAULTS as error:
            self._observer.on_failed(log, error)
            return
        replica.core.may_campaign = may_campaign
        if replica.first_candidate == self.node:
            self._first_elections.add(replica)
        elif next(iter(replica.core.config.voters), None) == self.node:
            replica.core.campaign()
        if early := self._early_requests.pop(replica.id, None):
            self.receive(*early)
        self.touch(replica)

    def stop(self, group_id: int) -> None:
        if replica := self.replicas.pop(group_id, None):
            for tracked in (self._touched, self._ticking, self._to_review, self._blocked):
                tracked.pop(group_id, None)
            self._link_changes.pop(group_id, None)
            replica.end_leadership()
            self._reviewer.unpark()
            if replica.core.leader:  # An idle leader would go on counting this replica.
                replica.links.post(replica.core.leader, m.NoReplica(group_id))
            if client := self.leader_router.clients.get(group_id):
                client.request_missed_notices()

    def allow_campaigns(self, is_allowed: bool) -> None:
        """Say whether the replicas here may stand for election."""
        for replica in self.replicas.values():
            replica.core.may_campaign = is_allowed
        if is_allowed:
            self._schedule(self._to_wake, self.replicas)

    def limit_copy_rate(self, bytes_per_s: int) -> None:
        self.outbox.rate_limiter.bytes_per_s = bytes_per_s

    def limit_unsynced(self, size_bytes: int) -> None:
        """Bound what this node's leaders write ahead of its own disk, and of each peer's."""
        self.outbox.most_unsynced_bytes = size_bytes

    def has_messages_waiting_for_space(self) -> bool:
        """Whether a leader here holds messages that it can neither store nor refuse."""
        self._short_of_space = {
            group: None
            for group in self._short_of_space
            if (replica := self.replicas.get(group)) and replica.waits_for_disk_space
        }
        return bool(self._short_of_space)

    def transfer_leadership(self, replica: Replica) -> bool:
        """Start a leadership transfer, if a voter can take over. Returns whether one runs."""
        leadership = replica.leadership
        if (
            leadership
            and leadership.successor is None
            and (successor := leadership.best_successor())
        ):
            leadership.transfer_leadership(successor)
            self.touch(replica)
        return bool(leadership and leadership.successor)

    def fail(self, replica: Replica, error: Exception) -> None:
        if self.replicas.get(replica.id) is replica:
            self.stop(replica.id)
            self._observer.on_failed(replica.log, error)

    def touch(self, replica: Replica) -> None:
        """Schedule the replica to act, in this turn, on whatever has changed."""
        if self.replicas.get(replica.id) is replica:
            self._touched[replica.id] = replica
            self.scheduler.soon(self._advance)

    def _advance(self) -> None:
        touched, self._touched = iter(self._touched.values()), {}
        for replica in touched:
            if self.replicas.get(replica.id) is replica:
                try:
                    self._advance_replica(replica)
                except GROUP_FAULTS as error:
                    self._on_fault(replica, error)
            if self.scheduler.turn.is_over():
                self._touched = {each.id: each for each in touched} | self._touched
                if urgent := self._touched.get(self.urgent_group):
                    self._touched = {urgent.id: urgent} | self._touched
                self.scheduler.soon(self._advance)
        if (self._to_review or self._blocked) and self._reviewer:
            self._reviewer.unpark()

    def _schedule(self, backlog: GroupBacklog, groups: Iterable[int]) -> None:
        backlog.schedule(groups)
        backlog.move_to_front(self.urgent_group)

    def _wake(self, group_id: int) -> None:
        if replica := self.replicas.get(group_id):
            self._reviewer.unpark()
            try:
                self._advance_replica(replica)
            except GROUP_FAULTS as error:
                self._on_fault(replica, error)

    def _on_fault(self, replica: Replica, error: Exception) -> None:
        if isinstance(error, ShortageError):
            self._blocked[replica.id] = replica
        else:
            self.fail(replica, error)

    def _advance_replica(self, replica: Replica) -> None:
        if replica.is_deleted:
            return
        if self._link_changes:
            self._report_link_changes(replica)
        replica.advance(self._observer.on_elected)
        if replica.leadership:
            self.snapshot_transfers.start_due(self._nursery, replica, replica.leadership)
            self._to_review[replica.id] = replica
        if (replica.leadership or replica.notices.is_blocked) and replica.is_waiting_for_room:
            self._blocked[replica.id] = replica
            if replica.waits_for_disk_space:
                self._short_of_space[replica.id] = None
        has_notices = replica.notices.is_unfinished and replica.state.pending_nodes
        if replica.state.index < replica.core.commit_index or has_notices:
            self.scheduler.next(lambda: self.touch(replica))
        if replica.id not in self._ticking and replica.core.needs_ticks:
            self._ticking[replica.id] = replica
            self._ticker.unpark()
        self._observer.on_advanced(replica)

    # Events from the store

    def _on_synced(self, logs: Iterable[ReplicaLog]) -> None:
        if self._blocked:
            self._retry_blocked()
        for log in logs:
            if (replica := self.replicas.get(log.group)) and not replica.waits_for_followers:
                self.touch(replica)

    def _on_snapshots_wanted(self, logs: Iterable[ReplicaLog]) -> None:
        self._reviewer.unpark()
        for log in list(logs):
            if replica := self.replicas.get(log.group):
                self._compact(replica, replica.compactor.compact)

    def _compact(self, replica: Replica, attempt: Job) -> None:
        try:
            attempt()
        except ShortageError:
            self._to_review[replica.id] = replica
        except GROUP_FAULTS as error:
            self.fail(replica, error)
            return
        if replica.compactor.is_wanted:
            self._to_review[replica.id] = replica

    def _on_damage(self, log: ReplicaLog, error: DamageError) -> None:
        if (replica := self.replicas.get(log.group)) and replica.log is log:
            self.fail(replica, error)

    # Events from the links

    def on_link_up(self, worker: WorkerId, boot_id: int) -> None:
        self.outbox.open(worker, boot_id)
        self._note_link_change(worker, is_up=True)

    def on_link_down(self, worker: WorkerId) -> None:
        self.outbox.close(worker.name)
        self._down_since[worker.name] = trio.current_time()
        self.leader_router.on_link_down(worker.name)
        self._note_link_change(worker, is_up=False)

    def _note_link_change(self, worker: WorkerId, is_up: bool) -> None:
        """Record that a link went up or down.

        Replicas are told over several turns, but each is told before it next receives, ticks or
        sends.
        """
        earlier, change = self._link_changes, ((worker, is_up),)
        self._link_changes = {group: earlier.get(group, ()) + change for group in self.replicas}
        self._schedule(self._to_wake, self.replicas)

    def _report_link_changes(self, replica: Replica) -> None:
        for worker, is_up in self._link_changes.pop(replica.id, ()):
            (replica.on_link_up if is_up else replica.on_link_down)(worker)

    def on_link_drained(self) -> None:
        self.outbox.post_waiting()
        self._retry_blocked()

    def receive(self, sender: str, message: m.Message) -> None:
        if isinstance(message, m.ClientMessage):
            self.leader_router.receive(sender, message)
            if not isinstance(message, m.LeaderResignation):
                return
        elif isinstance(message, m.PayloadMessage):
            self.leader_router.payloads.receive(sender, message)
            return
        replica = self.replicas.get(message.group)
        if replica is None or replica.is_deleted:
            self._receive_without_replica(sender, message)
            return
        try:
            if self._link_changes:
                self._report_link_changes(replica)
            if type(message) is m.AppendEntries and replica.refuses(message):
                self._receive_without_replica(sender, message)
                return
            self._dispatch(replica, sender, message)
        except GROUP_FAULTS as error:
            self.fail(replica, error)
        if not (type(message) is m.AppendEntries and replica.may_wait_for_sync(message)):
            self.touch(replica)

    def _dispatch(self, replica: Replica, sender: str, message: m.Message) -> None:
        core = replica.core
        if isinstance(message, m.ReplicaMessage):
            core.receive(node := node_of(sender), message)
            if self._blocked and replica.leadership and self.outbox.has_room_for_bulk(sender, node):
                self._retry_blocked()  # Blocked groups get the room that this answer frees first.
        elif isinstance(message, m.ForwardedRequest):
            if not self._touched:  # The load is light.
                replica.let_infer_next_commit(sender)
            replica.accept(message.term, message.request)
        elif isinstance(message, m.ForwardedSplice):
            replica.accept(message.term, self.leader_router.payloads.request_of(sender, message))
        elif isinstance(message, m.LeaderResignation):
            core.on_resigned(node_of(sender), message.term)
        elif isinstance(message, m.ReadIndexRequest):
            replica.begin_read(sender, message.token)
        elif isinstance(message, m.LeaderWanted):
            self._first_elections.start(replica)
        elif core.leadership and isinstance(message, m.NoReplica):
            core.leadership.on_no_replica(node_of(sender))

    def _receive_without_replica(self, sender: str, message: m.Message) -> None:
        if isinstance(message, m.AppendEntries):
            self.outbox.post(sender, m.NoReplica(message.group))
        elif isinstance(message, m.RequestVote):
            # A new group's first candidate often asks just before we hear of the group.
            self._early_requests[message.group] = sender, message
            if len(self._early_requests) > MAX_EARLY_REQUESTS:
                del self._early_requests[next(iter(self._early_requests))]

    # Time

    async def _tick_forever(self) -> None:
        """Tick the replicas that need it. A stall of this node counts as only one tick.

        A round of ticks that takes many turns also counts as one, so timeouts stretch when
        thousands of groups are busy.
        """
        while True:
            if not self._ticking:
                await self._ticker.park()
            await trio.sleep(TICK_S)
            ticking, self._ticking = list(self._ticking), {}
            self._schedule(self._to_tick, ticking)

    def _tick(self, group_id: int) -> None:
        if (replica := self.replicas.get(group_id)) is None:
            return
        self._report_link_changes(replica)
        if replica.core.needs_ticks and not self._first_elections.start(replica):
            try:
                replica.core.tick()
            except GROUP_FAULTS as error:
                self._on_fault(replica, error)
            self.touch(replica)

    async def _review_forever(self) -> None:
        """For recently active replicas, retry blocked work, time out sessions and compact."""
        while True:
            while not (self._to_review or self._blocked or self.outbox.postponed):
                await self._reviewer.park()
            await next_period(REVIEW_S)
            self.outbox.broadcast_postponed()
            self._retry_blocked()
            await self._review()

    async def _review(self) -> None:
        to_review, self._to_review = self._to_review, {}
        async for replica in paced(to_review.values()):
            if replica.is_established:
                self._abandon_lost_clients(replica)
            if replica.compactor.is_wanted and self.replicas.get(replica.id) is replica:
                self._compact(replica, replica.compactor.retry)

    def _retry_blocked(self) -> None:
        blocked, self._blocked = list(self._blocked.values()), {}
        # The order rotates, so that one busy group cannot always take the room.
        for replica in blocked[1:] + blocked[:1]:
            self.touch(replica)

    def absent_s(self, worker: str) -> float:
        """For how long there has been no link to that worker, or to that node's primary."""
        if worker == self.leader_router.worker or self.outbox.is_reachable(worker):
            return 0.0
        return trio.current_time() - self._down_since.get(worker, self._started_at)

    def _abandon_lost_clients(self, replica: Replica) -> None:
        boot_ids = {**self.outbox.boot_ids, self.own.name: self.leader_router.boot_id}
        abandoned = {}
        for worker in replica.machine.dependents():
            boot_id = replica.state.sessions[worker].boot_id
            has_restarted = boot_ids.get(worker, boot_id) != boot_id
            if has_restarted or self.absent_s(worker) > ABANDON_AFTER_S:
                abandoned[worker] = boot_id
            elif worker not in boot_ids:
                self._to_review[replica.id] = replica
        if abandoned and replica.state.index > replica.abandoned_at:
            replica.abandoned_at = replica.state.index
            replica.propose_as_leader(abandoned=abandoned)
            self.touch(replica)
