"""Faults for real clusters: one at a time, aimed at a queue's leader, each healed in turn."""

import contextlib
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from typing import NamedTuple

import trio
from trio.to_thread import run_sync

from chaos.clusters.base import Cluster, ClusterError, Node

_POLL_S = 0.1
_FAILOVER_TIMEOUT_S = 30


class FaultRecord(NamedTuple):
    """A fault that was injected: its kind, its node, and when it began and was healed."""

    kind: str
    victim: str
    began_at_s: float
    healed_at_s: float


class LeaderChange(NamedTuple):
    """The moment at which the nemesis first saw a new leader of its queue."""

    at_s: float
    leader: str


class _FaultActions(NamedTuple):
    """How to inject and heal one kind of fault."""

    inject: Callable[[Node], None]
    heal: Callable[[Node], None]
    must_fail_over: bool = True
    least_s: float = 0.2  # It lasts up to a second more than this, after any failover.


class Nemesis:
    """Injects `count` faults into a real cluster, one at a time, at the leader of a queue.

    It cycles through `kinds`, or through all that the back end has if `kinds` is empty.
    """

    def __init__(
        self, cluster: Cluster[Node], queue: str, kinds: Sequence[str], count: int, random: Random
    ) -> None:
        self.faults: list[FaultRecord] = []
        self.leaders: list[LeaderChange] = []
        self.failure = ""  # Why it stopped early.
        self._cluster = cluster
        self._queue = queue
        self._random = random
        self._actions = _fault_actions_of(cluster)
        if unknown := [kind for kind in kinds if kind not in self._actions]:
            raise ClusterError(f"this back end has {', '.join(self._actions)}, but no {unknown[0]}")
        kinds = kinds or list(self._actions)
        self._plan = [kinds[number % len(kinds)] for number in range(count)]

    async def run(self, announce: Callable[[FaultRecord], object]) -> None:
        try:
            for kind in self._plan:
                await self._watch(self._cluster.nodes, self._random.uniform(1, 2))
                await self._inject(kind)
                announce(self.faults[-1])
                await run_sync(self._cluster.wait_ready, abandon_on_cancel=True)
            await self._watch(self._cluster.nodes, 1)
        except (ClusterError, OSError) as error:
            self.failure = str(error)

    async def _inject(self, kind: str) -> None:
        action = self._actions[kind]
        leader = await run_sync(self._cluster.leader_of, self._queue, abandon_on_cancel=True)
        others = [node for node in self._cluster.nodes if node is not leader]
        self._note_leader(leader.name)
        began_at_s = trio.current_time()
        await run_sync(action.inject, leader)
        try:
            if action.must_fail_over:
                await self._await_successor(others, leader, kind)
            await self._watch(others, action.least_s + self._random.random())
        finally:
            victim = "all" if kind == "kill-all" else leader.name
            self.faults.append(FaultRecord(kind, victim, began_at_s, trio.current_time()))
            await run_sync(action.heal, leader)

    async def _await_successor(self, observers: Sequence[Node], leader: Node, kind: str) -> None:
        with trio.move_on_after(_FAILOVER_TIMEOUT_S):
            while self.leaders[-1].leader == leader.name:
                await self._poll_leader(observers)
            return
        raise ClusterError(
            f"no node took over in {_FAILOVER_TIMEOUT_S} s after {kind} of {leader.name}"
        )

    async def _watch(self, observers: Sequence[Node], seconds: float) -> None:
        with trio.move_on_after(seconds):
            while True:
                await self._poll_leader(observers)

    async def _poll_leader(self, observers: Sequence[Node]) -> None:
        ask = partial(observers[0].api, "GET", f"queues/%2F/{self._queue}", timeout_s=2)
        with contextlib.suppress(OSError):
            self._note_leader((await run_sync(ask, abandon_on_cancel=True)).get("leader"))
        await trio.sleep(_POLL_S)

    def _note_leader(self, leader: str | None) -> None:
        if leader and not (self.leaders and self.leaders[-1].leader == leader):
            self.leaders.append(LeaderChange(trio.current_time(), leader))


def _fault_actions_of(cluster: Cluster[Node]) -> dict[str, _FaultActions]:
    def kill_all(_leader: Node) -> None:
        for node in cluster.nodes:
            node.freeze()  # So that none sees the others go.
        for node in cluster.nodes:
            node.kill()

    def start_all(_leader: Node) -> None:
        for node in cluster.nodes:
            node.start()

    actions = {
        "kill": _FaultActions(lambda node: node.kill(), lambda node: node.start()),
        "freeze": _FaultActions(lambda node: node.freeze(), lambda node: node.thaw()),
        "kill-all": _FaultActions(kill_all, start_all, must_fail_over=False),
    }
    if (network_faults := cluster.network_faults) is not None:
        for kind, cut in network_faults.cuts.items():
            actions[kind] = _FaultActions(cut, lambda _: network_faults.heal())
    if "bridge" in actions:
        # The leader may keep its majority, so wait long enough for the silence to be noticed.
        actions["bridge"] = actions["bridge"]._replace(must_fail_over=False, least_s=3)
    return actions
