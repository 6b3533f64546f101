"""A connection's publishers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import trio

from broker.core.session import Session
from broker.core.stream_publisher import StreamPublisher
from broker.formats.stream_entries import SIZE_BYTES
from broker.model.errors import InvalidRequestError
from broker.protocols.stream import commands as c
from broker.protocols.stream import wire
from broker.protocols.stream.publish_frames import (
    Publish,
    batch_of,
    join_publishes,
    per_message,
    with_rising_ids,
)
from broker.protocols.stream.wire import CommandKey, RefusalError, ResponseCode
from broker.queues.stream.handle import StreamHandle
from broker.queues.stream.machine import ID_BYTES
from broker.transport.output import SocketOutput

BATCH_BYTES = 256 << 10  # Frames are joined up to this size. Delivering a batch costs one credit.
_FRAME_OVERHEAD_BYTES = 16


@dataclass(eq=False)
class DeclaredPublisher:
    """A publisher that the client has declared, and its frames that are not yet a batch."""

    id: int
    core: StreamPublisher
    leader: str | None  # The node that its client presumably takes for the stream's leader.
    frames: list[Publish] = field(default_factory=list)
    frame_bytes: int = 0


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

    def take(self, publish: Publish) -> None:
        """Buffer a publish. Call `flush` before the next await. Raises MessageTooLargeError."""
        if publish.entries and publish.weight_bytes > self._session.max_message_bytes:
            self._session.require_message_size(max(map(len, publish.entries)) - SIZE_BYTES)
        publisher = self.by_id.get(publish.publisher)
        if publisher is None:
            code = ResponseCode.PUBLISHER_DOES_NOT_EXIST.to_bytes(2)
            errors = b"".join([publishing_id + code for publishing_id in publish.ids])
            self._report(CommandKey.PUBLISH_ERROR, publish.publisher, errors, ID_BYTES + len(code))
        elif publish.ids:
            # A frame with sub-batches gets a batch to itself, because some clients misread a chunk
            # that groups sub-batches differently from how they were published.
            weight_bytes = BATCH_BYTES if publish.counts else publish.weight_bytes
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
        # The publisher ended when its last batch failed.
        if self.by_id.get(publisher.id) is not publisher:
            return
        ids, sequences = b"".join(publish.ids), b""
        if core.producer:
            publish = with_rising_ids(publish)
            sequences = b"".join(per_message(publish, publish.ids))
        batch = batch_of(publish, bool(core.producer), core.stream.key_header)
        core.append(batch, sequences, len(ids) // ID_BYTES, partial(self._confirm, publisher, ids))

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
