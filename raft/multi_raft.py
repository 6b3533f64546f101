"""Drives all of a node's groups from one Trio task. An idle group costs no timer or message."""

from collections.abc import Iterable, Mapping
from random import Random
from typing import Protocol

import trio
from msgspec import msgpack
from structlog.typing import FilteringBoundLogger

from raft import messages as m
from raft.core import SafetyError
from raft.leader_router import LeaderRouter
from raft.leadership import TICK_S
from raft.machine import MachineError, MachineType
from raft.outbox import PeerOutbox, Transport
from raft.replica import Replica, ReplicaLabel, WallClock
from raft.scheduler import BatchScheduler
from raft.snapshot_transfers import SnapshotTransfers
from storage.errors import DamageError, ShortageError, StorageError
from storage.log import ReplicaLog
from storage.store import Store

REVIEW_S = 0.5
ABANDON_AFTER_S = 3.0  # How long an unreachable node keeps what it holds, such as deliveries.
MAX_EARLY_REQUESTS = 1024

GROUP_FAULTS = (StorageError, MachineError, SafetyError)


class ReplicaObserver(Protocol):
    def on_elected(self, group: Replica) -> None:
        """Anything that it decrees now goes before every client's request."""

    def on_advanced(self, group: Replica) -> None: ...

    def on_failed(self, log: ReplicaLog, error: Exception) -> None:
        """The replica has been stopped. Its data is untouched."""


