"""A small client of the stream protocol, on the network seam, for real and simulated clusters."""

import struct
import zlib
from collections import deque
from collections.abc import Mapping, Sequence
from itertools import count
from typing import NamedTuple

import trio

from broker.formats import stream_entries
from broker.protocols.stream import wire
from broker.protocols.stream.wire import RESPONSE, CommandKey, FieldReader, OffsetType, ResponseCode
from chaos.client import BaseClient, ConnectionLost, Login
from cluster.network import MAX_RECEIVE_BYTES, Socket, SocketWriter

HEARTBEAT_S = 10

_CHUNK_HEADER = struct.Struct(">2xHIq8xQII8x")
_FAULT_RESPONSE_CODES = (ResponseCode.OK, ResponseCode.STREAM_NOT_AVAILABLE)

Start = OffsetType | int  # A plain number is an offset.


class ReceivedMessage(NamedTuple):
    """One message that a subscription received, with its offset."""

    subscription: int
    offset: int
    message: bytes


class ConsumerUpdate(NamedTuple):
    """The broker's notice that a single active consumer has become active or inactive."""

    correlation: int
    subscription: int
    is_active: bool


def sub_batch(messages: Sequence[bytes], codec: int = 0) -> bytes:
    plain = b"".join(map(stream_entries.entry_of, messages))
    packed = bytes(stream_entries.CODECS[codec].compress(plain)) if codec else plain
    flags = stream_entries.SUB_BATCH_FLAG | codec << 4
    return stream_entries.SUB_BATCH.pack(flags, len(messages), len(plain), len(packed)) + packed


def publish_frame(
    publisher: int, numbered: Sequence[tuple[int, bytes]], filter_values: Sequence[str] = ()
) -> bytes:
    """Build a publish frame from pairs of a publishing id and an entry."""
    values = [wire.text(value) for value in filter_values] or [b""] * len(numbered)
    items = [
        n.to_bytes(8) + value + entry for (n, entry), value in zip(numbered, values, strict=True)
    ]
    version = 2 if filter_values else 1
    return wire.frame(CommandKey.PUBLISH, bytes([publisher]), wire.array(items), version=version)


def offset_spec(start: Start) -> bytes:
    if isinstance(start, OffsetType):
        return start.to_bytes(2)
    return OffsetType.OFFSET.to_bytes(2) + start.to_bytes(8)


