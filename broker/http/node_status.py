"""Each node's own resources and counts."""

from collections.abc import Callable
from typing import NamedTuple

import trio
from msgspec import Struct

from broker.core.flow_control import FlowControl
from broker.http.worker_figures import NodeFigures, WorkerFigures
from broker.transport.certificates import Certificates
from cluster.interface import ClusterAdmin, NodeHealth, Peers, Procedure
from cluster.network import Address
from raft.machine import FIRST_VERSION

TIMEOUT_S = 0.5


class LocalNode(NamedTuple):
    """What the API shows of this node's settings, and whether it serves clients."""

    name: str
    zone: str
    bind: str
    listeners: dict[str, Address]  # By protocol.
    certificates: Certificates | None
    unready_reason: Callable[[], str | None]


class NodeStatus(Struct):
    """One node's report on itself."""

    uptime_s: float
    memory_used_bytes: int
    memory_limit_bytes: int
    disk_free_bytes: int
    disk_free_limit_bytes: int
    replicas: int
    leaders: int
    connections: dict[str, int]  # These two are by vhost.
    channels: dict[str, int]
    listeners: dict[str, Address]  # By protocol.
    certificate_expires_at_s: float | None
    # The first release does not send these.
    supported_machine_version: int = FIRST_VERSION
    clock_skew_ms: int | None = None
    workers: int = 1


NODE_STATUS = Procedure("vitals", bool, NodeStatus)


class NodeStatusReporter:
    """Reports this node's status to any node that asks, and gathers those of all nodes."""

    def __init__(
        self,
        node: LocalNode,
        peers: Peers,
        figures: NodeFigures,
        health: NodeHealth,
        admin: ClusterAdmin,
        flow: FlowControl,
    ) -> None:
        self._node, self._peers, self._figures, self._health = node, peers, figures, health
        self._admin, self._flow = admin, flow
        self._started_at = trio.current_time()
        peers.serve(NODE_STATUS, self._answer)

    async def gather(self) -> dict[str, NodeStatus]:
        """Of the nodes that answer in time."""
        return await self._peers.call_all(NODE_STATUS, True, TIMEOUT_S, self._peers.reachable())

    async def _answer(self, _: bool) -> NodeStatus:
        status, _figures = await self.own()
        return status

    async def own(self) -> tuple[NodeStatus, WorkerFigures]:
        figures, certificates = await self._figures.total(), self._node.certificates
        status = NodeStatus(
            trio.current_time() - self._started_at,
            figures.memory_used_bytes,
            figures.memory_limit_bytes,
            self._health.disk_usage().free_bytes,
            self._flow.disk_free_limit_bytes,
            figures.replicas,
            figures.leaders,
            figures.connections,
            figures.channels,
            self._node.listeners,
            certificates.current.expires_at.timestamp() if certificates else None,
            self._admin.supported_machine_version,
            self._health.clock_skew_ms,
            1 + len(self._peers.siblings),
        )
        return status, figures
