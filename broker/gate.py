"""Turns clients away while this node is paused, drained or failed, so that they move on."""

from broker.amqp.errors import AmqpError, Reply
from broker.queues.base import Services
from broker.session.server import ClientServer
from cluster.network import Address, Listener, Socket

PAUSED = "this node is paused: it cannot reach a majority of the cluster"
DRAINING = "this node is being drained for maintenance"
DISK_HUNG = "this node has failed: its disk does not answer"
REVOKED = "this node was unreachable for too long, and its exclusive queues were deleted"


class Gate:
    def __init__(self, services: Services, clients: ClientServer) -> None:
        self._cluster, self._clients = services.cluster, clients
        self._cluster.on_watch.append(self._review)
        self._cluster.on_metadata_change.append(self._review)
        self._cluster.on_revoked = self._drop_owners

    @property
    def refusal(self) -> str | None:
        own = self._cluster.own
        if own and not own.is_in_service:
            return DRAINING
        if self._cluster.lookout.is_paused:
            return PAUSED
        return DISK_HUNG if self._cluster.disk_monitor.is_hung else None

    def guard(self, listener: Listener) -> Listener:
        return _Guarded(listener, self)

    def _review(self) -> None:
        reason = self.refusal
        # Other nodes' replicas can serve the clients here, as long as the metadata is current.
        if reason and not (reason == DISK_HUNG and self._cluster.lease.is_held):
            for connection in self._clients.connections:
                connection.fail(AmqpError(Reply.CONNECTION_FORCED, reason))

    def _drop_owners(self) -> None:
        for connection in self._clients.connections:
            if connection.link.has_exclusive_queues:
                connection.fail(AmqpError(Reply.CONNECTION_FORCED, REVOKED))


class _Guarded:
    def __init__(self, listener: Listener, gate: Gate) -> None:
        self._listener, self._gate = listener, gate

    @property
    def local_address(self) -> Address:
        return self._listener.local_address

    async def accept(self) -> Socket:
        while True:
            socket = await self._listener.accept()
            if not self._gate.refusal:
                return socket
            socket.close()

    def close(self) -> None:
        self._listener.close()
