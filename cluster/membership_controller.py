"""Makes the groups that this node leads match the registry, and replaces voters that are gone."""

from collections.abc import Callable

import trio
from structlog.typing import FilteringBoundLogger

from cluster import metadata
from cluster.alarms import DISK_HUNG, FaultAlarms
from cluster.connectivity import ConnectivityMonitor
from cluster.membership import MembershipView, MemberStatus, next_configuration, released
from cluster.registry import METADATA_GROUP, VOTER, GroupRecord, Registry
from raft.leadership import TICK_S, Leadership
from raft.multi_raft import MultiRaft
from raft.replica import Replica

STEP_S = 0.05  # Groups are looked at this long after they moved, and not at every entry.
GROUPS_PER_TURN = 256
STEADY_S = 10.0
RECLAIM_S = 30.0


class MembershipController:
    def __init__(
        self,
        raft: MultiRaft,
        registry: Callable[[], Registry],
        connectivity: ConnectivityMonitor,
        alarms: FaultAlarms,
        promote_after_s: float,
        log: FilteringBoundLogger,
    ) -> None:
        self._raft, self._registry, self._log = raft, registry, log
        self._connectivity, self._alarms, self._promote_after_s = (
            connectivity,
            alarms,
            promote_after_s,
        )
        self._metadata = raft.leader_router.client(METADATA_GROUP, metadata.CODEC)
        self._due: dict[int, None] = {}
        self._sleeper = trio.lowlevel.ParkingLot()
        self._retiring: set[tuple[int, str]] = set()
        self._better_linked: list[str] = []
        self._outlook: list[tuple[str, bool, bool, bool]] = []
        self._reclaim_until = 0.0

    def on_advanced(self, group: Replica) -> None:
        if group.id not in self._due:
            self._due[group.id] = None
            self._sleeper.unpark()

    def review_nodes(self) -> None:
        """An idle group has no timer, so wake all when a node's standing has changed."""
        outlook = [
            (name, self._is_overdue(name), self._is_steady(name), node.is_in_service)
            for name, node in self._registry().nodes.items()
        ]
        self._connectivity.announce()
        better_linked = self._connectivity.find()
        if (outlook, better_linked) != (self._outlook, self._better_linked):
            self._outlook, self._better_linked = outlook, better_linked
            self._wake_all()

    def reclaim_votes(self) -> None:
        self._reclaim_until = trio.current_time() + RECLAIM_S
        self._wake_all()

    def _wake_all(self) -> None:
        for group in self._raft.groups.values():
            if group.leadership:
                self.on_advanced(group)

    def _is_overdue(self, node: str) -> bool:
        failed_s = max(self._raft.absent_s(node), self._alarms.raised_s(node, DISK_HUNG))
        return failed_s >= self._promote_after_s

    def _is_steady(self, node: str) -> bool:
        return self._connectivity.steady_s(node) >= STEADY_S

    async def run(self) -> None:
        while True:
            if not self._due:
                await self._sleeper.park()
            await trio.sleep(STEP_S)
            due, self._due = self._due, {}
            for count, group_id in enumerate(due, 1):
                group, record = (
                    self._raft.groups.get(group_id),
                    self._registry().groups.get(group_id),
                )
                if group and record and group.is_established and group.core.may_reconfigure:
                    self._adjust_members(group, record)
                if count % GROUPS_PER_TURN == 0:
                    await trio.lowlevel.checkpoint()

    def _adjust_members(self, group: Replica, record: GroupRecord) -> None:
        core, leadership = group.core, group.core.leadership
        if leadership is None or (not leadership.followers and record.holders == [core.node]):
            return
        members = self._members(group, leadership)
        reclaims_votes = trio.current_time() < self._reclaim_until
        now = MembershipView(core.config, record, members, core.node, reclaims_votes)
        config = next_configuration(now)
        if config is None:
            for node in released(now):
                self._retire(record, node)
            if not self._is_in_service(core.node):
                self._step_aside(group, now, now.voters, may_settle=False)
            elif self._better_linked:
                self._step_aside(group, now, self._better_linked, may_settle=False)
        elif core.node not in config.voters:
            self._step_aside(group, now, now.voters, may_settle=True)
        else:
            core.reconfigure(config)
            self._raft.touch(group)
            voters, non_voters = list(config.voters), list(config.non_voters)
            self._log.info("members changed", group=group.id, voters=voters, non_voters=non_voters)

    def _members(self, group: Replica, leadership: Leadership) -> dict[str, MemberStatus]:
        nodes = self._registry().nodes

        def member(name: str, incarnation: int) -> MemberStatus:
            node = nodes.get(name)
            if node is None:
                return MemberStatus(incarnation, "")
            return MemberStatus(incarnation, node.zone, may_vote=node.role == VOTER)

        members = {leadership.node: member(leadership.node, group.log.incarnation)}
        for name, progress in leadership.followers.items():
            is_responsive = leadership.is_responsive(name) and DISK_HUNG not in self._alarms.of(
                name
            )
            is_current = progress.synced_index >= leadership.first_index
            is_mute = not is_responsive and progress.silent_ticks * TICK_S >= self._promote_after_s
            members[name] = member(name, progress.incarnation)._replace(
                is_responsive=is_responsive,
                is_caught_up=is_responsive
                and is_current
                and leadership.is_streaming(name, group.core.commit_index),
                is_gone=is_mute or self._is_overdue(name),
                is_steady=self._is_steady(name),
            )
        return members

    def _is_in_service(self, name: str) -> bool:
        node = self._registry().nodes.get(name)
        return node is not None and node.is_in_service

    def _step_aside(
        self, group: Replica, now: MembershipView, among: list[str], may_settle: bool
    ) -> None:
        """A drained node still stands for election, since it may have the only complete log."""
        others = [node for node in now.voters if node != now.leader and node in among]
        able = [node for node in others if now.members[node].is_caught_up]
        heirs = [node for node in able if self._is_in_service(node)] or (able if may_settle else [])
        if heirs:
            self.hand_over(group.id, heirs[group.id % len(heirs)])

    def hand_over(self, group_id: int, heir: str) -> None:
        group = self._raft.groups.get(group_id)
        leadership = group.core.leadership if group else None
        if (
            group
            and leadership
            and heir in leadership.followers
            and heir in group.core.config.voters
        ):
            leadership.hand_over(heir)
            self._raft.touch(group)

    def _retire(self, record: GroupRecord, node: str) -> None:
        def on_result(_: object) -> None:
            self._retiring.discard(key)
            if group := self._raft.groups.get(record.id):
                self.on_advanced(group)

        if (key := (record.id, node)) not in self._retiring:
            self._retiring.add(key)
            self._metadata.submit(metadata.RetireReplica(*key, record.revision), on_result)
