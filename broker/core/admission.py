"""Turns clients away while this node is paused, drained or failed, so that they move on."""

from typing import Any

from broker.core.clients import ClientRegistry
from broker.model.errors import ForcedCloseError
from cluster.interface import MetadataView, NodeHealth

PAUSED = "this node is paused: it cannot reach a majority of the cluster"
DRAINING = "this node is being drained for maintenance"
DISK_HUNG = "this node has failed: its disk does not answer"
ABANDONED = "this node was unreachable for too long, and its exclusive queues were deleted"


class AdmissionControl:
    """Says whether this node takes new clients, and closes those that it can no longer serve."""

    def __init__(
        self, health: NodeHealth, metadata: MetadataView[Any], clients: ClientRegistry
    ) -> None:
        self._health, self._metadata, self._clients = health, metadata, clients
        health.on_check.append(self._close_clients_if_refusing)
        health.has_clients = lambda: bool(clients)
        metadata.on_change.append(self._close_clients_if_refusing)
        metadata.on_abandoned.append(self._close_owners_of_exclusive_queues)

    @property
    def refusal(self) -> str | None:
        own = self._health.own_record
        if own and not own.is_in_service:
            return DRAINING
        if self._health.is_paused:
            return PAUSED
        return DISK_HUNG if self._health.is_disk_hung else None

    def _close_clients_if_refusing(self) -> None:
        reason = self.refusal
        # Other nodes' replicas can serve the clients here, as long as the metadata is current.
        if reason and not (reason == DISK_HUNG and self._metadata.lease.is_held):
            self._clients.close(self._clients, ForcedCloseError(reason))

    def _close_owners_of_exclusive_queues(self) -> None:
        owners = [c for c in self._clients if c.session and c.session.has_exclusive_queues]
        self._clients.close(owners, ForcedCloseError(ABANDONED))
