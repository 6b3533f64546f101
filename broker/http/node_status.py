"""Each node's own resources and counts."""

from collections.abc import Callable
from typing import NamedTuple

import trio
from msgspec import Struct

from broker.core.counters import LoginCounts
from broker.core.flow_control import FlowControl
from broker.history.tables import NodeFigureNames
from broker.http.activity import CHURN, MESSAGE_STATS, RateMeter, activity_of
from broker.http.worker_figures import NodeFigures, WorkerFigures
from broker.transport.certificates import Certificates
from cluster.interface import ClusterAdmin, NodeHealth, Peers, Procedure
from cluster.network import Address
from raft.machine import FIRST_VERSION

TIMEOUT_S = 0.5
NODE_LEVELS = ("mem_used", "disk_free", "fd_used", "sockets_used")
RECORDED_FIGURES = NodeFigureNames(
    (*NODE_LEVELS, "disk_free_limit"), (*CHURN, *MESSAGE_STATS, "syncs", "sync_ms")
)
_MIB = 1 << 20


class NodeSetup(Struct, frozen=True):
    """What stays the same while a node runs, and every node's API shows."""

    process_id: int = 0
    processors: int = 0
    data_dir: str = ""
    plugins: tuple[str, ...] = ()  # RabbitMQ's names for what it serves.


class LocalNode(NamedTuple):
    """What the API shows of this node's settings, and whether it serves clients."""

    name: str
    zone: str
    bind: str
    listeners: dict[str, Address]  # By protocol.
    certificates: Certificates | None
    unready_reason: Callable[[], str | None]
    product: str
    connection_limit: int | None
    setup: NodeSetup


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
    setup: NodeSetup = NodeSetup()
    descriptors_used: int = 0
    descriptor_limit: int = 0
    logins: dict[str, LoginCounts] = {}  # By protocol.
    activity: dict[str, int] = {}  # These two are by the API's names.
    rates: dict[str, float] = {}

    def levels(self) -> dict[str, int]:
        """Its figures that rise and fall, by the API's names."""
        return {
            "mem_used": self.memory_used_bytes,
            "disk_free": self.disk_free_bytes,
            "fd_used": self.descriptors_used,
            "sockets_used": sum(self.connections.values()),
        }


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
        self._started_at, self._meter = trio.current_time(), RateMeter()
        peers.serve(NODE_STATUS, self._answer)

    async def gather(self) -> dict[str, NodeStatus]:
        """Of the nodes that answer in time."""
        return await self._peers.call_all(NODE_STATUS, True, TIMEOUT_S, self._peers.reachable())

    async def _answer(self, _: bool) -> NodeStatus:
        status, figures = await self.own()
        status.logins, status.activity = figures.counters.logins, activity_of(figures.counters)
        status.rates = self._meter.rates(status.activity | status.levels())
        return status

    async def measure(self) -> dict[str, int]:
        """The RECORDED_FIGURES. Sizes are in whole MiB, so that an idle node's rarely change."""
        status, figures = await self.own()
        levels = status.levels()
        return {
            **levels,
            **{name: levels[name] // _MIB * _MIB for name in ("mem_used", "disk_free")},
            **activity_of(figures.counters),
            "disk_free_limit": status.disk_free_limit_bytes,
            "syncs": sum(figures.syncs.counts),
            "sync_ms": round(figures.syncs.total_s * 1000),
        }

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
            certificates.expires_at.timestamp() if certificates else None,
            self._admin.supported_machine_version,
            self._health.clock_skew_ms,
            1 + len(self._peers.siblings),
            self._node.setup,
            figures.descriptors_used,
            figures.descriptor_limit,
        )
        return status, figures
