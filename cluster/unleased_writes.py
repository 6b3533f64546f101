"""Keeps track of replicas that took entries while their node had no routing lease.

The majority may have deleted such a group without this node knowing. Its replica is then kept
until the layer above has moved what was confirmed meanwhile.

A leader that was frozen also takes entries without a lease when it wakes. But the others have
replaced it, so it commits none. Moving those would bring back what the deletion has removed.
"""

from collections.abc import Mapping
from contextlib import suppress
from typing import Protocol

import trio
from msgspec import msgpack
from msgspec.structs import replace
from structlog.typing import FilteringBoundLogger

from cluster.node_storage import WorkerStorage
from cluster.registry import Registry
from raft.group_backlog import GroupBacklog
from raft.machine import MachineError, MachineType, StateMachine
from raft.replay import replay
from raft.replica import Replica, ReplicaLabel
from raft.scheduler import BatchScheduler
from storage.errors import ShortageError, StorageError
from storage.log import ReplicaLog
from storage.store import Store

RETRY_S = 1.0


class _MarkedLabel(ReplicaLabel, frozen=True, omit_defaults=True):
    """A replica's label, which also records where its writes without a lease began.

    It is synced together with the first such entry.
    """

    unleased_from: bytes = b""  # From `MessageMover.describe`.
    has_led: bool = False  # Only a leader moves messages, so that followers do not repeat them.


class MessageMover(Protocol):
    """Moves messages out of a deleted group. It knows what the machines hold."""

    def describe(self, replica: Replica) -> bytes:
        """The group's name and present position. Empty if nothing of it is ever moved."""

    async def move(self, description: bytes, log: ReplicaLog, machine: StateMachine) -> None:
        """Return once all that arrived after that position is safe elsewhere, or has no place."""


class UnleasedWrites:
    """Marks replicas written without a lease, and saves their messages before deletion."""

    mover: MessageMover  # Attached by the layer above.

    def __init__(
        self,
        storage: WorkerStorage,
        machine_types: Mapping[str, MachineType],
        scheduler: BatchScheduler,
        nursery: trio.Nursery,
        log: FilteringBoundLogger,
    ) -> None:
        self._stores, self._machine_types = (storage.store, storage.spool), machine_types
        self._nursery, self._log = nursery, log
        labels = {group: _label_of(replica) for group, replica in storage.store.logs.items()}
        self._marked = {group: label for group, label in labels.items() if label.unleased_from}
        # The marked groups that have committed nothing since their lease, with the term and last
        # index of that time. It is not stored, so after a restart every marked group is moved.
        self._uncommitted: dict[int, tuple[int, int]] = {}
        self._moving: set[int] = set()
        self._cleared = GroupBacklog(scheduler, self._remove_stored_mark)

    def note_leased(self, replica: Replica) -> None:
        """A replica has advanced while this node has a lease."""
        replica.leased_until = replica.log.term, replica.log.last_index
        if replica.id in self._uncommitted:
            self._watch_commits(replica)

    def note(self, replica: Replica) -> None:
        """Mark a replica that has advanced while this node has no lease."""
        label, is_leader = self._marked.get(replica.id), replica.leadership is not None
        if label is None and replica.log.last_index > replica.state.index:
            if description := self.mover.describe(replica):
                marks = {"unleased_from": description, "has_led": is_leader}
                self._store_label(replica.id, replace(_label_of(replica.log), **marks))
                self._uncommitted[replica.id] = replica.leased_until
        elif label and is_leader and not label.has_led:
            self._store_label(replica.id, replace(label, has_led=True))
        if replica.id in self._uncommitted:
            self._watch_commits(replica)

    def _watch_commits(self, replica: Replica) -> None:
        """An election counts as a commit, as a new term's entries may reuse the old indexes."""
        term, last_index = self._uncommitted[replica.id]
        was_elected = replica.leadership is not None and replica.log.term > term
        if was_elected or replica.core.commit_index > last_index:
            del self._uncommitted[replica.id]
        else:
            replica.withhold_inference()  # Or a follower could confirm what we never see committed.

    def clear(self, registry: Registry) -> None:
        """Remove the marks. The lease is back, so any further deletion follows those confirms.

        A group that is deleted already keeps its mark, as the reconciler may not have reached it.
        """
        cleared = [g for g in self._marked if not (registry.is_deleted(g) and self._store_of(g))]
        for group in cleared:
            del self._marked[group]
            self._uncommitted.pop(group, None)
        self._cleared.add(cleared)

    def _remove_stored_mark(self, group: int) -> None:
        if group not in self._marked and (store := self._store_of(group)):
            label = _label_of(store.logs[group])
            store.relabel(group, msgpack.encode(_MarkedLabel(label.kind, label.founders)))

    def takes_over_deletion(self, group: int) -> bool:
        """Whether the stopped replica of a deleted group is needed. If so, it is deleted later."""
        label, store = self._marked.get(group), self._store_of(group)
        if not (label and label.has_led and store) or group in self._uncommitted:
            return False
        if group not in self._moving:
            self._moving.add(group)
            self._nursery.start_soon(self._move_and_delete, store, store.logs[group], label)
        return True

    def _store_of(self, group: int) -> Store | None:
        return next((store for store in self._stores if group in store.logs), None)

    def _store_label(self, group: int, label: _MarkedLabel) -> None:
        self._marked[group] = label
        if store := self._store_of(group):
            store.relabel(group, msgpack.encode(label))

    async def _move_and_delete(self, store: Store, log: ReplicaLog, label: _MarkedLabel) -> None:
        while True:
            try:
                state = await replay(log, self._machine_types[label.kind])
                await self.mover.move(label.unleased_from, log, state.machine)
                break
            except ShortageError:
                await trio.sleep(RETRY_S)
            except (StorageError, MachineError) as error:
                self._log.error("cannot read a deleted queue", group=log.group, cause=str(error))
                with suppress(StorageError):
                    store.set_aside(log.group)
                break
        store.delete(log.group)
        self._moving.remove(log.group)
        del self._marked[log.group]


def _label_of(log: ReplicaLog) -> _MarkedLabel:
    return msgpack.decode(log.label, type=_MarkedLabel)
