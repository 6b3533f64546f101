"""Accepts clients, of any protocol."""

from collections.abc import Callable
from contextlib import suppress

import trio
from structlog.typing import FilteringBoundLogger

from broker.auth.credentials import Principal
from broker.core.admission import AdmissionControl
from broker.core.clients import ClientRegistry
from broker.core.memory import MemoryBudget
from broker.transport.client_info import ClientInfo
from broker.transport.connection import ClientConnection
from broker.transport.descriptors import SocketBudget
from broker.transport.input import SocketInput
from broker.transport.output import SocketOutput
from broker.transport.proxy import read_header
from broker.transport.terms import ClientTerms, PreambleError
from broker.transport.tls import without_tls
from cluster.network import Listener, Readable, Socket
from raft.replica import WallClock
from raft.scheduler import BatchScheduler

FrontEnd = Callable[[ClientInfo, SocketInput, SocketOutput], ClientConnection]
_Ends = tuple[Readable, SocketOutput]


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
                if terms.expects_proxy_header or terms.websocket or terms.header_bytes:
                    nursery.start_soon(self._serve_after_preamble, client, front_end)
                else:
                    connection = self._connect(client, front_end, *self._plain_ends(client))
                    nursery.start_soon(self._serve, connection)

    def serve_bridge(
        self, nursery: trio.Nursery, front_end: FrontEnd, socket: Socket, principal: Principal
    ) -> str | None:
        """Serve one of this node's own bridges, which has logged in. Or return why not."""
        if self._admission.refusal or not self._sockets.take():
            return self._admission.refusal or "this node has too many connections"
        client = ClientInfo(socket, self._clock(), self._memory.client_properties_bytes)
        client.principal = principal
        nursery.start_soon(self._serve, self._connect(client, front_end, *self._plain_ends(client)))
        return None

    def _plain_ends(self, client: ClientInfo) -> _Ends:
        return client.socket, SocketOutput(client.socket, self._scheduler, self._memory.output)

    def _connect(
        self, client: ClientInfo, front_end: FrontEnd, reader: Readable, output: SocketOutput
    ) -> ClientConnection:
        connection = front_end(client, SocketInput(client, self._memory, reader), output)
        self._clients.add(connection)
        return connection

    async def _serve(self, connection: ClientConnection) -> None:
        try:
            await connection.run()
        finally:
            self._clients.remove(connection)
            self._sockets.release()

    async def _serve_after_preamble(self, client: ClientInfo, front_end: FrontEnd) -> None:
        ends = None
        try:
            with trio.move_on_after(client.terms.handshake_timeout_s), suppress(ConnectionError):
                ends = await self._read_preamble(client)
        except PreambleError as error:
            self._log.warning("connection refused", connection=client.name, cause=str(error))
        finally:
            if ends is None:
                client.socket.close()
                self._sockets.release()
        if ends:
            await self._serve(self._connect(client, front_end, *ends))

    async def _read_preamble(self, client: ClientInfo) -> _Ends | None:
        """Read what precedes a front end. Returns None if the node now refuses clients."""
        terms = client.terms
        if terms.expects_proxy_header:
            client.proxied = await read_header(without_tls(client.socket))
        while missing_bytes := terms.header_bytes - len(client.header):
            if not (data := await client.socket.receive(missing_bytes)):
                return None
            client.header += data
            client.received_bytes += len(data)
        ends: _Ends
        if terms.websocket:
            from broker.transport.websocket import upgrade  # Most nodes never need its library.

            ends = await upgrade(client, terms.websocket, self._scheduler, self._memory.output)
        else:
            ends = self._plain_ends(client)
        return None if self._admission.refusal else ends
