"""Operators' commands on replicas and nodes, with the checks that protect each group's quorum."""

from collections.abc import Awaitable, Callable, Collection, Sequence

import trio
from msgspec import Struct

from cluster import metadata
from cluster.membership_controller import MembershipController
from cluster.messenger import PeerMessenger, Procedure
from cluster.placement import balance
from cluster.registry import METADATA_GROUP, RefusedError, Registry
from cluster.upgrades import UpgradeHold
from raft.replica import Replica
from raft.turns import paced
from raft.workers import node_of

ASK_TIMEOUT_S = 2.0
ELECTION_WAIT_S = 1.0
CAUGHT_UP_LAG = 32  # In entries. A busy group's followers are always a few behind.


class ReplicaStatus(Struct):
    """Reports one replica's Raft state to operators."""

    group: int
    node: str
    is_leader: bool
    term: int
    last_index: int
    synced_index: int
    commit_index: int
    applied_index: int
    snapshot_index: int
    voters: list[str]
    non_voters: list[str]
    online: list[str]  # The members that respond. Only a leader fills this in.


class QuorumError(RefusedError):
    """A change was refused, because these groups have no quorum or would lose it."""

    def __init__(self, groups: Sequence[int]) -> None:
        super().__init__(f"{len(groups)} group(s) would have no quorum")
        self.groups = groups


REPLICAS = Procedure("replicas", list[int], list[ReplicaStatus])
REBALANCE = Procedure("rebalance", dict[int, str], bool)
TRANSFER_IF_CAUGHT_UP = Procedure("transfer-if-caught-up", dict[int, str], bool)


def has_majority(voters: Collection[str], running: Collection[str]) -> bool:
    return 2 * sum(node in running for node in voters) > len(voters)


class ClusterAdmin:
    """Carries out operators' commands, such as moving replicas and draining nodes.

    Its methods raise RefusedError. Callers set a deadline, after which a change may still apply.
    """

    def __init__(
        self,
        messenger: PeerMessenger,
        upgrade: UpgradeHold,
        registry: Callable[[], Registry],
        change: Callable[[metadata.Operation], Awaitable[object]],
    ) -> None:
        self._messenger = messenger
        self._upgrade, self._registry, self._change = upgrade, registry, change

    # Status

    async def replicas(self, groups: list[int]) -> list[ReplicaStatus]:
        """The statuses from all nodes that answer in time. The others do not count as online."""
        asked = list(self._messenger.linked)
        answers = await self._messenger.call_all(REPLICAS, groups, ASK_TIMEOUT_S)
        statuses = [status for worker in sorted(answers, key=node_of) for status in answers[worker]]
        if silent := [node_of(worker) for worker in asked if worker not in answers]:
            async for status in paced(statuses):
                status.online = [node for node in status.online if node not in silent]
        return statuses

    async def leaders(self, groups: list[int]) -> dict[int, ReplicaStatus]:
        """Each group's leader. A group that has none after the time of an election is left out."""
        found: dict[int, ReplicaStatus] = {}
        deadline = trio.current_time() + ELECTION_WAIT_S
        while missing := [group for group in groups if group not in found]:
            leading = [status for status in await self.replicas(missing) if status.is_leader]
            found |= {each.group: each for each in sorted(leading, key=lambda each: each.term)}
            if len(found) == len(groups) or trio.current_time() > deadline:
                break
            await trio.sleep(ELECTION_WAIT_S / 4)
        return found

    def _replicated_groups_on(self, node: str) -> list[int]:
        groups = self._registry().groups.values()
        return [group.id for group in groups if group.is_held_by(node) and len(group.holders) > 1]

    async def critical_groups(self, node: str) -> list[int]:
        """The replicated groups left without a quorum if `node` and all drained ones stopped."""
        groups = self._replicated_groups_on(node)
        leaders = await self.leaders(groups)
        nodes = self._registry().nodes
        staying = [name for name, each in nodes.items() if name != node and not each.is_draining]

        def is_critical(leader: ReplicaStatus | None) -> bool:
            if leader is None:
                return True
            running = [name for name in leader.online if name in staying]
            return node in leader.voters and not has_majority(leader.voters, running)

        return [group async for group in paced(groups) if is_critical(leaders.get(group))]

    # Replicas

    async def add_replica(self, group: int, node: str, votes: bool) -> None:
        """Add a replica. It starts as a non-voter, and if `votes`, is promoted once caught up."""
        leader = (await self.leaders([group])).get(group)
        if leader is None or not (votes or self._survives_removal(leader, node)):
            raise QuorumError([group])
        await self._change(metadata.AddReplica(group, node, votes, self._votes(leader, node)))

    async def delete_replica(self, group: int, node: str) -> None:
        leader = (await self.leaders([group])).get(group)
        if leader is None or not self._survives_removal(leader, node):
            raise QuorumError([group])
        await self._change(metadata.DeleteReplica(group, node, self._votes(leader, node)))

    async def move(self, group: int, nodes: list[str], voters: int) -> None:
        """Move a group to `nodes`.

        Old replicas are removed only after the new ones have caught up.
        """
        await self._change(metadata.MoveGroup(group, nodes, voters))

    def _survives_removal(self, leader: ReplicaStatus | None, node: str) -> bool:
        """Whether the group keeps a quorum without `node`.

        A sole voter passes its vote on before it is removed. Dead voters that are already leaving
        are removed first, so they do not count.
        """
        if leader is None:
            return False
        record = self._registry().groups.get(leader.group)
        counted = [*leader.online, *(record.nodes if record else leader.voters)]
        others = [voter for voter in leader.voters if voter != node and voter in counted]
        return not others or has_majority(others, leader.online)

    def _votes(self, leader: ReplicaStatus, node: str) -> bool:
        """Whether it has a vote, or is still copying and will then get one."""
        record = self._registry().groups.get(leader.group)
        if record is None or node in leader.voters:
            return node in leader.voters
        has_vacancy = sum(voter in record.nodes for voter in leader.voters) < record.voters
        return has_vacancy and record.pinned.get(node, True)

    # Nodes

    async def drain(self, node: str, force: bool = False) -> None:
        if not force and (critical := await self.critical_groups(node)):
            raise QuorumError(critical)
        await self._change(metadata.DrainNode(node, True))

    async def revive(self, node: str) -> None:
        await self._change(metadata.DrainNode(node, False))

    async def forget(self, node: str, force: bool = False) -> None:
        groups = self._replicated_groups_on(node)
        leaders = await self.leaders(groups)
        stuck = [g async for g in paced(groups) if not self._survives_removal(leaders.get(g), node)]
        if stuck and (not force or METADATA_GROUP in stuck):
            raise QuorumError(stuck)
        # A node that any leader can reach is alive, so its only copies can still be moved.
        seen = [name for leader in leaders.values() for name in leader.online]
        reachable = dict.fromkeys([self._messenger.name, *self._messenger.peers, *seen])
        await self._change(metadata.ForgetNode(node, list(reachable)))

    # Upgrades

    @property
    def supported_machine_version(self) -> int:
        return self._upgrade.supported_version

    async def finalize_upgrade(self) -> None:
        await self._upgrade.finalize()

    # Leaders

    async def rebalance(self, groups: list[int]) -> dict[int, str]:
        """Start to even out these groups' leaders. Returns the new leader of each that moves."""
        moves = await self.plan_rebalance(groups)
        await self._messenger.call_all(REBALANCE, moves, ASK_TIMEOUT_S)
        return moves

    async def plan_rebalance(self, groups: list[int]) -> dict[int, str]:
        leaders = await self.leaders(groups)
        serving = [name for name, node in self._registry().nodes.items() if node.is_in_service]
        eligible = {
            group: [node for node in leader.voters if node in leader.online and node in serving]
            async for group, leader in paced(leaders.items())
        }
        return balance({group: leader.node for group, leader in leaders.items()}, eligible)


