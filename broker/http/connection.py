"""One HTTP connection, with bounds on what Hypercorn holds for it."""

from collections.abc import Iterator
from contextlib import contextmanager
from http import HTTPStatus

import h11
import trio
from hypercorn import protocol
from hypercorn.app_wrappers import ASGIWrapper
from hypercorn.config import Config
from hypercorn.events import Closed, Event, RawData, Updated
from hypercorn.protocol import h2
from hypercorn.protocol import h11 as h11_protocol
from hypercorn.trio.tcp_server import TCPServer
from hypercorn.trio.worker_context import WorkerContext
from hypercorn.typing import ConnectionState, H11SendableEvent
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from broker.http.calls import ApiError, error_response, unavailable
from broker.pacing import pace

READ_BYTES = 16 << 10  # Hypercorn queues each read for the application, and parses it in one turn.
MAX_HEADERS = 200
LINGER_S = 5
REFUSAL_TIMEOUT_S = 5
REQUESTS_PER_CONNECTION = 4  # On average. Only HTTP/2 has more than one at a time.


class _DrainingBuffer(h2.StreamBuffer):
    """Makes an HTTP/2 answer wait for its client.

    Hypercorn's own buffer takes more each time that it finds the client's window closed.
    """

    async def push(self, data: bytes) -> None:
        await super().push(data)
        await self.drain()


class _Http2Protocol(h2.H2Protocol):
    """Drops the rest of an answer whose client has left, or has reset the request.

    Hypercorn's own would go on waiting for that client's window.
    """

    async def _close_stream(self, stream_id: int) -> None:
        if buffer := self.stream_buffers.get(stream_id):
            await buffer.close()
        await super()._close_stream(stream_id)


class _Http1Protocol(h11_protocol.H11Protocol):
    """Adds the reason phrase to the status line. Some clients show it, or compare it."""

    async def _send_h11_event(self, event: H11SendableEvent) -> None:
        if isinstance(event, h11.Response):
            phrase = HTTPStatus(event.status_code).phrase
            event = h11.Response(
                status_code=event.status_code, headers=event.headers, reason=phrase
            )
        await super()._send_h11_event(event)


# Hypercorn has no settings for these.
protocol.H11Protocol = _Http1Protocol  # type: ignore[attr-defined]
h2.StreamBuffer = _DrainingBuffer  # type: ignore[misc]
protocol.H2Protocol = _Http2Protocol  # type: ignore[attr-defined]


class ServerLoad:
    """Counts the HTTP connections of a node, and the requests in progress on them."""

    def __init__(self, most_connections: int) -> None:
        self.free_connections = trio.Semaphore(most_connections)
        self.most_requests = most_connections * REQUESTS_PER_CONNECTION
        self.requests = 0


class HttpConnection(TCPServer):
    """Reads in small paced pieces, and ends when one of its answers is left unfinished."""

    def __init__(
        self, application: ASGIApp, config: Config, load: ServerLoad, stream: trio.abc.Stream
    ) -> None:
        app = ASGIWrapper(self._serve_request)  # type: ignore[arg-type]  # Two ASGI typings.
        super().__init__(app, config, WorkerContext(None), ConnectionState({}), stream)  # type: ignore[arg-type]
        self._application, self._load = application, load
        self._serving = trio.CancelScope()
        self._requests = 0
        self._is_client_gone = False

    async def run(self) -> None:
        with self._serving:
            await super().run()

    async def protocol_send(self, event: Event) -> None:
        """Send data in a way that can be cancelled.

        Hypercorn's own sends cannot be, so a client that reads nothing would keep its connection
        for ever.
        """
        if isinstance(event, Updated) and self._is_client_gone:
            return  # This event would start the keep-alive timer again.
        if not isinstance(event, RawData):
            await super().protocol_send(event)
            return
        async with self.send_lock:
            try:
                await self.stream.send_all(event.data)
            except (trio.BrokenResourceError, trio.ClosedResourceError):
                self._serving.cancel()

    async def _read_data(self) -> None:
        try:
            while data := await self.stream.receive_some(READ_BYTES):
                await pace()
                await self.protocol.handle(RawData(bytes(data)))
            await self.protocol.handle(RawData(b""))
        except (trio.BrokenResourceError, trio.ClosedResourceError):
            pass
        self._is_client_gone = True
        # Otherwise the connection would count against the limit until the idle timer expired.
        await self.idle_task.stop()
        await self.protocol.handle(Closed())

    async def _serve_request(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":  # A WebSocket, for which there is no route.
            await send({"type": "websocket.close"})
            return
        is_crowded = self._load.free_connections.value == 0 and scope["http_version"] != "2"
        request = _Request(receive, send, closes_connection=is_crowded)
        with self._counting(request):
            if self._load.requests > 2 * self._load.most_requests and self._requests > 1:
                return  # Even refusals are piling up.
            if refusal := self._refusal(scope):
                scope["headers"].clear()
                with trio.move_on_after(REFUSAL_TIMEOUT_S):
                    await error_response(refusal)(scope, request.receive, request.send)
            else:
                await pace()
                await self._application(scope, request.receive, request.send)

    def _refusal(self, scope: Scope) -> ApiError | None:
        if len(scope["headers"]) > MAX_HEADERS:
            return ApiError(431, "bad_request", f"the request has over {MAX_HEADERS} headers")
        if self._load.requests > self._load.most_requests and self._requests > 1:
            return unavailable(
                f"{self._load.most_requests} requests are in progress, which is as many as this "
                "node's --memory-limit-bytes allows"
            )
        return None

    @contextmanager
    def _counting(self, request: "_Request") -> Iterator[None]:
        self._requests += 1
        self._load.requests += 1
        try:
            yield
        finally:
            self._requests -= 1
            self._load.requests -= 1
            if not request.is_answered:
                self._serving.cancel()


class _Request:
    """Discards the unread part of a request's body before its answer ends.

    The client then gets to read an early refusal. Hypercorn would reset the connection, or wait
    for ever for room in the queue of a request that nobody reads.
    """

    def __init__(self, receive: Receive, send: Send, closes_connection: bool) -> None:
        self.is_answered = False
        self._receive, self._send, self._closes_connection = receive, send, closes_connection
        self._is_read = False

    async def receive(self) -> Message:
        message = await self._receive()
        self._is_read = not message.get("more_body", False)
        return message

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            if self._closes_connection:  # Others wait to connect.
                message["headers"] = [*message["headers"], (b"connection", b"close")]
            await self._send(message)
            return
        await self._send({**message, "more_body": True})
        if not message.get("more_body", False):
            with trio.move_on_after(LINGER_S):
                while not self._is_read:
                    await self.receive()
            if self._is_read:
                await self._send({"type": "http.response.body"})
                self.is_answered = True
