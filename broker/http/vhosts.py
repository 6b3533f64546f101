"""Routes about virtual hosts."""

from starlette.responses import Response

from broker.catalog import changes
from broker.catalog.records import Permission, VHostRecord
from broker.catalog.vhost import VHost
from broker.http.bodies import LimitBody, VHostBody, set_limit, vhost_json
from broker.http.calls import Call, Json, Role, Routes, no_content, stored
from broker.http.figures import depths_json, message_stats_json
from broker.http.listing import listing, single
from broker.status import Traffic


async def _describe(call: Call, vhosts: list[VHost]) -> list[Json]:
    traffic, cluster = await call.broker.status.traffic_by_vhost(), call.broker.services.cluster
    states = {
        node: "running" if node in cluster.reachable() else "nodedown"
        for node in cluster.metadata.registry.nodes
    }
    return [
        {
            **vhost_json(vhost.record),
            "tracing": False,
            "cluster_state": states,
            **depths_json(traffic.get(vhost.name, Traffic())),
            "message_stats": message_stats_json(traffic.get(vhost.name, Traffic())),
        }
        for vhost in vhosts
    ]


async def list_vhosts(call: Call) -> Response:
    return await listing(call, await _describe(call, call.vhosts()))


async def get_vhost(call: Call) -> Response:
    [description] = await _describe(call, [call.vhost])
    return single(call, description)


async def put_vhost(call: Call) -> Response:
    """Whoever creates it gets full permissions in it."""
    body, name = await call.body(VHostBody), call.name("name")
    current = call.catalog.now.vhosts.get(name)
    put = changes.PutVHost(body.record(current.record if current else VHostRecord(name)))
    if current:
        return await call.put(put)
    grant = changes.PutPermission(Permission(name, call.user.name, ".*", ".*", ".*"))
    return stored(await call.catalog.change(changes.Batch([put, grant])))


async def delete_vhost(call: Call) -> Response:
    return await call.delete(changes.DeleteVHost(call.name("vhost")))


async def list_limits(call: Call) -> Response:
    records = [vhost.record for vhost in call.vhosts()]
    return await listing(call, ({"vhost": r.name, "value": r.limits} for r in records if r.limits))


async def set_vhost_limit(call: Call) -> Response:
    value = (await call.body(LimitBody)).value if call.request.method == "PUT" else None
    await call.catalog.change(set_limit("vhost", call.name("vhost"), call.name("limit"), value))
    return no_content()


ROUTES: Routes = [
    ("GET", "vhosts", list_vhosts, Role.MANAGEMENT),
    ("GET", "vhosts/{vhost}", get_vhost, Role.MANAGEMENT),
    ("PUT", "vhosts/{name}", put_vhost),
    ("DELETE", "vhosts/{vhost}", delete_vhost),
    ("GET", "vhost-limits", list_limits, Role.MANAGEMENT),
    ("GET", "vhost-limits/{vhost}", list_limits, Role.MANAGEMENT),
    ("PUT", "vhost-limits/{vhost}/{limit}", set_vhost_limit),
    ("DELETE", "vhost-limits/{vhost}/{limit}", set_vhost_limit),
]
