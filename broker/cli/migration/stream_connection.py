"""A client of the stream protocol that can only read chunks, one request at a time."""

import struct
from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import count

import trio

from broker.bridges.errors import RemoteError
from broker.bridges.uri import BrokerUri
from broker.formats.stream_entries import entry_of
from broker.protocols.stream import wire
from broker.protocols.stream.chunks import WireChunk, read_chunk
from broker.protocols.stream.wire import RESPONSE, CommandKey, FieldReader, OffsetType, ResponseCode
from cluster.network import MAX_RECEIVE_BYTES, Address, Socket

TIMEOUT_S = 30  # It takes the place of heartbeats.
MAX_FRAME_BYTES = 512 << 20  # RabbitMQ sends a chunk whole, whatever limit was agreed.
_SUBSCRIPTION = b"\0"


class StreamConnection:
    """Has at most one subscription. Its methods raise RemoteError, with the response's code."""

    def __init__(self, uri: BrokerUri, socket: Socket) -> None:
        self.uri, self._socket, self.close = uri, socket, socket.close
        self._splitter = wire.FrameSplitter(MAX_FRAME_BYTES)
        self._frames: deque[bytes] = deque()
        self._correlations = count(1)
        self._credit = self._used_credit = 0

    async def log_in(self, name: str) -> dict[str, str]:
        """Returns the server's properties."""
        uri, ours = self.uri, wire.table({"product": "Leveret", "connection_name": name})
        with self._parsing():
            theirs = (await self._request(CommandKey.PEER_PROPERTIES, ours)).table()
            await self._request(CommandKey.SASL_HANDSHAKE)
            secret = entry_of(f"\0{uri.user}\0{uri.password or ''}".encode())
            await self._request(CommandKey.SASL_AUTHENTICATE, wire.text("PLAIN"), secret)
            frame_max = (await self._receive(CommandKey.TUNE)).take(4)
            await self._send(wire.frame(CommandKey.TUNE, frame_max, bytes(4)))
            await self._request(CommandKey.OPEN, wire.text(uri.vhost))
        return theirs

    async def is_empty(self, stream: str) -> bool:
        with self._parsing():
            fields = await self._request(CommandKey.STREAM_STATS, wire.text(stream))
            stats = dict(fields.array(lambda: (fields.text(), fields.take(8))))
        return int.from_bytes(stats.get("committed_chunk_id", b"\0"), signed=True) < 0

    async def nodes_of(self, stream: str) -> list[Address]:
        """The addresses that the stream's replicas advertise."""
        with self._parsing():
            fields = await self._exchange(CommandKey.METADATA, wire.texts([stream]))
            nodes = fields.array(lambda: (fields.u16(), Address(fields.text(), fields.u32())))
        return [address for _, address in nodes]

    async def subscribe(self, stream: str, offset: int | None, credit: int) -> None:
        """Start at the chunk that has this offset, or with None at the last chunk."""
        start = OffsetType.LAST.to_bytes(2)
        if offset is not None:
            start = OffsetType.OFFSET.to_bytes(2) + offset.to_bytes(8)
        self._credit, self._used_credit = credit, 0
        parts = _SUBSCRIPTION, wire.text(stream), start, credit.to_bytes(2), wire.table({})
        with self._parsing():
            await self._request(CommandKey.SUBSCRIBE, *parts)

    async def next_chunk(self) -> WireChunk:
        if 2 * self._used_credit >= self._credit:
            used, self._used_credit = self._used_credit, 0
            await self._send(wire.frame(CommandKey.CREDIT, _SUBSCRIPTION, used.to_bytes(2)))
        self._used_credit += 1
        with self._parsing():
            return read_chunk((await self._receive(CommandKey.DELIVER)).rest()[1:])

    async def unsubscribe(self) -> None:
        with self._parsing():
            await self._request(CommandKey.UNSUBSCRIBE, _SUBSCRIPTION)

    def failure(self, cause: str, code: int = 0) -> RemoteError:
        return RemoteError(f"the stream protocol at {self.uri.address}: {cause}", code)

    @contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except (wire.FrameError, struct.error, ValueError) as error:
            raise self.failure(f"its frames are refused: {error}") from None

    async def _request(self, key: CommandKey, *parts: bytes) -> FieldReader:
        fields = await self._exchange(key, *parts)
        if (code := fields.u16()) != ResponseCode.OK:
            name = next((each.name for each in ResponseCode if each == code), code)
            raise self.failure(f"it has answered {key.name} with {name}", code)
        return fields

    async def _exchange(self, key: CommandKey, *parts: bytes) -> FieldReader:
        correlation = next(self._correlations)
        await self._send(wire.frame(key, correlation.to_bytes(4), *parts))
        if (fields := await self._receive(RESPONSE | key)).u32() != correlation:
            raise self.failure(f"it did not answer {key.name} as it should")
        return fields

    async def _send(self, frame: bytes) -> None:
        try:
            while frame := frame[self._socket.try_send(frame) :]:
                await self._socket.wait_writable()
        except OSError:
            raise self.failure("it has closed the connection") from None

    async def _receive(self, wanted: int) -> FieldReader:
        """Skip other frames, such as the chunks that come before the answer to an unsubscribe."""
        while True:
            while not self._frames:
                with trio.move_on_after(TIMEOUT_S) as waiting:
                    data = await self._socket.receive(MAX_RECEIVE_BYTES)
                if waiting.cancelled_caught:
                    raise self.failure(f"it has sent nothing for {TIMEOUT_S} s")
                if not data:
                    raise self.failure("it has closed the connection")
                self._frames += self._splitter.feed(data)
            frame = self._frames.popleft()
            key, fields = int.from_bytes(frame[:2]), FieldReader(frame, 4)
            if key == wanted:
                return fields
            if key == CommandKey.CLOSE:
                fields.take(6)  # The correlation id and the code.
                raise self.failure(f"it has closed the connection: {fields.text()}")
            if key == CommandKey.METADATA_UPDATE and wanted == CommandKey.DELIVER:
                raise self.failure("the stream was deleted, or its replicas have changed")
