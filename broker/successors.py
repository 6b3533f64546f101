"""Moves messages from a queue that was deleted behind this node's back to its successor.

A cut-off node confirms publishes that name a queue. If the majority has meanwhile deleted that
queue and declared it anew, the publisher meant the new one.
"""

from collections.abc import Iterator
from itertools import groupby

import trio
from msgspec import Struct, msgpack

from broker.amqp.bcc import split_bcc
from broker.amqp.message import Message
from broker.amqp.properties import Traits, inspect_properties
from broker.queues import operations as queue_operations
from broker.queues.base import Queue, Receipt, Services
from broker.queues.directory import Queues
from broker.queues.machine import QueueMachine
from broker.streams.batches import in_pieces, messages_of
from broker.streams.machine import StreamMachine
from broker.streams.scan import Cursor, read_page
from raft.group import Group
from raft.machine import Machine
from storage.log import ReplicaLog

RETRY_S = 1.0


class _Origin(Struct):
    """A queue, and the log index or stream offset from which its messages had no lease."""

    vhost: str
    name: str
    position: int


class SuccessorMover:
    """Reads a deleted queue's replica, and publishes its latest messages under the same name."""

    def __init__(self, services: Services, queues: Queues) -> None:
        self._catalog, self._queues, self._log = services.catalog, queues, services.log

    def describe(self, group: Group) -> bytes:
        record, machine = self._catalog.now.queues.get(group.id), group.machine
        if record is None:
            return b""
        position = group.state.index + 1
        if isinstance(machine, StreamMachine):
            position = machine.state.index.next_offset
        return msgpack.encode(_Origin(record.vhost, record.name, position))

    async def move(self, description: bytes, log: ReplicaLog, machine: Machine) -> None:
        origin = msgpack.decode(description, type=_Origin)
        while not await self._catalog.catch_up():  # The declare may follow the deletion closely.
            await trio.sleep(RETRY_S)
        moved = dropped = 0
        for messages in _read(origin, log, machine):
            for traits, alike in groupby(map(_ready_to_publish, messages), lambda each: each[0]):
                batch = [message for _, message in alike]
                stored = await self._store(origin, batch, traits)
                moved, dropped = moved + stored, dropped + len(batch) - stored
            await trio.lowlevel.checkpoint()
        if moved or dropped:
            self._log.warning(
                "a queue was deleted while this node was cut off and still stored messages in it",
                vhost=origin.vhost,
                queue=origin.name,
                moved_to_successor=moved,
                deleted=dropped,
            )

    async def _store(self, origin: _Origin, messages: list[Message], traits: Traits) -> int:
        """Try for as long as a queue has that name. Returns how many it stored."""
        stored = 0
        while vhost := self._catalog.now.vhosts.get(origin.vhost):
            if (record := vhost.queues.get(origin.name)) is None:
                break
            stored += await _publish(self._queues.open(record), messages[stored:], traits)
            if stored == len(messages):
                break
            await trio.sleep(RETRY_S)
        return stored


def _read(origin: _Origin, log: ReplicaLog, machine: Machine) -> Iterator[list[Message]]:
    """A queue that was closed took part in its deletion, so all of its messages came before it."""
    if isinstance(machine, QueueMachine) and not machine.state.is_closed:
        decode = queue_operations.CODEC.request
        yield from machine.messages_from(
            origin.position, lambda i: decode(log.entry(i).data).operations
        )
    elif isinstance(machine, StreamMachine) and not machine.state.is_closed:
        cursor = Cursor(origin.position)
        while machine.state.index.block_from(cursor.offset):
            page = read_page(machine.state, log.entry, cursor)
            for chunk in in_pieces(page.chunks, queue_operations.AMQP_0_9_1):
                yield messages_of(chunk, origin.name)
            cursor = page.cursor


def _ready_to_publish(message: Message) -> tuple[Traits, Message]:
    address, properties, body = message
    traits = inspect_properties(properties)
    if traits.may_have_cc:
        properties, bcc = split_bcc(properties)
        traits = traits._replace(bcc=bcc)
    return traits, (address, properties, body)


async def _publish(queue: Queue, messages: list[Message], traits: Traits) -> int:
    answered = trio.Event()
    receipt = Receipt(len(messages), 1, lambda _: answered.set())
    size_bytes = sum([len(properties) + len(body) for _, properties, body in messages])
    queue.publish(messages, size_bytes, traits, receipt)
    await answered.wait()
    return receipt.accepted
