"""Accepts clients, of any protocol."""

from collections.abc import Callable

import trio

from broker.core.admission import AdmissionControl
from broker.core.clients import ClientRegistry
from broker.core.memory import MemoryBudget
from broker.transport.client_info import ClientInfo
from broker.transport.connection import ClientConnection
from broker.transport.descriptors import SocketBudget
from broker.transport.input import SocketInput
from broker.transport.output import SocketOutput
from cluster.network import Listener
from raft.replica import WallClock
from raft.scheduler import BatchScheduler

FrontEnd = Callable[[ClientInfo, SocketInput, SocketOutput], ClientConnection]


class ClientServer:
    """Gives each accepted socket to its protocol's front end, unless the node refuses clients."""

    def __init__(
        self,
        clients: ClientRegistry,
        admission: AdmissionControl,
        sockets: SocketBudget,
        memory: MemoryBudget,
        scheduler: BatchScheduler,
        clock: WallClock,
    ) -> None:
        self._clients, self._admission, self._sockets = clients, admission, sockets
        self._memory, self._scheduler, self._clock = memory, scheduler, clock

    async def run(self, listener: Listener, front_end: FrontEnd) -> None:
        """Returns once the listener is closed and its connections have ended."""
        async with trio.open_nursery() as nursery:
            while True:
                try:
                    socket = await listener.accept()
                except trio.ClosedResourceError:
                    return
                if self._admission.refusal or not self._sockets.take():
                    socket.close()
                    continue
                output = SocketOutput(socket, self._scheduler, self._memory.output)
                client = ClientInfo(socket, self._clock(), self._memory.client_properties_bytes)
                connection = front_end(client, SocketInput(client, self._memory), output)
                self._clients.add(connection)
                nursery.start_soon(self._serve, connection)

    async def _serve(self, connection: ClientConnection) -> None:
        try:
            await connection.run()
        finally:
            self._clients.remove(connection)
            self._sockets.release()
