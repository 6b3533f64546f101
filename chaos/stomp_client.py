"""A small STOMP 1.2 client, on the network seam, for simulated clusters."""

from collections import deque
from itertools import count

import trio

from broker.protocols.stomp.frames import Frame, FrameParser, Headers, encode_frame
from chaos.client import BaseClient, ConnectionLost, Login
from cluster.network import MAX_RECEIVE_BYTES, Socket, SocketWriter

# The `message` of the errors that a fault may cause. Any other blames the client.
_FAULT_ERRORS = (
    "connection_forced",
    "Message refused",
    "not_found",
    "resource_error",
    "Server cancelled subscription",
    "unavailable",
)
BLAMED = 400


class StompClient(BaseClient):
    """Collects a connection's messages and receipts. Any ERROR frame counts as its loss."""

    def __init__(self, socket: Socket, login: Login, stall_s: float, nursery: trio.Nursery) -> None:
        super().__init__(socket, login, stall_s, nursery)
        self.messages: deque[Frame] = deque()
        self.receipts: list[str] = []
        self.error: Frame | None = None
        self._login, self._writer = login, SocketWriter(socket)
        self._output: list[bytes] = []
        self._numbers, self._is_connected = count(1), False
        nursery.start_soon(self._writer.run)

    def send(self, command: str, headers: Headers, body: bytes = b"") -> None:
        self._output.append(encode_frame(command, headers, "1.2", body))

    async def call(self, command: str, headers: Headers, body: bytes = b"") -> None:
        """Send a frame, and wait for its receipt."""
        self.send(command, headers | {"receipt": (receipt := f"r{next(self._numbers)}")}, body)
        await self.until(lambda: receipt in self.receipts, f"the receipt of {command}")
        self.receipts.remove(receipt)

    async def _open(self) -> None:
        login = {"login": self._login.user, "passcode": self._login.password}
        self.send("STOMP", {"accept-version": "1.2", **login})
        await self.until(lambda: self._is_connected, "CONNECTED")

    def _flush(self) -> None:
        output, self._output = self._output, []
        self._writer.send(b"".join(output))

    async def _read(self, socket: Socket) -> None:
        parser = FrameParser()
        parser.most_body_bytes = 1 << 30
        while data := await socket.receive(MAX_RECEIVE_BYTES):
            parser.feed(data)
            while frame := parser.next_frame():
                self._on_frame(frame)
            self._waiters.unpark_all()
        self._loss = self._loss or ConnectionLost("the broker hung up")
        self._waiters.unpark_all()

    def _on_frame(self, frame: Frame) -> None:
        if frame.command == "MESSAGE":
            self.messages.append(frame)
        elif frame.command == "RECEIPT":
            self.receipts.append(frame.headers["receipt-id"])
        elif frame.command == "CONNECTED":
            self._is_connected = True
        elif self.error is None:
            self.error, summary = frame, frame.headers["message"]
            is_fault = summary in _FAULT_ERRORS or frame.body.startswith(b"partial tx completion")
            reason = f"{summary}: {frame.body.decode()}"
            self._loss = ConnectionLost(reason, 0 if is_fault else BLAMED)
