"""Keeps the number of each queue's replicas in line with its arguments and its policy.

The registry turns those numbers into nodes, and keeps the choices that operators have made.
"""

import trio

from broker.catalog.policy_keys import Definition
from broker.catalog.records import QueueRecord
from broker.catalog.view import CatalogView
from broker.formats.tables import decode_table
from broker.model.queue_options import DEFAULT_VOTERS, OPTIONS
from broker.pacing import paced
from broker.queues.directory import QueueDirectory
from cluster.interface import METADATA_GROUP, NodeHealth, RaftGroups, ReplicaCounts

MAX_REPLICAS = 255


def replicated_counts(
    record: QueueRecord, policy: Definition, usual_voters: int = DEFAULT_VOTERS
) -> ReplicaCounts:
    """Of a quorum queue or a stream."""
    voters = _wanted("voters", record, policy) or usual_voters
    return ReplicaCounts(voters, wanted_non_voters(record, policy))


def wanted_non_voters(record: QueueRecord, policy: Definition) -> int:
    return _wanted("non-voters", record, policy)


def _wanted(replicas: str, record: QueueRecord, policy: Definition) -> int:
    """The most replicas of this kind that any option asks for, or 0."""
    # A quorum queue follows a stream's `x-initial-cluster-size` too, though it does not check it.
    numbers = {k: v for k, v in decode_table(record.arguments).items() if type(v) is int}
    options = [option for option in OPTIONS.values() if option.replicas == replicas]
    counts = [option.given(record.type, numbers, policy) or 0 for option in options]
    return min(max(0, *counts), MAX_REPLICAS)


class ReplicaCountController:
    """On the metadata leader, tells the registry when a queue needs more or fewer replicas."""

    def __init__(
        self,
        worker: str,
        groups: RaftGroups,
        health: NodeHealth,
        catalog: CatalogView,
        queues: QueueDirectory,
    ) -> None:
        self._worker, self._groups, self._health = worker, groups, health
        self._catalog, self._queues = catalog, queues
        self._due: dict[int, None] = {}
        self._swept_version: int | None = None  # Of the policies; None unless this node leads.
        self._sleeper = trio.lowlevel.ParkingLot()
        catalog.on_change.append(self._on_metadata_change)
        groups.on_changed.append(self._on_group_changed)

    @property
    def _is_metadata_leader(self) -> bool:
        return self._groups.leading_worker(METADATA_GROUP) == self._worker

    def _on_metadata_change(self) -> None:
        """A new leader looks at all queues, since its first entry is a change too."""
        version = self._catalog.now.policy_version if self._is_metadata_leader else None
        if version is not None and version != self._swept_version:
            self._due |= dict.fromkeys(self._catalog.now.queues)
            self._sleeper.unpark()
        self._swept_version = version

    def _on_group_changed(self, group: int) -> None:
        """It is new, or a former leader's late request has given it outdated counts."""
        if self._is_metadata_leader:
            self._due[group] = None
            self._sleeper.unpark()

    async def run(self) -> None:
        while True:
            if not self._due:
                await self._sleeper.park()
            due, self._due = self._due, {}
            async for group in paced(due):
                self._update(group)

    def _update(self, group_id: int) -> None:
        record, group = self._catalog.now.queues.get(group_id), self._groups.record_of(group_id)
        if record and group and group.durable:
            policy = self._catalog.definition_for(record)
            counts = self._queues.type_of(record).replica_counts_for(record, policy)
            if counts != group.goal:
                self._groups.set_replica_counts(group_id, counts, self._health.working_nodes())
