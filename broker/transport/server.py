"""Accepts clients, of any protocol."""

from collections.abc import Callable
from contextlib import suppress

import trio
from structlog.typing import FilteringBoundLogger

from broker.core.admission import AdmissionControl
from broker.core.clients import ClientRegistry
from broker.core.memory import MemoryBudget
from broker.transport.client_info import ClientInfo
from broker.transport.connection import ClientConnection
from broker.transport.descriptors import SocketBudget
from broker.transport.input import SocketInput
from broker.transport.output import SocketOutput
from broker.transport.proxy import ProxyHeaderError, read_header
from broker.transport.terms import ClientTerms
from broker.transport.tls import without_tls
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
        log: FilteringBoundLogger,
    ) -> None:
        self._clients, self._admission, self._sockets = clients, admission, sockets
        self._memory, self._scheduler, self._clock, self._log = memory, scheduler, clock, log

    async def run(self, listener: Listener, front_end: FrontEnd, terms: ClientTerms) -> None:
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
                client = ClientInfo(
                    socket, self._clock(), self._memory.client_properties_bytes, terms
                )
                if terms.expects_proxy_header:
                    nursery.start_soon(self._serve_proxied, client, front_end)
                else:
                    nursery.start_soon(self._serve, self._connect(client, front_end))

    def _connect(self, client: ClientInfo, front_end: FrontEnd) -> ClientConnection:
        output = SocketOutput(client.socket, self._scheduler, self._memory.output)
        connection = front_end(client, SocketInput(client, self._memory), output)
        self._clients.add(connection)
        return connection

    async def _serve(self, connection: ClientConnection) -> None:
        try:
            await connection.run()
        finally:
            self._clients.remove(connection)
            self._sockets.release()

    async def _serve_proxied(self, client: ClientInfo, front_end: FrontEnd) -> None:
        is_admitted = False
        try:
            with trio.move_on_after(client.terms.handshake_timeout_s), suppress(ConnectionError):
                client.proxied = await read_header(without_tls(client.socket))
                is_admitted = not self._admission.refusal
        except ProxyHeaderError as error:
            self._log.warning("connection refused", connection=client.name, cause=str(error))
        finally:
            if not is_admitted:
                client.socket.close()
                self._sockets.release()
        if is_admitted:
            await self._serve(self._connect(client, front_end))
