"""Routes about queues."""

from typing import Any

from msgspec import Struct
from starlette.responses import Response

from broker.amqp.fields import decode_table, from_json, to_json
from broker.catalog.records import QueueRecord
from broker.http.calls import Call, Handler, json_response
from broker.topology import QueueDeclaration


class QueueBody(Struct):
    durable: bool = True
    auto_delete: bool = False
    arguments: Any = None


async def _describe(call: Call, records: list[QueueRecord]) -> list[dict[str, Any]]:
    statuses = await call.broker.status.gather([record.group for record in records])
    cluster = call.broker.services.cluster
    descriptions = []
    for record in records:
        group, status = (
            cluster.metadata.registry.groups.get(record.group),
            statuses.get(record.group),
        )
        if group is None:
            continue
        description = {
            "name": record.name,
            "vhost": record.vhost,
            "type": record.type,
            "durable": record.durable,
            "auto_delete": record.auto_delete,
            "exclusive": record.owner is not None,
            "arguments": to_json(decode_table(record.arguments)),
            "state": "lost" if group.lost else "minority" if len(group.nodes) > 1 else "down",
            "node": group.nodes[0],
            "leader": None,
            "members": group.nodes,
            "online": [node for node in group.nodes if node in cluster.reachable()],
            "voters": [],
            "non_voters": [],
        }
        if group.lost:
            description["reason"] = group.lost
        if status:
            description |= {
                "state": "running",
                "node": status.leader,
                "leader": status.leader,
                "members": status.voters + status.non_voters,
                "online": status.online,
                "voters": status.voters,
                "non_voters": status.non_voters,
                **status.figures,
            }
        descriptions.append(description)
    return descriptions


async def _find(call: Call) -> QueueRecord:
    vhost, name = call.name("vhost"), call.name("queue")
    return await call.broker.services.catalog.find(lambda now: now.vhost(vhost).queue(name))


async def list_queues(call: Call) -> Response:
    catalog = call.broker.services.catalog.now
    if "vhost" in call.request.path_params:
        records = list(catalog.vhost(call.name("vhost")).queues.values())
    else:
        records = list(catalog.queues.values())
    return json_response(await _describe(call, sorted(records, key=lambda r: (r.vhost, r.name))))


async def get_queue(call: Call) -> Response:
    while not (descriptions := await _describe(call, [await _find(call)])):
        pass  # It was deleted meanwhile, so look again.
    return json_response(descriptions[0])


async def put_queue(call: Call) -> Response:
    body = await call.body(QueueBody)
    arguments = from_json(body.arguments or {})
    declaration = QueueDeclaration(
        call.name("vhost"), call.name("queue"), body.durable, body.auto_delete, None, arguments
    )
    declared = await call.broker.topology.declare_queue(declaration)
    return Response(status_code=201 if declared.is_new else 204)


async def delete_queue(call: Call) -> Response:
    queue = call.broker.queues.open(await _find(call))
    await call.broker.topology.delete_queue(queue, call.flag("if-unused"), call.flag("if-empty"))
    return Response(status_code=204)


ROUTES: list[tuple[str, str, Handler]] = [
    ("GET", "queues", list_queues),
    ("GET", "queues/{vhost}", list_queues),
    ("GET", "queues/{vhost}/{queue}", get_queue),
    ("PUT", "queues/{vhost}/{queue}", put_queue),
    ("DELETE", "queues/{vhost}/{queue}", delete_queue),
]
