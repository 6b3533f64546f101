"""Makes the groups that this node leads match the registry, and replaces voters that are gone."""

from collections.abc import Callable

import trio
from structlog.typing import FilteringBoundLogger

from cluster import metadata
from cluster.alarms import DISK_HUNG, FaultAlarms
from cluster.connectivity import ConnectivityMonitor
from cluster.membership import (
    MembershipView,
    MemberStatus,
    has_only_wanted_voters,
    next_configuration,
    removed_nodes,
)
from cluster.registry import METADATA_GROUP, VOTER, GroupRecord, Registry
from raft.config import Configuration
from raft.leadership import TICK_S, Leadership
from raft.multi_raft import MultiRaft
from raft.replica import Replica
from raft.turns import paced

STEP_S = 0.05  # A group is checked this long after it advanced, and not at every entry.
STEADY_S = 10.0
RECLAIM_S = 30.0


class MembershipController:
    """Changes the voters and non-voters of the groups that this node leads.

    It also starts a leadership transfer when this node is drained or another is better connected.
    """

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
        self._node_states: list[tuple[str, bool, bool, bool]] = []
        self._reclaim_until = 0.0

    def on_advanced(self, replica: Replica) -> None:
        if replica.id not in self._due:
            self._due[replica.id] = None
            self._sleeper.unpark()

    def review_nodes(self) -> None:
        """Check all led groups if any node's state has changed, since idle groups have no timer."""
        node_states = [
            (name, self._has_failed_too_long(name), self._is_steady(name), node.is_in_service)
            for name, node in self._registry().nodes.items()
        ]
        self._connectivity.announce()
        better_linked = self._connectivity.better_connected_peers()
        if (node_states, better_linked) != (self._node_states, self._better_linked):
            self._node_states, self._better_linked = node_states, better_linked
            self._wake_all()

    def reclaim_votes(self) -> None:
        self._reclaim_until = trio.current_time() + RECLAIM_S
        self._wake_all()

    def _wake_all(self) -> None:
        for replica in self._raft.replicas.values():
            if replica.leadership:
                self.on_advanced(replica)

    def _has_failed_too_long(self, node: str) -> bool:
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
            async for group_id in paced(due):
                replica, record = (
                    self._raft.replicas.get(group_id),
                    self._registry().groups.get(group_id),
                )
                if replica and record and replica.is_established and replica.core.may_reconfigure:
                    self._adjust_members(replica, record)

    def _adjust_members(self, replica: Replica, record: GroupRecord) -> None:
        core, leadership = replica.core, replica.core.leadership
        if leadership is None or (not leadership.followers and record.holders == [core.node]):
            return
        if self._needs_no_change(core.config, record, leadership):
            return
        members = self._members(replica, leadership)
        reclaims_votes = trio.current_time() < self._reclaim_until
        view = MembershipView(core.config, record, members, core.node, reclaims_votes)
        config = next_configuration(view)
        if config is None:
            for node in removed_nodes(view):
                self._retire(record, node)
            if not self._is_in_service(core.node):
                self._transfer_to_one_of(replica, view, view.voters, allows_drained=False)
            elif self._better_linked:
                self._transfer_to_one_of(replica, view, self._better_linked, allows_drained=False)
        elif core.node not in config.voters:
            self._transfer_to_one_of(replica, view, view.voters, allows_drained=True)
        else:
            core.reconfigure(config)
            self._raft.touch(replica)
            voters, non_voters = list(config.voters), list(config.non_voters)
            self._log.info(
                "members changed", group=replica.id, voters=voters, non_voters=non_voters
            )

    def _needs_no_change(
        self, config: Configuration, record: GroupRecord, leadership: Leadership
    ) -> bool:
        """A quick test that most groups pass, since a change of one node wakes them all."""
        if self._better_linked or not self._is_in_service(leadership.node):
            return False
        return has_only_wanted_voters(config, record) and all(
            config.counts(node, progress.incarnation)
            for node, progress in leadership.followers.items()
        )

    def _members(self, replica: Replica, leadership: Leadership) -> dict[str, MemberStatus]:
        nodes = self._registry().nodes

        def member(name: str, incarnation: int) -> MemberStatus:
            node = nodes.get(name)
            if node is None:
                return MemberStatus(incarnation, "")
            return MemberStatus(incarnation, node.zone, may_vote=node.role == VOTER)

        members = {leadership.node: member(leadership.node, replica.log.incarnation)}
        for name, progress in leadership.followers.items():
            is_responsive = leadership.is_responsive(name) and DISK_HUNG not in self._alarms.of(
                name
            )
            is_current = progress.synced_index >= leadership.first_index
            is_silent = (
                not is_responsive and progress.silent_ticks * TICK_S >= self._promote_after_s
            )
            members[name] = member(name, progress.incarnation)._replace(
                is_responsive=is_responsive,
                is_caught_up=is_responsive
                and is_current
                and leadership.is_streaming(name, replica.core.commit_index),
                is_gone=is_silent or self._has_failed_too_long(name),
                is_steady=self._is_steady(name),
            )
        return members

    def _is_in_service(self, name: str) -> bool:
        node = self._registry().nodes.get(name)
        return node is not None and node.is_in_service

    def _transfer_to_one_of(
        self, replica: Replica, view: MembershipView, among: list[str], allows_drained: bool
    ) -> None:
        """Transfer leadership to a caught-up voter in `among`, preferring one that is in service.

        A drained node may need this, because it still campaigns in case it has the only complete
        log.
        """
        others = [node for node in view.voters if node != view.leader and node in among]
        caught_up = [node for node in others if view.members[node].is_caught_up]
        successors = [node for node in caught_up if self._is_in_service(node)] or (
            caught_up if allows_drained else []
        )
        if successors:
            self.transfer_leadership(replica.id, successors[replica.id % len(successors)])

    def transfer_leadership(self, group_id: int, successor: str) -> None:
        replica = self._raft.replicas.get(group_id)
        leadership = replica.core.leadership if replica else None
        if (
            replica
            and leadership
            and successor in leadership.followers
            and successor in replica.core.config.voters
        ):
            leadership.transfer_leadership(successor)
            self._raft.touch(replica)

    def _retire(self, record: GroupRecord, node: str) -> None:
        def on_result(_: object) -> None:
            self._retiring.discard(key)
            if replica := self._raft.replicas.get(record.id):
                self.on_advanced(replica)

        if (key := (record.id, node)) not in self._retiring:
            self._retiring.add(key)
            self._metadata.submit(metadata.RetireReplica(*key, record.revision), on_result)
