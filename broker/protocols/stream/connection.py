"""One stream client's connection. Its commands take effect one after another."""

from collections.abc import Iterator
from functools import partial
from math import inf

import trio
from structlog.typing import FilteringBoundLogger

from broker.core.broker import Broker
from broker.core.clients import STREAM_PROTOCOL, Json
from broker.core.counters import ClientCounters
from broker.model.errors import (
    BrokerError,
    ForcedCloseError,
    LoginExpiredError,
    MessageTooLargeError,
)
from broker.protocols.stream import commands as c
from broker.protocols.stream import wire
from broker.protocols.stream.dispatcher import CommandDispatcher
from broker.protocols.stream.handshake import EARLY_FRAME_MAX, Handshake
from broker.protocols.stream.locator import StreamLocator, StreamWatcher
from broker.protocols.stream.mapping import refusal_of
from broker.protocols.stream.publish_frames import Publish
from broker.protocols.stream.topology_commands import TopologyCommands
from broker.protocols.stream.wire import CommandKey, FrameError, RefusalError, ResponseCode
from broker.queues.stream.coordinator import StreamCoordinator
from broker.transport.client_info import ClientInfo
from broker.transport.connection import ClientConnection
from broker.transport.input import READ_BYTES, SocketInput
from broker.transport.output import SocketOutput
from broker.transport.tls import TlsSocket
from raft.turns import current_turn

MAX_REASON_CHARACTERS = 255

_CLOSE_CORRELATION = 0
_CLOSED_FRAME = wire.response(CommandKey.CLOSE, _CLOSE_CORRELATION, ResponseCode.OK)


