"""A connection's publishers."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import trio

from broker.session.link import ClientLink
from broker.stream_protocol import commands as c
from broker.stream_protocol import wire
from broker.stream_protocol.lookup import find_stream, require_name
from broker.stream_protocol.publishes import Publish, batch_of, joined, per_message, with_rising_ids
from broker.stream_protocol.wire import Code, FrameError, Key, RefusalError
from broker.streams import operations as op
from broker.streams.entries import SIZE_BYTES
from broker.streams.handle import Stream
from broker.streams.machine import ID_BYTES

BATCH_BYTES = 256 << 10  # Frames are joined up to this. A batch is also what one credit buys.
BATCH_COST_BYTES = 1000  # What an unconfirmed batch holds besides its messages.
_FRAME_OVERHEAD_BYTES = 16


@dataclass(eq=False)
class Publisher:
    id: int
    name: str
    stream: Stream
    claim: int
    leader: str | None  # As its client was last told, presumably.
    gathered: list[Publish] = field(default_factory=list)
    gathered_bytes: int = 0
    unconfirmed_bytes: int = 0
    published: int = 0
    confirmed: int = 0


class Publishing:
    """A publisher never skips a batch that failed: it ends, so that its client sends again."""

    def __init__(self, link: ClientLink, drop: Callable[[Stream], None]) -> None:
        self.publishers: dict[int, Publisher] = {}
        self._link, self._drop, self._flow = link, drop, link.broker.flow
        self._gathering: dict[Publisher, None] = {}
        self._retiring: dict[Stream, None] = {}
        self._retired = trio.lowlevel.ParkingLot()

    def of(self, stream: Stream) -> list[Publisher]:
        return [each for each in self.publishers.values() if each.stream is stream]

    # Requests

    async def declare(self, request: c.DeclarePublisher) -> Stream:
        stream, name, claim = (
            await find_stream(self._link, request.stream, "write"),
            request.name,
            0,
        )
        is_name_taken = name and any(each.name == name for each in self.of(stream))
        if request.publisher in self.publishers or is_name_taken:
            raise RefusalError(Code.PRECONDITION_FAILED, "the publisher's id or name is in use")
        if outage := stream.outage():
            raise RefusalError(Code.STREAM_NOT_AVAILABLE, outage)
        if name:
            require_name(name, "a producer")
            claim = (await stream.call(op.Claim(name))).value
        leader = stream.services.cluster.leader_of(stream.record.group)
        self.publishers[request.publisher] = Publisher(
            request.publisher, name, stream, claim, leader
        )
        return stream

    def delete(self, request: c.DeletePublisher) -> None:
        if request.publisher not in self.publishers:
            raise RefusalError(Code.PUBLISHER_DOES_NOT_EXIST)
        self._end(self.publishers[request.publisher])

    async def query_sequence(self, request: c.QuerySequence) -> bytes:
        stream = await find_stream(self._link, request.stream, "read")
        require_name(request.name, "a producer")
        sequence: op.Number = await stream.call(op.RecallSequence(request.name))
        return (sequence.value or 0).to_bytes(8)

    # Messages

    def take(self, publish: Publish) -> None:
        """`seal` must follow before the next wait."""
        max_bytes = self._link.broker.settings.max_message_bytes
        entries = publish.entries if publish.weight_bytes > max_bytes else ()
        if any(len(entry) - SIZE_BYTES > max_bytes for entry in entries):
            detail = f"a message is larger than the configured limit of {max_bytes} bytes"
            raise FrameError(Code.FRAME_TOO_LARGE, detail)
        publisher = self.publishers.get(publish.publisher)
        if publisher is None:
            code = Code.PUBLISHER_DOES_NOT_EXIST.to_bytes(2)
            errors = b"".join([publishing_id + code for publishing_id in publish.ids])
            self._report(Key.PUBLISH_ERROR, publish.publisher, errors, ID_BYTES + len(code))
        elif publish.ids:
            # Some clients read a chunk's sub-batches right only as they had framed them.
            weight_bytes = BATCH_BYTES if publish.counts else publish.weight_bytes
            if publisher.gathered and publisher.gathered_bytes + weight_bytes > BATCH_BYTES:
                self._append(publisher)
            publisher.gathered.append(publish)
            publisher.gathered_bytes += weight_bytes
            self._gathering[publisher] = None

    def seal(self) -> None:
        while self._gathering:
            self._append(next(iter(self._gathering)))

    def _append(self, publisher: Publisher) -> None:
        publish, stream = joined(publisher.gathered), publisher.stream
        publisher.gathered, publisher.gathered_bytes = [], 0
        del self._gathering[publisher]
        if self.publishers.get(publisher.id) is not publisher:  # Its last batch has ended it.
            return
        ids = b"".join(publish.ids)
        operation: op.Append | op.AppendOnce
        if publisher.name:
            publish = with_rising_ids(publish)
            batch = batch_of(publish, True, stream.key_header)
            stored_ids = b"".join(per_message(publish, publish.ids))
            operation = op.AppendOnce(batch, publisher.name, publisher.claim, stored_ids)
        else:
            operation = op.Append(batch_of(publish, False, stream.key_header))
        size_bytes = sum(operation.batch.unpack_sizes())
        cost_bytes = size_bytes + len(ids) + BATCH_COST_BYTES
        publisher.published += len(ids) // ID_BYTES
        publisher.unconfirmed_bytes += cost_bytes
        self._link.unconfirmed_bytes += cost_bytes
        self._flow.unconfirmed_bytes += cost_bytes
        on_result = partial(self._on_result, publisher, ids, cost_bytes, trio.current_time())
        stream.append(operation, on_result, size_bytes)

    def _on_result(
        self, publisher: Publisher, ids: bytes, cost_bytes: int, sent_at_s: float, result: Any
    ) -> None:
        self._flow.confirmed(cost_bytes)
        if self.publishers.get(publisher.id) is not publisher:
            return
        publisher.unconfirmed_bytes -= cost_bytes
        self._link.unconfirmed_bytes -= cost_bytes
        if result is not None:  # The stream is gone, or the producer's name was claimed.
            self._drop(publisher.stream)
            return
        count = len(ids) // ID_BYTES
        publisher.confirmed += count
        self._flow.confirm_latencies.observe(trio.current_time() - sent_at_s, count)
        self._report(Key.PUBLISH_CONFIRM, publisher.id, ids, ID_BYTES)
        if publisher.stream in self._retiring:
            self.retire(publisher.stream)

    def _report(self, key: Key, publisher: int, items: bytes, item_bytes: int) -> None:
        room_bytes = (self._link.frame_max - _FRAME_OVERHEAD_BYTES) // item_bytes * item_bytes
        for start in range(0, len(items), room_bytes):
            part = items[start : start + room_bytes]
            count = (len(part) // item_bytes).to_bytes(4)
            self._link.write(wire.frame(key, publisher.to_bytes(), count, part))

    # Ending

    @property
    def is_retiring(self) -> bool:
        return bool(self._retiring)

    def retire(self, stream: Stream) -> None:
        """Drop a stream once all is confirmed, so that what the client resends is no duplicate."""
        self._retiring[stream] = None
        if not any(each.unconfirmed_bytes for each in self.of(stream)):
            self._drop(stream)

    async def wait_until_retired(self) -> None:
        while self._retiring:
            await self._retired.park()

    def end_all(self, stream: Stream | None = None) -> bool:
        """Whether there were any."""
        ending = self.of(stream) if stream else list(self.publishers.values())
        for publisher in ending:
            self._end(publisher)
        return bool(ending)

    def _end(self, publisher: Publisher) -> None:
        """What it has under way may still be stored, and still counts against the node."""
        del self.publishers[publisher.id]
        self._gathering.pop(publisher, None)
        self._link.unconfirmed_bytes -= publisher.unconfirmed_bytes
        self._flow.confirmed(0)
        if publisher.stream in self._retiring and not self.of(publisher.stream):
            del self._retiring[publisher.stream]
            self._retired.unpark_all()
