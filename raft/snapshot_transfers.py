"""Schedules a node's snapshot transfers (InstallSnapshot), in both directions."""

from collections import defaultdict
from typing import Protocol

import trio
from structlog.typing import FilteringBoundLogger

from raft import snapshot_protocol
from raft.core import SafetyError
from raft.leadership import Leadership
from raft.machine import MachineError
from raft.outbox import BulkStream, Transport
from raft.progress import ReplicationMode
from raft.rate_limit import CopyRateLimiter
from raft.replica import Replica
from storage.errors import ShortageError, StorageError

TRANSFERS_PER_PEER = 4
RETRY_S = 0.5
MAX_DOUBLINGS = 7  # The wait between attempts doubles up to about a minute.


class ReplicaOwner(Protocol):
    """The part of MultiRaft that a snapshot transfer uses to find, wake or stop a replica."""

    replicas: dict[int, Replica]

    def touch(self, replica: Replica) -> None: ...
    def fail(self, replica: Replica, error: Exception) -> None: ...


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
        self._slots: defaultdict[str, trio.Semaphore]
        self._slots = defaultdict(lambda: trio.Semaphore(TRANSFERS_PER_PEER))

    def start_due(self, nursery: trio.Nursery, replica: Replica, leadership: Leadership) -> None:
        for node, progress in leadership.followers.items():
            is_due = (
                progress.mode is ReplicationMode.SNAPSHOT
                and (replica.id, node) not in self._sending
            )
            if is_due and leadership.is_responsive(node):
                self._sending.add((replica.id, node))
                nursery.start_soon(self._send, replica, leadership, node)

    async def _send(self, replica: Replica, leadership: Leadership, node: str) -> None:
        def check() -> None:
            if (
                self._owner.replicas.get(replica.id) is not replica
                or replica.core.leadership != leadership
            ):
                raise ConnectionError("this replica no longer leads")

        async def throttle(size_bytes: int) -> None:
            if leadership.is_rate_limited(node):
                await trio.sleep(self._rate_limiter.charge(size_bytes))

        try:
            async with self._slots[node], self._transport.open_bulk(node) as stream:
                index = await snapshot_protocol.send_snapshot(
                    stream, replica, node, check, throttle
                )
            if progress := leadership.followers.get(node):
                progress.failed_transfers = 0
        except (OSError, ShortageError) as error:
            self._log.debug("snapshot not sent", group=replica.id, to=node, cause=str(error))
            await _back_off(replica, leadership, node)
            index = replica.log.last_index
        except (StorageError, MachineError) as error:
            self._owner.fail(replica, error)
            return
        finally:
            self._sending.discard((replica.id, node))
        leadership.probe(node, index + 1)
        self._owner.touch(replica)

    async def serve(self, sender: str, stream: BulkStream) -> None:
        """Receive one snapshot. Raises OSError if it is refused or cut short."""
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
