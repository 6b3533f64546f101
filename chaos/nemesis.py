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


class Fault(NamedTuple):
    kind: str
    victim: str
    began_at_s: float
    healed_at_s: float


class LeaderChange(NamedTuple):
    at_s: float
    leader: str


class _Harm(NamedTuple):
    strike: Callable[[Node], None]
    heal: Callable[[Node], None]
    must_fail_over: bool = True
    least_s: float = 0.2  # It lasts up to a second more than this, after any failover.


class Nemesis:
    """Takes the `kinds` of fault in turn (default: all that the back end has), `count` in all."""

    def __init__(
        self, cluster: Cluster[Node], queue: str, kinds: Sequence[str], count: int, random: Random
    ) -> None:
        self.faults: list[Fault] = []
        self.leaders: list[LeaderChange] = []
        self.failure = ""  # Why it stopped early.
        self._cluster = cluster
        self._queue = queue
        self._random = random
        self._harms = _harms_of(cluster)
        if unknown := [kind for kind in kinds if kind not in self._harms]:
            raise ClusterError(f"this back end has {', '.join(self._harms)}, but no {unknown[0]}")
        kinds = kinds or list(self._harms)
        self._plan = [kinds[number % len(kinds)] for number in range(count)]

    async def run(self, announce: Callable[[Fault], object]) -> None:
        try:
            for kind in self._plan:
                await self._watch(self._cluster.nodes, self._random.uniform(1, 2))
                await self._inflict(kind)
                announce(self.faults[-1])
                await run_sync(self._cluster.wait_ready, abandon_on_cancel=True)
            await self._watch(self._cluster.nodes, 1)
        except (ClusterError, OSError) as error:
            self.failure = str(error)

    async def _inflict(self, kind: str) -> None:
        harm = self._harms[kind]
        leader = await run_sync(self._cluster.leader_of, self._queue, abandon_on_cancel=True)
        others = [node for node in self._cluster.nodes if node is not leader]
        self._note_leader(leader.name)
        began_at_s = trio.current_time()
        await run_sync(harm.strike, leader)
        try:
            if harm.must_fail_over:
                await self._await_successor(others, leader, kind)
            await self._watch(others, harm.least_s + self._random.random())
        finally:
            victim = "all" if kind == "kill-all" else leader.name
            self.faults.append(Fault(kind, victim, began_at_s, trio.current_time()))
            await run_sync(harm.heal, leader)

    async def _await_successor(self, witnesses: Sequence[Node], leader: Node, kind: str) -> None:
        with trio.move_on_after(_FAILOVER_TIMEOUT_S):
            while self.leaders[-1].leader == leader.name:
                await self._look(witnesses)
            return
        raise ClusterError(
            f"no node took over in {_FAILOVER_TIMEOUT_S} s after {kind} of {leader.name}"
        )

    async def _watch(self, witnesses: Sequence[Node], seconds: float) -> None:
        with trio.move_on_after(seconds):
            while True:
                await self._look(witnesses)

    async def _look(self, witnesses: Sequence[Node]) -> None:
        ask = partial(witnesses[0].api, "GET", f"queues/%2F/{self._queue}", timeout_s=2)
        with contextlib.suppress(OSError):
            self._note_leader((await run_sync(ask, abandon_on_cancel=True)).get("leader"))
        await trio.sleep(_POLL_S)

    def _note_leader(self, leader: str | None) -> None:
        if leader and not (self.leaders and self.leaders[-1].leader == leader):
            self.leaders.append(LeaderChange(trio.current_time(), leader))


def _harms_of(cluster: Cluster[Node]) -> dict[str, _Harm]:
    def kill_all(_leader: Node) -> None:
        for node in cluster.nodes:
            node.freeze()  # So that none sees the others go.
        for node in cluster.nodes:
            node.kill()

    def start_all(_leader: Node) -> None:
        for node in cluster.nodes:
            node.start()

    harms = {
        "kill": _Harm(lambda node: node.kill(), lambda node: node.start()),
        "freeze": _Harm(lambda node: node.freeze(), lambda node: node.thaw()),
        "kill-all": _Harm(kill_all, start_all, must_fail_over=False),
    }
    if (switch := cluster.switch) is not None:
        for kind, cut in switch.cuts.items():
            harms[kind] = _Harm(cut, lambda _: switch.heal())
    if "bridge" in harms:
        # The leader may keep its majority, so wait long enough for the silence to be noticed.
        harms["bridge"] = harms["bridge"]._replace(must_fail_over=False, least_s=3)
    return harms
