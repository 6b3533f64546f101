"""What only a queue's leader can tell about its messages."""

from itertools import chain, islice

from msgspec import Struct

from broker.core.statistics import GroupStatus
from broker.pacing import paced
from broker.queues.fifo.machine import QueueMachine
from cluster.interface import Peers, Procedure, RaftGroups
from raft.replica import WallClock

TIMEOUT_S = 1
RUNS_EXAMINED = 500  # Of the held, the returned and the delayed messages each.


class QueueFacts(Struct):
    """Describes the messages of one classic or quorum queue."""

    next_waited_s: float = 0  # For how long the next ready message has been in the queue.
    next_expires: bool = False
    unused_s: float = 0  # Since a client last got from it, declared it or stopped consuming.
    most_returns: int = 0  # How often one of its messages has come back from a consumer.
    waiting_dead_letters: dict[int, int] = {}  # By the name of their forwarding backlog.


QUEUE_FACTS = Procedure("queue-facts", list[int], dict[int, QueueFacts])


class QueueFactFinder:
    """Asks leaders about their queues' messages, and answers for the queues led here."""

    def __init__(self, peers: Peers, groups: RaftGroups, clock: WallClock) -> None:
        self._peers, self._groups, self._clock = peers, groups, clock
        peers.serve(QUEUE_FACTS, self._answer)

    async def gather(self, statuses: list[GroupStatus]) -> dict[int, QueueFacts]:
        """Empty queues are left out, and so are those whose leader does not answer."""
        groups = [
            status.group
            for status in statuses
            if status.figures.get("messages") or status.figures.get("messages_dlx")
        ]
        leaders = sorted({*filter(None, map(self._groups.leading_worker, groups))})
        answers = await self._peers.call_all(QUEUE_FACTS, groups, TIMEOUT_S, leaders)
        return {group: facts for answer in answers.values() for group, facts in answer.items()}

    async def _answer(self, groups: list[int]) -> dict[int, QueueFacts]:
        return {
            replica.id: _facts_of(replica.machine, self._clock())
            async for replica in paced(map(self._groups.local_replicas.get, groups))
            if replica and replica.is_established and isinstance(replica.machine, QueueMachine)
        }


def _facts_of(machine: QueueMachine, now_ms: int) -> QueueFacts:
    state = machine.state
    head = state.ready.front().head
    holders = machine.holders.by_key.values()
    held = (run for holder in holders for runs in holder.held.values() for run in runs)
    delayed = (run for _, _, run in state.retries.heap)
    runs = chain(*(islice(each, RUNS_EXAMINED) for each in (held, state.ready.returned, delayed)))
    return QueueFacts(
        max(0, now_ms - head.enqueued_ms) / 1000 if head else 0,
        head is not None and head.deadline_ms(state.rules.message_ttl_ms) is not None,
        (now_ms - state.last_used_ms) / 1000,
        max((run.returns for run in runs), default=0),
        {name: backlog.count for name, backlog in machine.forwarding.by_target.items()},
    )
