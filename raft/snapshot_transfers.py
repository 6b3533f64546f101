"""Schedules a node's snapshot transfers (InstallSnapshot), in both directions."""

from collections import defaultdict, deque
from typing import NamedTuple, Protocol

import trio
from structlog.typing import FilteringBoundLogger

from raft import snapshot_protocol
from raft.core import SafetyError
from raft.leader_router import LeaderRouter
from raft.leadership import Leadership
from raft.machine import MachineError
from raft.outbox import BulkStream, Transport
from raft.progress import ReplicationMode
from raft.rate_limit import CopyRateLimiter
from raft.replica import Replica
from raft.workers import node_of
from storage.errors import ShortageError, StorageError

TRANSFERS_PER_PEER = 4
REUSED_STREAMS_VERSION = 2  # The machine version from which a stream may carry several transfers.
RETRY_S = 0.5
MAX_DOUBLINGS = 7  # The wait between attempts doubles up to about a minute.


class ReplicaOwner(Protocol):
    """The part of MultiRaft that a snapshot transfer uses to find, wake or stop a replica."""

    replicas: dict[int, Replica]
    leader_router: LeaderRouter

    def touch(self, replica: Replica) -> None: ...
    def fail(self, replica: Replica, error: Exception) -> None: ...


class _Transfer(NamedTuple):
    """A snapshot that a leader owes to one follower."""

    replica: Replica
    leadership: Leadership
    node: str


class _PeerTransfers:
    """The transfers to one peer. Those that wait hold no task, connection or snapshot."""

    def __init__(self) -> None:
        self.waiting: deque[_Transfer] = deque()
        self.tasks = 0
        # Only one transfer may send large entries, since both ends hold each in memory whole.
        self.large_entries = trio.Lock()


