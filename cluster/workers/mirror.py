"""Gives each secondary worker a copy of the metadata, of which only the primary has a replica."""

from collections.abc import Callable
from typing import Generic

from cluster import metadata
from cluster.metadata import CatalogT, MetadataMachine
from cluster.workers.messages import MetadataEntries, MetadataSnapshot
from raft.config import Configuration
from raft.replica import Replica
from raft.sessions import ReplicatedState, machine_state_in
from raft.turns import paced
from storage.entry import Snapshot
from storage.ranges import IndexRanges


class MetadataFeed:
    """On the primary, sends what its replica of the metadata has applied."""

    def __init__(self, send: Callable[[MetadataSnapshot | MetadataEntries], None]) -> None:
        self._send = send
        self._sent_index = 0

    def follow(self, replica: Replica) -> None:
        sent, applied = self._sent_index, replica.state.index
        if applied <= sent:  # A replica that is being rebuilt is behind for a while.
            return
        if sent and sent >= replica.log.base_index:
            self._send(MetadataEntries([*map(replica.log.entry, range(sent + 1, applied + 1))]))
        else:
            self._send(MetadataSnapshot(applied, replica.state.snapshot(0, Configuration()).state))
        self._sent_index = applied


class MetadataMirror(Generic[CatalogT]):
    """On a secondary, applies what the primary sends to a state machine in memory."""

    def __init__(
        self, catalog: CatalogT, on_applied: Callable[[MetadataMachine[CatalogT], int], None]
    ) -> None:
        self._machine, self._on_applied = MetadataMachine(catalog), on_applied
        self._state = ReplicatedState(self._machine, metadata.CODEC)

    async def restore(self, update: MetadataSnapshot) -> None:
        snapshot = Snapshot(update.index, 0, update.state, IndexRanges())
        async for _ in paced(self._machine.prepare_restore(machine_state_in(snapshot))):
            pass
        self._state.restore(snapshot)
        self._on_applied(self._machine, update.index)

    def apply(self, update: MetadataEntries) -> None:
        """The primary applied these in one turn, so they fit in one here."""
        for entry in update.entries:
            self._state.apply(entry)
        self._on_applied(self._machine, self._state.index)
