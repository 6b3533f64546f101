"""One client's connection: reading, heartbeats, push-back and closing."""

from collections.abc import Iterable

import trio

from broker.amqp import methods as m
from broker.amqp.errors import AmqpError, Reply
from broker.amqp.events import Command, Event, Fault, Publishes
from broker.amqp.frames import HEARTBEAT_FRAME
from broker.amqp.scanner import Scanner
from broker.broker import Broker
from broker.session.channel import Channel
from broker.session.handshake import FRAME_MAX, Handshake, Tuning
from broker.session.link import ClientLink
from cluster.network import Socket

HANDSHAKE_TIMEOUT_S = 10
FINISH_TIMEOUT_S = 20  # For what a client sent just before it closed.
GOODBYE_TIMEOUT_S = 3
READ_BYTES = 256 << 10
MAX_BACKLOG_BYTES = 8 << 20  # Read, and waiting behind a slow method on its channel.
MAX_UNSENT_BYTES = 64 << 20  # A client that reads nothing is then no longer read from.
BLOCKED_NOTICE_S = 1  # A shorter wait for confirms is ordinary back-pressure.
SILENT_PERIODS = 4  # Of half a heartbeat each.


class Connection:
    nursery: trio.Nursery

    def __init__(self, broker: Broker, socket: Socket) -> None:
        self.link = ClientLink(broker, socket)
        self.channels: dict[int, Channel] = {}
        self.tuning = Tuning(0, 0)
        self.backlog_bytes = 0
        self.is_blocked = False
        self._socket, self._flow, self._log = socket, broker.flow, broker.services.log
        self._scanner = Scanner(FRAME_MAX, 0)  # No content is buffered before the login.
        self._serving = trio.CancelScope()
        self._farewell: m.Method | None = None
        self._has_heard = False
        self._is_holding_back = False
        self._backlog_shrunk = trio.lowlevel.ParkingLot()

    async def run(self) -> None:
        """Any exit closes the socket and gives the connection's deliveries back."""
        try:
            async with trio.open_nursery() as writing:
                writing.start_soon(self._write)
                await self._serve()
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
            self.fail(AmqpError(Reply.INTERNAL_ERROR, "the broker's log has the cause"), (0, 0))
        for channel in self.channels.values():
            channel.abort()
        self.link.broker.services.catalog.quotas.release(self.link.owner)
        if self.link.has_exclusive_queues:
            await self.link.broker.topology.delete_owned(self.link.owner)

    async def _converse(self) -> None:
        handshake = Handshake(self._socket, self.link, self._scanner)
        try:
            with trio.fail_after(HANDSHAKE_TIMEOUT_S):
                self.tuning = await handshake.run(self.channels)
        except AmqpError as error:
            self.fail(error, (0, 0))
            return
        except (ConnectionError, trio.TooSlowError) as error:
            cause = str(error) or "the handshake timed out"
            self._log.debug("connection not opened", connection=self.link.name, cause=cause)
            return
        self._scanner.message_max_bytes = self.link.broker.settings.max_message_bytes
        if self.tuning.heartbeat_s:
            self.nursery.start_soon(self._beat)
        await self._read(handshake.early_events)
        self._is_holding_back = True
        with trio.move_on_after(FINISH_TIMEOUT_S):
            async with trio.open_nursery() as finishing:
                for channel in self.channels.values():
                    finishing.start_soon(channel.finish)

    # Reading

    async def _read(self, events: Iterable[Event]) -> None:
        link, channels = self.link, self.channels
        while True:
            for event in events:
                if isinstance(event, Publishes) and self._flow.obstacle(link.unconfirmed_bytes):
                    await self._hold_back()
                if channel := channels.get(event.channel):
                    channel.handle(event)
                else:
                    self._handle_without_channel(event)
                if self._farewell:
                    return
            while self.backlog_bytes > MAX_BACKLOG_BYTES:
                self._is_holding_back = True
                await self._backlog_shrunk.park()
            self._is_holding_back = False
            if link.writer.backlog_bytes > MAX_UNSENT_BYTES:
                await link.writer.drain()
            data = await self._socket.receive(READ_BYTES)
            if not data:
                return
            self._has_heard = True
            link.received_bytes += len(data)
            events = self._scanner.feed(data)

    def on_backlog_shrunk(self) -> None:
        if self._backlog_shrunk and self.backlog_bytes <= MAX_BACKLOG_BYTES // 2:
            self._backlog_shrunk.unpark()

    async def _hold_back(self) -> None:
        """Read no further. A connection that only consumes never gets here."""
        link, flow = self.link, self._flow
        self._is_holding_back = True
        with trio.move_on_after(BLOCKED_NOTICE_S):
            while flow.obstacle(link.unconfirmed_bytes) and not flow.blocking_alarms:
                await flow.wait_for_change()
        if reason := flow.obstacle(link.unconfirmed_bytes):
            self._set_blocked(True, m.ConnectionBlocked(reason))
            while flow.obstacle(link.unconfirmed_bytes):
                await flow.wait_for_change()
            self._set_blocked(False, m.ConnectionUnblocked())

    def _set_blocked(self, is_blocked: bool, notice: m.Method) -> None:
        self.is_blocked = is_blocked
        if self.link.supports("connection.blocked"):
            self.link.send(0, notice)

    def _handle_without_channel(self, event: Event) -> None:
        number = event.channel
        method = event.method if isinstance(event, Command) else None
        cause = (method.CLASS_ID, method.METHOD_ID) if method else (0, 0)
        if isinstance(event, Fault) and event.error.closes_connection:
            self.fail(event.error, (event.class_id, event.method_id))
        elif number == 0 and isinstance(method, m.ConnectionClose):
            self._farewell = m.ConnectionCloseOk()
        elif number == 0 and isinstance(method, m.ConnectionUpdateSecret):
            self.link.send(0, m.ConnectionUpdateSecretOk())
        elif number == 0:
            self.fail(AmqpError(Reply.COMMAND_INVALID, "unexpected method on channel 0"), cause)
        elif isinstance(method, m.ChannelOpen):
            self._open_channel(number, cause)
        elif not isinstance(method, m.ChannelCloseOk):
            self.fail(AmqpError(Reply.CHANNEL_ERROR, "expected 'channel.open'"), cause)

    def _open_channel(self, number: int, cause: tuple[int, int]) -> None:
        try:
            self._require_room_for_channel()
        except AmqpError as error:
            self.fail(error, cause)
            return
        self.channels[number] = Channel(number, self.link, self)
        self.link.send(number, m.ChannelOpenOk())

    def _require_room_for_channel(self) -> None:
        if len(self.channels) >= self.tuning.channel_max:
            raise AmqpError(
                Reply.NOT_ALLOWED,
                f"number of channels opened ({len(self.channels)}) has reached "
                f"the negotiated channel_max ({self.tuning.channel_max})",
            )
        self.link.broker.services.catalog.quotas.require_room_for_channel(self.link.user)

    def forget_channel(self, number: int) -> None:
        self.channels.pop(number, None)

    # Heartbeats

    async def _beat(self) -> None:
        link, silent_periods, unsent_bytes = self.link, 0, 0
        while silent_periods < SILENT_PERIODS:
            await trio.sleep(self.tuning.heartbeat_s / 2)
            if not link.has_sent:
                link.write(HEARTBEAT_FRAME)
                link.flush()
            is_taking = MAX_UNSENT_BYTES < unsent_bytes != link.writer.backlog_bytes
            is_alive = self._has_heard or self._is_holding_back or is_taking
            silent_periods = 0 if is_alive else silent_periods + 1
            link.has_sent, self._has_heard, unsent_bytes = False, False, link.writer.backlog_bytes
        self._log.warning("connection missed its heartbeats", connection=link.name)
        self._serving.cancel()

    # Closing

    def fail(self, error: AmqpError, cause: tuple[int, int]) -> None:
        """Close the connection, and tell the client why."""
        if self._farewell is None:
            self._log.info("connection closed", connection=self.link.name, cause=error.text)
            self._farewell = m.ConnectionClose(error.reply, error.text, *cause)
        self._serving.cancel()

    async def _say_goodbye(self) -> None:
        """Hanging up on unread input would reset the socket, and could lose our last words."""
        if self._farewell:
            self.link.send(0, self._farewell)
        self.link.flush()
        with trio.move_on_after(GOODBYE_TIMEOUT_S):
            await self.link.writer.drain()
            is_awaited = isinstance(self._farewell, m.ConnectionClose)
            while is_awaited and (data := await self._socket.receive(READ_BYTES)):
                is_awaited = not data.endswith(_CLOSE_OK_FRAME)


_CLOSE_OK_FRAME = m.method_frame(0, m.ConnectionCloseOk())