class LocalReplicas:
    """Answers the part of operators' commands that concerns one worker's replicas."""

    def __init__(self, messenger: PeerMessenger, controller: MembershipController) -> None:
        self._messenger, self._membership_controller = messenger, controller
        messenger.serve(REPLICAS, self._local_statuses)
        messenger.serve(REBALANCE, self._transfer_leaderships)
        messenger.serve(TRANSFER_IF_CAUGHT_UP, self._transfer_if_caught_up)

    async def _local_statuses(self, groups: list[int]) -> list[ReplicaStatus]:
        held = self._messenger.raft.replicas
        return [_status(held[group]) async for group in paced(groups) if group in held]

    async def _transfer_leaderships(self, moves: dict[int, str]) -> bool:
        async for group, successor in paced(moves.items()):
            self._membership_controller.transfer_leadership(group, successor)
        self._membership_controller.reclaim_votes()
        return True

    async def _transfer_if_caught_up(self, moves: dict[int, str]) -> bool:
        """A leader takes no requests until its successor has caught up, which must not be long."""
        for group, successor in moves.items():
            replica = self._messenger.raft.replicas.get(group)
            if replica and _is_caught_up(replica, successor):
                self._membership_controller.transfer_leadership(group, successor)
        return True


def _is_caught_up(replica: Replica, node: str) -> bool:
    leadership, commit_index = replica.leadership, replica.core.commit_index
    return bool(
        leadership
        and leadership.is_streaming(node, commit_index - CAUGHT_UP_LAG)
        and leadership.followers[node].synced_index >= commit_index - CAUGHT_UP_LAG
    )


def _status(replica: Replica) -> ReplicaStatus:
    core, log, leadership = replica.core, replica.log, replica.leadership
    online = (
        [core.node, *filter(leadership.is_responsive, leadership.followers)] if leadership else []
    )
    return ReplicaStatus(
        replica.id,
        core.node,
        replica.is_established,
        log.term,
        log.last_index,
        log.synced_index,
        core.commit_index,
        replica.state.index,
        log.snapshot_index,
        list(core.config.voters),
        list(core.config.non_voters),
        online,
    )
