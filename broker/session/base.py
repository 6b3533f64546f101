"""What a client's connection does in any protocol: heartbeats, push-back and closing."""

from abc import ABC, abstractmethod
from typing import ClassVar

import trio

from broker.amqp.errors import AmqpError, Reply
from broker.broker import Broker
from broker.session.link import ClientLink
from cluster.network import Socket

HANDSHAKE_TIMEOUT_S = 10
GOODBYE_TIMEOUT_S = 3
READ_BYTES = 256 << 10
MAX_UNSENT_BYTES = 64 << 20  # A client that reads nothing is then no longer read from.
BLOCKED_NOTICE_S = 1  # A shorter wait for confirms is ordinary back-pressure.
SILENT_PERIODS = 4  # Of half a heartbeat each.


class ClientConnection(ABC):
    heartbeat_frame: ClassVar[bytes]
    nursery: trio.Nursery

    def __init__(self, broker: Broker, socket: Socket) -> None:
        self.link = ClientLink(broker, socket)
        self.is_blocked = False
        self.heartbeat_s = 0
        self._socket, self._flow, self._log = socket, broker.flow, broker.services.log
        self._serving = trio.CancelScope()
        self._has_heard = False
        self._is_holding_back = False

    @abstractmethod
    def fail(self, error: AmqpError, cause: tuple[int, int] = (0, 0)) -> None:
        """Close the connection, and tell the client why."""

    @abstractmethod
    async def _converse(self) -> None: ...

    @abstractmethod
    async def _release(self) -> None:
        """Give back all that the connection holds."""

    @abstractmethod
    async def _say_goodbye(self) -> None:
        """Hanging up on unread input would reset the socket, and could lose our last words."""

    async def run(self) -> None:
        """Any exit closes the socket and gives the connection's deliveries back."""
        try:
            async with trio.open_nursery() as writing:
                writing.start_soon(self._write)
                await self._serve()
                with trio.move_on_after(GOODBYE_TIMEOUT_S):
                    await self._say_goodbye()
                writing.cancel_scope.cancel()
        finally:
            self._socket.close()

    async def _write(self) -> None:
        await self.link.writer.run()
        if self._is_holding_back:  # Otherwise the reader finds the end by itself.
            self._serving.cancel()

    async def _serve(self) -> None:
        try:
            with self._serving:
                async with trio.open_nursery() as self.nursery:
                    await self._converse()
                    self.nursery.cancel_scope.cancel()
        except Exception:
            self._log.exception("connection failed", connection=self.link.name)
            self.fail(AmqpError(Reply.INTERNAL_ERROR, "the broker's log has the cause"))
        self.link.broker.services.catalog.quotas.release(self.link.owner)
        await self._release()

    async def _receive(self) -> bytes:
        """Nothing once the client has gone."""
        link, self._is_holding_back = self.link, False
        if link.writer.backlog_bytes > MAX_UNSENT_BYTES:
            await link.writer.drain()
        data = await self._socket.receive(READ_BYTES)
        self._has_heard = True
        link.received_bytes += len(data)
        return data

    async def _hold_back(self) -> None:
        """Read no further. A connection that only consumes never gets here."""
        link, flow = self.link, self._flow
        self._is_holding_back = True
        with trio.move_on_after(BLOCKED_NOTICE_S):
            while flow.obstacle(link.unconfirmed_bytes) and not flow.blocking_alarms:
                await flow.wait_for_change()
        if reason := flow.obstacle(link.unconfirmed_bytes):
            self._set_blocked(reason)
            while flow.obstacle(link.unconfirmed_bytes):
                await flow.wait_for_change()
            self._set_blocked(None)

    def _set_blocked(self, reason: str | None) -> None:
        self.is_blocked = reason is not None

    def _start_heartbeats(self, heartbeat_s: int) -> None:
        self.heartbeat_s = heartbeat_s
        if heartbeat_s:
            self.nursery.start_soon(self._beat)

    async def _beat(self) -> None:
        link, silent_periods, unsent_bytes = self.link, 0, 0
        while silent_periods < SILENT_PERIODS:
            await trio.sleep(self.heartbeat_s / 2)
            if not link.has_sent:
                link.write(self.heartbeat_frame)
                link.flush()
            is_taking = MAX_UNSENT_BYTES < unsent_bytes != link.writer.backlog_bytes
            is_alive = self._has_heard or self._is_holding_back or is_taking
            silent_periods = 0 if is_alive else silent_periods + 1
            link.has_sent, self._has_heard, unsent_bytes = False, False, link.writer.backlog_bytes
        self._log.warning("connection missed its heartbeats", connection=link.name)
        self._serving.cancel()
