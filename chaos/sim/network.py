"""TCP between simulated hosts, on Trio's clock. The same seed gives the same deliveries."""

import errno
import heapq
import math
import os
from collections import deque
from collections.abc import Sequence
from enum import Enum, auto
from functools import partial
from itertools import count
from random import Random

import trio

from chaos.sim.runtime import VirtualClock
from cluster.network import Address, Listener, Network, Socket
from cluster.poller import OnReadable

_FIRST_EPHEMERAL_PORT = 32768
_SPLIT_PROBABILITY = 0.1
_LOCAL_DELAY_S = 0.0001


class _ControlSegment(Enum):
    """The TCP segments that carry no data."""

    SYN = auto()
    SYN_ACK = auto()
    FIN = auto()
    RST = auto()


class SimulatedNetwork:
    """Carries TCP connections between simulated hosts, and delays, cuts or resets them.

    A sender may be `buffer_bytes` ahead of its reader. On any clock but a `VirtualClock`, data
    moves only while `run` is running.
    """

    def __init__(
        self,
        random: Random,
        *,
        delay_s: float = 0.0002,
        jitter_s: float = 0.0002,
        buffer_bytes: int = 256 << 10,
    ) -> None:
        self.random = random
        self.buffer_bytes = buffer_bytes
        self.default_delay = (delay_s, jitter_s)
        self.dns: dict[str, list[str]] = {}  # The hosts behind each name.
        self._delays: dict[tuple[str, str], tuple[float, float]] = {}
        self._cuts: set[tuple[str, str]] = set()
        self._hosts: dict[str, _Host] = {}  # Those with power, whether or not a process lives.
        # Each entry moves its socket's oldest segment, so jitter cannot reorder a connection.
        self._arrivals: list[tuple[float, int, _Socket]] = []
        self._held: list[_Socket] = []
        self._tie_breakers = count()
        self._sleep = trio.CancelScope()

    async def run(self) -> None:
        arrivals = self._arrivals
        while True:
            with trio.CancelScope(deadline=arrivals[0][0] if arrivals else math.inf) as self._sleep:
                await trio.sleep_forever()
            now = trio.current_time()
            while arrivals and arrivals[0][0] <= now:
                self._arrive(heapq.heappop(arrivals)[2])

    def host(self, ip: str) -> Network:
        """The network as the process at `ip` sees it. After a crash, this makes a new view."""
        if ip not in self._hosts or not self._hosts[ip].is_alive:
            self._hosts[ip] = _Host(self, ip)
            self._release_held()
        return self._hosts[ip]

    def socket_pair(self, ip: str) -> tuple[Socket, Socket]:
        """Two connected sockets on one host, which no fault of the network touches."""
        self.host(ip)
        self.set_delay(ip, ip, _LOCAL_DELAY_S, _LOCAL_DELAY_S)
        one, other = (_Socket(self._hosts[ip], Address(ip, 0), Address(ip, 0)) for _ in range(2))
        one.peer, other.peer = other, one
        return one, other

    @staticmethod
    def unread_in(socket: Socket) -> bytes:
        assert isinstance(socket, _Socket)
        return bytes(socket._received)

    def crash(self, ip: str, reset: bool) -> None:
        """End the process at `ip`. Peers see a reset, or only silence if `reset` is false."""
        host = self._hosts.get(ip)
        if host is not None:
            host.die(reset)
            if not reset:
                del self._hosts[ip]

    def set_delay(
        self, source_ip: str, destination_ip: str, delay_s: float, jitter_s: float = 0.0
    ) -> None:
        """Segments in this one direction take `delay_s`, and up to `jitter_s` more."""
        self._delays[source_ip, destination_ip] = (delay_s, jitter_s)

    def cut(self, source_ip: str, destination_ip: str) -> None:
        """Hold back all segments in this one direction until the cut ends."""
        self._cuts.add((source_ip, destination_ip))

    def uncut(self, source_ip: str, destination_ip: str) -> None:
        self._cuts.discard((source_ip, destination_ip))
        self._release_held()

    def heal(self) -> None:
        """End every cut. What was held flows again."""
        self._cuts.clear()
        self._release_held()

    def reset_connections(self, one_ip: str, other_ip: str) -> None:
        """Reset both ends of every connection between two hosts, and lose what is in flight."""
        for local_ip, remote_ip in ((one_ip, other_ip), (other_ip, one_ip)):
            if local_ip in self._hosts:
                for socket in list(self._hosts[local_ip].sockets):
                    if socket.remote_address.host == remote_ip:
                        socket.in_flight.clear()
                        socket.on_segment(_ControlSegment.RST)
                        socket.transmit(_ControlSegment.RST)  # For an end that is still connecting.

    def schedule(self, sender: "_Socket") -> None:
        delay_s, jitter_s = self._delays.get(sender.route, self.default_delay)
        delay_s += jitter_s * self.random.random()
        if isinstance(clock := trio.lowlevel.current_clock(), VirtualClock):
            clock.call_later(delay_s, partial(self._arrive, sender))
            return
        due = trio.current_time() + delay_s
        heapq.heappush(self._arrivals, (due, next(self._tie_breakers), sender))
        if due < self._sleep.deadline:
            self._sleep.deadline = due

    def _arrive(self, sender: "_Socket") -> None:
        if not sender.in_flight:
            return
        host = self._hosts.get(sender.remote_address.host)
        if host is None or sender.route in self._cuts:
            self._held.append(sender)
            return
        segment = sender.in_flight.popleft()
        if segment is _ControlSegment.SYN:
            host.on_syn(sender)
        elif sender.peer is not None:
            sender.peer.on_segment(segment)

    def _release_held(self) -> None:
        held, self._held = self._held, []
        for sender in held:
            if sender.in_flight:
                self.schedule(sender)


