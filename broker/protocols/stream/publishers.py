"""A connection's publishers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import trio

from broker.core.session import Session
from broker.core.stream_publisher import StreamPublisher
from broker.formats.convert import CONVERTED_MESSAGES
from broker.formats.stream_entries import SIZE_BYTES
from broker.model.errors import InvalidRequestError
from broker.pacing import paced
from broker.protocols.stream import commands as c
from broker.protocols.stream import wire
from broker.protocols.stream.publish_frames import (
    Publish,
    batch_of,
    join_publishes,
    keys_of,
    parts_of,
    per_message,
    require_storable,
    with_rising_ids,
)
from broker.protocols.stream.unpacking import Admit, SubBatchUnpacker
from broker.protocols.stream.wire import CommandKey, RefusalError, ResponseCode
from broker.queues.stream.handle import StreamHandle
from broker.queues.stream.machine import ID_BYTES
from broker.queues.stream.operations import Batch
from broker.transport.output import SocketOutput

BATCH_BYTES = 256 << 10  # Frames are joined up to this size. Delivering a batch costs one credit.
BATCH_ENTRIES = 16_384  # A frame with more plain entries is stored as several batches.
_FRAME_OVERHEAD_BYTES = 16


@dataclass(eq=False)
class DeclaredPublisher:
    """A publisher that the client has declared, and its frames that are not yet a batch."""

    id: int
    core: StreamPublisher
    leader: str | None  # The node that its client presumably takes for the stream's leader.
    frames: list[Publish] = field(default_factory=list)
    frame_bytes: int = 0

    @property
    def most_entries(self) -> int:
        """The most entries in one batch.

        A compacted stream takes fewer, because finding a key takes as long as converting the
        message.
        """
        return BATCH_ENTRIES if self.core.stream.key_header is None else CONVERTED_MESSAGES


class PublisherCommands:
    """Joins a connection's publish frames into batches, and encodes their confirms.

    When a batch fails, its publisher is ended instead of skipping it, so that the client resends.
    """

    def __init__(
        self,
        session: Session,
        output: SocketOutput,
        frame_max: int,
        drop: Callable[[StreamHandle], None],
    ) -> None:
        self.by_id: dict[int, DeclaredPublisher] = {}
        self._session, self._output, self._frame_max, self._drop = session, output, frame_max, drop
        self._with_frames: dict[DeclaredPublisher, None] = {}
        self._draining: dict[StreamHandle, None] = {}
        self._drained = trio.lowlevel.ParkingLot()

    def of(self, stream: StreamHandle) -> list[DeclaredPublisher]:
        return [each for each in self.by_id.values() if each.core.stream is stream]

    # Requests

    async def declare(self, request: c.DeclarePublisher) -> StreamHandle:
        streams, name = self._session.streams, request.name
        stream = await streams.open(request.stream, "write")
        is_name_taken = name and any(each.core.producer == name for each in self.of(stream))
        if request.publisher in self.by_id or is_name_taken:
            raise InvalidRequestError("the publisher's id or name is in use")
        core = await streams.publisher(stream, name)
        self.by_id[request.publisher] = DeclaredPublisher(request.publisher, core, stream.leader)
        return stream

    def delete(self, request: c.DeletePublisher) -> None:
        if request.publisher not in self.by_id:
            raise RefusalError(ResponseCode.PUBLISHER_DOES_NOT_EXIST)
        self._end(self.by_id[request.publisher])

    # Messages

    def needs_parts(self, publish: Publish) -> bool:
        """Whether it must go to `take_in_parts`, because it is too much work for `take`."""
        publisher = self.by_id.get(publish.publisher)
        if publisher and publish.counts:
            return publisher.core.stream.key_header is not None
        return publisher is not None and len(publish.ids) > publisher.most_entries

    async def take_in_parts(self, publish: Publish, admit: Admit) -> None:
        """If it is cancelled or raises, earlier parts may still be stored."""
        self._require_sizes(publish)
        self.flush()
        publisher = self.by_id[publish.publisher]
        async for part in paced(parts_of(publish, publisher.most_entries)):
            if part.counts and self._is_declared(publisher):
                await self._append_unpacked(publisher, part, admit)
            else:
                await admit(part.weight_bytes)
                self.take(part)
                self.flush()

    async def _append_unpacked(
        self, publisher: DeclaredPublisher, publish: Publish, admit: Admit
    ) -> None:
        """The sub-batch is confirmed with its last part."""
        core, [publishing_id] = publisher.core, publish.ids
        unpacker, is_last = SubBatchUnpacker(publish, core, admit), False
        while not is_last:
            batch, is_last = await unpacker.next_part()
            if not self._is_declared(publisher):
                return
            sequences = publishing_id * batch.count if core.producer else b""
            self._submit(publisher, batch, sequences, publishing_id if is_last else b"")

    def _is_declared(self, publisher: DeclaredPublisher) -> bool:
        """Whether the publisher is still declared. A failed batch ends its declaration."""
        return self.by_id.get(publisher.id) is publisher

    def _require_sizes(self, publish: Publish) -> None:
        session = self._session
        if publish.entries and publish.weight_bytes > session.max_message_bytes:
            session.require_message_size(max(map(len, publish.entries)) - SIZE_BYTES)
            require_storable(publish.weight_bytes, session.memory.largest_message_bytes)

    def take(self, publish: Publish) -> None:
        """Buffer a publish. Call `flush` before the next await. Raises if it is too large."""
        self._require_sizes(publish)
        publisher = self.by_id.get(publish.publisher)
        if publisher is None:
            self._session.counters.note_stream_error("publisher_does_not_exist")
            code = ResponseCode.PUBLISHER_DOES_NOT_EXIST.to_bytes(2)
            errors = b"".join([publishing_id + code for publishing_id in publish.ids])
            self._report(CommandKey.PUBLISH_ERROR, publish.publisher, errors, ID_BYTES + len(code))
        elif publish.ids:
            # A frame with sub-batches gets a batch to itself, because some clients misread a chunk
            # that groups sub-batches differently from how they were published.
            share = 1 if publish.counts else len(publish.ids) / publisher.most_entries
            weight_bytes = max(publish.weight_bytes, int(share * BATCH_BYTES))
            if publisher.frames and publisher.frame_bytes + weight_bytes > BATCH_BYTES:
                self._append(publisher)
            publisher.frames.append(publish)
            publisher.frame_bytes += weight_bytes
            self._with_frames[publisher] = None

    def flush(self) -> None:
        """Send all buffered frames to their streams."""
        while self._with_frames:
            self._append(next(iter(self._with_frames)))

    def _append(self, publisher: DeclaredPublisher) -> None:
        publish, core = join_publishes(publisher.frames), publisher.core
        publisher.frames, publisher.frame_bytes = [], 0
        del self._with_frames[publisher]
        if not self._is_declared(publisher):
            return
        ids, sequences = b"".join(publish.ids), b""
        if core.producer:
            publish = with_rising_ids(publish)
            sequences = b"".join(per_message(publish, publish.ids))
        header = core.stream.key_header
        keys = [] if header is None else keys_of(publish.entries, publish.filter_values, header)
        self._submit(publisher, batch_of(publish, bool(core.producer), keys), sequences, ids)

    def _submit(
        self, publisher: DeclaredPublisher, batch: Batch, sequences: bytes, ids: bytes
    ) -> None:
        on_done = partial(self._confirm, publisher, ids)
        publisher.core.append(batch, sequences, len(ids) // ID_BYTES, on_done)

    def _confirm(self, publisher: DeclaredPublisher, ids: bytes, is_stored: bool) -> None:
        stream = publisher.core.stream
        if not is_stored:
            self._drop(stream)
            return
        self._report(CommandKey.PUBLISH_CONFIRM, publisher.id, ids, ID_BYTES)
        if stream in self._draining:
            self.drain_and_drop(stream)

    def _report(self, key: CommandKey, publisher: int, items: bytes, item_bytes: int) -> None:
        room_bytes = (self._frame_max - _FRAME_OVERHEAD_BYTES) // item_bytes * item_bytes
        for start in range(0, len(items), room_bytes):
            part = items[start : start + room_bytes]
            count = (len(part) // item_bytes).to_bytes(4)
            self._output.write(wire.frame(key, publisher.to_bytes(), count, part))

    # Ending

    @property
    def is_draining(self) -> bool:
        return bool(self._draining)

    def drain_and_drop(self, stream: StreamHandle) -> None:
        """Drop a stream once all publishes are confirmed, so that none is sent twice."""
        self._draining[stream] = None
        if not any(each.core.unconfirmed_bytes for each in self.of(stream)):
            self._drop(stream)

    async def wait_until_drained(self) -> None:
        while self._draining:
            await self._drained.park()

    def end_all(self, stream: StreamHandle | None = None) -> bool:
        """End the publishers of one stream or of all, and return whether there were any."""
        ending = self.of(stream) if stream else list(self.by_id.values())
        for publisher in ending:
            self._end(publisher)
        return bool(ending)

    def _end(self, publisher: DeclaredPublisher) -> None:
        stream = publisher.core.stream
        del self.by_id[publisher.id]
        self._with_frames.pop(publisher, None)
        publisher.core.close()
        if stream in self._draining and not self.of(stream):
            del self._draining[stream]
            self._drained.unpark_all()
