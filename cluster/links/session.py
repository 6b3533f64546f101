"""One link from up to down: its messages, its heartbeats and its bulk streams."""

from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from typing import Protocol

import trio

from cluster.links.bulk import BulkStream
from cluster.links.connection import ENDED_BY_PEER, Connection
from cluster.links.errors import MalformedMessage, PeerError
from cluster.links.framing import MAX_PAYLOAD_BYTES, Payload
from cluster.links.handshake import Greeting, Hello
from cluster.network import Address
from raft.turns import current_turn

MAX_BACKLOG_BYTES = 512 << 20
MAX_BULK_STREAMS = 256


class LinkHandler(Protocol):
    """Receives the messages and events of all links.

    It is called from the links' own tasks, never from inside a method of `Links`.
    """

    def on_up(self, hello: Hello, /) -> None: ...

    def on_down(self, name: str, /) -> None: ...

    def on_message(self, name: str, payload: Payload, /) -> None:
        """The payload may be kept. Raising MalformedMessage resets this link."""

    def on_drained(self, name: str, /) -> None:
        """A backlog has emptied."""

    async def serve_bulk(self, name: str, stream: BulkStream, /) -> None:
        """Runs in its own task. ConnectionError and MalformedMessage end only the stream."""


class LinkSession:
    """Delivers the messages of one established link, and closes it if the peer falls silent."""

    def __init__(self, connection: Connection, greeting: Greeting, dialled: Address | None) -> None:
        self.connection = connection
        self.hello = greeting.hello
        self.dialled_address = dialled  # None if the peer dialled.
        self.listening_address = Address(connection.remote_address.host, greeting.port)
        self.tries_listening_address = False  # The last bulk stream failed at another address.
        self.is_faulty = False  # It ended over something that an operator should look into.
        self.excused_until = -inf  # Until then, the peer counts as heard.
        self._bulk_streams: list[BulkStream] = []

    @property
    def heard_at(self) -> float:
        return max(self.connection.heard_at, self.excused_until)

    def send(self, *parts: Payload) -> None:
        if len(parts) == 1 and self.connection.try_send_small(parts[0]):
            return
        size_bytes = sum(map(len, parts))
        # Dropping one message would leave a gap in the session, so the session ends instead.
        if size_bytes > MAX_PAYLOAD_BYTES:
            self._fail(f"a message of {size_bytes} bytes is over {MAX_PAYLOAD_BYTES}, the limit")
        elif self.connection.backlog_bytes + size_bytes > MAX_BACKLOG_BYTES:
            self._fail(f"the peer is more than {MAX_BACKLOG_BYTES} bytes behind")
        else:
            self.connection.send(*parts)

    async def deliver(self, handler: LinkHandler) -> None:
        """Pass messages on until the connection is closed."""
        connection, inbox, name = self.connection, self.connection.inbox, self.hello.name
        turn = current_turn()

        def pass_on() -> bool:
            """Returns whether the next read may follow."""
            while inbox and connection.close_reason is None:
                handler.on_message(name, inbox.popleft())
                if inbox and turn.is_over():
                    return False
            return connection.close_reason is None

        def read() -> bool:
            try:
                connection.try_read()
            except PeerError as error:
                self._fail(str(error))
            except ConnectionError as error:
                self.close(str(error))
            return pass_on() and not connection.is_ended_by_peer

        try:
            pass_on()  # What came with the greeting.
            while connection.close_reason is None:
                if inbox:
                    await trio.lowlevel.checkpoint()
                    turn.begin_slice()  # A peer does not queue behind clients.
                    pass_on()
                elif connection.is_ended_by_peer:
                    self.close(ENDED_BY_PEER)
                else:
                    await connection.serve_reads(read)
        except MalformedMessage as error:
            self._fail(f"it sent a malformed message: {error}")

    def tick(self, expired_through: float, stall_s: float) -> None:
        """Close the link if the peer was last heard by that time, or else send a heartbeat."""
        connection = self.connection
        if self.heard_at <= expired_through:
            self.close("the peer fell silent")
        else:
            connection.heard_at = min(connection.heard_at + stall_s, trio.current_time())
            connection.send_heartbeat()

    @contextmanager
    def bulk_stream(self, connection: Connection, peer: Hello) -> Iterator[BulkStream]:
        """Make a stream that ends with this session at the latest."""
        self.connection.raise_if_closed()
        if (peer.node_id, peer.boot_id) != (self.hello.node_id, self.hello.boot_id):
            raise ConnectionError(f"{peer.name!r} has restarted since its link came up")
        if len(self._bulk_streams) >= MAX_BULK_STREAMS:
            raise ConnectionError(f"{MAX_BULK_STREAMS} bulk streams with {peer.name!r} are open")
        stream = BulkStream(connection)
        self._bulk_streams.append(stream)
        try:
            yield stream
        finally:
            self._bulk_streams.remove(stream)
            stream.abort("the stream is closed")

    def close(self, reason: str) -> None:
        self.connection.close(reason)
        for stream in self._bulk_streams:
            stream.abort(f"the link with {self.hello.name!r} went down: {reason}")

    def _fail(self, reason: str) -> None:
        self.is_faulty = True
        self.close(reason)
