"""Accepts clients, of any protocol."""

from collections.abc import Callable

import trio

from broker.amqp.errors import AmqpError, Reply
from broker.broker import Broker
from broker.session.base import ClientConnection
from cluster.network import Listener, Socket

Connector = Callable[[Broker, Socket], ClientConnection]


class ClientServer:
    def __init__(self, broker: Broker) -> None:
        self.connections: dict[ClientConnection, None] = {}
        self._broker = broker
        self._emptied = trio.lowlevel.ParkingLot()
        self._access_version = -1
        broker.services.cluster.on_metadata_change.append(self._close_revoked)

    async def run(self, listener: Listener, connect: Connector) -> None:
        """Returns once the listener is closed and its connections have ended."""
        async with trio.open_nursery() as nursery:
            while True:
                try:
                    socket = await listener.accept()
                except trio.ClosedResourceError:
                    return
                connection = connect(self._broker, socket)
                self.connections[connection] = None
                nursery.start_soon(self._serve, connection)

    async def _serve(self, connection: ClientConnection) -> None:
        try:
            await connection.run()
        finally:
            del self.connections[connection]
            if not self.connections:
                self._emptied.unpark_all()

    def _close_revoked(self) -> None:
        """Close the connections that have lost their user, their vhost or their access to it."""
        catalog = self._broker.services.catalog.now
        if catalog.access_version != self._access_version:
            self._access_version = catalog.access_version
            for connection in self.connections:
                if connection.link.vhost and (error := connection.link.access.revocation()):
                    connection.fail(error)

    async def close_all(self, reason: str) -> None:
        for connection in self.connections:
            connection.fail(AmqpError(Reply.CONNECTION_FORCED, reason))
        if self.connections:
            await self._emptied.park()
