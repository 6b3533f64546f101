"""Connects the worker processes of a real node by Unix sockets, which are made before they fork."""

import socket
from collections.abc import Mapping
from contextlib import suppress
from itertools import combinations

import trio

from cluster.network import LocalNetwork, LocalSocket, Socket

_BUFFER_BYTES = 1 << 20


class SiblingSockets:
    """Holds both ends of every socket between workers, until each process has taken its own."""

    def __init__(self, total: int) -> None:
        self.total = total
        self.links: dict[tuple[int, int], socket.socket] = {}  # By its owner and the other end.
        self.handovers: dict[tuple[int, int], socket.socket] = {}
        for one, other in combinations(range(total), 2):
            self.links[one, other], self.links[other, one] = socket.socketpair()
        for number in range(1, total):
            self.handovers[0, number], self.handovers[number, 0] = socket.socketpair()

    def close_all_but(self, number: int | None) -> None:
        """A worker's end is noticed only once no other process has its sockets."""
        for ends in (self.links, self.handovers):
            for key in [key for key in ends if key[0] != number]:
                ends.pop(key).close()


class LocalSiblings:
    """Gives one worker process its links, and passes the descriptors of accepted connections."""

    def __init__(self, number: int, ends: SiblingSockets, network: LocalNetwork) -> None:
        self.number, self.total, self._network = number, ends.total, network
        self.sockets: Mapping[int, Socket] = {
            other: network.wrap(raw) for (_, other), raw in ends.links.items()
        }
        for raw in ends.links.values():
            with suppress(OSError):  # The default would only make bulk transfers slower.
                raw.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, _BUFFER_BYTES)
        self._handovers = {other: raw for (_, other), raw in ends.handovers.items()}
        for raw in self._handovers.values():
            raw.setblocking(False)

    async def peek(self, accepted: Socket) -> bytes:
        while True:
            await accepted.wait_readable()
            try:
                return _raw(accepted).recv(1, socket.MSG_PEEK)
            except BlockingIOError:
                continue
            except OSError:
                return b""

    def hand_over(self, number: int, accepted: Socket) -> bool:
        try:
            socket.send_fds(self._handovers[number], [b"."], [_raw(accepted).fileno()])
        except OSError:
            return False
        accepted.close()
        return True

    async def take_over(self) -> Socket:
        channel = self._handovers[0]
        while True:
            await trio.lowlevel.wait_readable(channel)
            with suppress(OSError):  # No descriptor is free, or the client has gone.
                data, descriptors, _, _ = socket.recv_fds(channel, 1, 1)
                if not data:
                    await trio.sleep_forever()  # The link to the primary reports its end.
                if descriptors:
                    return self._network.wrap(socket.socket(fileno=descriptors[0]))


def _raw(accepted: Socket) -> socket.socket:
    assert isinstance(accepted, LocalSocket)
    return accepted.raw
