"""The present state of groups, as their leaders report it."""

from contextlib import suppress
from typing import NamedTuple

import trio
from msgspec import Struct

from broker.catalog.view import CatalogView
from broker.pacing import paced
from cluster.interface import Peers, Procedure, RaftGroups
from raft.replica import Replica

TIMEOUT_S = 0.5
ELECTION_WAIT_S = 0.15  # A queue that was just declared is about to have a leader.
GROUPS_PER_CALL = 500
SAMPLE_S = 2.5  # A rate is the average over the last one or two of these.
COUNTER_PREFIX = "total_"  # Figures with it only grow, and have rates.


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


class GroupStatistics:
    """Gathers each group's counts and rates from its leader, and reports those led here."""

    def __init__(self, peers: Peers, groups: RaftGroups, catalog: CatalogView) -> None:
        self._peers, self._groups, self._catalog = peers, groups, catalog
        self._older = self._newer = _SampleRound(0.0, {})
        peers.serve(GROUP_STATUS, self._report)
        peers.serve(VHOST_TRAFFIC, self._sum_up)

    async def gather(self, groups: list[int]) -> dict[int, GroupStatus]:
        """A group is missing if no node that answers in time leads it."""
        statuses: dict[int, GroupStatus] = {}
        nodes, give_up_at = self._peers.reachable(), trio.current_time() + ELECTION_WAIT_S
        while True:
            for start in range(0, len(groups), GROUPS_PER_CALL):
                silent = await self._ask(nodes, groups[start : start + GROUPS_PER_CALL], statuses)
                nodes = [node for node in nodes if node not in silent]  # Each is waited for once.
            groups = [group for group in groups if group not in statuses]
            if not groups or trio.current_time() >= give_up_at:
                return statuses
            await trio.sleep(ELECTION_WAIT_S / 5)

    async def traffic_by_vhost(self) -> dict[str, MessageStatistics]:
        answers = await self._peers.call_all(VHOST_TRAFFIC, True, TIMEOUT_S)
        totals: dict[str, MessageStatistics] = {}
        for answer in answers.values():
            for vhost, traffic in answer.items():
                totals.setdefault(vhost, MessageStatistics()).add(traffic)
        return totals

    async def _ask(
        self, nodes: list[str], groups: list[int], statuses: dict[int, GroupStatus]
    ) -> list[str]:
        """Returns the nodes that let the time run out."""
        silent = list(nodes)

        async def ask(node: str) -> None:
            with suppress(ConnectionError):
                for status in await self._peers.call(node, GROUP_STATUS, groups):
                    if status.term >= statuses.get(status.group, status).term:
                        statuses[status.group] = status
            silent.remove(node)
            if all(self._is_settled(group, statuses) for group in groups):
                nursery.cancel_scope.cancel()

        with trio.move_on_after(TIMEOUT_S) as deadline:
            async with trio.open_nursery() as nursery:
                for node in nodes:
                    nursery.start_soon(ask, node)
        return silent if deadline.cancelled_caught else []

    def _is_settled(self, group: int, statuses: dict[int, GroupStatus]) -> bool:
        return group in statuses and statuses[group].leader == self._groups.leader_of(group)

    # Answering

    async def _report(self, groups: list[int]) -> list[GroupStatus]:
        replicas = (self._groups.local_replicas.get(group) for group in groups)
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
        totals: dict[str, MessageStatistics] = {}
        async for group in paced(list(self._groups.local_replicas.values())):
            if group.is_established and (queue := self._catalog.now.queues.get(group.id)):
                totals.setdefault(queue.vhost, MessageStatistics()).add(self._traffic(group))
        return totals

    # Rates

    async def sample_forever(self) -> None:
        """Followers are sampled too, so that a new leader knows its rates at once."""
        while True:
            sampled = _SampleRound(trio.current_time(), {})
            async for group in paced(list(self._groups.local_replicas.values())):
                sampled.samples[group.id] = self._sample(group)
            self._older, self._newer = self._newer, sampled
            await trio.sleep(SAMPLE_S)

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
