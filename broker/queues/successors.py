"""Moves messages from a queue that was deleted during a partition to the queue that replaced it.

A cut-off node confirms publishes that name a queue. If the majority has meanwhile deleted that
queue and declared it anew, the publisher meant the new one.
"""

from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import Any

import trio
from msgspec import Struct, msgpack
from structlog.typing import FilteringBoundLogger

from broker.catalog.view import CatalogView
from broker.formats.bcc import split_bcc
from broker.formats.properties import inspect_properties
from broker.model.message import Message, MessageMetadata
from broker.pacing import paced
from broker.queues.base import PublishReceipt, QueueHandle
from broker.queues.directory import QueueDirectory
from broker.queues.fifo import operations as queue_operations
from broker.queues.fifo.machine import QueueMachine
from broker.queues.fifo.runs import entry_of
from broker.queues.stream.batches import message_lists
from broker.queues.stream.machine import StreamMachine
from broker.queues.stream.scan import Cursor, read_page
from raft.machine import StateMachine
from raft.replica import Replica
from storage.log import ReplicaLog

RETRY_S = 1.0
QUEUES_AT_ONCE = 4  # Each holds one batch of messages in memory.


class _UnleasedWritesStart(Struct):
    """Names a queue, and the log index or offset from which it was written without a lease."""

    vhost: str
    name: str
    position: int


class SuccessorMover:
    """Reads a deleted queue's replica, and publishes its latest messages under the same name."""

    def __init__(
        self, catalog: CatalogView, queues: QueueDirectory, log: FilteringBoundLogger
    ) -> None:
        self._catalog, self._queues, self._log = catalog, queues, log
        self._places = trio.Semaphore(QUEUES_AT_ONCE)

    def describe(self, replica: Replica) -> bytes:
        record, machine = self._catalog.now.queues.get(replica.id), replica.machine
        if record is None:
            return b""
        position = replica.state.index + 1
        if isinstance(machine, StreamMachine):
            position = machine.state.index.next_offset
        return msgpack.encode(_UnleasedWritesStart(record.vhost, record.name, position))

    async def move(self, description: bytes, log: ReplicaLog, machine: StateMachine) -> None:
        origin = msgpack.decode(description, type=_UnleasedWritesStart)
        while not await self._catalog.catch_up():  # The declare may follow the deletion closely.
            await trio.sleep(RETRY_S)
        async with self._places:
            await self._move(origin, log, machine)

    async def _move(
        self, origin: _UnleasedWritesStart, log: ReplicaLog, machine: StateMachine
    ) -> None:
        moved = dropped = 0
        async for messages in paced(await _unmoved(origin, log, machine)):
            for metadata, alike in groupby(map(_ready_to_publish, messages), lambda each: each[0]):
                batch = [message for _, message in alike]
                stored = await self._store(origin, batch, metadata)
                moved, dropped = moved + stored, dropped + len(batch) - stored
        if moved or dropped:
            self._log.warning(
                "a queue was deleted while this node was cut off and still stored messages in it",
                vhost=origin.vhost,
                queue=origin.name,
                moved_to_successor=moved,
                deleted=dropped,
            )

    async def _store(
        self, origin: _UnleasedWritesStart, messages: list[Message], metadata: MessageMetadata
    ) -> int:
        """Retry while a queue of that name exists, and return how many messages were stored."""
        stored = 0
        while vhost := self._catalog.now.vhosts.get(origin.vhost):
            if (record := vhost.queues.get(origin.name)) is None:
                break
            stored += await _publish(self._queues.open(record), messages[stored:], metadata)
            if stored == len(messages):
                break
            self._places.release()  # A successor that refuses must not hold up the others.
            await trio.sleep(RETRY_S)
            await self._places.acquire()
        return stored


async def _unmoved(
    origin: _UnleasedWritesStart, log: ReplicaLog, machine: StateMachine
) -> Iterable[list[Message]]:
    """Return the messages to move, oldest first, in batches that are read one at a time.

    A closed replica has none: it took part in the deletion, so all its messages predate that.
    """
    if isinstance(machine, QueueMachine) and not machine.state.is_closed:
        spans = {
            (ids.start, len(ids))
            async for _, ids, _ in paced(machine.live_messages())
            if entry_of(ids.start) >= origin.position
        }

        def read(index: int) -> list[Any]:
            return queue_operations.CODEC.request(log.entry(index).data).operations

        return (machine.reader.messages(read, *span, show_bcc=True) for span in sorted(spans))
    if isinstance(machine, StreamMachine) and not machine.state.is_closed:
        return _read_stream(origin, log, machine)
    return ()


def _read_stream(
    origin: _UnleasedWritesStart, log: ReplicaLog, machine: StreamMachine
) -> Iterator[list[Message]]:
    cursor = Cursor(origin.position)
    while machine.state.index.block_from(cursor.offset):
        page = read_page(machine.state, log.entry, cursor)
        yield from message_lists(page.chunks, origin.name)
        cursor = page.cursor


def _ready_to_publish(message: Message) -> tuple[MessageMetadata, Message]:
    address, properties, body = message
    metadata = inspect_properties(properties)
    if metadata.may_have_cc:
        properties, bcc = split_bcc(properties)
        metadata = metadata._replace(bcc=bcc)
    return metadata, (address, properties, body)


async def _publish(queue: QueueHandle, messages: list[Message], metadata: MessageMetadata) -> int:
    answered = trio.Event()
    receipt = PublishReceipt(len(messages), 1, lambda _: answered.set())
    size_bytes = sum([len(properties) + len(body) for _, properties, body in messages])
    queue.publish(messages, size_bytes, metadata, receipt)
    await answered.wait()
    return receipt.accepted
