"""Reports a group as lost when none of its replicas has a vote, since it can never have a leader.

That happens when the only complete copy is destroyed while further replicas are being filled.
"""

from collections.abc import Awaitable, Callable

import trio

from cluster import metadata
from cluster.administration import ASK_TIMEOUT_S, REPLICAS, ReplicaStatus
from cluster.messenger import PeerMessenger, Signal
from cluster.registry import METADATA_GROUP, GroupRecord, Registry
from raft.periods import next_period
from raft.turns import paced
from raft.workers import node_of

SWEEP_S = 3.0
GROUPS_PER_SWEEP = 500

DAMAGE_FOUND = Signal("damage-found", tuple[int, str])


class LossDetector:
    """On the metadata leader, asks the holders of each leaderless group whether any can vote."""

    def __init__(
        self,
        messenger: PeerMessenger,
        registry: Callable[[], Registry],
        catch_up: Callable[[], Awaitable[None]],
    ) -> None:
        self._messenger, self._registry, self._catch_up = messenger, registry, catch_up
        self._leader_router = messenger.raft.leader_router
        self._metadata = self._leader_router.client(METADATA_GROUP, metadata.CODEC)
        self._damage: dict[int, str] = {}  # By group, the latest damage that any node has found.
        messenger.listen(DAMAGE_FOUND, lambda sender, found: self._damage.update([found]))

    def note_damage(self, group: int, cause: str) -> None:
        """Tell all nodes of the damage, so that whichever reports the loss can name the file."""
        self._damage[group] = cause
        self._messenger.tell_all(DAMAGE_FOUND, (group, cause))

    async def run(self) -> None:
        while True:
            await next_period(SWEEP_S)
            groups = self._registry().groups
            self._damage = {group: why for group, why in self._damage.items() if group in groups}
            leader = self._leader_router.leaders.get(METADATA_GROUP)
            if (
                leader
                and leader.worker == self._leader_router.worker
                and (leaderless := await self._leaderless_groups())
            ):
                with trio.move_on_after(SWEEP_S + 2 * ASK_TIMEOUT_S):
                    await self._report_lost(leaderless)

    async def _leaderless_groups(self) -> list[int]:
        leaders, groups = self._leader_router.leaders, self._registry().groups.values()
        linked = self._messenger.reachable()
        return [
            group.id
            async for group in paced([each for each in groups if each.id not in leaders])
            if not (group.lost or group.origin)
            and all(node in linked for node in self._holders(group))
        ][:GROUPS_PER_SWEEP]

    def _holders(self, group: GroupRecord) -> list[str]:
        return sorted(node for node in group.holders if node in self._registry().nodes)

    async def _report_lost(self, leaderless: list[int]) -> None:
        # A vote may pass between two nodes' answers. Equal answers to a second round rule that out.
        first, second = await self._find_voteless(leaderless), await self._find_voteless(leaderless)
        for group, replicas in second.items():
            if first.get(group) == replicas:
                cause = self._damage.get(group, "no node has a complete copy of it any more")
                self._metadata.submit(metadata.MarkGroupLost(group, cause))

    async def _find_voteless(self, groups: list[int]) -> dict[int, list[ReplicaStatus]]:
        """The groups of which every holder has answered, and none has a vote."""
        answers = await self._messenger.call_all(REPLICAS, groups, ASK_TIMEOUT_S)
        await self._catch_up()  # A replica that was added meanwhile must be asked too.
        found: dict[int, list[ReplicaStatus]] = {}
        for worker in sorted(answers, key=node_of):
            for replica in answers[worker]:
                found.setdefault(replica.group, []).append(replica)
        records = self._registry().groups
        return {
            group: replicas
            for group, replicas in found.items()
            if group in records
            and [replica.node for replica in replicas] == self._holders(records[group])
            and not any(replica.node in replica.voters for replica in replicas)
        }
