"""Messages over one socket: framing inside HTTP/2 inside TLS."""

from collections import deque
from collections.abc import Callable

import trio

from cluster.links.credentials import Credentials
from cluster.links.framing import Payload, Reassembler, SendBuffer, frame
from cluster.links.http2 import Http2Stream
from cluster.links.tls import LinkTls, NoTls
from cluster.network import Socket
from cluster.poller import OnReadable, Urgent

# A piece passes through every layer at once, and should stay in the processor's cache meanwhile.
_PIECE_BYTES = (128 << 10) - 9  # With its frame header, a whole number of TLS records.
_PIECES_PER_TURN = 8
_READ_BYTES = 256 << 10
_SMALL_BYTES = 16 << 10

ENDED_BY_PEER = "the peer ended the stream"


class Connection:
    """Sends and receives framed messages on one socket to a peer.

    Its owner starts `run_writer`, reads from one task, and calls `close` in the end.
    """

    def __init__(
        self, socket: Socket, credentials: Credentials | None, *, is_dialler: bool
    ) -> None:
        """Only a Unix socket to another worker of this node may go without credentials."""
        self.remote_address = socket.remote_address
        self.inbox: deque[Payload] = deque()
        self.close_reason: str | None = None
        self.is_ended_by_peer = False
        self._now = trio.lowlevel.current_clock().current_time
        self.heard_at = self._now()  # The failure detector moves it past this node's own stalls.
        self.on_drained: Callable[[], object] | None = None
        self._socket = socket
        self._tls = LinkTls(credentials, is_dialler=is_dialler) if credentials else NoTls()
        self._stream = Http2Stream(is_dialler=is_dialler)
        self._reassembler = Reassembler()
        self._outbox = SendBuffer()
        self._unsent: Payload = b""  # Ciphertext that the socket did not take.
        self._is_backlogged = False  # While so, only the writer task writes.
        self._writer = trio.lowlevel.ParkingLot()
        self._drainers = trio.lowlevel.ParkingLot()

    @property
    def is_secure(self) -> bool:
        """Whether the TLS handshake is over, so that messages may be sent."""
        return self._tls.is_established

    @property
    def backlog_bytes(self) -> int:
        return self._outbox.size_bytes + len(self._unsent)

    def send(self, *parts: Payload) -> None:
        """Write at once as much as fits. Never raises: a failure closes the connection."""
        if self.close_reason is None:
            self._outbox.add(*parts)
            self.flush()

    def try_send_small(self, payload: Payload) -> bool:
        """As `send` in fewer steps, if the message is small and nothing waits before it."""
        stream = self._stream
        if len(payload) > _SMALL_BYTES or self._is_backlogged or self.close_reason is not None:
            return False
        if len(framed := frame(payload)) > stream.room_bytes:
            return False
        try:
            data = self._tls.encrypt(stream.wrap(framed))
            if (sent_bytes := self._socket.try_send(data)) < len(data):
                self._unsent, self._is_backlogged = memoryview(data)[sent_bytes:], True
                self._writer.unpark()
        except OSError as error:
            self.close(f"writing failed: {error}")
        return True

    def send_heartbeat(self) -> None:
        if self.close_reason is None and not self._is_backlogged:
            self._outbox.add_heartbeat()
            self.flush()

    def flush(self) -> None:
        if self._is_backlogged:
            return
        self._write_some()
        if self.backlog_bytes:
            self._is_backlogged = True
            self._writer.unpark()

    async def drain(self) -> None:
        """Wait until the socket has taken everything. Raises ConnectionError once closed."""
        await trio.lowlevel.checkpoint()
        while self._is_backlogged:
            await self._drainers.park()
        self.raise_if_closed()

    def end(self) -> None:
        """Tell the peer that nothing follows, which makes it hang up. Call after `drain`."""
        self._unsent = bytes(self._unsent) + self._tls.encrypt(self._stream.wrap(b"", is_last=True))
        self.flush()

    async def read(self) -> None:
        """Read once, adding any whole messages to `inbox`. Raises ConnectionError at the end."""
        if self.is_ended_by_peer:
            raise ConnectionError(ENDED_BY_PEER)
        await self._socket.wait_readable()
        self.try_read()

    async def serve_reads(self, on_readable: OnReadable) -> None:
        """Call `on_readable` whenever `try_read` may find something, until it returns False."""
        await self._socket.serve_reads(Urgent(on_readable))

    def try_read(self) -> None:
        """As `read`, but it does nothing instead of waiting."""
        if not (ciphertext := self._socket.try_receive(_READ_BYTES)):
            self.raise_if_closed()
            if ciphertext is None:
                return
            raise ConnectionError("the peer closed the connection")
        self.heard_at = self._now()
        for chunk in self._stream.unwrap(self._tls.decrypt(ciphertext)):
            self._reassembler.feed(chunk, self.inbox)
        self.is_ended_by_peer = self._stream.is_ended_by_peer
        if self._is_backlogged:
            self._writer.unpark()  # It may have been waiting for credit.
        elif self._stream.has_output or self._tls.has_output:
            self.flush()

    async def linger(self) -> None:
        """Discard input until the peer hangs up, since a reset could destroy our last message."""
        while await self._socket.receive(_READ_BYTES):
            pass

    async def run_writer(self) -> None:
        """Write each backlog as the socket drains. Returns once the connection is closed."""
        while self.close_reason is None:
            if not self._is_backlogged or self._is_out_of_credit():
                await self._writer.park()
                continue
            await self._socket.wait_writable()
            self._write_some()
            if self.close_reason is None and not self.backlog_bytes:
                self._is_backlogged = False
                self._drainers.unpark_all()
                if self.on_drained is not None:
                    self.on_drained()

    def close(self, reason: str = "this node closed the connection") -> None:
        if self.close_reason is not None:
            return
        self.close_reason = reason
        self._socket.close()
        self._outbox.clear()
        self._unsent = b""
        self._is_backlogged = False
        self._writer.unpark()
        self._drainers.unpark_all()

    def raise_if_closed(self) -> None:
        if self.close_reason is not None:
            raise ConnectionError(self.close_reason)

    def _is_out_of_credit(self) -> bool:
        return not (self._stream.room_bytes or self._unsent or self._stream.has_output)

    def _write_some(self) -> None:
        """Stops after a few pieces even if the socket keeps up, so that other tasks run."""
        try:
            for _ in range(_PIECES_PER_TURN):
                data = self._unsent or self._encrypt_piece()
                if not data:
                    return
                sent_bytes = self._socket.try_send(data)
                self._unsent = memoryview(data)[sent_bytes:] if sent_bytes < len(data) else b""
                if self._unsent or not (self._outbox.size_bytes or self._stream.has_output):
                    return
        except OSError as error:
            self.close(f"writing failed: {error}")

    def _encrypt_piece(self) -> bytes:
        if not self._tls.is_established:
            return self._tls.encrypt(b"")
        size_bytes = min(self._outbox.size_bytes, self._stream.room_bytes, _PIECE_BYTES)
        return self._tls.encrypt(self._outbox.take(size_bytes, self._stream.announce(size_bytes)))
