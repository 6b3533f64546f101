"""Routes about queues."""

from functools import partial
from operator import attrgetter

from starlette.responses import Response

from broker.catalog.records import QueueRecord
from broker.http.bodies import QueueBody, table_json
from broker.http.calls import Call, Json, Role, Routes, no_content, stored
from broker.http.figures import queue_figures_json
from broker.http.listing import costly_listing, single
from broker.monitoring.clients import Scope, list_consumers
from broker.pacing import paced
from broker.status import GroupStatus
from cluster.registry import GroupRecord


def declared_json(record: QueueRecord) -> Json:
    return {
        "name": record.name,
        "vhost": record.vhost,
        "durable": record.durable,
        "auto_delete": record.auto_delete,
        "arguments": table_json(record.arguments) | {"x-queue-type": record.type},
    }


def _running_json(status: GroupStatus) -> Json:
    return {
        "state": "running",
        "node": status.leader,
        "leader": status.leader,
        "members": status.voters + status.non_voters,
        "online": status.online,
        "voters": status.voters,
        "non_voters": status.non_voters,
        "term": status.term,
        "commit_index": status.commit_index,
        "replica_lag": status.lag,
        **queue_figures_json(status),
    }


def _leaderless_json(group: GroupRecord, reachable: list[str]) -> Json:
    return {
        "state": "lost" if group.lost else "minority" if len(group.nodes) > 1 else "down",
        "node": group.nodes[0],
        "leader": None,
        "members": group.nodes,
        "online": [node for node in group.nodes if node in reachable],
        "voters": [],
        "non_voters": [],
        **({"reason": group.lost} if group.lost else {}),
    }


async def _describe(call: Call, records: list[QueueRecord]) -> list[Json]:
    """Leaves out those that are deleted meanwhile."""
    statuses = await call.broker.status.gather([record.group for record in records])
    cluster, descriptions = call.broker.services.cluster, []
    async for record in paced(records, per_turn=50):
        if (group := cluster.metadata.registry.groups.get(record.group)) is None:
            continue
        status, applied = statuses.get(record.group), call.catalog.policies_of(record)
        descriptions.append(
            {
                **(
                    _running_json(status)
                    if status
                    else _leaderless_json(group, cluster.reachable())
                ),
                **declared_json(record),
                "type": record.type,
                "exclusive": record.owner is not None,
                "policy": applied.policy,
                "operator_policy": applied.operator_policy,
                "effective_policy_definition": applied.definition,
            }
        )
    return descriptions


async def find_queue(call: Call, name: str | None = None) -> QueueRecord:
    vhost, wanted = call.name("vhost"), call.name("queue") if name is None else name
    return await call.catalog.find(lambda now: now.vhost(vhost).queue(wanted))


async def list_queues(call: Call) -> Response:
    records = [vhost.queues[name] for vhost in call.vhosts() for name in sorted(vhost.queues)]
    return await costly_listing(call, records, attrgetter("name"), partial(_describe, call))


async def get_queue(call: Call) -> Response:
    while not (descriptions := await _describe(call, [record := await find_queue(call)])):
        pass  # It was deleted meanwhile, so look again.
    consumers = []
    if descriptions[0].get("consumers") and not call.flag("disable_stats"):
        consumers = await list_consumers(call.broker, Scope([record.vhost], queue=record.name))
    return single(call, descriptions[0] | {"consumer_details": consumers})


async def put_queue(call: Call) -> Response:
    declaration = (await call.body(QueueBody)).declaration(call.name("vhost"), call.name("queue"))
    call.access.require_declare("queue", declaration.name, declaration.arguments)
    return stored((await call.broker.topology.declare_queue(declaration)).is_new)


async def delete_queue(call: Call) -> Response:
    record = await find_queue(call)
    call.access.require("configure", "queue", record.name)
    queue = call.broker.queues.open(record)
    await call.broker.topology.delete_queue(queue, call.flag("if-unused"), call.flag("if-empty"))
    return no_content()


async def purge_queue(call: Call) -> Response:
    record = await find_queue(call)
    call.access.require("read", "queue", record.name)
    record.require_access(None)
    await call.broker.queues.open(record).purge()
    return no_content()


ROUTES: Routes = [
    ("GET", "queues", list_queues, Role.MANAGEMENT),
    ("GET", "queues/detailed", list_queues, Role.MANAGEMENT),
    ("GET", "queues/{vhost}", list_queues, Role.MANAGEMENT),
    ("GET", "queues/{vhost}/{queue}", get_queue, Role.MANAGEMENT),
    ("PUT", "queues/{vhost}/{queue}", put_queue, Role.MANAGEMENT),
    ("DELETE", "queues/{vhost}/{queue}", delete_queue, Role.MANAGEMENT),
    ("DELETE", "queues/{vhost}/{queue}/contents", purge_queue, Role.MANAGEMENT),
]
