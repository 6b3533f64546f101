"""One AMQP client's connection: reading, channels and closing."""

from collections.abc import Iterable

import trio

from broker.amqp import methods as m
from broker.amqp.errors import AmqpError, Reply
from broker.amqp.events import Command, Event, Fault, Publishes
from broker.amqp.frames import HEARTBEAT_FRAME
from broker.amqp.scanner import Scanner
from broker.broker import Broker
from broker.session.base import HANDSHAKE_TIMEOUT_S, READ_BYTES, ClientConnection
from broker.session.channel import Channel
from broker.session.handshake import FRAME_MAX, Handshake, Tuning
from cluster.network import Socket

FINISH_TIMEOUT_S = 20  # For what a client sent just before it closed.
MAX_BACKLOG_BYTES = 8 << 20  # Read, and waiting behind a slow method on its channel.


class Connection(ClientConnection):
    heartbeat_frame = HEARTBEAT_FRAME

    def __init__(self, broker: Broker, socket: Socket) -> None:
        super().__init__(broker, socket)
        self.channels: dict[int, Channel] = {}
        self.tuning = Tuning(0, 0)
        self.backlog_bytes = 0
        self._scanner = Scanner(FRAME_MAX, 0)  # No content is buffered before the login.
        self._farewell: m.Method | None = None
        self._backlog_shrunk = trio.lowlevel.ParkingLot()

    async def _release(self) -> None:
        for channel in self.channels.values():
            channel.abort()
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
        self._start_heartbeats(self.tuning.heartbeat_s)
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
            if not (data := await self._receive()):
                return
            events = self._scanner.feed(data)

    def on_backlog_shrunk(self) -> None:
        if self._backlog_shrunk and self.backlog_bytes <= MAX_BACKLOG_BYTES // 2:
            self._backlog_shrunk.unpark()

    def _set_blocked(self, reason: str | None) -> None:
        super()._set_blocked(reason)
        if self.link.supports("connection.blocked"):
            self.link.send(0, m.ConnectionBlocked(reason) if reason else m.ConnectionUnblocked())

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

    # Closing

    def fail(self, error: AmqpError, cause: tuple[int, int] = (0, 0)) -> None:
        if self._farewell is None:
            self._log.info("connection closed", connection=self.link.name, cause=error.text)
            self._farewell = m.ConnectionClose(error.reply, error.text, *cause)
        self._serving.cancel()

    async def _say_goodbye(self) -> None:
        if self._farewell:
            self.link.send(0, self._farewell)
        self.link.flush()
        await self.link.writer.drain()
        is_awaited = isinstance(self._farewell, m.ConnectionClose)
        while is_awaited and (data := await self._socket.receive(READ_BYTES)):
            is_awaited = not data.endswith(_CLOSE_OK_FRAME)


_CLOSE_OK_FRAME = m.method_frame(0, m.ConnectionCloseOk())
