"""One AMQP 0-9-1 client's connection: reading, channels and closing."""

from collections.abc import Awaitable, Collection, Iterator
from functools import partial

import trio
from structlog.typing import FilteringBoundLogger

from broker.core.broker import Broker
from broker.core.clients import Json
from broker.core.memory import ALLOWANCE_BYTES, LARGE_INPUT_BYTES
from broker.core.session import Session
from broker.model.errors import BrokerError, NotAllowedError
from broker.pacing import paced
from broker.protocols.amqp091 import methods as m
from broker.protocols.amqp091.channel import EVENT_COST_BYTES, Channel
from broker.protocols.amqp091.errors import AmqpError, ReplyCode
from broker.protocols.amqp091.events import BadInput, Event, MethodFrame, PublishFrames
from broker.protocols.amqp091.frames import HEARTBEAT_FRAME
from broker.protocols.amqp091.handshake import Handshake
from broker.protocols.amqp091.scanner import FrameScanner
from broker.transport.client_info import ClientInfo
from broker.transport.connection import ClientConnection
from broker.transport.descriptions import describe_channel, describe_consumers
from broker.transport.input import READ_BYTES, SocketInput
from broker.transport.output import SocketOutput
from broker.transport.terms import AMQP_TERMS
from raft.turns import current_turn

FINISH_TIMEOUT_S = 20  # For what a client sent just before it closed.
MAX_BACKLOG_BYTES = 8 << 20  # Read, and waiting behind a slow method on its channel.

_CLOSE_OK_FRAME = m.method_frame(0, m.ConnectionCloseOk())


