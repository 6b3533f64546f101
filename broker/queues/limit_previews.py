"""Counts the messages that a queue would drop under other rules, without changing it."""

import trio
from msgspec import Struct
from msgspec.structs import replace

from broker.catalog.records import QueueRecord
from broker.formats.tables import decode_table
from broker.pacing import pace, paced
from broker.queues.fifo import precedence
from broker.queues.fifo.machine import QueueMachine
from broker.queues.fifo.rules import QueueRules
from broker.queues.fifo.state import DelayedRetries, QueueState
from broker.queues.stream import rules as stream_rules
from broker.queues.stream.machine import StreamMachine
from cluster.interface import Peers, Procedure, RaftGroups
from raft.replica import Replica

TIMEOUT_S = 20


class LimitQuery(Struct):
    """Names a queue with the arguments and the merged policy definition that it would have."""

    queue: QueueRecord
    definition: bytes


COUNT_DROPPED = Procedure("count-dropped", list[LimitQuery], dict[int, int])


class LimitPreviews:
    """Asks leaders what new limits would drop, and answers for the queues that are led here."""

    def __init__(self, peers: Peers, groups: RaftGroups) -> None:
        self._peers, self._groups = peers, groups
        self._counting = trio.Lock()  # A count holds a copy of its queue's index.
        peers.serve(COUNT_DROPPED, self._answer)

    async def count_dropped(self, queries: list[LimitQuery]) -> dict[int, int]:
        """The counts by group. A queue is left out if no leader answers for it."""
        leaders = (self._groups.leading_worker(query.queue.group) for query in queries)
        workers = list(dict.fromkeys(filter(None, leaders)))
        answers = await self._peers.call_all(COUNT_DROPPED, queries, TIMEOUT_S, workers)
        return {group: count for answer in answers.values() for group, count in answer.items()}

    async def _answer(self, queries: list[LimitQuery]) -> dict[int, int]:
        counts = {}
        async with self._counting:
            async for query in paced(queries):
                replica = self._groups.local_replicas.get(query.queue.group)
                if replica and replica.is_established:
                    counts[replica.id] = await _count_dropped(replica, query)
        return counts


async def _count_dropped(replica: Replica, query: LimitQuery) -> int:
    machine, policy = replica.machine, decode_table(query.definition)
    if isinstance(machine, QueueMachine):
        rules = precedence.rules_of(query.queue, policy)
        return await _count_in_queue(machine.state, rules, replica.now_ms())
    assert isinstance(machine, StreamMachine)
    arguments, dialect = decode_table(query.queue.arguments), machine.state.rules.dialect
    retention = stream_rules.rules_of(arguments, policy, dialect)
    expired = machine.expired_segments(retention, replica.now_ms())
    return sum(segment.count for segment in machine.state.index.closed[:expired])


async def _count_in_queue(state: QueueState, rules: QueueRules, now_ms: int) -> int:
    """Let the machine's own code enforce the rules, on a copy of the waiting messages."""
    trial = QueueState(
        replace(rules, dead_letter_exchange=None),
        ready=state.ready.copy(),
        retries=DelayedRetries([], state.retries.count, state.retries.body_bytes),
    )
    ready, left = state.ready.count, None
    while left != trial.ready.count:
        left = trial.ready.count
        trial.next_live(now_ms)
        trial.drop_overflow()
        await pace()
    return ready - trial.ready.count
