"""The interface to TCP, which the simulator replaces, and its implementation on real sockets."""

import errno
import socket
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from ipaddress import IPv6Address
from typing import Any, NamedTuple, Protocol, Self

import trio

from cluster.poller import OnReadable, SocketPoller
from storage.files import skip_bytes

MAX_RECEIVE_BYTES = 1 << 20
MAX_SENT_PARTS = 64
_COALESCE_BYTES = 64 << 10
_MAX_UNSENT_LIMIT_BYTES = 1 << 30  # The option is a C int.
# A Python that was built on an old Linux, as conda-forge's is, lacks the name.
_TCP_NOTSENT_LOWAT: int = getattr(socket, "TCP_NOTSENT_LOWAT", 25)
_LISTEN_BACKLOG = 4096
_ACCEPT_RETRY_S = 0.1
_LIVENESS_OPTIONS = {
    "SO_KEEPALIVE": 1,
    "TCP_KEEPIDLE": 20,
    "TCP_KEEPINTVL": 5,
    "TCP_USER_TIMEOUT": 30_000,
}
_WILDCARD_HOSTS = ("", "0.0.0.0", "::")
_OUT_OF_RESOURCES = (errno.EMFILE, errno.ENFILE, errno.ENOBUFS, errno.ENOMEM)


class Address(NamedTuple):
    """A host and a TCP port."""

    host: str
    port: int

    @classmethod
    def parse(cls, text: str) -> Self:
        """Read `HOST:PORT` or `[IPV6]:PORT`. Anything else raises ValueError."""
        host, _, port = text.rpartition(":")
        if host.startswith("[") and host.endswith("]"):
            host = canonical_host(host[1:-1])
        elif ":" in host:
            raise ValueError(f"{text!r} needs brackets around its IPv6 host, as in [::1]:5672")
        if not host or not (port.isascii() and port.isdigit()):
            raise ValueError(f"{text!r} is not an address of the form HOST:PORT")
        if int(port) > 65535:
            raise ValueError(f"the port of {text!r} is above 65535")
        return cls(host, int(port))

    def __str__(self) -> str:
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"


def canonical_host(host: str) -> str:
    """An IPv6 address has many spellings, and this gives its shortest."""
    try:
        return str(IPv6Address(host))
    except ValueError:
        return host


class Readable(Protocol):
    """The reading half of a connection."""

    async def wait_readable(self) -> None:
        """Wait until `try_receive` may have something. Always yields."""

    def try_receive(self, max_bytes: int) -> bytes | None:
        """Returns None if there are no bytes yet, and b"" after EOF, a reset or `close`."""

    async def serve_reads(self, on_readable: OnReadable) -> None:
        """Call `on_readable` whenever `try_receive` may have something, until it returns False.

        It is like a loop around `wait_readable`, but need not wake the task each time.
        """


class Socket(Readable, Protocol):
    """One TCP connection, for one reading and one writing task. Cancellation loses no data."""

    @property
    def local_address(self) -> Address: ...

    @property
    def remote_address(self) -> Address: ...

    async def receive(self, max_bytes: int) -> bytes:
        """Wait for some bytes. Returns b"" after EOF, a reset or `close`. Always yields."""

    def try_send(self, data: bytes | memoryview) -> int:
        """Send what fits without blocking and say how much. Raises OSError when broken."""

    def try_send_parts(self, parts: Sequence[bytes | memoryview]) -> int:
        """As `try_send` for up to MAX_SENT_PARTS parts, end to end."""

    async def wait_writable(self) -> None:
        """Wait until `try_send` would take something, or raise."""

    def limit_unsent(self, size_bytes: int) -> None:
        """Let the kernel queue only about this much beyond what is on its way."""

    def close(self) -> None:
        """Hang up and wake whoever waits. May be called again."""


class Listener(Protocol):
    """A listening TCP socket."""

    @property
    def local_address(self) -> Address: ...

    async def accept(self) -> Socket:
        """Wait for a connection. Raises trio.ClosedResourceError after `close`."""

    def close(self) -> None: ...


