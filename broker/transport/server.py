"""Accepts clients, of any protocol."""

from collections.abc import Callable

import trio

from broker.core.admission import AdmissionControl
from broker.core.clients import ClientRegistry
from broker.transport.client_info import ClientInfo
from broker.transport.connection import ClientConnection
from broker.transport.descriptors import SocketBudget
from broker.transport.output import SocketOutput
from cluster.network import Listener
from raft.replica import WallClock
from raft.scheduler import BatchScheduler

FrontEnd = Callable[[ClientInfo, SocketOutput], ClientConnection]


class ClientServer:
    """Gives each accepted socket to its protocol's front end, unless the node refuses clients."""

    def __init__(
        self,
        clients: ClientRegistry,
        admission: AdmissionControl,
        sockets: SocketBudget,
        scheduler: BatchScheduler,
        clock: WallClock,
    ) -> None:
        self._clients, self._admission, self._sockets = clients, admission, sockets
        self._scheduler, self._clock = scheduler, clock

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
                output = SocketOutput(socket, self._scheduler)
                connection = front_end(ClientInfo(socket, self._clock()), output)
                self._clients.add(connection)
                nursery.start_soon(self._serve, connection)

    async def _serve(self, connection: ClientConnection) -> None:
        try:
            await connection.run()
        finally:
            self._clients.remove(connection)
            self._sockets.release()
