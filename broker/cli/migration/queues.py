"""Moves a classic or quorum queue's messages."""

from itertools import groupby
from secrets import randbits

from msgspec import msgpack

from broker.bridges.amqp091.ends import find_queue
from broker.bridges.errors import RemoteError
from broker.cli.backups.loading import QueueLoader
from broker.cli.migration.mover import PREFETCH, Mover, storing
from broker.cli.migration.reader import Received, open_reader
from broker.formats.backups import Piece, QueuedRun
from broker.formats.properties import inspect_properties
from broker.model.message import Message


class QueueMover(Mover):
    """Loads messages as a restore does, so they keep their exchange, key and properties.

    A publish would be routed again, and could be refused for its `user_id` or a length limit.
    """

    _loader: QueueLoader | None = None
    _consumers = 0

    async def _count(self) -> None:
        found = await find_queue(await self._context.connections.to(self.queue), self.queue.name)
        self.left, self._consumers = found.message_count, found.consumer_count

    async def _check(self) -> None:
        with storing():
            await self._loader_for(randbits(62)).begin(is_trial=True)

    async def _move(self) -> None:
        await self._count()
        if not self.left:
            return
        if self._consumers and self.queue.option("single-active-consumer"):
            raise RemoteError("only its single active consumer gets its messages; stop that")
        # After a failure, an earlier load may still be on its way, and would be mistaken for the
        # next one. A new source makes the queue refuse it.
        loader, self._loader = self._loader or self._loader_for(randbits(62)), None
        with storing():
            await loader.begin()
        await self._read_into(loader)
        self._loader = loader

    async def _read_into(self, loader: QueueLoader) -> None:
        context = self._context

        async def store(batch: list[Received]) -> None:
            messages = [message for message, _ in batch]
            piece = Piece(0, len(messages), 0, msgpack.encode(messages))
            with storing():
                await loader.load([(run, 0) for run in _runs_of(messages)], [piece])
            self.moved += len(batch)
            self.redelivered += sum(is_redelivered for _, is_redelivered in batch)
            self.left = max(0, self.left - len(batch))
            if not self.left:
                reader.finish()

        connection = await context.connections.to(self.queue)
        async with open_reader(connection, self.queue.name, store) as reader:
            if self.queue.row.get("auto_delete"):  # It would end with its last consumer.
                await reader.get(context.stopping)
            else:  # Other consumers or a TTL may take the messages that were counted.
                watchers = context.stopping.wait, reader.until_empty
                await reader.consume(context.old.client_name, PREFETCH, {}, *watchers)


def _runs_of(messages: list[Message]) -> list[QueuedRun]:
    """None counts as returned, because a queue delivers those before all others."""

    def shared(message: Message) -> tuple[bool, object]:
        found = inspect_properties(properties := message[1])
        return found.persistent, (
            found.priority,
            found.expiration,
            found.may_have_cc and properties,
        )

    runs, first = [], 0
    for (is_persistent, _), alike in groupby(messages, key=shared):
        runs.append(QueuedRun(first, count := len(list(alike)), 0, persistent=is_persistent))
        first += count
    return runs