class Network(Protocol):
    """Opens listeners and connections.

    All methods raise OSError. Callers set the deadline of `connect`.
    """

    async def listen(self, address: Address) -> Listener: ...

    async def connect(self, address: Address) -> Socket: ...

    async def host_names_behind(self, name: str) -> list[str]:
        """The reverse records of all addresses of `name`. One that has none is left out."""


class SocketWriter:
    """Writes to a socket without blocking, and queues what the socket does not take.

    Its owner must keep `backlog_bytes` within a limit.
    """

    def __init__(self, socket: Socket) -> None:
        self.backlog_bytes = 0
        self.is_broken = False
        # Called from `run`, never from `send`, each time that a backlog has emptied.
        self.on_drained: Callable[[], object] | None = None
        # Called from `run` whenever a backlog may have shrunk, and when it ends.
        self.on_progress: Callable[[], object] = lambda: None
        self._socket = socket
        self._backlog: deque[bytes | memoryview] = deque()
        self._writer = trio.lowlevel.ParkingLot()
        self._drainers = trio.lowlevel.ParkingLot()

    def send(self, data: bytes) -> None:
        """Never blocks or raises. Once the socket is broken, data is dropped."""
        if self._backlog:
            self._backlog.append(data)
            self.backlog_bytes += len(data)
        elif data and not self.is_broken:
            sent_bytes = self._try_send(data)
            if sent_bytes < len(data) and not self.is_broken:
                self._backlog.append(memoryview(data)[sent_bytes:])
                self.backlog_bytes = len(data) - sent_bytes
                self._writer.unpark()

    def send_parts(self, parts: Sequence[bytes | memoryview]) -> None:
        """As `send` of the joined parts. Of a few, it copies only what the socket does not take."""
        if self._backlog or self.is_broken or len(parts) > MAX_SENT_PARTS:
            self.send(b"".join(parts))
            return
        try:
            sent_bytes = self._socket.try_send_parts(parts)
        except OSError:
            self._break()
        else:
            if rest := skip_bytes(parts, sent_bytes):
                self.send_each([b"".join(rest)])  # A part may keep a far larger buffer alive.

    def send_each(self, parts: Iterable[bytes | memoryview]) -> None:
        """As `send`, but it leaves the parts to `run`, and so need not join them."""
        if not self.is_broken:
            for part in parts:
                self._backlog.append(part)
                self.backlog_bytes += len(part)
            self._writer.unpark()

    async def run(self) -> None:
        """Write backlogs until a write fails. Any exit drops the rest, so close the socket then."""
        try:
            while not self.is_broken:
                if self._backlog:
                    await self._socket.wait_writable()
                    self._flush()
                    self.on_progress()
                else:
                    await self._writer.park()
        finally:
            self._break()
            self.on_progress()

    async def drain(self) -> None:
        """Wait until the backlog is empty or the socket broken. Yields only if it must wait."""
        while self._backlog:
            await self._drainers.park()

    def _flush(self) -> None:
        while self._backlog:
            data = self._take_from_backlog()
            sent_bytes = self._try_send(data)
            if self.is_broken:
                return
            self.backlog_bytes -= sent_bytes
            if sent_bytes < len(data):
                self._backlog.appendleft(memoryview(data)[sent_bytes:])
                return
        self._drainers.unpark_all()
        if self.on_drained is not None:
            self.on_drained()

    def _take_from_backlog(self) -> bytes | memoryview:
        """Small pieces share a system call; large ones are not copied."""
        pieces = [self._backlog.popleft()]
        size_bytes = len(pieces[0])
        while self._backlog and size_bytes + len(self._backlog[0]) <= _COALESCE_BYTES:
            pieces.append(self._backlog.popleft())
            size_bytes += len(pieces[-1])
        return pieces[0] if len(pieces) == 1 else b"".join(pieces)

    def _try_send(self, data: bytes | memoryview) -> int:
        try:
            return self._socket.try_send(data)
        except OSError:
            self._break()
            return 0

    def _break(self) -> None:
        self.is_broken = True
        self._backlog.clear()
        self.backlog_bytes = 0
        self._writer.unpark()
        self._drainers.unpark_all()


