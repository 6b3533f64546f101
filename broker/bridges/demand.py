"""Finds out whether federated queues have consumers that wait for messages."""

from collections.abc import Collection
from enum import IntEnum
from math import inf

import trio

from broker.pacing import paced
from broker.queues.fifo.machine import QueueMachine
from cluster.interface import Peers, Procedure, RaftGroups

IDLE_PERIOD_S, BUSY_PERIOD_S = 0.25, 0.05
BUSY_FOR_S = 1  # After a queue was last seen at work.
TIMEOUT_S = 1


class Demand(IntEnum):
    """The state of a queue's consumers. Those with a negative priority do not count."""

    NONE = 0
    BACKLOG = 1  # Messages are ready, so the consumers cannot keep up.
    BUSY = 2  # No message is ready, and the consumers have as many as they want.
    WAITING = 3


QUEUE_DEMAND = Procedure("queue-demand", list[int], dict[int, Demand])


def demand_of(machine: QueueMachine) -> Demand:
    holders = machine.holders
    if not any(holder.priority >= 0 for holder in holders.ranking.highest(1)):
        return Demand.NONE
    if machine.state.ready.count:
        return Demand.BACKLOG
    has_credit = any(holder.priority >= 0 for holder in holders.round_robin.highest(1))
    return Demand.WAITING if has_credit or holders.watchers.by_node else Demand.BUSY


class DemandMonitor:
    """Asks the leaders of the queues that this worker's links watch, and answers such questions.

    One call to each leader serves all links, and none is made while no link watches a queue.
    """

    def __init__(self, peers: Peers, groups: RaftGroups, nursery: trio.Nursery) -> None:
        self._peers, self._groups, self._nursery = peers, groups, nursery
        self._waiting: dict[trio.Event, tuple[int, Collection[Demand]]] = {}
        self._is_polling = False
        self._busy_at_s = -inf
        peers.serve(QUEUE_DEMAND, self._answer)

    async def wait_for(self, group: int, states: Collection[Demand]) -> None:
        self._waiting[reached := trio.Event()] = group, states
        if not self._is_polling:
            self._is_polling = True
            self._nursery.start_soon(self._poll)
        try:
            await reached.wait()
        finally:
            del self._waiting[reached]

    async def _poll(self) -> None:
        while self._waiting:
            waiting = dict(self._waiting)
            found = await self._ask([group for group, _ in waiting.values()])
            async for reached, (group, states) in paced(waiting.items()):
                # A queue without a leader could not take messages.
                if (demand := found.get(group, Demand.NONE)) in states:
                    reached.set()
                if demand in (Demand.BACKLOG, Demand.BUSY) and reached.is_set():
                    self._busy_at_s = trio.current_time()
            is_busy = trio.current_time() < self._busy_at_s + BUSY_FOR_S
            await trio.sleep(BUSY_PERIOD_S if is_busy else IDLE_PERIOD_S)
        self._is_polling = False

    async def _ask(self, groups: list[int]) -> dict[int, Demand]:
        leaders = sorted({*filter(None, map(self._groups.leading_worker, groups))})
        answers = await self._peers.call_all(QUEUE_DEMAND, groups, TIMEOUT_S, leaders)
        return {group: demand for answer in answers.values() for group, demand in answer.items()}

    async def _answer(self, groups: list[int]) -> dict[int, Demand]:
        replicas = self._groups.local_replicas
        return {
            group: demand_of(replica.machine)
            async for group in paced(groups)
            if (replica := replicas.get(group)) and replica.is_established
            if isinstance(replica.machine, QueueMachine)
        }
