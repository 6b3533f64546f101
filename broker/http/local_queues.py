"""The figures of the queues that have a replica on this node, whichever worker holds it."""

from collections.abc import Callable
from contextlib import suppress
from itertools import islice

import trio
from msgspec import Struct

from broker.catalog.records import QueueRecord
from broker.model.errors import UnavailableError
from broker.pacing import pace, paced
from cluster.interface import Peers, Procedure, RaftGroups
from raft.replica import Replica

QUEUES_PER_CALL = 250
TIMEOUT_S = 5


class ReplicaReport(Struct, array_like=True):
    """One replica's place in its log, and its queue's figures if it leads."""

    group: int
    positions: tuple[int, int, int, int, int]  # As `positions_of` orders them.
    figures: dict[str, int] | None


LOCAL_REPLICAS = Procedure("local-replicas", list[int], list[ReplicaReport])

TakeReport = Callable[[QueueRecord, ReplicaReport], None]


def positions_of(replica: Replica) -> tuple[int, int, int, int, int]:
    """The term, and the indexes that are synced, committed, applied and in the snapshot."""
    log, commit_index = replica.log, replica.core.commit_index
    return log.term, log.synced_index, commit_index, replica.state.index, log.snapshot_index


class LocalQueues:
    """Reports this worker's replicas to its primary, which gathers those of the whole node."""

    def __init__(self, peers: Peers, groups: RaftGroups) -> None:
        self._peers, self._groups = peers, groups
        peers.serve(LOCAL_REPLICAS, self._report)

    async def survey(self, queues: list[QueueRecord], take: TakeReport) -> None:
        """Pass `take` a report on each of these queues that has a replica on this node.

        Raises UnavailableError if a worker does not answer, since totals would then be too low.
        """
        by_worker: dict[str | None, dict[int, QueueRecord]] = {}
        async for queue in paced(queues):
            worker = self._groups.worker_on_this_node(queue.group)
            by_worker.setdefault(worker, {})[queue.group] = queue
        for worker, records in by_worker.items():
            remaining = iter(records)
            while worker and (groups := list(islice(remaining, QUEUES_PER_CALL))):
                async for report in paced(await self._ask(worker, groups)):
                    take(records[report.group], report)

    async def _ask(self, worker: str, groups: list[int]) -> list[ReplicaReport]:
        with trio.move_on_after(TIMEOUT_S), suppress(ConnectionError):
            return await self._peers.call(worker, LOCAL_REPLICAS, groups)
        raise UnavailableError("one of this node's workers does not answer")

    async def _report(self, groups: list[int]) -> list[ReplicaReport]:
        await pace()
        return [
            ReplicaReport(
                replica.id,
                positions_of(replica),
                replica.machine.figures() if replica.is_established else None,
            )
            for replica in map(self._groups.local_replicas.get, groups)
            if replica
        ]
