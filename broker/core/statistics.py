"""The present state of groups, as their leaders report it."""

import math
from collections.abc import Callable
from contextlib import AbstractAsyncContextManager, nullcontext, suppress
from operator import attrgetter
from typing import NamedTuple

import trio
from msgspec import Struct

from broker.catalog.view import CatalogView
from broker.pacing import pace, paced
from cluster.interface import Peers, Procedure, RaftGroups
from raft.periods import next_period
from raft.replica import Replica

TIMEOUT_S = 0.5
ELECTION_WAIT_S = 0.15  # A queue that was just declared is about to have a leader.
SUM_S_PER_GROUP = 0.0001  # A node that adds up many groups' figures is given longer.
GROUPS_PER_CALL = 250
# A node answers each call in one turn, so few calls about many groups may be under way at once.
MANY_GROUPS, LARGE_CALLS_AT_ONCE = 50, 2
SAMPLE_S = 2.0  # A rate is the average over the last one or two of these.
COUNTER_PREFIX = "total_"  # Figures with it only grow, and have rates.

_INDEX = attrgetter("state.index")


class MessageStatistics(Struct):
    """The counts and rates of messages in one queue, or summed over several."""

    figures: dict[str, int] = {}
    rates: dict[str, float] = {}  # Per second, by figure.

    def add(self, other: "MessageStatistics") -> None:
        for name, figure in other.figures.items():
            self.figures[name] = self.figures.get(name, 0) + figure
        for name, rate in other.rates.items():
            self.rates[name] = self.rates.get(name, 0) + rate