class SnapshotTransfers:
    """Starts, limits and retries outgoing snapshot transfers, and accepts incoming ones."""

    def __init__(
        self,
        owner: ReplicaOwner,
        transport: Transport,
        rate_limiter: CopyRateLimiter,
        log: FilteringBoundLogger,
    ) -> None:
        self._rate_limiter = rate_limiter
        self._owner, self._transport, self._log = owner, transport, log
        self._sending: set[tuple[int, str]] = set()
        self.receiving: set[int] = set()  # Groups whose replica here is far behind.
        self._peers: defaultdict[str, _PeerTransfers] = defaultdict(_PeerTransfers)

    def start_due(self, nursery: trio.Nursery, replica: Replica, leadership: Leadership) -> None:
        for node, progress in leadership.followers.items():
            is_due = (
                progress.mode is ReplicationMode.SNAPSHOT
                and (replica.id, node) not in self._sending
            )
            if is_due and leadership.is_responsive(node):
                self._sending.add((replica.id, node))
                worker = replica.links.workers[node]
                peer, progress.awaits_transfer = self._peers[worker], True
                peer.waiting.append(_Transfer(replica, leadership, node))
                if peer.tasks < TRANSFERS_PER_PEER:
                    peer.tasks += 1
                    nursery.start_soon(self._work, nursery, worker)

    async def _work(self, nursery: trio.Nursery, worker: str) -> None:
        """Run the waiting transfers one by one.

        They reuse a stream where they can, because opening one costs more than sending a small
        snapshot.
        """
        while transfer := self._take_next(worker):
            try:
                async with self._transport.open_bulk(worker) as stream:
                    while transfer:
                        await self._send(stream, transfer, self._peers[worker].large_entries)
                        may_reuse = self._owner.leader_router.version >= REUSED_STREAMS_VERSION
                        transfer = self._take_next(worker) if may_reuse else None
            except (OSError, ShortageError) as error:
                if transfer:
                    nursery.start_soon(self._retry_later, transfer, str(error))
            except (StorageError, MachineError) as error:
                if transfer:
                    self._sending.discard((transfer.replica.id, transfer.node))
                    self._owner.fail(transfer.replica, error)
        self._peers[worker].tasks -= 1

    def _take_next(self, worker: str) -> _Transfer | None:
        """The oldest waiting transfer that can still be made."""
        waiting = self._peers[worker].waiting
        while waiting:
            replica, leadership, node = transfer = waiting.popleft()
            if progress := leadership.followers.get(node):
                progress.awaits_transfer = False
            if current := self._owner.replicas.get(replica.id):  # It may need ticks again.
                self._owner.touch(current)
            if progress and self._leads(transfer) and leadership.is_responsive(node):
                return transfer
            self._sending.discard((replica.id, node))
        return None

    def _leads(self, transfer: _Transfer) -> bool:
        is_running = self._owner.replicas.get(transfer.replica.id) is transfer.replica
        return is_running and transfer.replica.core.leadership is transfer.leadership

    async def _send(
        self, stream: BulkStream, transfer: _Transfer, large_entries: trio.Lock
    ) -> None:
        replica, leadership, node = transfer

        def check() -> None:
            if not self._leads(transfer):
                raise ConnectionError("this replica no longer leads")

        async def throttle(size_bytes: int) -> None:
            if leadership.is_rate_limited(node):
                await trio.sleep(self._rate_limiter.charge(size_bytes))

        index = await snapshot_protocol.send_snapshot(
            stream, replica, node, check, throttle, large_entries
        )
        if progress := leadership.followers.get(node):
            progress.failed_transfers = 0
        self._resume_replication(transfer, index)

    async def _retry_later(self, transfer: _Transfer, cause: str) -> None:
        self._log.debug(
            "snapshot not sent", group=transfer.replica.id, to=transfer.node, cause=cause
        )
        await _back_off(*transfer)
        self._resume_replication(transfer, transfer.replica.log.last_index)

    def _resume_replication(self, transfer: _Transfer, index: int) -> None:
        self._sending.discard((transfer.replica.id, transfer.node))
        transfer.leadership.probe(transfer.node, index + 1)
        self._owner.touch(transfer.replica)

    async def serve(self, sender: str, stream: BulkStream) -> None:
        """Receive snapshots. Raises OSError once one is refused or the stream ends."""
        while True:
            await self._receive(node_of(sender), stream)

    async def _receive(self, sender: str, stream: BulkStream) -> None:
        offer = await snapshot_protocol.receive_offer(stream)
        replica = self._owner.replicas.get(offer.group)
        if replica is None or replica.id in self.receiving:
            raise ConnectionError("no replica is ready for this snapshot")

        def is_needed() -> bool:
            core = replica.core
            in_term = core.leader == sender and core.log.term == offer.leader_term
            if self._owner.replicas.get(replica.id) is not replica or not in_term:
                raise ConnectionError("the sender no longer leads this replica")
            # If we hold that entry, installing would drop later ones that we have acknowledged.
            return not core.holds(offer.index, offer.term)

        self.receiving.add(replica.id)
        try:
            await snapshot_protocol.receive_snapshot(stream, replica, offer, is_needed)
            self._log.debug("snapshot received", group=replica.id, index=offer.index, sender=sender)
        except (MachineError, SafetyError) as error:
            self._owner.fail(replica, error)
            raise ConnectionError("the snapshot has stopped this replica") from error
        finally:
            self.receiving.discard(replica.id)
            self._owner.touch(replica)


async def _back_off(replica: Replica, leadership: Leadership, node: str) -> None:
    """Wait longer after each failure, since each attempt may fill the follower's disk again."""
    progress = leadership.followers.get(node)
    if progress is None:
        return
    progress.failed_transfers += 1
    for _ in range(1 << min(progress.failed_transfers - 1, MAX_DOUBLINGS)):
        await trio.sleep(RETRY_S)
        is_same = (
            replica.core.leadership is leadership and leadership.followers.get(node) is progress
        )
        if not (is_same and leadership.is_responsive(node)):
            progress.failed_transfers = 0
            return
