"""Reads one queue or stream of the old cluster for a while, on a channel of its own."""

from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, suppress

import trio

from broker.bridges.amqp091.channel import ClientChannel
from broker.bridges.amqp091.connection import CLOSE_TIMEOUT_S, ClientConnection
from broker.bridges.ends import Deliveries
from broker.bridges.errors import RemoteError, background_tasks
from broker.formats.backups import MAX_ITEMS, TRANSFER_BYTES
from broker.formats.tables import Table
from broker.model.message import Message
from broker.protocols.amqp091 import methods as m

QUIET_S = 0.25
STALL_S = 30  # For so long a queue that has messages may deliver none.

# A message, and whether it has been delivered before.
Received = tuple[Message, bool]
Store = Callable[[list[Received]], Awaitable[None]]


class QueueReader:
    """Passes deliveries to `store` in order, and acknowledges each batch when that has returned.

    It stores all that has arrived before it ends. A quorum queue would count a returned message as
    a failed delivery.
    """

    def __init__(self, channel: ClientChannel, queue: str, store: Store) -> None:
        self._ready = 0  # The queue's length at the last `is_quiet`.
        self._channel, self._queue, self._store = channel, queue, store
        self._is_finished = trio.Event()
        self._idle_since = trio.current_time()
        self._is_storing = False

    def finish(self) -> None:
        self._is_finished.set()

    async def consume(
        self, tag: str, prefetch: int, arguments: Table, *watchers: Callable[[], Awaitable[None]]
    ) -> None:
        """Read until `finish` is called, or until one of the watchers returns.

        They are tasks because a reply of the broker may wait behind deliveries.
        """

        async def finish_after(watcher: Callable[[], Awaitable[None]]) -> None:
            await watcher()
            self.finish()

        async def cancel() -> None:
            await self._is_finished.wait()
            await self._channel.cancel()

        await self._channel.consume(self._queue, prefetch, arguments, tag=tag)
        async with background_tasks() as tasks:
            tasks.start_soon(cancel)
            for watcher in watchers:
                tasks.start_soon(finish_after, watcher)
            while runs := await self._channel.receive():
                await self._take(runs)

    async def get(self, stopping: trio.Event) -> None:
        """Read without a consumer, until `finish` is called or the queue is empty."""
        while not (self._is_finished.is_set() or stopping.is_set()):
            runs, size_bytes = list[Deliveries](), 0
            while len(runs) < MAX_ITEMS and size_bytes < TRANSFER_BYTES:
                if (run := await self._channel.get(self._queue)) is None:
                    self.finish()
                    break
                runs.append(run)
                size_bytes += run.size_bytes
            await self._take(runs)

    async def _take(self, runs: list[Deliveries]) -> None:
        self._is_storing = True
        for last_tag, batch in _batches(runs):
            await self._store(batch)
            self._channel.send(m.BasicAck(last_tag, multiple=True))
        self._is_storing, self._idle_since = False, trio.current_time()

    async def is_quiet(self) -> bool:
        """Whether nothing arrives for a moment. A round trip rules out a slow broker."""
        idle_since = self._idle_since
        await trio.sleep(QUIET_S)
        request = m.QueueDeclare(self._queue, passive=True)
        self._ready = (await self._channel.call(request, m.QueueDeclareOk)).message_count
        await trio.sleep(QUIET_S)
        return not self._is_storing and idle_since == self._idle_since

    async def until_empty(self) -> None:
        while not await self.is_quiet() or self._ready:
            self.require_progress("it has ready messages, and delivers none of them")

    def require_progress(self, problem: str) -> None:
        if not self._is_storing and trio.current_time() - self._idle_since > STALL_S:
            raise RemoteError(problem)


def _batches(runs: list[Deliveries]) -> Iterator[tuple[int, list[Received]]]:
    """Yield as much as one request may carry, with its last delivery tag."""
    batch, size_bytes = list[Received](), 0
    for run in runs:
        for tag, message in enumerate(run.messages, run.first_tag):
            batch.append((message, run.redelivered))
            size_bytes += sum(map(len, message))
            if len(batch) == MAX_ITEMS or size_bytes >= TRANSFER_BYTES:
                yield tag, batch
                batch, size_bytes = [], 0
    if batch:
        yield runs[-1].last_tag, batch


@asynccontextmanager
async def open_reader(
    connection: ClientConnection, queue: str, store: Store
) -> AsyncIterator[QueueReader]:
    """What is unacknowledged at the end returns to the queue."""
    channel = await connection.channel()
    try:
        yield QueueReader(channel, queue, store)
    finally:
        with trio.move_on_after(CLOSE_TIMEOUT_S, shield=True), suppress(RemoteError):
            await channel.close()