class LocalNetwork:
    """Opens real sockets. Connections come from `bind_host`, unless that is a wildcard."""

    def __init__(
        self, bind_host: str, poller: SocketPoller | None = None, probes_peers: bool = False
    ) -> None:
        """With `probes_peers`, TCP ends a dialled connection that is dead for half a minute."""
        self._dialling_options = _LIVENESS_OPTIONS if probes_peers else {}
        self._bind_host, self._poller = bind_host, poller or SocketPoller()
        # Shared by all sockets: a plain recv would map and unmap `max_bytes` at every call.
        self._scratch = memoryview(bytearray(MAX_RECEIVE_BYTES))

    async def listen(self, address: Address) -> Listener:
        await trio.lowlevel.checkpoint()
        raw = listening_socket(address, _LISTEN_BACKLOG)
        return _LocalListener(raw, self._scratch, self._poller)

    def wrap(self, raw: socket.socket) -> Socket:
        """Take over a connected socket. Raises OSError if it has been reset."""
        return LocalSocket(raw, raw.getpeername(), self._scratch, self._poller)

    async def connect(self, address: Address) -> Socket:
        failure = OSError(f"{address.host} has no address")
        for family, target in await _resolve(*address):
            try:
                return await self._connect_to(family, target)
            except OSError as error:
                failure = error
        raise failure

    async def host_names_behind(self, name: str) -> list[str]:
        hosts = []
        for _, target in await _resolve(name, 0):
            try:
                hosts.append((await trio.socket.getnameinfo(target, socket.NI_NAMEREQD))[0])
            except socket.gaierror as error:
                if error.errno != socket.EAI_NONAME:  # After a passing fault, no list is whole.
                    raise
        return hosts

    async def _connect_to(self, family: socket.AddressFamily, target: Any) -> Socket:
        with trio.socket.socket(family) as dialler:
            # Otherwise this connection's TIME_WAIT could keep a listener off its port.
            dialler.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            for name, value in self._dialling_options.items():
                level = socket.SOL_SOCKET if name.startswith("SO_") else socket.IPPROTO_TCP
                if hasattr(socket, name):  # Only Linux has them all.
                    dialler.setsockopt(level, getattr(socket, name), value)
            if self._bind_host not in _WILDCARD_HOSTS:
                await dialler.bind((self._bind_host, 0))
            await dialler.connect(target)
            if dialler.getsockname() == dialler.getpeername():
                # TCP connects a socket to itself when it is given the very port that it dials.
                raise ConnectionRefusedError(errno.ECONNREFUSED, "Connection refused")
            raw = socket.socket(fileno=dialler.detach())
            return LocalSocket(raw, target, self._scratch, self._poller)


