"""One AMQP 1.0 client's connection: reading, sessions and closing."""

from collections.abc import Awaitable, Iterator
from contextlib import suppress

import trio
from structlog.typing import FilteringBoundLogger

from broker.core.broker import Broker
from broker.core.clients import Json
from broker.core.memory import ALLOWANCE_BYTES
from broker.model.errors import BrokerError
from broker.protocols.amqp10 import performatives as p
from broker.protocols.amqp10.errors import Condition, ConditionError, error_of
from broker.protocols.amqp10.frames import EMPTY_FRAME, frame
from broker.protocols.amqp10.handshake import Handshake
from broker.protocols.amqp10.links import HeldInput, free_number
from broker.protocols.amqp10.scanner import Event, Frame, FrameScanner
from broker.protocols.amqp10.session import AmqpSession
from broker.transport import descriptions
from broker.transport.client_info import ClientInfo
from broker.transport.connection import ClientConnection
from broker.transport.input import READ_BYTES, SocketInput
from broker.transport.output import SocketOutput
from raft.turns import current_turn

FINISH_TIMEOUT_S = 20  # For what a client sent just before it closed.
MAX_WAITING_BYTES = 8 << 20  # Read, and waiting on links that are busy or blocked.


class Amqp10Connection(ClientConnection):
    """Reads an AMQP 1.0 client's frames, and passes them to its sessions."""

    heartbeat_frame = EMPTY_FRAME

    def __init__(
        self,
        broker: Broker,
        log: FilteringBoundLogger,
        client: ClientInfo,
        socket_input: SocketInput,
        output: SocketOutput,
        default_vhost: str,
    ) -> None:
        super().__init__(client, socket_input, output, log)
        self.broker, self.held = broker, HeldInput(self._on_input_freed)
        self._default_vhost, self._turn = default_vhost, current_turn()
        self._scanner = FrameScanner(client.terms.frame_max)
        self._handshake = Handshake(broker, client, output, self._scanner, self._receive_frames)
        self._by_remote_channel: dict[int, AmqpSession] = {}
        self._sessions: dict[int, AmqpSession] = {}  # By our channel, until they have ended.
        self._close: p.Close | None = None  # Set once the connection is closing.
        self._blocked_links = 0
        self._input_freed = trio.lowlevel.ParkingLot()

    async def _serve_client(self) -> None:
        try:
            with trio.fail_after(self.client.terms.handshake_timeout_s):
                core = self._adopt(await self._handshake.run(self.guard, self._default_vhost))
            core.require_native_formats()
        except BrokerError as error:
            self._prepare_close(error)
            return
        except (ConnectionError, trio.TooSlowError) as error:
            self._log.debug("connection not opened", cause=str(error) or "the handshake timed out")
            return
        idle_ms = self._handshake.remote.idle_time_out or 0
        self._start_uneven_heartbeats(idle_ms / 2000, self.client.heartbeat_s)
        await self._read()
        self._is_reading_paused = True
        sessions = list(self._sessions.values())
        with trio.move_on_after(FINISH_TIMEOUT_S):
            async with trio.open_nursery() as finishing:
                for session in sessions:
                    finishing.start_soon(session.finish)

    # Reading

    async def _read(self) -> None:
        while True:
            while not self._handle_some():
                await self._wait_for_turn(self._held_bytes)
            if self._close:
                return
            while self.held.waiting_bytes > MAX_WAITING_BYTES:
                self._is_reading_paused = True
                self.input.hold(self._held_bytes)
                await self._input_freed.park()
            if self._may_read_on() and not self.input.has_reservation:
                self._is_reading_paused = False
                if not await self.input.receive_each(self._handle_at_once):
                    return
            elif data := await self._receive_frames():
                self._scanner.feed(data)
                del data
            else:
                return

    @property
    def _held_bytes(self) -> int:
        return self._scanner.held_bytes + self.held.size_bytes

    @property
    def _needed_bytes(self) -> int:
        return self._scanner.needed_bytes + self.held.size_bytes

    def _may_read_on(self) -> bool:
        """Whether the next read needs neither memory nor any other wait."""
        has_room = self._needed_bytes <= ALLOWANCE_BYTES
        return has_room and not (self._close or self.output.has_too_many_replies)

    def _receive_frames(self) -> Awaitable[bytes]:
        # What waits on a link waits for this node, so the client has not stalled if it is silent.
        self.input.may_stall = not self.held.waiting_bytes
        return self._receive(self._needed_bytes, self._held_bytes)

    def _handle_at_once(self, data: bytes) -> bool:
        """Returns whether the next read may follow."""
        self._has_heard = True
        self._scanner.feed(data)
        if not (may_read_on := self._handle_some() and self._may_read_on()):
            self.input.hold(self._held_bytes)
        return may_read_on

    def _handle_some(self) -> bool:
        """Handle what has arrived. Returns False if the turn was over first."""
        try:
            while not self._close and (event := self._scanner.next_event()):
                self._dispatch(event)
                if self._turn.is_over():
                    return False
        except BrokerError as error:
            self.close_with(error)
        return True

    def _on_input_freed(self) -> None:
        if not self.held.waiting_bytes:
            self.input.may_stall = True
            if self._is_reading_paused:
                self.input.need_only(self._needed_bytes)
            elif self.input.has_reservation:
                self.input.keep_only(self._needed_bytes)
        if self.held.waiting_bytes <= MAX_WAITING_BYTES // 2:
            self._input_freed.unpark()

    def _dispatch(self, event: Event) -> None:
        body = event.body if isinstance(event, Frame) else event
        if body is None:
            return
        if isinstance(body, p.Close):
            self._close = p.Close()
        elif isinstance(body, p.Begin):
            self._begin(event.channel, body)
        elif isinstance(body, p.Open):
            raise ConditionError(Condition.ILLEGAL_STATE, "the connection is open already")
        elif (session := self._by_remote_channel.get(event.channel)) is None:
            raise ConditionError(Condition.ILLEGAL_STATE, f"channel {event.channel} has no session")
        elif isinstance(body, p.End):
            del self._by_remote_channel[event.channel]
            session.end()
        else:
            session.handle(event)

    # Sessions

    def _begin(self, remote_channel: int, begin: p.Begin) -> None:
        assert self.session is not None
        channel_max = self._handshake.channel_max
        if remote_channel > channel_max:
            detail = f"channel {remote_channel} is above the channel-max of {channel_max}"
            raise ConditionError(Condition.FRAMING_ERROR, detail)
        if remote_channel in self._by_remote_channel or begin.remote_channel is not None:
            detail = f"channel {remote_channel} is in use, or answers no begin"
            raise ConditionError(Condition.ILLEGAL_STATE, detail)
        channel = free_number(remote_channel, self._sessions, channel_max, "sessions")
        frame_max = min(self._handshake.remote.max_frame_size, self._scanner.frame_max)
        log = self._log.bind(channel=channel)
        session = AmqpSession(self, self.session, channel, frame_max, begin, log)
        self._sessions[channel] = self._by_remote_channel[remote_channel] = session
        session.answer_begin(remote_channel)

    def forget_session(self, channel: int) -> None:
        self._sessions.pop(channel, None)

    def note_blocked_link(self, reason: str | None) -> None:
        self._blocked_links += 1 if reason else -1
        self.is_blocked = self._blocked_links > 0

    # Closing

    def _on_silence(self) -> None:
        detail = f"nothing was received for {2 * self.client.heartbeat_s} s"
        self.close_with(ConditionError(Condition.RESOURCE_LIMIT_EXCEEDED, detail))

    def _prepare_close(self, error: BrokerError) -> None:
        if self._close is None:
            self._close = p.Close(cause := error_of(error))
            self._log.info("connection closed", cause=f"{cause.condition}: {cause.description}")

    def _stop(self) -> None:
        for session in list(self._sessions.values()):
            session.abort()
        self._by_remote_channel.clear()
        self._scanner = FrameScanner(0)  # Its memory is no longer charged.

    async def _finish_closing(self) -> None:
        if self._close and self._handshake.has_opened:
            self.output.write(frame(0, self._close))
        self.output.flush()
        await self.output.writer.drain()
        is_awaited = bool(self._close and self._close.error)
        with suppress(ConnectionError):
            while is_awaited and (data := await self._socket.receive(READ_BYTES)):
                is_awaited = b"\x00\x53\x18" not in data[-64:]  # The descriptor of `close`.

    # For the management API

    def _describe_protocol(self) -> Json:
        return {
            "protocol": "AMQP 1-0",
            "channels": len(self._sessions),
            "channel_max": self._handshake.channel_max,
            "container_id": self._handshake.remote.container_id,
        }

    def describe_channels(self) -> Iterator[Json]:
        for channel, session in list(self._sessions.items()):
            row = descriptions.describe_channel(self, channel, session.core, 0, session.unconfirmed)
            yield row | {"confirm": True}

    def describe_sessions(self) -> Iterator[Json]:
        for session in list(self._sessions.values()):
            yield {"connection_name": self.name, **self.describe_identity(), **session.describe()}

    def describe_consumers(self, queue: str | None) -> Iterator[Json]:
        for channel, session in list(self._sessions.items()):
            yield from descriptions.describe_consumers(self, channel, session.core, queue)
