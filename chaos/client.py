"""pika, driven by Trio through the network seam, so that it runs on real and simulated clusters.

pika's base connection class does no I/O. Nothing here uses threads, real time or randomness.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import AbstractAsyncContextManager, asynccontextmanager, contextmanager
from typing import Any, NamedTuple, TypeVar

import pika
import pika.connection
import pika.exceptions
import trio
from pika.channel import Channel

from cluster.network import MAX_RECEIVE_BYTES, Address, Network, Socket, SocketWriter

_HEARTBEAT_S = 10


class Login(NamedTuple):
    """A user's name and password."""

    user: str
    password: str


GUEST = Login("guest", "guest")


class ConnectionLost(Exception):
    """The connection or its channel has ended, or the broker took too long to answer."""

    def __init__(self, reason: str, reply_code: int = 0) -> None:
        super().__init__(reason)
        self.reply_code = reply_code


class BaseClient(ABC):
    """Lets a client of any protocol wait for replies, and notice a stalled or lost connection."""

    def __init__(self, socket: Socket, login: Login, stall_s: float, nursery: trio.Nursery) -> None:
        self._stall_s = stall_s
        self._loss: ConnectionLost | None = None
        self._waiters = trio.lowlevel.ParkingLot()
        nursery.start_soon(self._read, socket)

    @abstractmethod
    async def _open(self) -> None: ...

    @abstractmethod
    async def _read(self, socket: Socket) -> None: ...

    @abstractmethod
    def _flush(self) -> None: ...

    async def until(self, condition: Callable[[], object], what: str) -> None:
        """Wait for `condition`. Raises ConnectionLost if that takes longer than `stall_s`."""
        await self.pause(self._stall_s, condition)
        if not condition():
            raise ConnectionLost(f"waited {self._stall_s:g} s for {what}")

    async def pause(self, seconds: float, unless: Callable[[], object] = lambda: False) -> None:
        self._flush()
        with trio.move_on_after(seconds):
            await trio.lowlevel.checkpoint()
            while self._loss is None and not unless():
                await self._waiters.park()
        self._raise_if_lost()

    def _raise_if_lost(self) -> None:
        if self._loss is not None:
            raise self._loss


C = TypeVar("C", bound=BaseClient)


class Client(BaseClient):
    """An AMQP 0-9-1 client with one connection and one channel.

    Use `channel` as in pika, then wait with these methods. Output is buffered until the next wait.
    Each wait raises ConnectionLost once the channel has closed.
    """

    channel: Channel

    def __init__(self, socket: Socket, login: Login, stall_s: float, nursery: trio.Nursery) -> None:
        super().__init__(socket, login, stall_s, nursery)
        self._was_empty: bool | None = None
        self._may_read = trio.Event()
        self._may_read.set()
        self._connection = _Connection(socket, login, nursery, self._on_closed)

    async def call(self, method: Callable[..., object], *arguments: Any, **keywords: Any) -> Any:
        """Run a synchronous method, as in `call(channel.queue_purge, "q")`. Returns its reply."""
        self._raise_if_lost()
        replies: list[Any] = []
        method(*arguments, callback=replies.append, **keywords)
        await self.until(lambda: replies, method.__name__)
        return replies[0].method

    async def get(self, queue: str, on_message: Callable[..., object]) -> bool:
        """basic.get. `on_message` is as for basic_consume. Returns whether there was a message."""
        self._raise_if_lost()
        self._was_empty = None

        def on_get_ok(*delivery: Any) -> None:
            self._was_empty = False
            on_message(*delivery)

        self.channel.basic_get(queue, on_get_ok)
        await self.until(lambda: self._was_empty is not None, "basic_get")
        return not self._was_empty

    @contextmanager
    def not_reading(self) -> Iterator[None]:
        """Meanwhile, what the broker sends stays in the socket."""
        self._may_read = trio.Event()
        try:
            yield
        finally:
            self._may_read.set()

    async def close(self) -> None:
        """Close cleanly. Leaving `connect` without this drops the socket, as a crash would."""
        self._raise_if_lost()
        self._connection.close()
        await self.until(lambda: self._connection.is_closed, "connection_close")

    async def _open(self) -> None:
        await self.until(lambda: self._connection.is_open, "the handshake")
        self.channel = self._connection.channel()
        self.channel.add_on_close_callback(self._on_closed)
        await self.until(lambda: self.channel.is_open, "channel_open")
        self.channel.add_on_cancel_callback(self._on_cancel)
        self.channel.add_callback(self._on_get_empty, [pika.spec.Basic.GetEmpty], one_shot=False)

    async def _read(self, socket: Socket) -> None:
        while data := await socket.receive(MAX_RECEIVE_BYTES):
            if not self._may_read.is_set():
                await self._may_read.wait()
            self._connection.receive(data)
            self._waiters.unpark_all()
        self._connection.on_hang_up()

    def _flush(self) -> None:
        self._connection.flush()

    def _on_get_empty(self, _frame: object) -> None:
        self._was_empty = True

    def _on_cancel(self, _frame: object) -> None:
        self._loss = self._loss or ConnectionLost("the broker cancelled the consumer")

    def _on_closed(self, _source: object, error: Exception) -> None:
        errors = pika.exceptions
        if not isinstance(error, errors.ChannelClosedByClient | errors.ConnectionClosedByClient):
            code = getattr(error, "reply_code", 0)
            reason = f"{code} {getattr(error, 'reply_text', '')}" if code else repr(error)
            self._loss = self._loss or ConnectionLost(reason, code)
        self._waiters.unpark_all()


