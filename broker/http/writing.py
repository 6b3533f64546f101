"""Sends an answer in pieces, each made only when the client has taken the one before."""

from collections.abc import Iterable

import trio
from msgspec import json
from starlette.responses import Response
from starlette.types import Message, Receive, Scope, Send

from broker.http.memory import FREE_BYTES, RequestMemory
from broker.pacing import paced

PIECE_BYTES = FREE_BYTES
PIECE_TIMEOUT_S = 60
# The least that a long answer is charged: its pieces, and the references to what it lists.
LONG_ANSWER_BYTES = 256 << 10

# Answers hold users' text, which a browser must never run, frame or keep.
SAFETY_HEADERS = {
    b"x-content-type-options": b"nosniff",
    b"content-security-policy": b"default-src 'none'; frame-ancestors 'none'",
    b"cache-control": b"no-store",
}


class AnswerWriter:
    """Sends one request's answer, and gives up on a client that does not read it.

    A route with much to say calls `write` and returns `finish()`. Until a whole piece is written
    nothing is sent, so a short answer has a length and an early error still has its status.
    """

    def __init__(self, send: Send, memory: RequestMemory, scope: trio.CancelScope) -> None:
        """Cancelling `scope` ends the request, and with it the connection."""
        self.media_type = "application/json"
        self._send, self._memory, self._scope = send, memory, scope
        self._unsent = bytearray()
        self._has_started = False
        self._separator = b""

    async def write(self, data: bytes) -> None:
        self._unsent += data
        if len(self._unsent) < PIECE_BYTES:
            return
        if not self._has_started:
            if not self._memory.is_admitted:
                await self._memory.reserve_answer(LONG_ANSWER_BYTES + len(self._unsent))
            headers = [(b"content-type", self.media_type.encode())]
            await self.send({"type": "http.response.start", "status": 200, "headers": headers})
        piece, self._unsent = bytes(self._unsent), bytearray()
        await self.send({"type": "http.response.body", "body": piece, "more_body": True})

    async def begin_array(self) -> None:
        self._separator = b""
        await self.write(b"[")

    async def write_element(self, encoded: bytes) -> None:
        self._unsent += self._separator
        self._separator = b","
        await self.write(encoded)

    async def end_array(self) -> None:
        await self.write(b"]")

    async def write_array(self, elements: Iterable[object]) -> None:
        await self.begin_array()
        async for element in paced(elements):
            await self.write_element(json.encode(element))
        await self.end_array()

    def finish(self) -> Response:
        rest, self._unsent = bytes(self._unsent), bytearray()
        return _Rest(rest) if self._has_started else Response(rest, media_type=self.media_type)

    async def send(self, message: Message) -> None:
        """The ASGI function, through which every answer passes."""
        if message["type"] == "http.response.start":
            # An error came in mid-answer. Closing the connection shows the client that it is cut
            # short.
            if self._has_started:
                await self._abandon()
            self._has_started = True
            headers = list({**SAFETY_HEADERS, **dict(message["headers"])}.items())
            await self._send_in_time({**message, "headers": headers})
            return
        body: bytes = message.get("body", b"")
        self._memory.hold_answer(len(body))
        last = max(0, len(body) - 1) // (step := 2 * PIECE_BYTES) * step
        for start in range(0, last, step):
            piece = body[start : start + step]
            await self._send_in_time({**message, "body": piece, "more_body": True})
        await self._send_in_time({**message, "body": body[last:]})

    async def _send_in_time(self, message: Message) -> None:
        try:
            with self._memory.awaiting_client(trio.current_time() + PIECE_TIMEOUT_S):
                await self._send(message)
        except trio.TooSlowError:
            await self._abandon()
        self._memory.note_moved(len(message.get("body", b"")))

    async def _abandon(self) -> None:
        self._scope.cancel()
        await trio.lowlevel.checkpoint()


class _Rest(Response):
    """The end of an answer whose status and headers have been sent."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await send({"type": "http.response.body", "body": self.body})
