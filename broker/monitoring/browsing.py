"""Looks at a queue's messages without taking them, and without counting as a delivery."""

from contextlib import suppress

import trio
from msgspec import Struct

from broker.amqp.errors import AmqpError, Reply
from broker.amqp.message import Message
from broker.broker import Broker
from broker.catalog.records import QueueRecord
from broker.queues.machine import QueueMachine
from broker.streams.handle import Stream
from cluster.messenger import Procedure
from storage.errors import StorageError

TIMEOUT_S = 5
MAX_BYTES = 4 << 20
MAX_QUEUE_OFFSET = 50_000  # A queue is walked from its head, in one turn.


class Glimpse(Struct):
    offset: int
    message: Message
    redelivered: bool = False


class _Peek(Struct):
    group: int
    skip: int
    count: int


PEEK = Procedure("peek", _Peek, list[list[Glimpse]])  # Empty from a node that cannot answer.


async def browse(broker: Broker, record: QueueRecord, offset: int, count: int) -> list[Glimpse]:
    """A stream's offsets are its own. A queue's count its ready messages from the head."""
    if isinstance(queue := broker.queues.open(record), Stream):
        return [Glimpse(*found) for found in await queue.browse(offset, count, MAX_BYTES)]
    if not 0 <= offset <= MAX_QUEUE_OFFSET:
        detail = f"the offset in a queue must be from 0 to {MAX_QUEUE_OFFSET}"
        raise AmqpError(Reply.PRECONDITION_FAILED, detail)
    cluster = broker.services.cluster
    if leader := cluster.leader_of(record.group):
        with trio.move_on_after(TIMEOUT_S), suppress(ConnectionError):
            peek = _Peek(record.group, offset, count)
            if answers := await cluster.messenger.call(leader, PEEK, peek):
                return answers[0]
    raise AmqpError(Reply.INTERNAL_ERROR, f"{record} has no leader that can read it now")


class PeekReporter:
    def __init__(self, broker: Broker) -> None:
        self._host, self._log = broker.services.cluster.host, broker.services.log
        broker.services.cluster.messenger.serve(PEEK, self._peek)

    async def _peek(self, peek: _Peek) -> list[list[Glimpse]]:
        group = self._host.groups.get(peek.group)
        if not (group and group.is_established and isinstance(group.machine, QueueMachine)):
            return []
        try:
            found = group.machine.peek(peek.skip, peek.count, MAX_BYTES, group.operations_at)
        except StorageError as error:
            self._log.error("a queue cannot be browsed", group=group.id, cause=str(error))
            return []
        return [[Glimpse(offset, *each) for offset, each in enumerate(found, peek.skip)]]