def _error(code: int) -> OSError:
    return OSError(code, os.strerror(code))


class _Host:
    """One process's view of the network, useless once that process has crashed."""

    def __init__(self, network: SimulatedNetwork, ip: str) -> None:
        self.network = network
        self.is_alive = True
        self.sockets: dict[_Socket, None] = {}  # A set would iterate in order of address.
        self.listeners: dict[int, _Listener] = {}
        self._ip = ip
        self._ports = count(_FIRST_EPHEMERAL_PORT)

    async def listen(self, address: Address) -> Listener:
        await trio.lowlevel.checkpoint()
        if not self.is_alive:
            raise _error(errno.ENETDOWN)
        if address.host not in (self._ip, "", "0.0.0.0", "::"):
            raise _error(errno.EADDRNOTAVAIL)
        port = address.port or next(self._ports)
        if port in self.listeners:
            raise _error(errno.EADDRINUSE)
        self.listeners[port] = _Listener(self, Address(self._ip, port))
        return self.listeners[port]

    async def connect(self, address: Address) -> Socket:
        await trio.lowlevel.checkpoint()
        if not self.is_alive:
            raise _error(errno.ENETDOWN)
        socket = _Socket(self, Address(self._ip, next(self._ports)), address)
        try:
            await socket.establish()
        except BaseException:
            socket.in_flight.clear()
            socket.abort()
            raise
        return socket

    async def host_names_behind(self, name: str) -> list[str]:
        await trio.lowlevel.checkpoint()
        if name not in self.network.dns:
            raise OSError(f"{name} is not known")
        return list(self.network.dns[name])

    def on_syn(self, dialler: "_Socket") -> None:
        socket = _Socket(self, dialler.remote_address, dialler.local_address)
        socket.peer, dialler.peer = dialler, socket
        listener = self.listeners.get(socket.local_address.port)
        if listener is None:
            socket.abort()
        else:
            socket.transmit(_ControlSegment.SYN_ACK)
            listener.enqueue(socket)

    def die(self, reset: bool) -> None:
        self.is_alive = False
        for socket in list(self.sockets):
            if reset:
                socket.abort()
            else:
                socket.lose_power()
        for listener in self.listeners.values():
            listener.forget_queue()
        self.listeners.clear()


class _Listener:
    """A simulated listening socket, which queues connections until they are accepted."""

    def __init__(self, host: _Host, address: Address) -> None:
        self.local_address = address
        self._host = host
        self._is_closed = False
        self._queue: deque[_Socket] = deque()
        self._acceptors = trio.lowlevel.ParkingLot()

    async def accept(self) -> Socket:
        """After a crash this waits for ever, since a dead process sees no errors."""
        await trio.lowlevel.checkpoint()
        while not self._queue:
            if self._is_closed:
                raise trio.ClosedResourceError("the listener is closed")
            await self._acceptors.park()
        return self._queue.popleft()

    def close(self) -> None:
        if not self._is_closed:
            self._is_closed = True
            self._host.listeners.pop(self.local_address.port, None)
            while self._queue:
                self._queue.popleft().abort()
            self._acceptors.unpark_all()

    def enqueue(self, socket: "_Socket") -> None:
        self._queue.append(socket)
        self._acceptors.unpark_all()

    def forget_queue(self) -> None:
        self._queue.clear()