def connect(
    network: Network, address: Address, login: Login = GUEST, stall_s: float = 10
) -> AbstractAsyncContextManager[Client]:
    return connect_as(Client, network, address, login, stall_s)


@asynccontextmanager
async def connect_as(
    kind: type[C], network: Network, address: Address, login: Login, stall_s: float
) -> AsyncIterator[C]:
    """Open a client of the class `kind`. Any exit closes its socket.

    ConnectionLost is raised as it is, and not inside an exception group.
    """
    try:
        with trio.fail_after(stall_s):
            socket = await network.connect(address)
    except (OSError, trio.TooSlowError) as error:
        raise ConnectionLost(f"cannot connect to {address}: {error!r}") from error
    loss = None
    try:
        async with trio.open_nursery() as nursery:
            try:
                client = kind(socket, login, stall_s, nursery)
                await client._open()
                yield client
            except ConnectionLost as error:
                loss = error
            nursery.cancel_scope.cancel()
    finally:
        socket.close()
    if loss is not None:
        raise loss


class _Connection(pika.connection.Connection):
    """Adapts pika's connection to a `Socket` and to Trio's timers."""

    def __init__(
        self,
        socket: Socket,
        login: Login,
        nursery: trio.Nursery,
        on_closed: Callable[[object, Exception], None],
    ) -> None:
        self._socket = socket
        self._nursery = nursery
        self._writer = SocketWriter(socket)
        self._output: list[bytes] = []
        self._is_hanging_up = False
        credentials = pika.PlainCredentials(*login)
        parameters = pika.ConnectionParameters(credentials=credentials, heartbeat=_HEARTBEAT_S)
        super().__init__(parameters, None, on_closed, on_closed)
        nursery.start_soon(self._writer.run)

    def receive(self, data: bytes) -> None:
        self._on_data_available(data)
        self.flush()

    def flush(self) -> None:
        self._writer.send(b"".join(self._output))
        self._output.clear()

    def on_hang_up(self) -> None:
        lost = pika.exceptions.StreamLostError("the broker hung up")
        self._on_stream_terminated(None if self._is_hanging_up else lost)

    def _adapter_connect_stream(self) -> None:
        self._on_stream_connected()

    def _adapter_disconnect_stream(self) -> None:
        self._is_hanging_up = True
        self.flush()
        self._socket.close()

    def _adapter_emit_data(self, data: bytes) -> None:
        self._output.append(data)

    def _adapter_call_later(self, delay: float, callback: Callable[[], Any]) -> object:
        timer = trio.CancelScope()

        async def wait_then_call() -> None:
            with timer:
                await trio.sleep(delay)
            if not timer.cancel_called:
                callback()
                self.flush()

        self._nursery.start_soon(wait_then_call)
        return timer

    def _adapter_remove_timeout(self, timeout_id: object) -> None:
        assert isinstance(timeout_id, trio.CancelScope)
        timeout_id.cancel()

    def _adapter_add_callback_threadsafe(self, callback: Callable[..., Any]) -> None:
        self._adapter_call_later(0, callback)
