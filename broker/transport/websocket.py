"""WebSockets beneath any front end, which reads and writes the same bytes as it does over TCP."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from http import HTTPStatus

import trio
from wsproto import ConnectionType, WSConnection, events
from wsproto.connection import ConnectionState
from wsproto.frame_protocol import CloseReason
from wsproto.utilities import RemoteProtocolError

from broker.core.memory import MemoryShare
from broker.transport.buffered import serve_buffered_reads
from broker.transport.client_info import ClientInfo
from broker.transport.output import SocketOutput
from broker.transport.terms import PreambleError, WebSocketTerms
from cluster.network import Socket
from raft.scheduler import BatchScheduler

MOST_REQUEST_BYTES = 16 << 10
FRAMES_PER_READ = (
    128  # A read may hold thousands of tiny frames, and each costs a few microseconds.
)


class UpgradeError(PreambleError):
    """An HTTP request did not open a WebSocket."""

    def __init__(self, status: HTTPStatus, cause: str) -> None:
        super().__init__(cause)
        self.status = status


async def upgrade(
    client: ClientInfo, terms: WebSocketTerms, scheduler: BatchScheduler, share: MemoryShare
) -> tuple["WebSocketReader", "WebSocketOutput"]:
    """Answer the client's HTTP request.

    Raises UpgradeError, or ConnectionError if it hangs up. The caller sets a deadline.
    """
    protocol, socket = WSConnection(ConnectionType.SERVER), client.socket
    try:
        request = await _read_request(socket, protocol)
        subprotocol = _check(request, terms)
    except UpgradeError as error:
        with suppress(OSError):
            socket.try_send(_refusal(error))
        raise
    client.http_authorization = dict(request.extra_headers).get(b"authorization", b"")
    output = WebSocketOutput(socket, scheduler, share, protocol, terms.prefers_text)
    output.send_event(events.AcceptConnection(subprotocol))
    return WebSocketReader(socket, protocol, output), output


async def _read_request(socket: Socket, protocol: WSConnection) -> events.Request:
    room_bytes = MOST_REQUEST_BYTES
    while room_bytes:
        if not (data := await socket.receive(room_bytes)):
            raise ConnectionError("the client hung up")
        room_bytes -= len(data)
        try:
            protocol.receive_data(data)
        except (RemoteProtocolError, UnicodeError) as error:
            cause = f"this port serves only WebSockets: {error}"
            raise UpgradeError(HTTPStatus.BAD_REQUEST, cause[:200]) from None
        if isinstance(request := next(protocol.events(), None), events.Request):
            return request
    cause = f"the request is longer than {MOST_REQUEST_BYTES} bytes"
    raise UpgradeError(HTTPStatus.REQUEST_HEADER_FIELDS_TOO_LARGE, cause)


def _check(request: events.Request, terms: WebSocketTerms) -> str | None:
    """Returns the subprotocol to speak."""
    if request.target.partition("?")[0] != terms.path:
        raise UpgradeError(HTTPStatus.NOT_FOUND, f"the WebSocket's path is {terms.path}")
    # Only browsers name an origin, and any other client could name whichever it likes.
    origin = dict(request.extra_headers).get(b"origin", b"").decode("latin-1")
    if origin and terms.origins and origin.lower() not in terms.origins:
        raise UpgradeError(HTTPStatus.FORBIDDEN, f"pages from {origin!r:.200} may not connect")
    subprotocol = next((each for each in terms.subprotocols if each in request.subprotocols), None)
    if request.subprotocols and subprotocol is None:
        cause = f"this port speaks only the subprotocols {', '.join(terms.subprotocols)}"
        raise UpgradeError(HTTPStatus.BAD_REQUEST, cause)
    return subprotocol


def _refusal(error: UpgradeError) -> bytes:
    body = f"{error}\n".encode()
    return (
        f"HTTP/1.1 {error.status.value} {error.status.phrase}\r\n"
        "Content-Type: text/plain; charset=utf-8\r\nX-Content-Type-Options: nosniff\r\n"
        f"Sec-WebSocket-Version: 13\r\nConnection: close\r\nContent-Length: {len(body)}\r\n\r\n"
    ).encode() + body


class WebSocketOutput(SocketOutput):
    """Sends each write as one WebSocket message, since some clients expect one packet in each."""

    def __init__(
        self,
        socket: Socket,
        scheduler: BatchScheduler,
        share: MemoryShare,
        protocol: WSConnection,
        prefers_text: bool,
    ) -> None:
        super().__init__(socket, scheduler, share)
        self._socket, self._protocol, self._prefers_text = socket, protocol, prefers_text
        self.last_frame = events.CloseConnection(CloseReason.NORMAL_CLOSURE)

    def send_event(self, event: events.Event) -> None:
        super().write(self._protocol.send(event))

    def write(self, frames: bytes | memoryview) -> None:
        if self._protocol.state is ConnectionState.OPEN:
            self.send_event(self._message_of(frames))

    def write_uncopied(self, parts: Sequence[bytes | memoryview]) -> None:
        self.write(b"".join(parts))

    def _message_of(self, data: bytes | memoryview) -> events.Event:
        if self._prefers_text:
            with suppress(UnicodeDecodeError):  # A browser hangs up on a text that is not UTF-8.
                return events.TextMessage(str(data, "utf-8"))
        return events.BytesMessage(bytes(data))

    async def finish(self) -> None:
        """A browser reports an error unless the closing frames are exchanged."""
        awaits_answer = self._protocol.state is ConnectionState.OPEN
        self.send_event(self.last_frame)
        self.flush()
        await self.writer.drain()
        if awaits_answer:
            await self._socket.receive(MOST_REQUEST_BYTES)


class WebSocketReader:
    """Reads the payload of a client's frames as one stream of bytes, and answers its pings."""

    def __init__(self, socket: Socket, protocol: WSConnection, output: WebSocketOutput) -> None:
        self._socket, self._protocol, self._output = socket, protocol, output
        self._unread: Iterator[events.Event] | None = protocol.events()
        self._has_ended = False

    @property
    def _is_ready(self) -> bool:
        """Whether `try_receive` has something of which the socket would not tell."""
        return self._unread is not None or self._has_ended

    async def wait_readable(self) -> None:
        await (trio.lowlevel.checkpoint() if self._is_ready else self._socket.wait_readable())

    async def serve_reads(self, on_readable: Callable[[], bool]) -> None:
        await serve_buffered_reads(self, self._socket, lambda: self._is_ready, on_readable)

    def try_receive(self, max_bytes: int) -> bytes | None:
        if not self._is_ready:
            if not (data := self._socket.try_receive(max_bytes)):
                return data
            self._protocol.receive_data(data)
            self._unread = self._protocol.events()
        return self._take_payload() or (b"" if self._has_ended else None)

    def _take_payload(self) -> bytes:
        pieces = []
        for _ in range(FRAMES_PER_READ):
            if self._unread is None:
                break
            match next(self._unread, None):
                case events.TextMessage(data=text):
                    pieces.append(text.encode())
                case events.BytesMessage(data=data):
                    pieces.append(bytes(data))
                case events.Ping() as ping if not self._output.writer.backlog_bytes:
                    self._output.send_event(ping.response())
                case events.CloseConnection() as close:  # Also if a frame was malformed.
                    self._output.last_frame = close.response()
                    self._unread, self._has_ended = None, True
                case None:
                    self._unread = None
        return b"".join(pieces)
