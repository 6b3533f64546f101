"""Just enough AMQP and HTTP to pipeline prebuilt requests, and to leave a socket unread."""

import struct
from base64 import b64encode
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import asynccontextmanager, suppress

import trio

from chaos.client import ConnectionLost
from chaos.clusters.base import AMQP_PORT, HTTP_PORT, Node
from chaos.drills.overload import frames
from chaos.drills.overload.frames import FRAME_START, MethodId, method

VHOST = "overload"
RECEIVE_BYTES = 256 << 10
ANSWER_KEPT_BYTES = 1000
TURNED_AWAY = "closed unanswered, as beyond the limit on connections"


@asynccontextmanager
async def open_socket(node: Node, port: int) -> AsyncIterator[trio.SocketStream]:
    with trio.socket.socket() as socket:
        try:
            await socket.connect((node.host, port))
        except OSError as error:
            raise ConnectionLost(f"cannot connect to {node.name}: {error}") from error
        yield trio.SocketStream(socket)


async def _receive(stream: trio.SocketStream) -> bytes | bytearray:
    try:
        return await stream.receive_some(RECEIVE_BYTES)
    except trio.BrokenResourceError:
        return b""


class RawClient:
    """Speaks AMQP 0-9-1, and reads only when it is told to wait. It skips the content of messages.

    A closed channel or connection raises ConnectionLost with the node's reason.
    """

    def __init__(self, stream: trio.SocketStream) -> None:
        self._stream, self._input = stream, bytearray()
        self._has_heard = False
        self._last_tag = 0

    async def log_in(self, node: Node) -> None:
        secret = frames.long(f"\0{node.login.user}\0{node.login.password}".encode())
        login = frames.table({}) + frames.short("PLAIN") + secret + frames.short("en_US")
        await self.call(b"AMQP\0\0\x09\x01", frames.START)
        await self.call(method(frames.START_OK, login, channel=0), frames.TUNE)
        tune = method(frames.TUNE_OK, struct.pack(">HIH", 2047, frames.FRAME_MAX, 0), channel=0)
        open_vhost = method(frames.OPEN, frames.short(VHOST) + b"\0\0", channel=0)
        await self.call(tune + open_vhost + frames.open_channel(1), frames.CHANNEL_OPEN_OK)

    async def send(self, data: bytes | memoryview) -> None:
        try:
            await self._stream.send_all(data)
        except trio.BrokenResourceError:
            while True:  # Until the reason, or the end of the input, raises an error.
                await self._next_method()

    async def wait(self, wanted: MethodId, count: int = 1) -> bytes:
        """Returns the arguments of the last of those methods."""
        while count:
            name, arguments = await self._next_method()
            count -= name == wanted
        return arguments

    async def call(self, request: bytes, wanted: MethodId, count: int = 1) -> None:
        await self.send(request)
        await self.wait(wanted, count)

    async def receive(self, deliveries: int) -> int:
        """Returns the tag of the last."""
        arguments = await self.wait(frames.DELIVER, deliveries)
        return int.from_bytes(arguments[1 + arguments[0] :][:8])

    async def publish(
        self, messages: Sequence[bytes], on_answer: Callable[[bool, int], None], stall_s: float = 0
    ) -> None:
        """Wait for the answers. `on_answer` gets whether they were confirms, and their number."""
        if not self._last_tag:
            await self.send(method(frames.CONFIRM_SELECT, b"\0"))
        unanswered = set(range(self._last_tag + 1, self._last_tag + len(messages) + 1))
        self._last_tag += len(messages)
        data = memoryview(b"".join(messages))
        if stall_s:
            await self.send(data[:-1000])
            await trio.sleep(stall_s)
            data = data[-1000:]
        await self.send(data)
        while unanswered:
            name, arguments = await self._next_method()
            if name in (frames.ACK, frames.NACK):
                last, is_multiple = int.from_bytes(arguments[:8]), arguments[8] & 1
                tags = {tag for tag in unanswered if tag <= last} if is_multiple else {last}
                on_answer(name == frames.ACK, len(tags))
                unanswered -= tags

    async def _next_method(self) -> tuple[MethodId, bytes]:
        while True:
            await self._fill(FRAME_START.size)
            kind, _, size_bytes = FRAME_START.unpack_from(self._input)
            await self._fill((end := FRAME_START.size + size_bytes) + 1)
            payload = bytes(self._input[FRAME_START.size : end]) if kind == frames.METHOD else b""
            del self._input[: end + 1]
            if payload:
                name, arguments = struct.unpack_from(">HH", payload), payload[4:]
                if name in (frames.CONNECTION_CLOSE, frames.CHANNEL_CLOSE):
                    code, text = int.from_bytes(arguments[:2]), arguments[3:-4].decode()
                    raise ConnectionLost(f"{code} {text}", code)
                return name, arguments

    async def _fill(self, size_bytes: int) -> None:
        while len(self._input) < size_bytes:
            if not (data := await _receive(self._stream)):
                raise ConnectionLost("closed without a reason" if self._has_heard else TURNED_AWAY)
            self._input += data
            self._has_heard = True


@asynccontextmanager
async def connect(node: Node) -> AsyncIterator[RawClient]:
    """Log in and open channel 1. Any exit drops the socket."""
    async with open_socket(node, AMQP_PORT) as stream:
        await (client := RawClient(stream)).log_in(node)
        yield client


def http_request(node: Node, verb: str, path: str, body: bytes = b"") -> bytes:
    login = b64encode(":".join(node.login).encode()).decode()
    head = (
        f"{verb} {path} HTTP/1.1\r\nHost: {node.host}\r\nAuthorization: Basic {login}\r\n"
        f"Content-Type: application/json\r\nContent-Length: {len(body)}\r\n"
        "Connection: close\r\n\r\n"
    )
    return head.encode() + body


async def ask(node: Node, request: bytes) -> None:
    """Send an HTTP request and read all of its answer. An error status raises ConnectionLost."""
    answer = b""
    async with open_socket(node, HTTP_PORT) as stream:
        with suppress(trio.BrokenResourceError):  # A refusal need not wait for the body.
            await stream.send_all(request)
        while data := await _receive(stream):
            answer += data[: ANSWER_KEPT_BYTES - len(answer)]
    if not answer:
        raise ConnectionLost(TURNED_AWAY)
    if (status := int(answer.split()[1])) >= 400:
        body = answer.partition(b"\r\n\r\n")[2].decode(errors="replace")
        raise ConnectionLost(f"{status} {body}", status)