class GroupStatus(MessageStatistics, kw_only=True):
    """A leader's report on its group: its replicas, their lag, and its messages."""

    group: int
    leader: str
    term: int
    voters: list[str]
    non_voters: list[str]
    online: list[str]
    commit_index: int
    lag: dict[str, int]  # Committed entries that each follower has yet to sync.

    @property
    def spare_voters(self) -> int:
        """How many more of its voters can fail before it stops."""
        return sum(node in self.online for node in self.voters) - (len(self.voters) // 2 + 1)


GROUP_STATUS = Procedure("group-status", list[int], list[GroupStatus])
VHOST_TRAFFIC = Procedure("vhost-traffic", bool, dict[str, MessageStatistics])


class _Sample(NamedTuple):
    """One group's counts at one index of its log."""

    log_index: int
    figures: dict[str, int]


class _SampleRound(NamedTuple):
    """The samples of all local replicas at one time."""

    time: float
    samples: dict[int, _Sample]


class StatusSurvey:
    """Gathers groups' statuses from their leaders for one request, a batch at a time.

    A silent node is waited for once, and so are elections, however many batches follow.
    """

    def __init__(
        self,
        peers: Peers,
        leader_of: Callable[[int], str | None],
        large_calls: trio.Semaphore,
    ) -> None:
        self._peers, self._leader_of, self._large_calls = peers, leader_of, large_calls
        self._others = [worker for worker in peers.workers() if worker != peers.name]
        self._give_up_at = trio.current_time() + ELECTION_WAIT_S

    async def gather(self, groups: list[int]) -> dict[int, GroupStatus]:
        """Return the statuses of up to GROUPS_PER_CALL groups.

        A group is left out if its leader does not answer.
        """
        statuses: dict[int, GroupStatus] = {}
        while True:
            await pace()
            await self._ask(self._peers.name, groups, statuses)  # It needs no timeout.
            unsettled = [group for group in groups if not self._is_settled(group, statuses)]
            if unsettled and self._others:
                await self._ask_others(unsettled, statuses)
            groups = [group for group in groups if group not in statuses]
            if not groups or trio.current_time() >= self._give_up_at:
                return statuses
            await trio.sleep(ELECTION_WAIT_S / 5)

    async def _ask_others(self, groups: list[int], statuses: dict[int, GroupStatus]) -> None:
        answered: list[str] = []

        async def ask(worker: str) -> None:
            await self._ask(worker, groups, statuses)
            answered.append(worker)
            if all(self._is_settled(group, statuses) for group in groups):
                nursery.cancel_scope.cancel()

        place: AbstractAsyncContextManager[None] = (
            self._large_calls if len(groups) > MANY_GROUPS else nullcontext()
        )
        async with place:
            with trio.move_on_after(TIMEOUT_S) as deadline:
                async with trio.open_nursery() as nursery:
                    for worker in self._others:
                        nursery.start_soon(ask, worker)
        if deadline.cancelled_caught:
            self._others = [worker for worker in self._others if worker in answered]

    async def _ask(self, worker: str, groups: list[int], statuses: dict[int, GroupStatus]) -> None:
        with suppress(ConnectionError):
            for status in await self._peers.call(worker, GROUP_STATUS, groups):
                if status.term >= statuses.get(status.group, status).term:
                    statuses[status.group] = status

    def _is_settled(self, group: int, statuses: dict[int, GroupStatus]) -> bool:
        return group in statuses and statuses[group].leader == self._leader_of(group)


class GroupStatistics:
    """Gathers each group's counts and rates from its leader, and reports those led here."""

    def __init__(self, peers: Peers, groups: RaftGroups, catalog: CatalogView) -> None:
        self._peers, self._groups, self._catalog = peers, groups, catalog
        self._older = self._newer = _SampleRound(0.0, {})
        self._large_calls = trio.Semaphore(LARGE_CALLS_AT_ONCE)
        self._summing, self._sums_begun, self._sums_done = trio.Lock(), 0, 0
        self._sums: dict[str, MessageStatistics] = {}
        peers.serve(GROUP_STATUS, self._report)
        peers.serve(VHOST_TRAFFIC, self._sum_up)

    def survey(self) -> StatusSurvey:
        return StatusSurvey(self._peers, self._groups.leader_of, self._large_calls)

    async def traffic_by_vhost(self) -> dict[str, MessageStatistics]:
        totals: dict[str, MessageStatistics] = {}
        timeout_s = TIMEOUT_S + SUM_S_PER_GROUP * len(self._catalog.now.queues)

        async def add(worker: str) -> None:
            answer: dict[str, MessageStatistics] = {}
            limit_s = math.inf if worker == self._peers.name else timeout_s
            with trio.move_on_after(limit_s), suppress(ConnectionError):
                answer = await self._peers.call(worker, VHOST_TRAFFIC, True)
            async for vhost, traffic in paced(answer.items()):
                totals.setdefault(vhost, MessageStatistics()).add(traffic)

        async with trio.open_nursery() as nursery:
            for worker in self._peers.workers():
                nursery.start_soon(add, worker)
        return totals

    # Answering

    async def _report(self, groups: list[int]) -> list[GroupStatus]:
        replicas = map(self._groups.local_replicas.get, groups)
        return [self._status(group) for group in replicas if group and group.is_established]

    def _status(self, group: Replica) -> GroupStatus:
        leadership, config, commit_index = (
            group.leadership,
            group.core.config,
            group.core.commit_index,
        )
        assert leadership is not None
        traffic, followers = self._traffic(group), leadership.followers
        return GroupStatus(
            figures=traffic.figures,
            rates=traffic.rates,
            group=group.id,
            leader=leadership.node,
            term=group.log.term,
            voters=list(config.voters),
            non_voters=list(config.non_voters),
            online=[
                leadership.node,
                *(node for node in followers if leadership.is_responsive(node)),
            ],
            commit_index=commit_index,
            lag={node: max(0, commit_index - followers[node].synced_index) for node in followers},
        )

    async def _sum_up(self, _: bool) -> dict[str, MessageStatistics]:
        """Sum the figures by vhost. Callers that arrive during one sum share the next one."""
        asked_after = self._sums_begun
        async with self._summing:
            if self._sums_done <= asked_after:
                self._sums_begun += 1
                self._sums = await self._sum_by_vhost()
                self._sums_done = self._sums_begun
            return self._sums

    async def _sum_by_vhost(self) -> dict[str, MessageStatistics]:
        totals: dict[str, MessageStatistics] = {}
        async for group in paced(list(self._groups.local_replicas.values())):
            if group.is_established and (queue := self._catalog.now.queues.get(group.id)):
                totals.setdefault(queue.vhost, MessageStatistics()).add(self._traffic(group))
        return totals

    # Rates

    async def sample_forever(self) -> None:
        """Followers are sampled too, so that a new leader knows its rates at once."""
        replicas, positions = self._groups.local_replicas, None
        while True:
            earlier, positions = positions, (list(replicas), list(map(_INDEX, replicas.values())))
            now, samples = trio.current_time(), self._newer.samples
            if positions != earlier:
                groups = paced(list(replicas.values()))
                samples = {group.id: self._sample(group) async for group in groups}
            self._older, self._newer = self._newer, _SampleRound(now, samples)
            await next_period(SAMPLE_S)

    def _sample(self, group: Replica) -> _Sample:
        sample = self._newer.samples.get(group.id)
        if sample and sample.log_index == group.state.index:
            return sample
        return _Sample(group.state.index, group.machine.figures())

    def _traffic(self, group: Replica) -> MessageStatistics:
        sample = self._sample(group)
        sampled = self._older if group.id in self._older.samples else self._newer
        earlier, elapsed_s = (
            sampled.samples.get(group.id, sample),
            trio.current_time() - sampled.time,
        )
        if earlier is sample or not elapsed_s:
            return MessageStatistics(sample.figures)
        rates = {
            name: round((figure - earlier.figures.get(name, 0)) / elapsed_s, 2)
            for name, figure in sample.figures.items()
            if name.startswith((COUNTER_PREFIX, "messages"))
        }
        return MessageStatistics(sample.figures, rates)
