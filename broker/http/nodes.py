"""Routes about the cluster as a whole."""

from collections.abc import Awaitable, Callable
from typing import TypeVar

import trio
from starlette.responses import Response

from broker.broker import PRODUCT, RABBITMQ_VERSION, VERSION
from broker.flow import DISK, MEMORY
from broker.http.calls import Call, Json, Role, Routes, json_response, no_content, not_found
from broker.http.figures import depths_json, message_stats_json
from broker.http.listing import listing, single
from broker.http.parameters import cluster_name
from broker.monitoring.vitals import Vitals, gather_vitals
from broker.routing import EXCHANGE_TYPES
from broker.status import Traffic
from cluster.alarms import FAULT_KINDS
from cluster.lookout import Sighting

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


async def _with_vitals(call: Call, ask: Callable[[], Awaitable[T]]) -> tuple[dict[str, Vitals], T]:
    """Both at once, so that a silent node is waited for only once."""
    vitals: dict[str, Vitals] = {}

    async def ask_nodes() -> None:
        vitals.update(await gather_vitals(call.broker))

    async with trio.open_nursery() as nursery:
        nursery.start_soon(ask_nodes)
        answer = await ask()
    return vitals, answer


async def overview(call: Call) -> Response:
    vitals, traffic = await _with_vitals(call, call.broker.status.traffic_by_vhost)
    vhosts, total = call.vhosts(), Traffic()
    for vhost in vhosts:
        total.add(traffic.get(vhost.name, Traffic()))
    pairs = [(node, vhost.name) for node in vitals.values() for vhost in vhosts]
    description = {
        "product_name": PRODUCT,
        "product_version": VERSION,
        "rabbitmq_version": RABBITMQ_VERSION,
        "management_version": RABBITMQ_VERSION,
        "cluster_name": cluster_name(call),
        "node": call.broker.services.cluster.name,
        "rates_mode": "basic",
        "exchange_types": [{"name": name, "enabled": True} for name in EXCHANGE_TYPES],
        "object_totals": {
            "connections": sum(node.connections.get(vhost, 0) for node, vhost in pairs),
            "channels": sum(node.channels.get(vhost, 0) for node, vhost in pairs),
            "consumers": total.figures.get("consumers", 0),
            "exchanges": sum(len(vhost.exchanges) for vhost in vhosts),
            "queues": sum(len(vhost.queues) for vhost in vhosts),
        },
        "queue_totals": depths_json(total),
        "message_stats": message_stats_json(total),
        "listeners": _listeners_json(vitals) if call.holds(Role.MONITORING) else [],
    }
    return single(call, description)


def _listeners_json(vitals: dict[str, Vitals]) -> list[Json]:
    return [
        {"node": name, "protocol": protocol, "ip_address": host, "port": port}
        for name, node in sorted(vitals.items())
        for protocol, (host, port) in node.listeners.items()
    ]


def _vitals_json(vitals: Vitals) -> Json:
    return {
        "uptime": int(vitals.uptime_s * 1000),
        "mem_used": vitals.memory_used_bytes,
        "mem_limit": vitals.memory_limit_bytes,
        "disk_free": vitals.disk_free_bytes,
        "disk_free_limit": vitals.disk_free_limit_bytes,
        "sockets_used": sum(vitals.connections.values()),
        "replicas": vitals.replicas,
        "leaders": vitals.leaders,
        "clock_skew_ms": vitals.clock_skew_ms,
        "supported_machine_version": vitals.supported_machine_version,
    }


def _sighting_json(sighting: Sighting) -> Json:
    return {
        "paused": sighting.is_paused,
        "partitions": list(sighting.unreachable_since_ms),
        "partitions_since": sighting.unreachable_since_ms,
        "partition_handling": {
            "mode": sighting.mode,
            "reason": sighting.mode_reason,
            "cut_off": sighting.is_cut_off,
            "decision": sighting.decision,
            "decided_at": sighting.decided_at_ms,
        },
    }


async def _describe_nodes(call: Call) -> list[Json]:
    cluster, alarms = call.broker.services.cluster, call.broker.flow.alarms
    vitals, sightings = await _with_vitals(call, cluster.lookout.sightings)
    return [
        {
            "name": name,
            "type": "disc",
            "running": name in cluster.reachable(),
            "zone": node.zone or None,
            "role": node.role,
            "machine_version": cluster.metadata.registry.state.version,
            "being_drained": node.is_draining,
            "paused": False,
            "partitions": [],
            **(_sighting_json(sightings[name]) if name in sightings else {}),
            "mem_alarm": MEMORY in alarms.get(name, ()),
            "disk_free_alarm": DISK in alarms.get(name, ()),
            **{f"{kind}_alarm": kind in cluster.alarms.of(name) for kind in FAULT_KINDS},
            **(_vitals_json(vitals[name]) if name in vitals else {}),
        }
        for name, node in cluster.metadata.registry.nodes.items()
    ]


async def list_nodes(call: Call) -> Response:
    return await listing(call, await _describe_nodes(call))


async def get_node(call: Call) -> Response:
    for description in await _describe_nodes(call):
        if description["name"] == call.name("node"):
            return single(call, description)
    raise not_found(f"no node '{call.name('node')}' in this cluster")


async def list_feature_flags(call: Call) -> Response:
    common = {"state": "enabled", "stability": "required", "provided_by": "rabbit", "desc": ""}
    return await listing(call, ({"name": name, **common} for name in FEATURE_FLAGS))


async def enable_feature_flag(call: Call) -> Response:
    return no_content()


async def list_nothing(call: Call) -> Response:
    """For lists of things that do not exist here, which monitors still ask for."""
    return json_response([])


ROUTES: Routes = [
    ("GET", "overview", overview, Role.MANAGEMENT),
    ("GET", "nodes", list_nodes, Role.MONITORING),
    ("GET", "nodes/{node}", get_node, Role.MONITORING),
    ("GET", "feature-flags", list_feature_flags, Role.MONITORING),
    ("PUT", "feature-flags/{flag}/enable", enable_feature_flag),
    ("GET", "deprecated-features/used", list_nothing, Role.MONITORING),
    ("GET", "extensions", list_nothing, Role.MANAGEMENT),
]