class MultiRaft:
    def __init__(
        self,
        node: str,
        boot_id: int,
        kinds: Mapping[str, MachineType],
        transport: Transport,
        observer: ReplicaObserver,
        clock: WallClock,
        random: Random,
        log: FilteringBoundLogger,
    ) -> None:
        self.node = node
        self.groups: dict[int, Replica] = {}
        self.scheduler = BatchScheduler()
        self.outbox = PeerOutbox(transport, self.scheduler)
        self.leader_router = LeaderRouter(node, boot_id, self.scheduler, self.outbox, self.receive)
        self.snapshot_transfers = SnapshotTransfers(self, transport, self.outbox.rate_limiter, log)
        self._kinds, self._observer = kinds, observer
        self._clock, self._random = clock, random
        self._touched: dict[int, Replica] = {}
        self._ticking: dict[int, Replica] = {}
        self._to_review: dict[int, Replica] = {}
        self._held_up: dict[int, Replica] = {}  # By something that passes without telling them.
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
        store.on_snapshots_wanted = self._on_snapshots_wanted
        store.on_damage = self._on_damage

    def start(self, log: ReplicaLog, may_campaign: bool = True) -> None:
        label = msgpack.decode(log.label, type=ReplicaLabel)
        parts = self.leader_router, self.outbox, self._clock, self._random
        try:
            group = self.groups[log.group] = Replica(log, label, self._kinds[label.kind], *parts)
        except GROUP_FAULTS as error:
            self._observer.on_failed(log, error)
            return
        group.core.may_campaign = may_campaign
        if next(iter(group.core.config.voters), None) == self.node:
            (group.core.campaign if log.term else group.core.open_first_term)()
        if early := self._early_requests.pop(group.id, None):
            self.receive(*early)
        self.touch(group)

    def stop(self, group_id: int) -> None:
        if group := self.groups.pop(group_id, None):
            for tracked in (self._touched, self._ticking, self._to_review, self._held_up):
                tracked.pop(group_id, None)
            group.end_leadership()
            if group.core.leader:  # An idle leader would go on counting this replica.
                self.outbox.post(group.core.leader, m.NoReplica(group_id))
            if client := self.leader_router.clients.get(group_id):
                client.nudge()

    def allow_campaigns(self, is_allowed: bool) -> None:
        """Say whether the replicas here may stand for election."""
        for group in self.groups.values():
            group.core.may_campaign = is_allowed
            if is_allowed:
                self.touch(group)

    def limit_copy_rate(self, bytes_per_s: int) -> None:
        self.outbox.rate_limiter.bytes_per_s = bytes_per_s

    def hand_over(self, group: Replica) -> bool:
        """Start passing the leadership to another voter, if one can take it."""
        leadership = group.leadership
        if (
            leadership
            and leadership.successor is None
            and (successor := leadership.best_successor())
        ):
            leadership.hand_over(successor)
            self.touch(group)
        return bool(leadership and leadership.successor)

    def fail(self, group: Replica, error: Exception) -> None:
        if self.groups.get(group.id) is group:
            self.stop(group.id)
            self._observer.on_failed(group.log, error)

    def touch(self, group: Replica) -> None:
        """Have the group act, in this turn, on whatever has changed."""
        if self.groups.get(group.id) is group:
            self._touched[group.id] = group
            self.scheduler.soon(self._advance)

    def _advance(self) -> None:
        touched, self._touched = self._touched, {}
        if self._reviewer:
            self._reviewer.unpark()
        for group in touched.values():
            if self.groups.get(group.id) is group:
                try:
                    self._advance_group(group)
                except ShortageError:
                    self._held_up[group.id] = group
                except GROUP_FAULTS as error:
                    self.fail(group, error)

    def _advance_group(self, group: Replica) -> None:
        group.advance(self._observer.on_elected)
        if group.leadership:
            self.snapshot_transfers.start_due(self._nursery, group, group.leadership)
            self._to_review[group.id] = group
        if group.notices.is_held_up and group.state.addressed:
            self._held_up[group.id] = group
        if group.state.index < group.core.commit_index:
            self.scheduler.next(lambda: self.touch(group))
        if group.id not in self._ticking and group.core.needs_ticks:
            self._ticking[group.id] = group
            self._ticker.unpark()
        self._observer.on_advanced(group)

    # News from the store

    def _on_synced(self, logs: Iterable[ReplicaLog]) -> None:
        for log in logs:
            if group := self.groups.get(log.group):
                self.touch(group)

    def _on_snapshots_wanted(self, logs: Iterable[ReplicaLog]) -> None:
        self._reviewer.unpark()
        for log in list(logs):
            if group := self.groups.get(log.group):
                self._compact(group)

    def _compact(self, group: Replica) -> None:
        try:
            group.compactor.compact()
        except ShortageError:
            self._to_review[group.id] = group
        except GROUP_FAULTS as error:
            self.fail(group, error)
            return
        if group.compactor.is_wanted:
            self._to_review[group.id] = group

    def _on_damage(self, log: ReplicaLog, error: DamageError) -> None:
        if (group := self.groups.get(log.group)) and group.log is log:
            self.fail(group, error)

    # News from the links

    def on_link_up(self, node: str, boot_id: int) -> None:
        self.outbox.open(node, boot_id)
        for group in self.groups.values():
            group.on_link_up(node)
            self.touch(group)

    def on_link_down(self, node: str) -> None:
        self.outbox.close(node)
        self._down_since[node] = trio.current_time()
        self.leader_router.on_link_down(node)
        for group in self.groups.values():
            group.core.on_link_down(node)
            self.touch(group)

    def on_link_drained(self) -> None:
        self._retry_held_up()
        for group in self._ticking.values():
            self.touch(group)

    def receive(self, sender: str, message: m.Message) -> None:
        if isinstance(message, m.ClientMessage):
            self.leader_router.receive(sender, message)
            if not isinstance(message, m.LeaderResignation):
                return
        group = self.groups.get(message.group)
        if group is None or (type(message) is m.AppendEntries and group.declines(message)):
            self._receive_without_replica(sender, message)
            return
        try:
            self._receive_for(group, sender, message)
        except GROUP_FAULTS as error:
            self.fail(group, error)
        if not (type(message) is m.AppendEntries and group.may_wait_for_sync(message)):
            self.touch(group)

    @staticmethod
    def _receive_for(group: Replica, sender: str, message: m.Message) -> None:
        core = group.core
        if isinstance(message, m.ReplicaMessage):
            core.receive(sender, message)
        elif isinstance(message, m.ForwardedRequest):
            group.accept(message)
        elif isinstance(message, m.LeaderResignation):
            core.on_resigned(sender, message.term)
        elif isinstance(message, m.ReadIndexRequest):
            group.begin_read(sender, message.token)
        elif core.leadership and isinstance(message, m.NoReplica):
            core.leadership.on_absent(sender)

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
        """A stall counts as one tick, however long it was."""
        while True:
            if not self._ticking:
                await self._ticker.park()
            await trio.sleep(TICK_S)
            ticking, self._ticking = self._ticking, {}
            for group in ticking.values():
                if group.core.needs_ticks:
                    try:
                        group.core.tick()
                    except ShortageError:
                        self._held_up[group.id] = group
                    except GROUP_FAULTS as error:
                        self.fail(group, error)
                    self.touch(group)

    async def _review_forever(self) -> None:
        """Slow chores, for groups that have been active."""
        while True:
            if not (self._to_review or self._held_up):
                await self._reviewer.park()
            await trio.sleep(REVIEW_S)
            self._retry_held_up()
            to_review, self._to_review = self._to_review, {}
            for group in to_review.values():
                if group.is_established:
                    self._abandon_vanished(group)
                if group.compactor.is_wanted and self.groups.get(group.id) is group:
                    self._compact(group)

    def _retry_held_up(self) -> None:
        held_up, self._held_up = self._held_up, {}
        for group in held_up.values():
            self.touch(group)

    def absent_s(self, node: str) -> float:
        """For how long there has been no link to `node`."""
        if node == self.node or self.outbox.is_reachable(node):
            return 0.0
        return trio.current_time() - self._down_since.get(node, self._started_at)

    def _abandon_vanished(self, group: Replica) -> None:
        boot_ids = {**self.outbox.boot_ids, self.node: self.leader_router.boot_id}
        abandoned = {}
        for node in group.machine.dependents():
            boot_id = group.state.sessions[node].boot_id
            if boot_ids.get(node, boot_id) != boot_id or self.absent_s(node) > ABANDON_AFTER_S:
                abandoned[node] = boot_id
            elif node not in boot_ids:
                self._to_review[group.id] = group
        if abandoned and group.state.index > group.abandoned_at:
            group.abandoned_at = group.state.index
            group.propose_as_leader(abandoned=abandoned)
            self.touch(group)
