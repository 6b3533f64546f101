"""A connection of its own for bulk data, so that heartbeats and votes never queue behind it."""

import trio

from cluster.links.connection import Connection
from cluster.links.framing import MAX_PAYLOAD_BYTES

_READ_AHEAD_MESSAGES = 2
_FINISH_TIMEOUT_S = 30.0


class BulkStream:
    """Sends and receives whole messages on a separate connection, for a snapshot.

    A failure, or the end of the stream, raises ConnectionError.
    """

    def __init__(self, connection: Connection) -> None:
        self._connection = connection
        self._is_finishing = False
        self._changed = trio.lowlevel.ParkingLot()

    async def send(self, payload: bytes) -> None:
        """Return once the socket has taken all of it. If cancelled, it is still sent whole."""
        if len(payload) > MAX_PAYLOAD_BYTES:
            raise ValueError(f"{len(payload)} bytes exceed the limit of {MAX_PAYLOAD_BYTES}")
        self._connection.send(payload)
        await self._connection.drain()

    async def receive(self) -> bytes:
        """The next message. Cancellation loses nothing."""
        await trio.lowlevel.checkpoint()
        while not self._connection.inbox:
            self._connection.raise_if_closed()
            await self._changed.park()
        self._changed.unpark_all()
        return bytes(self._connection.inbox.popleft())

    async def run_reader(self) -> None:
        """Read a little ahead of `receive`, so that a side that only sends gets its credit."""
        connection = self._connection
        try:
            while connection.close_reason is None:
                if self._is_finishing:
                    connection.inbox.clear()
                if len(connection.inbox) >= _READ_AHEAD_MESSAGES:
                    await self._changed.park()
                    continue
                await connection.read()
                if connection.inbox:
                    self._changed.unpark_all()
        except ConnectionError as error:
            connection.close(str(error))
        self._changed.unpark_all()

    async def finish(self) -> None:
        """Wait until the peer has read all that was sent: closing earlier could destroy it."""
        self._is_finishing = True
        self._changed.unpark_all()
        with trio.move_on_after(_FINISH_TIMEOUT_S):
            try:
                await self._connection.drain()
                self._connection.end()
            except ConnectionError:
                return
            while self._connection.close_reason is None:
                await self._changed.park()

    def abort(self, reason: str) -> None:
        self._connection.close(reason)
        self._connection.inbox.clear()
        self._changed.unpark_all()
