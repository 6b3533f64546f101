"""The worker processes of one simulated boot, and the sockets between them."""

from collections import deque
from collections.abc import Mapping
from dataclasses import dataclass, field
from itertools import combinations

import trio

from broker.node.node import Worker
from chaos.sim.network import SimulatedNetwork
from cluster.network import Socket


@dataclass
class WorkerProcess:
    """Tracks one simulated worker, so that it can be killed or frozen alone."""

    worker: Worker
    sockets: list[Socket]  # Those to its siblings, which close when it ends.
    scope: trio.CancelScope = field(default_factory=trio.CancelScope)
    task: trio.lowlevel.Task | None = None

    @property
    def is_ending(self) -> bool:
        """It was killed or has ended. A worker that has not started yet counts too."""
        return self.scope.cancel_called or self.task is None


class SimulatedSiblings:
    """Connects one simulated worker with the others, which run in the same Python process."""

    def __init__(
        self,
        number: int,
        everyone: list["SimulatedSiblings"],
        total: int,
        network: SimulatedNetwork,
    ) -> None:
        self.number, self.total = number, total
        self.sockets: Mapping[int, Socket] = {}
        self._everyone, self._network = everyone, network
        self._handed_over: deque[Socket] = deque()
        self._taker = trio.lowlevel.ParkingLot()

    async def peek(self, socket: Socket) -> bytes:
        await socket.wait_readable()
        return self._network.unread_in(socket)[:1]

    def hand_over(self, number: int, socket: Socket) -> bool:
        taker = self._everyone[number]
        taker._handed_over.append(socket)
        taker._taker.unpark()
        return True

    async def take_over(self) -> Socket:
        while not self._handed_over:
            await self._taker.park()
        return self._handed_over.popleft()


def connect_siblings(network: SimulatedNetwork, ip: str, total: int) -> list[SimulatedSiblings]:
    everyone: list[SimulatedSiblings] = []
    everyone += [SimulatedSiblings(number, everyone, total, network) for number in range(total)]
    for one, other in combinations(everyone, 2):
        here, there = network.socket_pair(ip)
        one.sockets = {**one.sockets, other.number: here}
        other.sockets = {**other.sockets, one.number: there}
    return everyone
