"""One STOMP client's connection: reading, logging in and closing."""

from collections.abc import Callable, Iterator
from functools import partial

import trio
from structlog.typing import FilteringBoundLogger

from broker.core.broker import Broker
from broker.core.clients import Json
from broker.core.memory import LARGE_INPUT_BYTES
from broker.core.session import Session
from broker.model.errors import BrokerError
from broker.protocols.stomp import login
from broker.protocols.stomp.dispatcher import Dispatcher
from broker.protocols.stomp.errors import StompError, summary_of
from broker.protocols.stomp.frames import Frame, FrameParser, Headers
from broker.protocols.stomp.options import StompOptions
from broker.protocols.stomp.replies import Replies
from broker.transport.client_info import ClientInfo
from broker.transport.connection import GOODBYE_TIMEOUT_S, ClientConnection
from broker.transport.descriptions import describe_channel, describe_consumers
from broker.transport.input import READ_BYTES, SocketInput
from broker.transport.output import SocketOutput
from raft.turns import current_turn

LINGER_S = 0.1  # After an ERROR, input is discarded until it pauses for this long.


class StompConnection(ClientConnection):
    """Reads a STOMP client's frames, and passes them to its dispatcher."""

    heartbeat_frame = b"\n"

    def __init__(
        self,
        broker: Broker,
        options: StompOptions,
        log: FilteringBoundLogger,
        client: ClientInfo,
        socket_input: SocketInput,
        output: SocketOutput,
    ) -> None:
        super().__init__(client, socket_input, output, log)
        self._broker, self._options = broker, options
        self._parser, self._replies = FrameParser(), Replies(output)
        self._dispatcher: Dispatcher | None = None
        self._receipt_id: str | None = None  # Of the frame that is being handled.
        self._failure: tuple[BrokerError, str | None] | None = None  # With the refused receipt.

    async def _serve_client(self) -> None:
        try:
            with trio.fail_after(self.client.terms.handshake_timeout_s):
                session, dispatcher = await self._connect()
            await self._read(session, dispatcher)
        except BrokerError as error:
            await self._fail_after_earlier_frames(error)
        except (ConnectionError, trio.TooSlowError) as error:
            self._log.debug("connection ended", cause=str(error) or "the login timed out")

    async def _connect(self) -> tuple[Session, Dispatcher]:
        parser, options, replies = self._parser, self._options, self._replies
        frame = await self._wait_for(parser.next_head)
        if is_explicit := frame.command in ("CONNECT", "STOMP"):
            await self._wait_for(parser.next_frame)
        elif options.connects_implicitly:
            frame = Frame("CONNECT", {})
        else:
            raise StompError("Illegal command", "You must log in using CONNECT first")
        parser.version = replies.version = login.choose_version(frame)
        send_s, expect_s = login.choose_heartbeats(frame)
        self.client.heartbeat_s = expect_s
        session = self._adopt(
            await login.log_in(frame, self.client, self._broker, options, self.guard)
        )
        self._limit_bodies(session)
        session_id = session.generate_name("session-")
        room = partial(self._wait_for_room, session)
        self._dispatcher = Dispatcher(
            session, session_id, replies, options, self._fail, room, self._log
        )
        if is_explicit:
            terms = {"version": replies.version, "heart-beat": f"{send_s * 1000},{expect_s * 1000}"}
            replies.connected({"session": session_id, **terms, **self._server_header()})
        self._start_uneven_heartbeats(send_s, expect_s)
        return session, self._dispatcher

    def _limit_bodies(self, session: Session) -> None:
        limits = [(session.max_message_bytes, session.size_limit_origin)]
        if self._options.most_body_bytes:
            limits.append((self._options.most_body_bytes, ", which stomp.max_frame_size sets"))
        self._parser.most_body_bytes, self._parser.size_limit_origin = min(limits)

    def _server_header(self) -> Headers:
        server = "{product}/{version}".format_map(self._broker.server_properties())
        return {} if self._options.hides_server else {"server": server}

    # Reading

    async def _wait_for(self, parse: Callable[[], Frame | None]) -> Frame:
        while (frame := parse()) is None:
            await self._read_more()
        return frame

    async def _read_more(self) -> None:
        parser = self._parser
        if not (data := await self._receive(parser.needed_bytes, parser.held_bytes)):
            raise ConnectionError("the client hung up")
        parser.feed(data)
        # Until the next read, the client's silence is not its own fault.
        self._is_reading_paused = True
        self.input.hold(parser.held_bytes)

    async def _read(self, session: Session, dispatcher: Dispatcher) -> None:
        parser, batcher = self._parser, dispatcher.batcher
        while await self._handle_frames(dispatcher):
            await batcher.flush()
            batcher.forget_last()
            self.input.keep_only(parser.held_bytes)
            if parser.needed_bytes > LARGE_INPUT_BYTES and not self.input.has_large_message:
                # A blocked publisher must not keep the memory for large messages from others.
                await self._wait_for_room(session, parser.needed_bytes)
            await self._read_more()

    async def _handle_frames(self, dispatcher: Dispatcher) -> bool:
        """Handle all that have arrived whole. Returns whether to read on."""
        turn = current_turn()
        while not self._failure and (frame := self._parser.next_frame()):
            self._receipt_id = frame.headers.get("receipt")
            await dispatcher.handle(frame)
            self._receipt_id = None
            if frame.command == "DISCONNECT":
                return False
            if turn.is_over():
                await turn.wait()
        return not self._failure

    async def _wait_for_room(self, session: Session, size_bytes: int) -> None:
        if session.window.obstacle(size_bytes):
            await self._wait_to_publish(session, size_bytes, self._parser.held_bytes)

    # Closing

    async def _fail_after_earlier_frames(self, error: BrokerError) -> None:
        """The messages before a bad frame are still published, and get their receipts."""
        dispatcher, receipt_id = self._dispatcher, self._receipt_id
        if dispatcher and dispatcher.channel.publisher.transaction is None:
            with trio.move_on_after(GOODBYE_TIMEOUT_S):
                try:
                    await dispatcher.batcher.flush()
                except BrokerError as earlier:
                    error = earlier
                await dispatcher.channel.publisher.wait_settled()
            receipt_id = next(iter(dispatcher.receipts.waiting), receipt_id)
        self._fail(error, receipt_id)

    def _fail(self, error: BrokerError, receipt_id: str | None) -> None:
        if self._failure is None:
            self._log.info("connection closed", cause=f"{summary_of(error)}: {error.detail}")
            self._failure, self._replies.has_failed = (error, receipt_id), True
        self._serving.cancel()

    def _prepare_close(self, error: BrokerError) -> None:
        self._fail(error, None)

    def _stop(self) -> None:
        self._parser.close()
        if self._dispatcher:
            self._dispatcher.close()

    async def _finish_closing(self) -> None:
        if self._failure:
            self._replies.refusal(*self._failure)
        self.output.flush()
        await self.output.writer.drain()
        is_sending = self._failure is not None and not self.client.terms.websocket
        while is_sending:
            is_sending = False
            with trio.move_on_after(LINGER_S):
                is_sending = bool(await self._socket.receive(READ_BYTES))

    # For the management API

    def _describe_protocol(self) -> Json:
        name = "Web STOMP" if self.client.terms.websocket else "STOMP"
        return {
            "protocol": f"{name} {self._replies.version}",
            "client_id": self.client.properties.get("connection_name"),
            "channels": 1,
            "channel_max": 1,
        }

    def describe_channels(self) -> Iterator[Json]:
        if dispatcher := self._dispatcher:
            yield describe_channel(self, 1, dispatcher.channel, 0, dispatcher.receipts.unconfirmed)

    def describe_consumers(self, queue: str | None) -> Iterator[Json]:
        if self._dispatcher:
            yield from describe_consumers(self, 1, self._dispatcher.channel, queue)
