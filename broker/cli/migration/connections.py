"""The command's connections to the old cluster."""

from collections import defaultdict
from collections.abc import AsyncIterator, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from dataclasses import replace

import trio

from broker.bridges.amqp091.connection import ClientConnection, connect
from broker.bridges.dialer import Dialer
from broker.bridges.errors import RemoteError
from broker.bridges.uri import BrokerUri
from broker.cli.migration.old_cluster import OldCluster, OldQueue
from broker.cli.migration.stream_connection import StreamConnection
from cluster.network import Address, LocalNetwork

MOST_IDLE = 32


class Connections:
    """Opens connections when they are needed, and again after a failure.

    A vhost's streams have an AMQP connection of their own. RabbitMQ may close it over a message
    that it cannot convert, and that must not requeue what is on its way from the queues.
    """

    def __init__(self, old: OldCluster, nursery: trio.Nursery) -> None:
        self._old, self._nursery, self._dialer = old, nursery, Dialer(LocalNetwork(""))
        self._open: dict[tuple[str, str], tuple[ClientConnection, trio.Event]] = {}
        self._opening: dict[tuple[str, str], trio.Lock] = defaultdict(trio.Lock)
        self._idle: list[StreamConnection] = []

    async def to(self, queue: OldQueue) -> ClientConnection:
        """Raises RemoteError."""
        async with self._opening[key := (queue.vhost, queue.kind)]:
            if key in self._open and not self._open[key][0].is_open:
                self._open.pop(key)[1].set()
            if key not in self._open:
                unused = trio.Event()
                self._open[key] = await self._nursery.start(self._hold, queue.vhost, unused), unused
        return self._open[key][0]

    async def _hold(
        self, vhost: str, unused: trio.Event, task_status: trio.TaskStatus[ClientConnection]
    ) -> None:
        old = self._old
        async with connect(old.uri_of(vhost), self._dialer, old.client_name) as connection:
            self._require_old_cluster(connection.uri, connection.server_properties)
            task_status.started(connection)
            await unused.wait()

    @asynccontextmanager
    async def for_streams(
        self, vhost: str, addresses: Sequence[Address] = ()
    ) -> AsyncIterator[StreamConnection]:
        """Lend a connection of the stream protocol: to one of these, or to the usual address."""
        assert self._old.stream_address
        uris = [
            replace(self._old.uri_of(vhost), host=host, port=port)
            for host, port in addresses or [self._old.stream_address]
        ]
        if connection := next((each for each in self._idle if each.uri in uris), None):
            self._idle.remove(connection)
        else:
            connection = await self._open_first_of(uris)
        try:
            yield connection
        except BaseException:
            connection.close()
            raise
        self._idle.append(connection)
        if len(self._idle) > MOST_IDLE:
            self._idle.pop(0).close()

    async def _open_first_of(self, uris: list[BrokerUri]) -> StreamConnection:
        for uri in uris[:-1]:
            with suppress(RemoteError):
                return await self._open_first_of([uri])
        connection = StreamConnection(uris[-1], await self._dialer.dial(uris[-1]))
        try:
            self._require_old_cluster(uris[-1], await connection.log_in(self._old.client_name))
        except BaseException:
            connection.close()
            raise
        return connection

    def _require_old_cluster(self, uri: BrokerUri, properties: Mapping[str, object]) -> None:
        """With both brokers on one host, the port may well be the new cluster's."""
        old, name = self._old, properties.get("cluster_name")
        if not old.may_be_named(name) or ("leveret_version" in properties) != old.is_leveret:
            raise RemoteError(f"{uri.address} is another cluster than {old.address}")

    def close(self) -> None:
        for connection in self._idle:
            connection.close()
        for _, unused in self._open.values():
            unused.set()


@asynccontextmanager
async def connections_to(old: OldCluster) -> AsyncIterator[Connections]:
    """At the end the old cluster gets the last acknowledgements. An error comes out bare."""
    try:
        async with trio.open_nursery() as nursery:
            connections = Connections(old, nursery)
            yield connections
            connections.close()
    except BaseExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup):
            error = error.exceptions[0]
        raise error from None