class _Socket:
    """One end of a simulated TCP connection, with its buffers and its segments in flight."""

    def __init__(self, host: _Host, local_address: Address, remote_address: Address) -> None:
        self.local_address = local_address
        self.remote_address = remote_address
        self.route = (local_address.host, remote_address.host)
        self.peer: _Socket | None = None
        self.in_flight: deque[bytes | _ControlSegment] = deque()
        self._host = host
        self._network = host.network
        self._window_bytes = host.network.buffer_bytes
        # As in Linux. Waking a writer for less would split a long stream into ever smaller pieces.
        self._writable_bytes = max(1, self._window_bytes // 3)
        self._received = bytearray()
        self._is_established = False
        self._is_at_end = False  # Nothing more will arrive.
        self._is_broken = False  # Nothing more can be sent.
        self._reader = trio.lowlevel.ParkingLot()
        self._writer = trio.lowlevel.ParkingLot()
        host.sockets[self] = None

    async def establish(self) -> None:
        self.transmit(_ControlSegment.SYN)
        while not self._is_established:
            if self._is_broken:
                raise _error(errno.ECONNREFUSED)
            await self._reader.park()

    async def receive(self, max_bytes: int) -> bytes:
        await self.wait_readable()
        return self.try_receive(max_bytes) or b""

    async def wait_readable(self) -> None:
        if self._received or self._is_at_end:
            await trio.lowlevel.checkpoint()
        while not (self._received or self._is_at_end):
            await self._reader.park()

    async def serve_reads(self, on_readable: OnReadable) -> None:
        await self.wait_readable()
        while on_readable():
            await self.wait_readable()

    def try_receive(self, max_bytes: int) -> bytes | None:
        if not (self._received or self._is_at_end):
            return None
        data = bytes(self._received[:max_bytes])
        del self._received[:max_bytes]
        if self.peer is not None:
            self.peer._window_bytes += len(data)
            if self.peer._writer:
                self.peer._writer.unpark_all()
        return data

    def try_send(self, data: bytes | memoryview) -> int:
        if self._is_broken:
            raise _error(errno.EPIPE)
        taken = rest = bytes(data[: self._window_bytes])
        self._window_bytes -= len(taken)
        random = self._network.random
        while len(rest) > 1 and random.random() < _SPLIT_PROBABILITY:
            split = random.randrange(1, len(rest))
            self.transmit(rest[:split])
            rest = rest[split:]
        if rest:
            self.transmit(rest)
        return len(taken)

    def limit_unsent(self, size_bytes: int) -> None:
        """The network's `buffer_bytes` is the limit."""

    def try_send_parts(self, parts: Sequence[bytes | memoryview]) -> int:
        return self.try_send(b"".join(parts))

    async def wait_writable(self) -> None:
        await trio.lowlevel.checkpoint()
        while self._window_bytes < self._writable_bytes and not self._is_broken:
            await self._writer.park()

    def close(self) -> None:
        if not self._is_broken:
            self.transmit(_ControlSegment.RST if self._received else _ControlSegment.FIN)
        self._shut()

    def abort(self) -> None:
        if not self._is_broken:
            self.transmit(_ControlSegment.RST)
        self._shut()

    def lose_power(self) -> None:
        """Some of what was sent had left the machine, and the rest never will."""
        for _ in range(self._network.random.randint(0, len(self.in_flight))):
            self.in_flight.pop()
        self._shut()

    def transmit(self, segment: bytes | _ControlSegment) -> None:
        self.in_flight.append(segment)
        self._network.schedule(self)

    def on_segment(self, segment: bytes | _ControlSegment) -> None:
        if segment is _ControlSegment.RST:
            self._break()
        elif self._is_broken:
            if segment is not _ControlSegment.FIN:
                self.transmit(_ControlSegment.RST)
        elif isinstance(segment, bytes):
            self._received += segment
        elif segment is _ControlSegment.FIN:
            self._is_at_end = True
        else:
            self._is_established = True
        self._reader.unpark_all()

    def _shut(self) -> None:
        self._received.clear()
        self._host.sockets.pop(self, None)
        self._break()

    def _break(self) -> None:
        self._is_at_end = self._is_broken = True
        self._reader.unpark_all()
        self._writer.unpark_all()
