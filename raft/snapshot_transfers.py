"""Schedules a node's snapshot transfers, in both directions."""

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
MOST_DOUBLINGS = 7  # Of the wait between attempts, to about a minute.


class ReplicaOwner(Protocol):
    groups: dict[int, Replica]

    def touch(self, group: Replica) -> None: ...
    def fail(self, group: Replica, error: Exception) -> None: ...


class SnapshotTransfers:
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

    def start_due(self, nursery: trio.Nursery, group: Replica, leadership: Leadership) -> None:
        for node, progress in leadership.followers.items():
            is_due = (
                progress.mode is ReplicationMode.SNAPSHOT and (group.id, node) not in self._sending
            )
            if is_due and leadership.is_responsive(node):
                self._sending.add((group.id, node))
                nursery.start_soon(self._send, group, leadership, node)

    async def _send(self, group: Replica, leadership: Leadership, node: str) -> None:
        def check() -> None:
            if self._owner.groups.get(group.id) is not group or group.core.leadership != leadership:
                raise ConnectionError("this replica no longer leads")

        async def rest(size_bytes: int) -> None:
            if leadership.is_paced(node):
                await trio.sleep(self._rate_limiter.charge(size_bytes))

        try:
            async with self._slots[node], self._transport.open_bulk(node) as stream:
                index = await snapshot_protocol.send_snapshot(stream, group, node, check, rest)
            if progress := leadership.followers.get(node):
                progress.failed_transfers = 0
        except (OSError, ShortageError) as error:
            self._log.debug("snapshot not sent", group=group.id, to=node, cause=str(error))
            await _back_off(group, leadership, node)
            index = group.log.last_index
        except (StorageError, MachineError) as error:
            self._owner.fail(group, error)
            return
        finally:
            self._sending.discard((group.id, node))
        leadership.probe(node, index + 1)
        self._owner.touch(group)

    async def serve(self, sender: str, stream: BulkStream) -> None:
        """Take one snapshot. Raises OSError if it is refused or cut short."""
        offer = await snapshot_protocol.receive_offer(stream)
        group = self._owner.groups.get(offer.group)
        if group is None or group.id in self.receiving:
            raise ConnectionError("no replica is ready for this snapshot")

        def is_needed() -> bool:
            core = group.core
            in_term = core.leader == sender and core.log.term == offer.leader_term
            if self._owner.groups.get(group.id) is not group or not in_term:
                raise ConnectionError("the sender no longer leads this replica")
            # With that entry at hand, a switch would drop later ones that we have vouched for.
            return not core.holds(offer.index, offer.term)

        self.receiving.add(group.id)
        try:
            await snapshot_protocol.receive_snapshot(stream, group, offer, is_needed)
            self._log.debug("snapshot received", group=group.id, index=offer.index, sender=sender)
        except (MachineError, SafetyError) as error:
            self._owner.fail(group, error)
        finally:
            self.receiving.discard(group.id)
            self._owner.touch(group)


async def _back_off(group: Replica, leadership: Leadership, node: str) -> None:
    """A snapshot that does not fit fills the follower's disk each time, so try ever less often."""
    progress = leadership.followers.get(node)
    if progress is None:
        return
    progress.failed_transfers += 1
    for _ in range(1 << min(progress.failed_transfers - 1, MOST_DOUBLINGS)):
        await trio.sleep(RETRY_S)
        is_same = group.core.leadership is leadership and leadership.followers.get(node) is progress
        if not (is_same and leadership.is_responsive(node)):
            progress.failed_transfers = 0
            return
