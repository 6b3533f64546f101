"""Spreads the leaders evenly again, a few at a time, some while after a node has returned."""

from collections.abc import Callable
from math import inf

import trio
from structlog.typing import FilteringBoundLogger

from cluster.administration import ASK_TIMEOUT_S, TRANSFER_IF_CAUGHT_UP, ClusterAdmin
from cluster.messenger import PeerMessenger
from cluster.node_health import NodeHealth
from cluster.registry import METADATA_GROUP, Registry

MOVES_PER_STEP = 5
STEP_S = 1.0


class LeaderRebalancer:
    """Watches which nodes serve. On the metadata leader, it rebalances once they are steady."""

    def __init__(
        self,
        messenger: PeerMessenger,
        registry: Callable[[], Registry],
        health: NodeHealth,
        admin: ClusterAdmin,
        after_s: float,
        nursery: trio.Nursery,
        log: FilteringBoundLogger,
    ) -> None:
        self._messenger, self._registry, self._health = messenger, registry, health
        self._admin, self._after_s, self._nursery, self._log = admin, after_s, nursery, log
        self._serving: set[str] = set()
        self._due_at = inf
        self._round: trio.CancelScope | None = None
        if after_s < inf:
            health.on_check.append(self._review)
            messenger.on_peer_change.append(self._on_link_change)

    def _on_link_change(self, worker: str) -> None:
        """A node may be back before the next review, which must still see it return."""
        if worker in self._messenger.peers:
            self._serving.discard(worker)

    def _review(self) -> None:
        registry, now = self._registry(), trio.current_time()
        nodes, working = registry.nodes, self._health.working_nodes()
        serving = {name for name in working if name in nodes and nodes[name].is_in_service}
        if serving != self._serving:
            # A cluster without queues has nothing to make up for.
            has_returned = bool(serving - self._serving) and len(registry.groups) > 1
            self._serving = serving
            if has_returned or self._round or self._due_at < inf:
                self._due_at = now + self._after_s
            if self._round:
                self._round.cancel()
        elif now >= self._due_at and not self._round:
            leader = self._messenger.raft.leader_router.leaders.get(METADATA_GROUP)
            self._due_at = inf if leader else now + self._after_s
            if leader and leader.node == self._messenger.node:
                self._round = trio.CancelScope()
                self._nursery.start_soon(self._rebalance, self._round)

    async def _rebalance(self, scope: trio.CancelScope) -> None:
        with scope:
            records = self._registry().groups.values()
            groups = [each.id for each in records if each.voters > 1 and each.id != METADATA_GROUP]
            moves = list((await self._admin.plan_rebalance(groups)).items())
            if moves:
                self._log.info("rebalancing leaders", moves=len(moves))
            for start in range(0, len(moves), MOVES_PER_STEP):
                step = dict(moves[start : start + MOVES_PER_STEP])
                await self._messenger.call_all(TRANSFER_IF_CAUGHT_UP, step, ASK_TIMEOUT_S)
                await trio.sleep(STEP_S)
            if moves:  # Some may have been put off, because a replica was still catching up.
                self._due_at = trio.current_time() + self._after_s
        self._round = None
