"""Routes about the cluster as a whole."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio
from starlette.responses import Response

from broker.catalog.catalog import Catalog
from broker.core.flow_control import DISK, MEMORY, FlowControl
from broker.core.identity import cluster_name
from broker.core.statistics import GroupStatistics, MessageStatistics
from broker.http.calls import ApiRequest, Json, Role, Routes, json_response, no_content, not_found
from broker.http.listing import listing, single
from broker.http.node_status import NodeStatus, NodeStatusReporter
from broker.http.statistics import depths_json, message_stats_json
from broker.model.product import PRODUCT, RABBITMQ_VERSION, VERSION
from broker.pacing import paced
from broker.routing import EXCHANGE_TYPES
from cluster.interface import FAULT_KINDS, MetadataView, NodeHealth, PartitionStatus, Peers

T = TypeVar("T")

# Tools look for these before they use a feature.
FEATURE_FLAGS = (
    "classic_queue_type_delivery_support",
    "detailed_queues_endpoint",
    "direct_exchange_routing_v2",
    "feature_flags_v2",
    "implicit_default_bindings",
    "maintenance_mode_status",
    "quorum_queue",
    "quorum_queue_non_voters",
    "rabbitmq_4.0.0",
    "rabbitmq_4.1.0",
    "rabbitmq_4.2.0",
    "stream_filtering",
    "stream_queue",
    "user_limits",
    "virtual_host_metadata",
)


def _listeners_json(reports: dict[str, NodeStatus]) -> list[Json]:
    return [
        {"node": name, "protocol": protocol, "ip_address": host, "port": port}
        for name, node in sorted(reports.items())
        for protocol, (host, port) in node.listeners.items()
    ]


def _resources_json(report: NodeStatus) -> Json:
    return {
        "uptime": int(report.uptime_s * 1000),
        "mem_used": report.memory_used_bytes,
        "mem_limit": report.memory_limit_bytes,
        "disk_free": report.disk_free_bytes,
        "disk_free_limit": report.disk_free_limit_bytes,
        "sockets_used": sum(report.connections.values()),
        "replicas": report.replicas,
        "leaders": report.leaders,
        "clock_skew_ms": report.clock_skew_ms,
        "supported_machine_version": report.supported_machine_version,
    }


def _partition_json(status: PartitionStatus) -> Json:
    return {
        "paused": status.is_paused,
        "partitions": list(status.unreachable_since_ms),
        "partitions_since": status.unreachable_since_ms,
        "partition_handling": {
            "mode": status.mode,
            "reason": status.mode_reason,
            "cut_off": status.is_cut_off,
            "decision": status.decision,
            "decided_at": status.decided_at_ms,
        },
    }


async def list_feature_flags(call: ApiRequest) -> Response:
    common = {"state": "enabled", "stability": "required", "provided_by": "rabbit", "desc": ""}
    return await listing(call, ({"name": name, **common} for name in FEATURE_FLAGS))


async def enable_feature_flag(call: ApiRequest) -> Response:
    return no_content()


async def list_nothing(call: ApiRequest) -> Response:
    """For lists of things that do not exist here, which monitors still ask for."""
    return json_response([])


class NodeRoutes:
    """Describes the cluster as a whole, and each of its nodes."""

    def __init__(
        self,
        reporter: NodeStatusReporter,
        statistics: GroupStatistics,
        flow: FlowControl,
        health: NodeHealth,
        metadata: MetadataView[Catalog],
        peers: Peers,
    ) -> None:
        self._reporter, self._statistics = reporter, statistics
        self._flow, self._health = flow, health
        self._metadata, self._peers = metadata, peers

    def routes(self) -> Routes:
        return [
            ("GET", "overview", self.overview, Role.MANAGEMENT),
            ("GET", "nodes", self.list_nodes, Role.MONITORING),
            ("GET", "nodes/{node}", self.get_node, Role.MONITORING),
            ("GET", "feature-flags", list_feature_flags, Role.MONITORING),
            ("PUT", "feature-flags/{flag}/enable", enable_feature_flag),
            ("GET", "deprecated-features/used", list_nothing, Role.MONITORING),
            ("GET", "extensions", list_nothing, Role.MANAGEMENT),
        ]

    async def _with_reports(
        self, ask: Callable[[], Awaitable[T]]
    ) -> tuple[dict[str, NodeStatus], T]:
        """Gather the nodes' reports meanwhile, so that a silent node is waited for only once."""
        reports: dict[str, NodeStatus] = {}

        async def ask_nodes() -> None:
            reports.update(await self._reporter.gather())

        async with trio.open_nursery() as nursery:
            nursery.start_soon(ask_nodes)
            answer = await ask()
        return reports, answer

    async def overview(self, call: ApiRequest) -> Response:
        reports, traffic = await self._with_reports(self._statistics.traffic_by_vhost)
        vhosts, total = call.vhosts(), MessageStatistics()
        connections = channels = 0
        async for vhost in paced(vhosts):
            total.add(traffic.get(vhost.name, MessageStatistics()))
            connections += sum(node.connections.get(vhost.name, 0) for node in reports.values())
            channels += sum(node.channels.get(vhost.name, 0) for node in reports.values())
        description = {
            "product_name": PRODUCT,
            "product_version": VERSION,
            "rabbitmq_version": RABBITMQ_VERSION,
            "management_version": RABBITMQ_VERSION,
            "leveret_version": VERSION,
            "cluster_name": cluster_name(self._metadata),
            "node": self._peers.name,
            "rates_mode": "basic",
            "exchange_types": [{"name": name, "enabled": True} for name in EXCHANGE_TYPES],
            "object_totals": {
                "connections": connections,
                "channels": channels,
                "consumers": total.figures.get("consumers", 0),
                "exchanges": sum(len(vhost.exchanges) for vhost in vhosts),
                "queues": sum(len(vhost.queues) for vhost in vhosts),
            },
            "queue_totals": depths_json(total),
            "message_stats": message_stats_json(total),
            "listeners": _listeners_json(reports) if call.holds(Role.MONITORING) else [],
        }
        return single(call, description)

    async def _describe_nodes(
        self,
    ) -> list[Json]:
        alarms, registry = self._flow.alarms, self._metadata.registry
        reports, statuses = await self._with_reports(self._health.partition_statuses)
        return [
            {
                "name": name,
                "type": "disc",
                "running": name in self._peers.reachable(),
                "zone": node.zone or None,
                "role": node.role,
                "machine_version": registry.state.version,
                "being_drained": node.is_draining,
                "paused": False,
                "partitions": [],
                **(_partition_json(statuses[name]) if name in statuses else {}),
                "mem_alarm": MEMORY in alarms.get(name, ()),
                "disk_free_alarm": DISK in alarms.get(name, ()),
                **{
                    f"{kind}_alarm": kind in self._health.fault_alarms(name) for kind in FAULT_KINDS
                },
                **(_resources_json(reports[name]) if name in reports else {}),
            }
            for name, node in registry.nodes.items()
        ]

    async def list_nodes(self, call: ApiRequest) -> Response:
        return await listing(call, await self._describe_nodes())

    async def get_node(self, call: ApiRequest) -> Response:
        for description in await self._describe_nodes():
            if description["name"] == call.name("node"):
                return single(call, description)
        raise not_found(f"no node '{call.name('node')}' in this cluster")
