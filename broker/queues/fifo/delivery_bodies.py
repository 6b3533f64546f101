"""Gets the bodies of messages that are checked out to this node, from wherever they are."""

from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress
from functools import partial

import trio
from msgspec import Struct

from broker.model.message import Message
from broker.queues.fifo import operations as op
from broker.timers import Timers
from cluster.interface import Peers, Procedure, RaftGroups
from raft.machine import MachineError
from storage.errors import ShortageError, StorageError

FETCH_VERSION = 2  # The machine version from which every node answers `READ_BODIES`.
FETCH_TIMEOUT_S = 30
LINK_BACKLOG_BYTES = 8 << 20  # With this much unsent to a node, its requests wait.
LINK_BACKLOG_WAIT_S = 0.01
MESSAGE_OVERHEAD_BYTES = 200


class BodyRequest(Struct, array_like=True, gc=False):
    """Asks a replica for the messages of a delivery, or of a part of one."""

    group: int
    node: str  # The worker that asks.
    boot_id: int
    notice: int  # The delivery's number. A replica that has not got that far cannot answer.
    delivery: op.Delivery
    with_bcc: bool = False


# The outer list is empty if the node cannot read them, and the inner one if they were requeued.
READ_BODIES = Procedure("read-bodies", BodyRequest, list[list[Message]])


class DeliveryBodies:
    """Reads checked-out messages from the local replica or another node's, and answers others.

    It also keeps the bodies that a leader has pushed before their client had room.
    """

    def __init__(
        self,
        groups: RaftGroups,
        peers: Peers,
        boot_id: int,
        timers: Timers,
        nursery: trio.Nursery,
        most_kept_bytes: int,
    ) -> None:
        self.worker, self.boot_id = peers.name, boot_id
        self.scheduler, self.timers = groups.scheduler, timers
        self.kept_bytes, self.most_kept_bytes = 0, most_kept_bytes
        self._groups, self._peers, self._nursery = groups, peers, nursery
        self._kept: OrderedDict[object, tuple[list[Message], int]] = OrderedDict()
        peers.serve(READ_BODIES, self._serve)

    # Replicas

    def read(self, request: BodyRequest) -> list[Message] | None:
        """Read the messages from the local replica.

        Returns None if that replica cannot supply them, and an empty list if they were requeued.
        """
        replica = self._groups.local_replicas.get(request.group)
        if replica is None or replica.is_falling_behind:
            return None
        session = replica.state.sessions.get(request.node)
        if session is None or session.boot_id != request.boot_id:
            return None
        if session.notices_received + len(session.notices) < request.notice:
            return None
        attach, read, node = replica.machine.attach_bodies, replica.operations_at, request.node
        try:
            if request.with_bcc:
                found = attach(op.DeliveryWithBcc(request.delivery), read, node).delivery
            else:
                found = attach(request.delivery, read, node)
        except ShortageError:
            return None
        except Exception as error:
            if not isinstance(error, StorageError):
                error = MachineError(f"cannot read a delivery: {error!r}")
            # Not at once, because the caller may be in the middle of this replica's turn.
            self.scheduler.soon(partial(self._groups.fail, replica, error))
            return None
        messages: list[Message] = found.messages
        return messages

    def may_find(self, group: int) -> bool:
        """Whether it is worth trying again. Nodes of the previous release do not answer."""
        if self._groups.machine_version >= FETCH_VERSION:
            return not self._groups.outage(group, "the queue")
        replica = self._groups.local_replicas.get(group)
        return replica is not None and not replica.is_falling_behind

    def fetch(
        self, request: BodyRequest, attempt: int, on_answer: Callable[[list[Message] | None], None]
    ) -> None:
        """Ask another node, and call back once with what `read` returned there."""
        self._nursery.start_soon(self._fetch, request, attempt, on_answer)

    async def _fetch(
        self, request: BodyRequest, attempt: int, on_answer: Callable[[list[Message] | None], None]
    ) -> None:
        answers: list[list[Message]] = []
        if sources := self._sources_of(request.group):
            source = sources[attempt % len(sources)]
            with suppress(ConnectionError), trio.move_on_after(FETCH_TIMEOUT_S):
                answers = await self._peers.call(source, READ_BODIES, request)
        on_answer(answers[0] if answers else None)

    def _sources_of(self, group: int) -> list[str]:
        """The other workers that may have a replica, with the leader first."""
        if self._groups.machine_version < FETCH_VERSION:
            return []
        leader = self._groups.leading_worker(group)
        return sorted(self._groups.replica_workers(group), key=lambda worker: worker != leader)

    async def _serve(self, request: BodyRequest) -> list[list[Message]]:
        if self.scheduler.turn.is_over():
            await self.scheduler.turn.wait()
        while self._peers.backlog_bytes(request.node) > LINK_BACKLOG_BYTES:
            await trio.sleep(LINK_BACKLOG_WAIT_S)
        messages = self.read(request)
        return [] if messages is None else [messages]

    # Pushed bodies

    def keep(self, key: object, messages: list[Message], size_bytes: int) -> None:
        """Cache pushed bodies. Over the limit the oldest are dropped, if they can be refetched."""
        size_bytes += MESSAGE_OVERHEAD_BYTES * len(messages)
        if self._groups.machine_version >= FETCH_VERSION:
            if size_bytes > self.most_kept_bytes:
                return
            while self.kept_bytes + size_bytes > self.most_kept_bytes:
                self.take(next(iter(self._kept)))
        self._kept[key] = messages, size_bytes
        self.kept_bytes += size_bytes

    def take(self, key: object) -> list[Message]:
        messages, size_bytes = self._kept.pop(key, ([], 0))
        self.kept_bytes -= size_bytes
        return messages