class AmqpConnection(ClientConnection):
    """Reads an AMQP 0-9-1 client's frames, and passes them to its channels."""

    heartbeat_frame = HEARTBEAT_FRAME

    def __init__(
        self,
        broker: Broker,
        log: FilteringBoundLogger,
        client: ClientInfo,
        socket_input: SocketInput,
        output: SocketOutput,
    ) -> None:
        super().__init__(client, socket_input, output, log)
        self.channels: dict[int, Channel] = {}
        self.backlog_bytes = 0
        self._broker, self._is_renewing = broker, False
        # No content is buffered before the login.
        self._scanner = FrameScanner(min(client.terms.frame_max, AMQP_TERMS.frame_max), 0)
        self._scanner.method_max_bytes = socket_input.largest_request_bytes
        self._handshake = Handshake(broker, client, output, self._scanner, self._receive_frames)
        self._last_method: m.Method | None = None  # Set once the connection is closing.
        self._backlog_shrunk = trio.lowlevel.ParkingLot()
        self._turn = current_turn()
        # The events that `_handle_at_once` has left to the task, and the size of their read.
        self._unhandled: tuple[Collection[Event], int] = (), 0

    async def _serve_client(self) -> None:
        try:
            with trio.fail_after(self.client.terms.handshake_timeout_s):
                session = self._adopt(await self._handshake.run(self.guard))
        except BrokerError as error:
            self.fail(AmqpError.of(error), self._handshake.cause)
            return
        except (ConnectionError, trio.TooSlowError) as error:
            self._log.debug("connection not opened", cause=str(error) or "the handshake timed out")
            return
        self._scanner.message_max_bytes = session.max_message_bytes
        self._scanner.size_limit_origin = session.size_limit_origin
        self._start_heartbeats()
        await self._read(session, self._handshake.take_early_events())
        self.input.keep_only(self.backlog_bytes)
        self._is_reading_paused = True
        with trio.move_on_after(FINISH_TIMEOUT_S):
            async for channel in paced(list(self.channels.values())):
                channel.release_if_idle()
            async for channel in paced(list(self.channels.values())):
                await channel.finish()
                self.forget_channel(channel.number)

    def _send(self, channel: int, method: m.Method) -> None:
        self.output.write(m.method_frame(channel, method))

    # Reading

    async def _read(self, session: Session, events: Collection[Event]) -> None:
        scanner, read_bytes = self._scanner, 0
        while True:
            if await self._handle(session, events, read_bytes):
                self.input.keep_only(scanner.held_bytes + self.backlog_bytes)
            if self._last_method:
                return
            events = ()  # An idle connection must not keep its last messages alive.
            while self.backlog_bytes > MAX_BACKLOG_BYTES:
                self._is_reading_paused = True
                self.input.hold(scanner.held_bytes + self.backlog_bytes)
                await self._backlog_shrunk.park()
            needed_bytes = scanner.needed_bytes
            is_new_and_large = needed_bytes > LARGE_INPUT_BYTES and not self.input.has_large_message
            if is_new_and_large and session.window.obstacle(needed_bytes):
                # Wait before reserving. A blocked publisher would otherwise keep the memory for
                # large messages from other clients.
                await self._wait_to_publish(session, needed_bytes, scanner.held_bytes)
            if scanner.has_unscanned:
                events = await self._scan_further()
            elif self._may_read_on() and not self.input.has_reservation:
                self._is_reading_paused = False
                if not await self.input.receive_each(partial(self._handle_at_once, session)):
                    return
                (events, read_bytes), self._unhandled = self._unhandled, ((), 0)
            elif data := await self._receive_frames():
                events, read_bytes = scanner.feed(data), len(data)
                del data
            else:
                return

    def _may_read_on(self) -> bool:
        """Whether the next read needs neither memory nor any other wait."""
        scanner = self._scanner
        return not (
            self._last_method
            or scanner.has_unscanned
            or scanner.needed_bytes + self.backlog_bytes > ALLOWANCE_BYTES
            or self.output.has_too_many_replies
        )

    def _handle_at_once(self, session: Session, data: bytes) -> bool:
        """Handle a read as far as that needs no wait. Returns whether the next read may follow."""
        self._has_heard = True
        events = self._scanner.feed(data)
        for position, event in enumerate(events):
            if (position and self._turn.is_over()) or self._is_held_back(session, event):
                self._unhandled = events[position:], len(data)
                self.input.hold(len(data) + EVENT_COST_BYTES * len(events) + self.backlog_bytes)
                return False
            self._dispatch(session, event)
            if self._last_method:
                break
        if not (may_read_on := self._may_read_on()):
            self.input.hold(self._scanner.held_bytes + self.backlog_bytes)
        return may_read_on

    def _is_held_back(self, session: Session, event: Event) -> bool:
        return isinstance(event, PublishFrames) and (
            session.window.obstacle(event.size_bytes) is not None
            or (event.mandatory and not self.output.may_return(event.size_bytes))
        )

    def _dispatch(self, session: Session, event: Event) -> None:
        if channel := self.channels.get(event.channel):
            channel.handle(event)
        else:
            self._handle_without_channel(session, event)

    async def _scan_further(self) -> list[Event]:
        scanner, waiting_bytes = self._scanner, self.backlog_bytes
        held_bytes = scanner.held_bytes + waiting_bytes
        await self._make_room(scanner.needed_bytes + waiting_bytes, held_bytes)
        if self._turn.is_over():
            await self._wait_for_turn(held_bytes)
        return scanner.feed(b"")

    def _receive_frames(self) -> Awaitable[bytes]:
        scanner, waiting_bytes = self._scanner, self.backlog_bytes
        # The backlog waits for this node, so the client has not stalled if it sends nothing.
        self.input.may_stall = not waiting_bytes
        return self._receive(
            scanner.needed_bytes + waiting_bytes, scanner.held_bytes + waiting_bytes
        )

    async def _handle(self, session: Session, events: Collection[Event], read_bytes: int) -> bool:
        """Returns whether any event was a publish."""
        window, turn = session.window, self._turn
        held_bytes, has_published = read_bytes + EVENT_COST_BYTES * len(events), False
        for position, event in enumerate(events):
            if position and turn.is_over():
                await self._wait_for_turn(held_bytes + self.backlog_bytes)
            if isinstance(event, PublishFrames):
                has_published = True
                if event.mandatory and not self.output.may_return(event.size_bytes):
                    await self._wait_for_output(session, held_bytes + self.backlog_bytes)
                if window.obstacle(event.size_bytes):
                    await self._wait_to_publish(
                        session, event.size_bytes, held_bytes + self.backlog_bytes
                    )
            self._dispatch(session, event)
            if self._last_method:
                break
        return has_published

    def _waits_for_reader(self) -> bool:
        """The backlog may be behind a `basic.get`, which waits for room in the socket."""
        return super()._waits_for_reader() or self.backlog_bytes > 0

    def on_backlog_shrunk(self) -> None:
        if not self.backlog_bytes:
            self.input.may_stall = True
            if self._is_reading_paused:
                self.input.need_only(self._scanner.needed_bytes)
            else:
                self.input.try_admit(self._scanner.needed_bytes)  # This only gives memory back.
        if self._backlog_shrunk and self.backlog_bytes <= MAX_BACKLOG_BYTES // 2:
            self._backlog_shrunk.unpark()

    def _set_blocked(self, reason: str | None) -> None:
        super()._set_blocked(reason)
        if self.client.supports("connection.blocked"):
            self._send(0, m.ConnectionBlocked(reason) if reason else m.ConnectionUnblocked())

    def _handle_without_channel(self, session: Session, event: Event) -> None:
        number = event.channel
        method = event.method if isinstance(event, MethodFrame) else None
        cause = (method.CLASS_ID, method.METHOD_ID) if method else (0, 0)
        if isinstance(event, BadInput) and event.error.closes_connection:
            self.fail(event.error, (event.class_id, event.method_id))
        elif number == 0 and isinstance(method, m.ConnectionClose):
            self._last_method = m.ConnectionCloseOk()
        elif number == 0 and isinstance(method, m.ConnectionUpdateSecret):
            self._update_secret(session, method, cause)
        elif number == 0:
            detail = "unexpected method in connection state running"
            self.fail(AmqpError(ReplyCode.CHANNEL_ERROR, detail), cause)
        elif isinstance(method, m.ChannelOpen):
            try:
                self._open_channel(session, number)
            except BrokerError as error:
                self.fail(AmqpError.of(error), cause)
        elif not isinstance(method, m.ChannelCloseOk):
            self.fail(AmqpError(ReplyCode.CHANNEL_ERROR, "expected 'channel.open'"), cause)

    def _update_secret(
        self, session: Session, request: m.ConnectionUpdateSecret, cause: tuple[int, int]
    ) -> None:
        """The channels go on with the former token while the new one is checked."""

        async def renew() -> None:
            try:
                await self._broker.renew(session, request.new_secret)
            except BrokerError as error:
                self.fail(AmqpError.of(error), cause)
            else:
                self._is_renewing = False
                self._send(0, m.ConnectionUpdateSecretOk())

        if not session.access.principal.has_token:
            self._send(0, m.ConnectionUpdateSecretOk())
        elif self._is_renewing:
            detail = "second 'connection.update-secret' before the first was answered"
            self.fail(AmqpError(ReplyCode.COMMAND_INVALID, detail), cause)
        else:
            self._is_renewing = True
            self.nursery.start_soon(renew)

    # Channels

    def _open_channel(self, session: Session, number: int) -> None:
        if len(self.channels) >= (channel_max := self._handshake.channel_max):
            raise NotAllowedError(
                f"number of channels opened ({len(self.channels)}) has reached "
                f"the negotiated channel_max ({channel_max})"
            )
        self.channels[number] = Channel(number, session, self, self._log)
        self._send(number, m.ChannelOpenOk())

    def forget_channel(self, number: int) -> None:
        if self.session and (channel := self.channels.pop(number, None)):
            self.session.close_channel(channel.core)

    # Closing

    def fail(self, error: AmqpError, cause: tuple[int, int]) -> None:
        """Close the connection because of a method, whose class and number are `cause`."""
        self._prepare_close(error, cause)
        self._serving.cancel()

    def _prepare_close(self, error: BrokerError, cause: tuple[int, int] = (0, 0)) -> None:
        if self._last_method is None:
            reason = AmqpError.of(error)
            self._log.info("connection closed", cause=reason.text)
            self._last_method = m.ConnectionClose(reason.reply, reason.text, *cause)

    def _stop(self) -> None:
        for channel in self.channels.values():
            channel.abort()
        self.channels.clear()
        self._scanner.close()  # Its memory is no longer charged while the goodbye is awaited.
        self._handshake.take_early_events()
        self._unhandled = (), 0

    async def _finish_closing(self) -> None:
        if self._last_method:
            self._send(0, self._last_method)
        self.output.flush()
        await self.output.writer.drain()
        is_awaited = isinstance(self._last_method, m.ConnectionClose)
        while is_awaited and (data := await self._socket.receive(READ_BYTES)):
            is_awaited = not data.endswith(_CLOSE_OK_FRAME)

    # For the management API

    def _describe_protocol(self) -> Json:
        counts = {"channels": len(self.channels), "channel_max": self._handshake.channel_max}
        return {"protocol": "AMQP 0-9-1", **counts}

    def describe_channels(self) -> Iterator[Json]:
        for number, channel in list(self.channels.items()):
            unconfirmed = channel.confirms.unconfirmed if channel.confirms else 0
            yield describe_channel(self, number, channel.core, channel.prefetch, unconfirmed)

    def describe_consumers(self, queue: str | None) -> Iterator[Json]:
        for channel in list(self.channels.values()):
            yield from describe_consumers(self, channel.number, channel.core, queue)
