"""Decides which bridges this node runs, and starts and stops them.

The catalog records one node for each bridge. A node claims a bridge that has none, and loses its
claims when it restarts, or when the metadata's leader cannot reach it for 3 s.
"""

from collections.abc import Callable
from math import inf
from typing import TYPE_CHECKING

import trio
from msgspec.structs import replace
from xxhash import xxh3_64_intdigest

from broker.bridges.plans import Plan, Planner, upstream_queues_of
from broker.bridges.reports import BridgeReport
from broker.catalog import changes
from broker.catalog.bridges import BridgeKey, ClaimBridge, ReleaseBridge
from broker.catalog.view import CatalogView
from broker.core.admission import AdmissionControl
from broker.pacing import paced
from cluster.interface import NodeHealth

if TYPE_CHECKING:  # A node without bridges never imports their client.
    from broker.bridges.bridge import Bridge

CLAIM_STEP_S = 1  # Each node lets those that rank before it claim a bridge for this long.
ASK_AGAIN_S = 5
CHANGES_PER_ENTRY = 100
SHORTEST_PAUSE_S = 0.02


class BridgeRunner:
    """Claims bridges for this node, runs them, and gives up those that it should not run."""

    def __init__(
        self,
        node: str,
        catalog: CatalogView,
        planner: Planner,
        health: NodeHealth,
        admission: AdmissionControl,
        new_bridge: Callable[[Plan], "Bridge"],
    ) -> None:
        self._node, self._catalog, self._planner = node, catalog, planner
        self._health, self._admission, self._new_bridge = health, admission, new_bridge
        self._running: dict[BridgeKey, tuple[Plan, Bridge]] = {}
        self._unclaimed_since_s: dict[BridgeKey, float] = {}
        self._asked_at_s: dict[tuple[type, BridgeKey], float] = {}  # Of unanswered changes.
        self._is_closing = self._could_run = False
        self._is_due = trio.Event()
        self._reviewed = trio.lowlevel.ParkingLot()
        catalog.on_change.append(self._on_change)
        health.on_check.append(self._on_check)

    def reports(self) -> list[BridgeReport]:
        return [replace(bridge.report(), node=self._node) for _, bridge in self._running.values()]

    def restart(self, key: BridgeKey) -> bool:
        """Returns whether it runs here."""
        if running := self._running.get(key):
            running[1].stop(is_removed=False)
        return running is not None

    async def close(self) -> None:
        """Let the bridges finish, and offer them to other nodes. The caller sets a deadline."""
        self._is_closing = True
        while self._running or self._node in self._catalog.now.bridges.nodes.values():
            self._is_due.set()
            await self._reviewed.park()

    @property
    def _may_run(self) -> bool:
        return not (self._is_closing or self._health.is_cut_off or self._admission.refusal)

    def _on_change(self) -> None:
        bridges = self._catalog.now.bridges
        if bridges.parameters or bridges.nodes or self._running or self._unclaimed_since_s:
            self._is_due.set()

    def _on_check(self) -> None:
        if self._unclaimed_since_s or self._asked_at_s or self._could_run != self._may_run:
            self._is_due.set()

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                began_s, self._is_due = trio.current_time(), trio.Event()
                await self._review(await self._planner.plans(), nursery)
                self._reviewed.unpark_all()
                # A large catalog that changes all the time must not keep the node planning.
                await trio.sleep(SHORTEST_PAUSE_S + 4 * (trio.current_time() - began_s))
                await self._is_due.wait()

    async def _review(self, plans: dict[BridgeKey, Plan], nursery: trio.Nursery) -> None:
        may_run = self._could_run = self._may_run
        wanted = {key: plan for key, plan in plans.items() if may_run and not plan.is_stopped}
        nodes = dict(self._catalog.now.bridges.nodes)
        in_use: set[object] = set()  # A link must not delete a queue that another one needs.
        if self._running.keys() - plans.keys():
            async for plan in paced(plans.values()):
                in_use |= upstream_queues_of(plan)
        async for key, (plan, bridge) in paced(list(self._running.items())):
            if wanted.get(key) == plan and nodes.get(key) == self._node:
                bridge.review()
            else:
                bridge.stop(is_removed=key not in plans and not in_use & upstream_queues_of(plan))
        asked: list[ClaimBridge | ReleaseBridge] = []
        async for key, node in paced(nodes.items()):
            if node == self._node and key not in self._running:
                if key in wanted:
                    self._running[key] = wanted[key], (bridge := self._new_bridge(wanted[key]))
                    nursery.start_soon(self._run_bridge, bridge)
                else:
                    asked.append(ReleaseBridge(key))
        now_s, since_s = trio.current_time(), self._unclaimed_since_s
        self._unclaimed_since_s = {k: since_s.get(k, now_s) for k in wanted if k not in nodes}
        async for key, began_s in paced(self._unclaimed_since_s.items()):
            if now_s >= began_s + CLAIM_STEP_S * self._rank_for(key):
                asked.append(ClaimBridge(key))
        self._submit(asked)

    def _rank_for(self, key: BridgeKey) -> int:
        """Each bridge ranks the nodes differently, which spreads them. Non-voters come last."""

        def order(node: str) -> tuple[bool, int]:
            score = xxh3_64_intdigest(f"{node} {key!r}".encode())
            return not self._health.is_working_voter(node), score

        own = order(self._node)
        return sum(order(node) < own for node in self._health.working_nodes())

    def _submit(self, wanted: list[ClaimBridge | ReleaseBridge]) -> None:
        now_s, asked_at_s = trio.current_time(), self._asked_at_s
        self._asked_at_s, due = {}, list[changes.SingleChange]()
        for change in wanted:
            at_s = asked_at_s.get(what := (type(change), change.key), -inf)
            if is_due := now_s >= at_s + ASK_AGAIN_S and not self._health.is_cut_off:
                due.append(change)
            self._asked_at_s[what] = now_s if is_due else at_s
        for start in range(0, len(due), CHANGES_PER_ENTRY):
            self._catalog.submit(changes.Batch(due[start : start + CHANGES_PER_ENTRY]))

    async def _run_bridge(self, bridge: "Bridge") -> None:
        await bridge.run()
        del self._running[bridge.key]
        self._is_due.set()