class StreamConnection(ClientConnection):
    """Reads a stream client's frames, and passes them to its handshake and then its dispatcher."""

    heartbeat_frame = wire.frame(CommandKey.HEARTBEAT)

    def __init__(
        self,
        broker: Broker,
        coordinator: StreamCoordinator,
        locator: StreamLocator,
        watcher: StreamWatcher,
        counters: ClientCounters,
        log: FilteringBoundLogger,
        client: ClientInfo,
        socket_input: SocketInput,
        output: SocketOutput,
    ) -> None:
        super().__init__(client, socket_input, output, log)
        self.dispatcher: CommandDispatcher | None = None  # Once the connection is open.
        self._coordinator, self._locator, self._watcher = coordinator, locator, watcher
        self._counters = counters
        self._handshake = Handshake(broker, client, output, self.guard)
        self._is_secure = isinstance(client.socket, TlsSocket)
        self._splitter = wire.FrameSplitter(EARLY_FRAME_MAX)
        self._last_frame = b""  # Set once the connection is closing.

    async def _serve_client(self) -> None:
        self._serving.deadline = trio.current_time() + self.client.terms.handshake_timeout_s
        try:
            while await self._read_once():
                pass
        except MessageTooLargeError as error:
            detail = f"a message is larger than the configured limit of {error.limit_bytes} bytes"
            self._close(FrameError(ResponseCode.FRAME_TOO_LARGE, detail + error.origin))
        except FrameError as error:
            self._close(error)

    async def _read_once(self) -> bool:
        """Handle the frames that one read completes. Returns whether to go on."""
        splitter, turn, has_handled = self._splitter, current_turn(), False
        data = await self._receive(splitter.wanted_bytes, splitter.buffered_bytes)
        for frame in splitter.feed(data):
            if has_handled and turn.is_over():
                self._flush()
                await self._wait_for_turn(splitter.buffered_bytes)
            await self._handle(c.read_command(frame))
            if self._serving.cancel_called:
                return False
            has_handled = True
        if has_handled:
            self._flush()
            self.input.keep_only(splitter.buffered_bytes)
        return bool(data)

    def _flush(self) -> None:
        if self.dispatcher:
            self.dispatcher.publishers.flush()

    async def _handle(self, command: c.Command) -> None:
        dispatcher = self.dispatcher
        if dispatcher and isinstance(command, Publish):
            publishers, size_bytes = dispatcher.publishers, command.weight_bytes
            if publishers.is_draining or dispatcher.session.window.obstacle(size_bytes):
                await self._admit(dispatcher, size_bytes)
            if publishers.needs_parts(command):
                self._is_reading_paused = True
                self.input.hold(self._splitter.buffered_bytes + size_bytes)
                await publishers.take_in_parts(command, partial(self._admit, dispatcher))
            else:
                publishers.take(command)
        elif dispatcher and isinstance(command, c.Credit):
            dispatcher.subscriptions.credit(command)
        elif isinstance(command, c.Close):
            self._end_with(wire.response(CommandKey.CLOSE, command.correlation, ResponseCode.OK))
        elif not isinstance(command, c.Heartbeat):
            self._is_reading_paused = True
            self.input.hold(self._splitter.buffered_bytes)
            try:
                await (self._carry_out(dispatcher, command) if dispatcher else self._open(command))
            except BrokerError as error:
                self._refuse(command, refusal_of(error))
            except RefusalError as refusal:
                self._refuse(command, refusal)

    async def _admit(self, dispatcher: CommandDispatcher, size_bytes: int) -> None:
        """Wait until that much may be published."""
        dispatcher.publishers.flush()
        if dispatcher.session.window.obstacle(size_bytes) or dispatcher.publishers.is_draining:
            held_bytes = self._splitter.buffered_bytes
            await self._wait_to_publish(dispatcher.session, size_bytes, held_bytes)
            await dispatcher.publishers.wait_until_drained()

    async def _open(self, command: c.Command) -> None:
        client, locator = self.client, self._locator
        advertised = locator.endpoints(self._is_secure)[locator.node]
        if session := await self._handshake.handle(command, advertised):
            self._adopt(session)
            topology = TopologyCommands(
                session.streams, self._coordinator, locator, self._is_secure
            )
            self.dispatcher = CommandDispatcher(
                session, client, self.output, topology, self._watcher, self.guard, self._close
            )
            self._serving.deadline, self._splitter.frame_max = inf, client.frame_max
            self._start_heartbeats()

    async def _carry_out(self, dispatcher: CommandDispatcher, command: c.Command) -> None:
        dispatcher.publishers.flush()
        if isinstance(command, c.SaslAuthenticate):
            await self._handshake.log_in_again(command, dispatcher.session)
        else:
            await dispatcher.carry_out(command, self.nursery)

    def _refuse(self, command: c.Command, refusal: RefusalError) -> None:
        self._counters.note_stream_error(refusal.code.name.lower())
        if refusal.detail:
            what, cause = type(command).__name__, refusal.detail[:MAX_REASON_CHARACTERS]
            self._log.info("command refused", command=what, cause=cause)
        if isinstance(command, c.Request):
            answer = wire.response(command.KEY, command.correlation, refusal.code, command.REFUSED)
            self.output.write(answer)
            if not self.session or isinstance(command, c.SaslAuthenticate):
                self._serving.cancel()

    # Closing

    def _prepare_close(self, error: BrokerError) -> None:
        is_forced = isinstance(error, ForcedCloseError)
        code = ResponseCode.OK if is_forced else ResponseCode.INTERNAL_ERROR
        if isinstance(error, LoginExpiredError):
            code = ResponseCode.ACCESS_REFUSED
        self._close(FrameError(code, error.detail))

    def _close(self, error: FrameError) -> None:
        if not self._last_frame:
            self._log.info("connection closed", cause=error.detail)
            self._counters.note_stream_error(error.code.name.lower())
        reason = wire.text(error.detail[:MAX_REASON_CHARACTERS])
        correlation = _CLOSE_CORRELATION.to_bytes(4)
        self._end_with(wire.frame(CommandKey.CLOSE, correlation, error.code.to_bytes(2), reason))

    def _end_with(self, frame: bytes) -> None:
        self._last_frame = self._last_frame or frame
        self._serving.cancel()

    def _stop(self) -> None:
        if self.dispatcher:
            self.dispatcher.stop()
        self._splitter = wire.FrameSplitter(0)  # A half-read frame is no longer charged.

    async def _finish_closing(self) -> None:
        self.output.write(self._last_frame)
        self.output.flush()
        await self.output.writer.drain()
        is_awaited = self._last_frame[4:6] == CommandKey.CLOSE.to_bytes(2)
        while is_awaited and (data := await self._socket.receive(READ_BYTES)):
            is_awaited = not data.endswith(_CLOSED_FRAME)

    # For the management API

    def _describe_protocol(self) -> Json:
        return {"protocol": STREAM_PROTOCOL, "channels": 0, "channel_max": 0}

    def describe_publishers(self, queue: str | None) -> Iterator[Json]:
        for publisher in list(self.dispatcher.publishers.by_id.values()) if self.dispatcher else ():
            core, record = publisher.core, publisher.core.stream.record
            if queue in (None, record.name):
                yield {
                    "queue": {"name": record.name, "vhost": record.vhost},
                    "publisher_id": publisher.id,
                    "reference": core.producer,
                    "published": core.published,
                    "confirmed": core.confirmed,
                    "connection_details": self.describe_briefly(),
                }

    def describe_consumers(self, queue: str | None) -> Iterator[Json]:
        """Describe each subscription.

        The protocol has no channels, so the connection is shown as one.
        """
        channel = {**self.describe_briefly(), "number": 0, "connection_name": self.name}
        for each in list(self.dispatcher.subscriptions.by_id.values()) if self.dispatcher else ():
            record = each.consumer.stream.record
            if queue in (None, record.name):
                yield {
                    "consumer_tag": each.tag,
                    "queue": {"name": record.name, "vhost": record.vhost},
                    "channel_details": channel,
                    "ack_required": False,
                    "exclusive": False,
                    "prefetch_count": 0,
                    "arguments": each.properties,
                    "active": each.consumer.is_active,
                    "activity_status": each.activity_status,
                    "holder": None,
                }
