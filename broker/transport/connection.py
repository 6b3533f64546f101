"""What a client's connection does in any protocol: heartbeats, back-pressure and closing."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from math import inf
from typing import ClassVar

import trio
from structlog.typing import FilteringBoundLogger

from broker.core.clients import Json
from broker.core.flow_control import BLOCKED_NOTICE_S
from broker.core.guard import Parameters
from broker.core.session import Session
from broker.model.errors import (
    BrokerError,
    ForcedCloseError,
    InternalError,
    LoginExpiredError,
    MemoryLimitError,
)
from broker.transport.client_info import ClientInfo
from broker.transport.input import SocketInput
from broker.transport.output import SocketOutput
from broker.transport.tls import describe_security
from raft.turns import current_turn

GOODBYE_TIMEOUT_S = 3
# The wait for unread replies also ends if other clients free output memory, so it is rechecked.
UNREAD_REPLIES_CHECK_S = 1
SILENT_PERIODS = 4  # Of half a heartbeat each.


class ClientConnection(ABC):
    """Runs one connection from accept to close. A subclass for each protocol reads its frames."""

    heartbeat_frame: ClassVar[bytes]
    nursery: trio.Nursery

    def __init__(
        self,
        client: ClientInfo,
        socket_input: SocketInput,
        output: SocketOutput,
        log: FilteringBoundLogger,
    ) -> None:
        self.client, self.input, self.output, self.name = client, socket_input, output, client.name
        socket_input.on_stalled = output.on_stalled = self.close_with
        socket_input.wait_behind(lambda: output.unsent if self._waits_for_reader() else None)
        self.session: Session | None = None  # The subclass calls `_adopt` after its handshake.
        self.is_blocked = False
        self._socket, self._log = client.socket, log.bind(connection=self.name)
        self._serving = trio.CancelScope()
        self._has_heard = False
        self._is_reading_paused = False  # Then the client's silence is not its own fault.

    # What each protocol adds

    @abstractmethod
    async def _serve_client(self) -> None:
        """Shake hands, and then handle frames until the client leaves."""

    @abstractmethod
    def _prepare_close(self, error: BrokerError) -> None:
        """Note what `_finish_closing` must tell the client, unless there is a reason already."""

    @abstractmethod
    def _stop(self) -> None:
        """End publishers and consumers. The session is closed afterwards."""

    @abstractmethod
    async def _finish_closing(self) -> None:
        """Send the last frame and await its answer, since unread input would reset the socket."""

    @abstractmethod
    def _describe_protocol(self) -> Json: ...

    # Running

    async def run(self) -> None:
        """Any exit closes the socket and gives the connection's deliveries back."""
        try:
            async with trio.open_nursery() as writing:
                writing.start_soon(self._write)
                await self._serve()
                with trio.move_on_after(GOODBYE_TIMEOUT_S):
                    await self._finish_closing()
                    await self.output.finish()
                writing.cancel_scope.cancel()
        except Exception:
            self._log.exception("connection failed")
        finally:
            self._socket.close()
            self.output.close()
        await self._close_session()

    async def _write(self) -> None:
        await self.output.writer.run()
        if self._is_reading_paused:  # Otherwise the reader finds the end by itself.
            self._serving.cancel()

    async def _serve(self) -> None:
        try:
            with self._serving:
                async with trio.open_nursery() as self.nursery:
                    await self._serve_client()
                    self.nursery.cancel_scope.cancel()
        except Exception:
            self._on_fault()
        if (turn := current_turn()).is_long_over():  # Thousands of clients may leave at once.
            await turn.wait()
        self.guard(self._stop)()
        self.input.close()
        await self._close_session()
        if self.session:
            self.session.reporter.connection_closed(self.describe)

    def _adopt(self, session: Session) -> Session:
        """Count as open. `describe` must work from now on, and no channel may exist yet."""
        self.session, session.reporter.connection = session, self.name
        session.reporter.connection_opened(self.describe)
        return session

    async def _close_session(self) -> None:
        if self.session:
            await self.session.close()

    def close_with(self, error: BrokerError) -> None:
        """Close the connection, and tell the client why."""
        self._serving.cancel()
        try:
            self._prepare_close(error)
        except Exception:
            self._log.exception("connection failed")

    def guard(self, function: Callable[Parameters, None], /) -> Callable[Parameters, None]:
        """`function`, such that an exception in it closes this connection and goes no further."""

        def guarded(*args: Parameters.args, **kwargs: Parameters.kwargs) -> None:
            try:
                function(*args, **kwargs)
            except (MemoryLimitError, LoginExpiredError, ForcedCloseError) as error:
                self.close_with(error)
            except Exception:
                self._on_fault()

        return guarded

    def _on_fault(self) -> None:
        self._log.exception("connection failed")
        self.close_with(InternalError("the broker's log has the cause"))

    # Reading

    async def _receive(self, needed_bytes: int, held_bytes: int) -> bytes:
        """Returns no bytes once the client has gone.

        The front end has `held_bytes` of unfinished input, which will grow to `needed_bytes`.
        """
        self._is_reading_paused = False
        if self.output.has_too_many_replies or not self.input.try_admit(needed_bytes):
            await self._make_room(needed_bytes, held_bytes)
        data = await self.input.receive()
        self._has_heard = True
        return data

    async def _make_room(self, needed_bytes: int, held_bytes: int) -> None:
        """Wait until more input, and the answers to it, can be held."""
        self._is_reading_paused = False
        while self.output.has_too_many_replies:
            with trio.move_on_after(UNREAD_REPLIES_CHECK_S):
                await self.output.writer.drain()
        if not self.input.try_admit(needed_bytes):
            self.input.hold(held_bytes)
            await self._wait_for_memory()

    def _waits_for_reader(self) -> bool:
        """Whether input may be held up for as long as the client leaves its output unread."""
        return self.output.has_too_many_replies

    async def _wait_for_memory(self) -> None:
        self._is_reading_paused = True
        with trio.move_on_after(BLOCKED_NOTICE_S if self.session else inf) as quietly:
            await self.input.admit()
        if quietly.cancelled_caught:
            self._set_blocked("waiting for memory for a message that is arriving")
            await self.input.admit()
            self._set_blocked(None)
        self._is_reading_paused = False

    async def _wait_to_publish(self, session: Session, size_bytes: int, held_bytes: int) -> None:
        """Read no further while flow control says so. A client that only consumes never waits."""
        self._is_reading_paused = True
        self.input.hold(held_bytes)
        await session.window.wait_until_open(size_bytes, self._set_blocked)

    async def _wait_for_output(self, session: Session, held_bytes: int) -> None:
        """Read no further until a returned message could be held for this client."""
        self._is_reading_paused = True
        self.input.hold(held_bytes)
        await session.memory.output.wait_in_line(1)

    async def _wait_for_turn(self, held_bytes: int) -> None:
        self._is_reading_paused = True
        self.input.hold(held_bytes)
        await current_turn().wait()

    def _set_blocked(self, reason: str | None) -> None:
        self.is_blocked = reason is not None

    # Heartbeats

    def _start_heartbeats(self) -> None:
        self._start_uneven_heartbeats(self.client.heartbeat_s, self.client.heartbeat_s)

    def _start_uneven_heartbeats(self, send_s: float, expect_s: float) -> None:
        """Send one every `send_s`, and close after twice `expect_s` of silence. 0 is never."""
        for period_s in dict.fromkeys(filter(None, (send_s, expect_s))):
            sends, expects = period_s == send_s, period_s == expect_s
            self.nursery.start_soon(self._keep_heartbeats, period_s, sends, expects)

    async def _keep_heartbeats(self, period_s: float, sends: bool, expects: bool) -> None:
        output, silent_periods, unsent_bytes = self.output, 0, 0
        while silent_periods < SILENT_PERIODS:
            await trio.sleep(period_s / 2)
            if sends:
                if not output.has_sent:
                    output.write(self.heartbeat_frame)
                    output.flush()
                output.has_sent = False
            if expects:
                backlog_bytes = output.writer.backlog_bytes
                is_taking = output.has_too_many_replies and unsent_bytes != backlog_bytes
                is_alive = self._has_heard or self._is_reading_paused or is_taking
                silent_periods = 0 if is_alive else silent_periods + 1
                self._has_heard, unsent_bytes = False, backlog_bytes
        self._log.warning("connection missed its heartbeats")
        self._on_silence()

    def _on_silence(self) -> None:
        self._serving.cancel()

    # For the management API, once the connection is open

    def describe_identity(self) -> Json:
        assert self.session is not None
        return {
            "node": self.session.connection.node,
            "vhost": self.session.vhost,
            "user": self.session.user,
            "state": "blocked" if self.is_blocked else "running",
        }

    def describe_briefly(self) -> Json:
        return {"name": self.name, **self.describe_identity(), **self.client.describe_addresses()}

    def describe(self) -> Json:
        client = self.client
        return {
            **self.describe_briefly(),
            "type": "network",
            **self._describe_protocol(),
            **describe_security(client.socket),
            "auth_mechanism": client.mechanism,
            "connected_at": client.connected_at_ms,
            "frame_max": client.frame_max,
            "timeout": client.heartbeat_s,
            "recv_oct": client.received_bytes,
            "send_oct": self.output.sent_bytes,
            "send_pend": self.output.writer.backlog_bytes,
            "client_properties": client.properties,
            "user_provided_name": client.properties.get("connection_name"),
        }

    def describe_channels(self) -> Iterable[Json]:
        return ()

    def describe_sessions(self) -> Iterable[Json]:
        return ()

    def describe_consumers(self, queue: str | None) -> Iterable[Json]:
        return ()

    def describe_publishers(self, queue: str | None) -> Iterable[Json]:
        return ()
