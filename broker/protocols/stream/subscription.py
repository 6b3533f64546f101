"""Encodes what one subscription sends."""

from collections.abc import Awaitable
from typing import Any, Protocol

from broker.core.clients import Json
from broker.core.stream_consumer import StreamConsumer
from broker.protocols.stream.chunks import WireChunk, trim_to_filter, wanted_values, wire_chunks_of
from broker.protocols.stream.commands import OffsetSpec, Subscribe
from broker.protocols.stream.mapping import start_of
from broker.protocols.stream.wire import OffsetType
from broker.queues.stream.handle import StreamHandle
from broker.queues.stream.operations import StartPoint
from broker.queues.stream.scan import Chunk
from broker.transport.output import SocketOutput
from raft.scheduler import Job


class SubscriptionOwner(Protocol):
    """What a subscription needs of its connection."""

    output: SocketOutput
    frame_max: int
    deliver_version: int
    connection_details: Json

    def drop(self, stream: StreamHandle) -> None: ...
    def ask(self, subscription: int, is_active: bool) -> Awaitable[OffsetSpec]: ...


class Subscription:
    """Filters one consumer's chunks, and writes them as Deliver frames."""

    consumer: StreamConsumer[WireChunk]

    def __init__(self, owner: SubscriptionOwner, request: Subscribe, offset_base: int) -> None:
        self.id, self.properties = request.subscription, request.properties
        self._owner, self._output, self._base = owner, owner.output, offset_base
        self._wanted = wanted_values(request.properties)

    @property
    def tag(self) -> str:
        return self.properties.get("name") or f"stream.subid-{self.id}"

    @property
    def activity_status(self) -> str:
        if self.consumer.membership is None:
            return "up"
        return "single_active" if self.consumer.is_active else "waiting"

    def describe(self) -> dict[str, Any]:
        return {
            "subscription_id": self.id,
            "credits": self.consumer.credit,
            "active": self.consumer.is_active,
            "activity_status": self.activity_status,
            "properties": self.properties,
            "connection_details": self._owner.connection_details,
        }

    @property
    def room_bytes(self) -> int:
        return self._output.room_bytes

    def has_room_for(self, size_bytes: int, on_room: Job) -> bool:
        return self._output.has_room_for(size_bytes, on_room)

    def encode(self, chunk: Chunk) -> list[WireChunk]:
        wanted = chunk if self._wanted is None else trim_to_filter(chunk, self._wanted)
        return wire_chunks_of(wanted, self._owner.frame_max) if wanted else []

    def send(self, chunk: WireChunk, last_batch_offset: int) -> None:
        version = self._owner.deliver_version
        self._output.write(chunk.header(version, self.id, self._base, last_batch_offset))
        self._output.write(chunk.data)

    def on_ended(self) -> None:
        self._owner.drop(self.consumer.stream)

    async def announce(self, is_active: bool) -> StartPoint | None:
        spec = await self._owner.ask(self.id, is_active)
        return None if spec.type is OffsetType.NONE else start_of(spec, self._base)
