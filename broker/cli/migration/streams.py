"""Copies a stream's messages to the same offsets, and then what its clients have stored in it."""

from itertools import islice

from msgspec import msgpack

from broker.bridges.amqp091.ends import find_queue
from broker.bridges.errors import RemoteError
from broker.cli.api import Json
from broker.cli.backups.loading import QueueLoader
from broker.cli.migration.mover import Mover, MoverContext, storing
from broker.cli.migration.old_cluster import OldQueue
from broker.cli.migration.stream_sources import (
    AmqpSource,
    ChunkSource,
    Copied,
    Fingerprint,
    StreamSource,
    declared_anew,
)
from broker.formats.backups import SOURCE_FINGERPRINT, STREAM_NAMES, Piece, Run, State, StreamNames
from broker.queues.stream.capture import NAMES_PER_ITEM


class StreamCopier(Mover):
    """Continues where the copy in Leveret ends, so no message is stored twice.

    `left` is an estimate, because it counts gaps too.
    """

    def __init__(self, queue: OldQueue, context: MoverContext) -> None:
        super().__init__(queue, context)
        self.message_bytes = 0  # The mean of a few.
        self.shows_tracking = True
        source = AmqpSource if context.old.stream_address is None else ChunkSource
        self._source: StreamSource = source(queue, context)
        self._loader: QueueLoader | None = None
        self.copied = self._end = 0  # The offsets after Leveret's last message, and the stream's.
        self._stored_names: Json | None = None
        self._last: Fingerprint | None = None  # Of the last message that was sent to Leveret.

    async def _count(self) -> None:
        connection = await self._context.connections.to(self.queue)
        length = (await find_queue(connection, self.queue.name)).message_count
        self._end, self.message_bytes = await self._source.find_end() or (0, 0)
        self.left = max(0, self._end - self.copied)
        if length and not self.copied:  # It may not begin at 0. RabbitMQ's length lags.
            self.left = length

    async def _begin(self, is_trial: bool) -> QueueLoader:
        loader = self._loader_for(self._context.identity)
        with storing():
            progress = await loader.begin(is_trial)
        self.copied = progress.next_offset if progress.position else 0
        stored = progress.fingerprint
        self._last = msgpack.decode(stored, type=Fingerprint) if stored else None
        return loader

    async def _require_same_stream(self) -> None:
        """A new stream of the same name would lose the messages at the offsets of the copy."""
        if (last := self._last) is None or not self._end:
            return
        if last.is_from_chunk and self._context.old.stream_address is None:
            raise RemoteError("its copy was begun by the stream protocol, and must go on by that")
        source = (ChunkSource if last.is_from_chunk else AmqpSource)(self.queue, self._context)
        if (found := await source.first_from(last.offset)) == last:
            return
        if found.offset <= last.offset:
            raise declared_anew(f"it has another message at offset {last.offset} than its copy")
        # Compaction may have removed that message. Retention would have taken all before it too.
        is_compacted = self.queue.option("stream-compaction-key")
        if not is_compacted and (await source.first_from(0)).offset < last.offset:
            raise declared_anew(
                f"it has no message at offset {last.offset}, where its copy has one"
            )

    async def _check(self) -> None:
        await self._begin(is_trial=True)
        await self._count()
        await self._require_same_stream()

    async def _move(self) -> None:
        # Read these first: a sequence beyond the copy would make Leveret drop a resent message.
        names = await self._context.old.tracking(self.queue)
        self.shows_tracking = names is not None
        await self._count()
        if not self._end:
            return
        loader, self._loader = self._loader, None  # After a failure, ask Leveret again.
        loader = loader or await self._begin(is_trial=False)
        await self._require_same_stream()

        async def store(parts: list[Copied]) -> None:
            first, end = parts[0].batch.offset, parts[-1].end
            piece = Piece(first, end - first, 0, msgpack.encode([each.batch for each in parts]))
            # The fingerprint comes first, so that no message is ever stored without one.
            fingerprint = State(SOURCE_FINGERPRINT, msgpack.encode(parts[-1].last))
            with storing():
                await loader.load([(fingerprint, None), (Run(first, end - first, 0), 0)], [piece])
            self._last = parts[-1].last
            self.moved += sum(each.messages for each in parts)
            self.copied, self.left = end, max(0, self._end - end)

        await self._source.read(self.copied, self._end, store)
        if names and names != self._stored_names and not self._context.stopping.is_set():
            with storing():
                for state in _states_of(names):
                    await loader.load([(state, None)], [])
            self._stored_names = names
        self._loader, self.left = loader, max(0, self._end - self.copied)


def _states_of(tracking: Json) -> list[State]:
    states = []
    for theirs, ours in (("offsets", "offsets"), ("writers", "sequences")):
        rest = iter((tracking.get(theirs) or {}).items())
        while part := dict(islice(rest, NAMES_PER_ITEM)):
            states.append(State(STREAM_NAMES, msgpack.encode(StreamNames(**{ours: part}))))
    return states
