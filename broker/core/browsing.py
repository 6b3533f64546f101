"""Looks at a queue's messages without taking them, and without counting as a delivery."""

from contextlib import suppress

import trio
from msgspec import Struct
from structlog.typing import FilteringBoundLogger

from broker.model.errors import InvalidRequestError, UnavailableError
from broker.model.message import Message
from broker.queues.base import QueueHandle
from broker.queues.fifo.machine import QueueMachine
from broker.queues.stream.handle import StreamHandle
from cluster.interface import Peers, Procedure, RaftGroups
from storage.errors import StorageError

TIMEOUT_S = 5
MAX_BYTES = 4 << 20
MAX_QUEUE_OFFSET = 50_000  # A queue is walked from its head, in one turn.


class PeekedMessage(Struct):
    """A message that was looked at, and its place in its queue."""

    offset: int
    message: Message
    redelivered: bool = False
    id: int | None = None  # In a queue. Unlike the offset, it stays the same.


class _PeekRequest(Struct):
    """Asks a queue's leader for some of its ready messages."""

    group: int
    skip: int
    count: int


# The outer list is empty if the node does not lead the queue, or cannot read it.
PEEK = Procedure("peek", _PeekRequest, list[list[PeekedMessage]])


class QueueBrowser:
    """Reads messages from a queue's leader, and answers such requests for the queues led here."""

    def __init__(self, peers: Peers, groups: RaftGroups, log: FilteringBoundLogger) -> None:
        self._peers, self._groups, self._log = peers, groups, log
        peers.serve(PEEK, self._peek)

    async def browse(self, queue: QueueHandle, offset: int, count: int) -> list[PeekedMessage]:
        """In a stream, `offset` is a stream offset. In a queue, it counts from the head."""
        if isinstance(queue, StreamHandle):
            return [PeekedMessage(*found) for found in await queue.browse(offset, count, MAX_BYTES)]
        if not 0 <= offset <= MAX_QUEUE_OFFSET:
            raise InvalidRequestError(f"the offset in a queue must be from 0 to {MAX_QUEUE_OFFSET}")
        if leader := self._groups.leading_worker(queue.record.group):
            with trio.move_on_after(TIMEOUT_S), suppress(ConnectionError):
                request = _PeekRequest(queue.record.group, offset, count)
                if answers := await self._peers.call(leader, PEEK, request):
                    return answers[0]
        raise UnavailableError(f"{queue.record} has no leader that can read it now")

    async def _peek(self, peek: _PeekRequest) -> list[list[PeekedMessage]]:
        group = self._groups.local_replicas.get(peek.group)
        if not (group and group.is_established and isinstance(group.machine, QueueMachine)):
            return []
        try:
            found = group.machine.peek(peek.skip, peek.count, MAX_BYTES, group.operations_at)
        except StorageError as error:
            self._log.error("a queue cannot be browsed", group=group.id, cause=str(error))
            return []
        places = zip(found, enumerate(group.machine.ready_ids(peek.skip), peek.skip), strict=False)
        return [[PeekedMessage(offset, *each, its_id) for each, (offset, its_id) in places]]
