"""Shares a node's ports. The primary accepts every connection, and hands some to other workers.

SO_REUSEPORT would not do. It cannot send a peer to the worker that it wants, it spreads a few
clients unevenly, and it would let a second node listen on the same port by mistake.
"""

from collections import deque
from itertools import cycle

import trio

from cluster.links.connector import MAX_PENDING_HANDSHAKES, WORKER_PREFIX
from cluster.network import Address, Listener, Socket
from cluster.workers.siblings import Siblings

FIRST_BYTE_TIMEOUT_S = 5
MAX_WAITING = 4096  # For each port, as in a listening socket's backlog.


class QueueListener:
    """Offers connections that were accepted elsewhere, as if it listened on their port."""

    def __init__(self, address: Address) -> None:
        self.local_address = address
        self._waiting: deque[Socket] = deque()
        self._acceptor = trio.lowlevel.ParkingLot()
        self._is_closed = False

    def add(self, socket: Socket) -> None:
        if self._is_closed or len(self._waiting) >= MAX_WAITING:
            socket.close()
        else:
            self._waiting.append(socket)
            self._acceptor.unpark()

    async def accept(self) -> Socket:
        await trio.lowlevel.checkpoint()
        while not self._waiting:
            if self._is_closed:
                raise trio.ClosedResourceError("the listener is closed")
            await self._acceptor.park()
        return self._waiting.popleft()

    def close(self) -> None:
        self._is_closed = True
        while self._waiting:
            self._waiting.pop().close()
        self._acceptor.unpark_all()


class RoundRobinListener:
    """Gives a port's clients to the workers in turn, and accepts those that stay on the primary."""

    def __init__(self, listener: Listener, siblings: Siblings) -> None:
        self.local_address, self.close = listener.local_address, listener.close
        self._listener, self._siblings = listener, siblings
        self._numbers = cycle(range(siblings.total))

    async def accept(self) -> Socket:
        while True:
            socket, number = await self._listener.accept(), next(self._numbers)
            if not (number and self._siblings.hand_over(number, socket)):
                return socket


class PeerDispatcher:
    """Gives each connection on the cluster port to the worker that its first byte names."""

    def __init__(self, listener: Listener, siblings: Siblings) -> None:
        self.own = QueueListener(listener.local_address)
        self._listener, self._siblings = listener, siblings
        self._silent: dict[Socket, None] = {}  # Those that have sent nothing yet, oldest first.

    async def run(self) -> None:
        async with trio.open_nursery() as nursery:
            while True:
                socket = await self._listener.accept()
                if len(self._silent) >= MAX_PENDING_HANDSHAKES:
                    oldest = next(iter(self._silent))
                    del self._silent[oldest]
                    oldest.close()
                self._silent[socket] = None
                nursery.start_soon(self._dispatch, socket)

    async def _dispatch(self, socket: Socket) -> None:
        is_taken = False
        try:
            with trio.move_on_after(FIRST_BYTE_TIMEOUT_S):
                if first := await self._siblings.peek(socket):
                    is_taken = self._give(socket, first[0] - WORKER_PREFIX)
        finally:
            self._silent.pop(socket, None)
            if not is_taken:
                socket.close()

    def _give(self, socket: Socket, number: int) -> bool:
        if not 0 < number < self._siblings.total:
            self.own.add(socket)
            return True
        socket.try_receive(1)
        return self._siblings.hand_over(number, socket)


async def take_over_forever(siblings: Siblings, listeners: list[QueueListener]) -> None:
    """Sort the connections that the primary hands over by the port on which they arrived."""
    by_port = {listener.local_address.port: listener for listener in listeners}
    while True:
        socket = await siblings.take_over()
        by_port[socket.local_address.port].add(socket)
