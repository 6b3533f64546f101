"""Routes about the cluster as a whole."""

from collections.abc import Awaitable, Callable, Collection, Iterable
from functools import partial
from typing import TypeVar

import trio
from msgspec import json
from starlette.responses import Response

from broker.catalog.catalog import Catalog
from broker.core.flow_control import DISK, MEMORY, FlowControl
from broker.core.identity import cluster_name
from broker.core.statistics import GroupStatistics, MessageStatistics
from broker.http import activity, neutral
from broker.http.calls import (
    ApiError,
    ApiRequest,
    Json,
    Role,
    Routes,
    not_found,
    unavailable,
)
from broker.http.listing import listing, single
from broker.http.node_status import LocalNode, NodeStatus, NodeStatusReporter
from broker.http.samples import RETENTION, SampleReader
from broker.http.statistics import depths_json, message_stats_json, with_rates
from broker.model.product import PRODUCT, RABBITMQ_VERSION, VERSION
from broker.pacing import paced
from broker.routing import EXCHANGE_TYPES
from cluster.interface import FAULT_KINDS, MetadataView, NodeHealth, PartitionStatus, Peers

T = TypeVar("T")

LOGIN_MECHANISMS = ("PLAIN", "AMQPLAIN", "ANONYMOUS")


def _named(names: Iterable[str]) -> list[Json]:
    return [{"name": name, "description": "", "enabled": True} for name in names]


def _listeners_json(reports: dict[str, NodeStatus]) -> list[Json]:
    return [
        {
            "node": name,
            "protocol": protocol,
            "ip_address": host,
            "port": port,
            "tls": protocol.endswith("/ssl") or protocol.startswith("https"),
            "socket_opts": {},
        }
        for name, node in sorted(reports.items())
        for protocol, (host, port) in node.listeners.items()
    ]


def _contexts_json(node: str, report: NodeStatus) -> list[Json]:
    """Its HTTP listeners. RabbitMQ gives their ports as text."""
    return [
        {
            "node": node,
            "description": "Prometheus" if protocol.endswith("/prometheus") else "Management",
            "path": "/",
            "ip": host,
            "port": str(port),
            "cowboy_opts": "[]",
            "ssl_opts": [],
        }
        for protocol, (host, port) in report.listeners.items()
        if protocol.startswith("http") and "/web-" not in protocol
    ]


def _activity_json(names: Collection[str], reports: Collection[NodeStatus]) -> Json:
    totals = {name: sum(each.activity.get(name, 0) for each in reports) for name in names}
    rates = {name: sum((each.rates.get(name, 0) for each in reports), 0.0) for name in names}
    return with_rates(totals, rates)


def _resources_json(node: str, report: NodeStatus) -> Json:
    setup = report.setup
    return {
        **neutral.NODE,
        **neutral.RUNTIME,
        **with_rates(report.levels(), report.rates),
        **_activity_json(activity.CHURN, [report]),
        "uptime": int(report.uptime_s * 1000),
        "mem_limit": report.memory_limit_bytes,
        "mem_calculation_strategy": "rss",
        "disk_free_limit": report.disk_free_limit_bytes,
        "fd_total": report.descriptor_limit,
        "sockets_total": report.descriptor_limit,
        "os_pid": str(setup.process_id),
        "processors": setup.processors,
        "db_dir": setup.data_dir,
        "enabled_plugins": setup.plugins,
        "contexts": _contexts_json(node, report),
        "rates_mode": "basic",
        "rabbitmq_version": RABBITMQ_VERSION,
        # Some tools take a node's version from here.
        "applications": [{"name": "rabbit", "description": PRODUCT, "version": RABBITMQ_VERSION}],
        "exchange_types": _named(EXCHANGE_TYPES),
        "auth_mechanisms": _named(LOGIN_MECHANISMS),
        "replicas": report.replicas,
        "leaders": report.leaders,
        "clock_skew_ms": report.clock_skew_ms,
        "supported_machine_version": report.supported_machine_version,
    }


def _memory_json(used_bytes: int | None, is_relative: bool = False) -> Json:
    """Erlang's parts have no counterparts, so all of it counts as one."""
    if used_bytes is None:
        return {"memory": "not_available"}
    if is_relative:
        return {"memory": {**neutral.MEMORY_PARTS, "other_system": 100, "total": 100}}
    total = dict.fromkeys(("rss", "allocated", "erlang"), used_bytes)
    parts = {**neutral.MEMORY_PARTS, "other_system": used_bytes}
    return {"memory": {**parts, "strategy": "rss", "total": total}}


def _cluster_tags(catalog: Catalog) -> Json:
    tags = json.decode(catalog.parameters.get("cluster_tags", b"{}"))
    return tags if isinstance(tags, dict) else {}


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


def _no_node(call: ApiRequest) -> ApiError:
    return not_found(f"no node '{call.name('node')}' in this cluster")


