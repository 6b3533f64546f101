"""Routes about the cluster as a whole."""

from starlette.responses import Response

from broker.broker import PRODUCT, RABBITMQ_VERSION, VERSION
from broker.flow import DISK, MEMORY
from broker.http.calls import Call, Handler, json_response


async def overview(call: Call) -> Response:
    cluster = call.broker.services.cluster
    exchanges = sum(len(vhost.exchanges) for vhost in cluster.catalog.vhosts.values())
    return json_response(
        {
            "product_name": PRODUCT,
            "product_version": VERSION,
            "rabbitmq_version": RABBITMQ_VERSION,
            "node": cluster.name,
            "object_totals": {"queues": len(cluster.catalog.queues), "exchanges": exchanges},
        }
    )


async def list_nodes(call: Call) -> Response:
    cluster, alarms = call.broker.services.cluster, call.broker.flow.alarms
    return json_response(
        [
            {
                "name": name,
                "running": name in cluster.reachable(),
                "zone": node.zone or None,
                "mem_alarm": MEMORY in alarms.get(name, ()),
                "disk_free_alarm": DISK in alarms.get(name, ()),
            }
            for name, node in cluster.metadata.registry.nodes.items()
        ]
    )


ROUTES: list[tuple[str, str, Handler]] = [
    ("GET", "overview", overview),
    ("GET", "nodes", list_nodes),
]