class StreamClient(BaseClient):
    """A stream protocol client that collects confirms and deliveries in its public fields.

    It grants one new credit for each chunk, unless `returns_credit` is false.
    """

    vhost = "/"

    def __init__(self, socket: Socket, login: Login, stall_s: float, nursery: trio.Nursery) -> None:
        super().__init__(socket, login, stall_s, nursery)
        self.confirmed: list[int] = []
        self.errors: list[tuple[int, int]] = []  # Ids, with their codes.
        self.inbox: deque[ReceivedMessage | ConsumerUpdate] = deque()
        self.dropped: list[str] = []  # The streams of metadata updates.
        self.close_code: int | None = None
        self.returns_credit = True
        self._login, self._writer = login, SocketWriter(socket)
        self._output: list[bytes] = []
        self._correlations = count(1)
        self._responses: dict[int, FieldReader] = {}
        nursery.start_soon(self._writer.run)

    @property
    def received(self) -> list[ReceivedMessage]:
        return [each for each in self.inbox if isinstance(each, ReceivedMessage)]

    def send(self, frame: bytes) -> None:
        self._output.append(frame)

    async def exchange(self, key: CommandKey, *parts: bytes) -> FieldReader:
        """Send a request, and return the fields that follow the response's correlation id."""
        correlation = next(self._correlations)
        self.send(wire.frame(key, correlation.to_bytes(4), *parts))
        try:
            await self.until(lambda: correlation in self._responses, key.name)
        except ConnectionLost:
            if correlation not in self._responses:
                raise
        return self._responses.pop(correlation)

    async def code_of(self, key: CommandKey, *parts: bytes) -> ResponseCode:
        return ResponseCode((await self.exchange(key, *parts)).u16())

    async def request(self, key: CommandKey, *parts: bytes) -> FieldReader:
        """As `exchange`, but also consume the response code. A refusal raises ConnectionLost."""
        fields = await self.exchange(key, *parts)
        if (code := ResponseCode(fields.u16())) is not ResponseCode.OK:
            raise _loss(code, f"{key.name} was refused")
        return fields

    async def declare_publisher(self, publisher: int, stream: str, name: str = "") -> None:
        await self.request(
            CommandKey.DECLARE_PUBLISHER, bytes([publisher]), wire.text(name), wire.text(stream)
        )

    async def query_sequence(self, name: str, stream: str) -> int:
        return (
            await self.request(CommandKey.QUERY_SEQUENCE, wire.text(name), wire.text(stream))
        ).u64()

    async def subscribe(
        self,
        subscription: int,
        stream: str,
        start: Start = OffsetType.FIRST,
        properties: Mapping[str, str] = {},
        credit: int = 10,
    ) -> None:
        parts = wire.text(stream), offset_spec(start), credit.to_bytes(2), wire.table(properties)
        await self.request(CommandKey.SUBSCRIBE, bytes([subscription]), *parts)

    def credit(self, subscription: int, chunks: int = 1) -> None:
        self.send(wire.frame(CommandKey.CREDIT, bytes([subscription]), chunks.to_bytes(2)))

    def answer(self, update: ConsumerUpdate, start: Start = OffsetType.NONE) -> None:
        self.send(
            wire.response(
                CommandKey.CONSUMER_UPDATE, update.correlation, ResponseCode.OK, offset_spec(start)
            )
        )

    def store_offset(self, name: str, stream: str, offset: int) -> None:
        parts = wire.text(name), wire.text(stream), offset.to_bytes(8)
        self.send(wire.frame(CommandKey.STORE_OFFSET, *parts))

    async def query_offset(self, name: str, stream: str) -> int | None:
        fields = await self.exchange(CommandKey.QUERY_OFFSET, wire.text(name), wire.text(stream))
        if (code := ResponseCode(fields.u16())) not in (ResponseCode.OK, ResponseCode.NO_OFFSET):
            raise _loss(code, "an offset query was refused")
        return fields.u64() if code is ResponseCode.OK else None

    async def stats(self, stream: str) -> dict[str, int]:
        fields = await self.request(CommandKey.STREAM_STATS, wire.text(stream))
        return dict(
            fields.array(lambda: (fields.text(), int.from_bytes(fields.take(8), signed=True)))
        )

    async def _open(self) -> None:
        secret = f"\0{self._login.user}\0{self._login.password}".encode()
        await self.request(CommandKey.PEER_PROPERTIES, wire.table({"product": "chaos"}))
        await self.request(
            CommandKey.SASL_AUTHENTICATE, wire.text("PLAIN"), stream_entries.entry_of(secret)
        )
        self.send(wire.frame(CommandKey.TUNE, wire.FRAME_MAX.to_bytes(4), HEARTBEAT_S.to_bytes(4)))
        await self.request(CommandKey.OPEN, wire.text(self.vhost))

    def _flush(self) -> None:
        output, self._output = self._output, []
        self._writer.send(b"".join(output))

    async def _read(self, socket: Socket) -> None:
        framer = wire.FrameSplitter(1 << 30)
        while data := await socket.receive(MAX_RECEIVE_BYTES):
            for frame in framer.feed(data):
                self._on_frame(int.from_bytes(frame[:2]), FieldReader(frame, 4))
            self._flush()
            self._waiters.unpark_all()
        self._loss = self._loss or ConnectionLost("the broker hung up")
        self._waiters.unpark_all()

    def _on_frame(self, key: int, fields: FieldReader) -> None:
        if key == CommandKey.PUBLISH_CONFIRM:
            fields.u8()
            self.confirmed += [fields.u64() for _ in range(fields.u32())]
        elif key == CommandKey.PUBLISH_ERROR:
            fields.u8()
            self.errors += [(fields.u64(), fields.u16()) for _ in range(fields.u32())]
        elif key == CommandKey.DELIVER:
            self._on_chunk(fields.u8(), fields.take(_CHUNK_HEADER.size), fields.rest())
        elif key == CommandKey.METADATA_UPDATE:
            fields.u16()
            self.dropped.append(fields.text())
        elif key == CommandKey.CONSUMER_UPDATE:
            self.inbox.append(ConsumerUpdate(fields.u32(), fields.u8(), bool(fields.u8())))
        elif key == CommandKey.HEARTBEAT:
            self.send(wire.frame(CommandKey.HEARTBEAT))
        elif key == CommandKey.CLOSE:
            self.send(wire.response(CommandKey.CLOSE, fields.u32(), ResponseCode.OK))
            self.close_code = fields.u16()
            self._loss = self._loss or _loss(ResponseCode(self.close_code), fields.text())
        elif key & RESPONSE and key != RESPONSE | CommandKey.CREDIT:
            self._responses[fields.u32()] = fields

    def _on_chunk(self, subscription: int, header: bytes, data: bytes) -> None:
        entry_count, messages, _, first_offset, checksum, size = _CHUNK_HEADER.unpack(header)
        found = [entry for _, _, entry in stream_entries.walk(memoryview(data), 0, messages)]
        claimed = checksum, size, size, entry_count
        assert claimed == (zlib.crc32(data), len(data), sum(map(len, found)), len(found))
        unpacked = [message for entry in found for message in stream_entries.unpack(entry)]
        self.inbox += [
            ReceivedMessage(subscription, *each) for each in enumerate(unpacked, first_offset)
        ]
        if self.returns_credit:
            self.credit(subscription)


def _loss(code: ResponseCode, what: str) -> ConnectionLost:
    return ConnectionLost(f"{what}: {code.name}", 0 if code in _FAULT_RESPONSE_CODES else code)