def listening_socket(address: Address, backlog: int) -> socket.socket:
    """The host :: means every address, also on a machine that has only IPv4. Raises OSError."""
    host = address.host or "0.0.0.0"
    if host == "::" and not socket.has_dualstack_ipv6():
        host = "0.0.0.0"
    try:
        found = socket.getaddrinfo(host, address.port, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise OSError(f"{host!r} is not a valid host name") from error
    family, _, _, _, target = min(found, key=lambda entry: entry[0])  # IPv4, as peers try first.
    return socket.create_server(target, family=family, backlog=backlog, dualstack_ipv6=host == "::")


async def _resolve(host: str, port: int) -> list[tuple[socket.AddressFamily, Any]]:
    """The socket addresses of a host, IPv4 first."""
    try:
        found = await trio.socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    except UnicodeError as error:
        raise OSError(f"{host!r} is not a valid host name") from error
    return [(entry[0], entry[4]) for entry in sorted(found, key=lambda entry: entry[0])]


def _address_of(name: Any) -> Address:
    host, port = name[:2] if name else ("", 0)  # The ends of a socket pair have none.
    # A listener on :: shows an IPv4 client as ::ffff:10.0.0.1.
    return Address(host.removeprefix("::ffff:") if "." in host else host, port)


def _close(raw: socket.socket) -> None:
    if raw.fileno() != -1:
        trio.lowlevel.notify_closing(raw)
        raw.close()


class LocalSocket:
    """A connection on a real, non-blocking socket."""

    def __init__(
        self, raw: socket.socket, remote: Any, scratch: memoryview, poller: SocketPoller
    ) -> None:
        raw.setblocking(False)
        with suppress(OSError):  # Some systems refuse this once the peer has reset.
            raw.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.local_address, self.remote_address = (
            _address_of(raw.getsockname()),
            _address_of(remote),
        )
        self.raw = raw
        self._scratch, self._poller = scratch, poller

    async def receive(self, max_bytes: int) -> bytes:
        # Waiting first yields exactly once, and avoids a recv that would find nothing.
        while (descriptor := self.raw.fileno()) != -1:
            try:
                await trio.lowlevel.wait_readable(descriptor)
            except trio.ClosedResourceError:
                break
            if (data := self.try_receive(max_bytes)) is not None:
                return data
        await trio.lowlevel.checkpoint()
        return b""

    async def wait_readable(self) -> None:
        if (descriptor := self.raw.fileno()) == -1:
            await trio.lowlevel.checkpoint()
            return
        with suppress(trio.ClosedResourceError):
            await trio.lowlevel.wait_readable(descriptor)

    async def serve_reads(self, on_readable: OnReadable) -> None:
        is_done = False
        while not is_done:
            if self._poller.is_running and (descriptor := self.raw.fileno()) != -1:
                is_done = await self._poller.serve(descriptor, on_readable)
            else:
                await self.wait_readable()
                is_done = not on_readable()

    def try_receive(self, max_bytes: int) -> bytes | None:
        try:
            size_bytes = self.raw.recv_into(self._scratch, min(max_bytes, MAX_RECEIVE_BYTES))
        except BlockingIOError:
            return None
        except OSError:
            return b""
        return self._scratch[:size_bytes].tobytes()

    def try_send(self, data: bytes | memoryview) -> int:
        try:
            return self.raw.send(data)
        except BlockingIOError:
            return 0

    def try_send_parts(self, parts: Sequence[bytes | memoryview]) -> int:
        try:
            return self.raw.sendmsg(parts)
        except BlockingIOError:
            return 0

    async def wait_writable(self) -> None:
        if self.raw.fileno() == -1:
            await trio.lowlevel.checkpoint()
            return
        with suppress(trio.ClosedResourceError):
            await trio.lowlevel.wait_writable(self.raw)

    def limit_unsent(self, size_bytes: int) -> None:
        with suppress(OSError):
            size_bytes = min(size_bytes, _MAX_UNSENT_LIMIT_BYTES)
            self.raw.setsockopt(socket.IPPROTO_TCP, _TCP_NOTSENT_LOWAT, size_bytes)

    def close(self) -> None:
        self._poller.release(self.raw.fileno())
        _close(self.raw)


class _LocalListener:
    """Accepts connections on a real socket, and waits when descriptors run out."""

    def __init__(self, raw: socket.socket, scratch: memoryview, poller: SocketPoller) -> None:
        raw.setblocking(False)
        self.local_address = Address(*raw.getsockname()[:2])
        self._raw = raw
        self._scratch, self._poller = scratch, poller

    async def accept(self) -> Socket:
        while self._raw.fileno() != -1:
            await trio.lowlevel.wait_readable(self._raw)
            try:
                raw, remote = self._raw.accept()
                return LocalSocket(raw, remote, self._scratch, self._poller)
            except OSError as error:  # Other errors concern only the one failed connection.
                if error.errno in _OUT_OF_RESOURCES:
                    await trio.sleep(_ACCEPT_RETRY_S)
        raise trio.ClosedResourceError("the listener is closed")

    def close(self) -> None:
        _close(self._raw)