class NodeRoutes:
    """Describes the cluster as a whole, and each of its nodes."""

    def __init__(
        self,
        node: LocalNode,
        reporter: NodeStatusReporter,
        statistics: GroupStatistics,
        flow: FlowControl,
        health: NodeHealth,
        metadata: MetadataView[Catalog],
        peers: Peers,
        samples: SampleReader,
    ) -> None:
        self._node, self._reporter, self._statistics = node, reporter, statistics
        self._flow, self._health = flow, health
        self._metadata, self._peers, self._samples = metadata, peers, samples

    def routes(self) -> Routes:
        return [
            ("GET", "overview", self.overview, Role.MANAGEMENT),
            ("GET", "nodes", self.list_nodes, Role.MONITORING),
            ("GET", "nodes/{node}", self.get_node, Role.MONITORING),
            ("GET", "nodes/{node}/memory", partial(self.get_memory, False), Role.MONITORING),
            (
                "GET",
                "nodes/{node}/memory/relative",
                partial(self.get_memory, True),
                Role.MONITORING,
            ),
            ("GET", "auth/attempts/{node}", self.list_logins, Role.MONITORING),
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
        # What nodes count is not told apart by vhost, so only those who see all vhosts get it.
        seen = reports if call.holds(Role.MONITORING) else {}
        description: Json = {
            **neutral.OVERVIEW,
            **neutral.RUNTIME,
            "product_name": self._node.product,
            "product_version": VERSION,
            "rabbitmq_version": RABBITMQ_VERSION,
            "management_version": RABBITMQ_VERSION,
            "leveret_version": VERSION,
            "cluster_name": cluster_name(self._metadata),
            "node": self._peers.name,
            "rates_mode": "basic",
            "sample_retention_policies": RETENTION,
            "disable_stats": False,
            "enable_queue_totals": False,  # It matters only while statistics are disabled.
            "is_op_policy_updating_enabled": True,
            "default_queue_type": call.catalog.vhost_defaults.queue_type,
            "cluster_tags": _cluster_tags(call.catalog.now),
            "exchange_types": _named(EXCHANGE_TYPES),
            "object_totals": {
                "connections": connections,
                "channels": channels,
                "consumers": total.figures.get("consumers", 0),
                "exchanges": sum(len(vhost.exchanges) for vhost in vhosts),
                "queues": sum(len(vhost.queues) for vhost in vhosts),
            },
            "queue_totals": depths_json(total),
            "message_stats": {
                **message_stats_json(total),
                **(_activity_json(activity.MESSAGE_STATS, seen.values()) if seen else {}),
                **neutral.MESSAGE_STATS,
            },
            "churn_rates": _activity_json(activity.CHURN, seen.values()),
            "listeners": _listeners_json(seen),
            "contexts": [
                each for name in sorted(seen) for each in _contexts_json(name, seen[name])
            ],
        }
        samples, message_stats = self._samples.wanted_by(call), description["message_stats"]
        names = [vhost.name for vhost in vhosts]
        await samples.add_to_totals(description["queue_totals"], message_stats, names)
        if seen:
            await samples.add_to_activity(message_stats, description["churn_rates"])
        return single(call, description)

    async def _describe_nodes(self) -> list[Json]:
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
                **(_resources_json(name, reports[name]) if name in reports else {}),
            }
            for name, node in registry.nodes.items()
        ]

    async def list_nodes(self, call: ApiRequest) -> Response:
        samples = self._samples.wanted_by(call)
        return await listing(call, map(samples.add_to_node, await self._describe_nodes()))

    async def get_node(self, call: ApiRequest) -> Response:
        for description in await self._describe_nodes():
            if description["name"] == call.name("node"):
                memory = _memory_json(description.get("mem_used")) if call.flag("memory") else {}
                return single(call, self._samples.wanted_by(call).add_to_node(description) | memory)
        raise _no_node(call)

    async def _report_of(self, call: ApiRequest) -> NodeStatus | None:
        if call.name("node") not in self._metadata.registry.nodes:
            raise _no_node(call)
        return (await self._reporter.gather()).get(call.name("node"))

    async def get_memory(self, is_relative: bool, call: ApiRequest) -> Response:
        report = await self._report_of(call)
        return single(call, _memory_json(report.memory_used_bytes if report else None, is_relative))

    async def list_logins(self, call: ApiRequest) -> Response:
        if (report := await self._report_of(call)) is None:
            raise unavailable(f"node '{call.name('node')}' does not answer")
        rows = (
            {
                "protocol": protocol,
                "auth_attempts": counts.succeeded + counts.failed,
                "auth_attempts_succeeded": counts.succeeded,
                "auth_attempts_failed": counts.failed,
            }
            for protocol, counts in report.logins.items()
        )
        return await listing(call, rows)
