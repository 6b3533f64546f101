"""Health checks: 200 if all is well, or else 503 with the reason."""

import re

from starlette.responses import Response

from broker import errands
from broker.amqp.message import address
from broker.catalog.records import Owner
from broker.http.calls import Call, Json, Role, Routes, bad_request, json_response, not_found
from broker.monitoring.vitals import gather_vitals
from broker.node import Node
from broker.replication import name_of
from broker.settings import PORTS
from broker.topology import QueueDeclaration

ALIVENESS_QUEUE = "aliveness-test"
NO_PROPERTIES = b"\0\0"
UNIT_DAYS = {"days": 1, "weeks": 7, "months": 30, "years": 365}
PROTOCOL_ALIASES = {
    "amqps": "amqp/ssl",
    "streams": "stream/ssl",
    "amqp091": "amqp",
    "amqp0.9.1": "amqp",
    "prometheus": "http",
}


def _verdict(problem: str | None, **details: object) -> Response:
    if problem:
        return json_response({"status": "failed", "reason": problem, **details}, 503)
    return json_response({"status": "ok"})


def readiness(node: Node) -> Response:
    return _verdict(node.unready_reason)


def _alarms(call: Call, nodes: list[str]) -> Response:
    low, faults = call.broker.flow.alarms, call.broker.services.cluster.alarms
    raised = [
        {"node": node, "resource": kind}
        for node in nodes
        for kind in (*low.get(node, ()), *faults.of(node))
    ]
    return _verdict("resource alarms are in effect" if raised else None, alarms=raised)


async def cluster_alarms(call: Call) -> Response:
    return _alarms(call, call.broker.services.cluster.reachable())


async def local_alarms(call: Call) -> Response:
    return _alarms(call, [call.broker.services.cluster.name])


async def in_service(call: Call) -> Response:
    return readiness(call.node)


async def metadata_store(call: Call) -> Response:
    """Every vhost works wherever the metadata does."""
    is_current = await call.catalog.catch_up()
    return _verdict(None if is_current else "this node cannot reach a majority of the cluster")


async def port_listener(call: Call) -> Response:
    ports, wanted = [port for _, port in call.node.settings.listeners.values()], call.name("port")
    if not re.fullmatch("[0-9]{1,5}", wanted):
        raise bad_request("the port must be a number")
    problem = None if int(wanted) in ports else "No active listener"
    return _verdict(problem, missing=int(wanted), ports=ports)


async def protocol_listener(call: Call) -> Response:
    protocols = [PORTS[key] for key in call.node.settings.listeners]
    wanted = call.name("protocols").lower().split(",")
    missing = [name for name in wanted if PROTOCOL_ALIASES.get(name, name) not in protocols]
    return _verdict("No active listener" if missing else None, missing=missing, protocols=protocols)


async def certificate_expiration(call: Call) -> Response:
    within, unit = call.name("within"), call.name("unit").lower()
    if not (re.fullmatch("[0-9]{1,6}", within) and unit in UNIT_DAYS):
        raise bad_request(f"expected a whole number and one of {', '.join(UNIT_DAYS)}")
    if call.node.certificates is None:
        return _verdict(None)
    expires_at = call.node.certificates.current.expires_at
    left_days = (expires_at.timestamp() - call.broker.services.clock() / 1000) / 86_400
    is_due = left_days < int(within) * UNIT_DAYS[unit]
    return _verdict(f"the TLS certificate is valid until {expires_at}" if is_due else None)


async def quorum_critical(call: Call) -> Response:
    cluster = call.broker.services.cluster
    critical = await cluster.administration.critical_groups(cluster.name)
    catalog, shown = call.catalog.now, list[Json]()
    for group in critical:
        record = catalog.queues.get(group) or catalog.delayed_exchanges.get(group)
        if record is None or call.sees(record.vhost):
            named = (
                {"name": record.name, "virtual_host": record.vhost, "type": record.type}
                if record
                else {}
            )
            shown.append({"readable_name": name_of(catalog, group), **named})
    problem = "there are groups that would have no quorum if this node were shut down"
    return _verdict(problem if critical else None, queues=shown)


async def node_health(call: Call) -> Response:
    """The check of RabbitMQ 3, which answers 200 either way."""
    cluster = call.broker.services.cluster
    name = call.name("node") if call.has("node") else cluster.name
    if name not in cluster.metadata.registry.nodes:
        raise not_found(f"no node '{name}' in this cluster")
    if name != cluster.name and name not in await gather_vitals(call.broker):
        return json_response({"status": "failed", "reason": "the node does not answer"})
    if alarms := call.broker.flow.alarms.get(name):
        return json_response({"status": "failed", "reason": f"low on {' and '.join(alarms)}"})
    if faults := cluster.alarms.of(name):
        return json_response({"status": "failed", "reason": f"alarms: {', '.join(faults)}"})
    return json_response({"status": "ok"})


async def aliveness(call: Call) -> Response:
    """Declares a queue, and sends a message through it. Each check has a queue of its own."""
    broker, access = call.broker, call.access
    access.require("configure", "queue", ALIVENESS_QUEUE)
    owner = Owner(broker.services.cluster.name, broker.services.random.getrandbits(63))
    name = f"{ALIVENESS_QUEUE}-{owner.connection:x}"
    message = address("", name), NO_PROPERTIES, b"test_message"
    try:
        declaration = QueueDeclaration(access.vhost, name, False, False, owner, {})
        queue = broker.queues.open((await broker.topology.declare_queue(declaration)).record)
        await errands.publish(broker, access, message)
        fetched = await queue.get()
    finally:
        await broker.topology.delete_owned(owner)
    return _verdict(
        None if fetched and fetched.message == message else "the message did not arrive"
    )


ROUTES: Routes = [
    ("GET", "health/checks/alarms", cluster_alarms, Role.MANAGEMENT),
    ("GET", "health/checks/local-alarms", local_alarms, Role.MANAGEMENT),
    ("GET", "health/checks/is-in-service", in_service, Role.MANAGEMENT),
    ("GET", "health/checks/virtual-hosts", metadata_store, Role.MANAGEMENT),
    ("GET", "health/checks/metadata-store/initialized", metadata_store, Role.MANAGEMENT),
    ("GET", "health/checks/port-listener/{port}", port_listener, Role.MANAGEMENT),
    ("GET", "health/checks/protocol-listener/{protocols}", protocol_listener, Role.MANAGEMENT),
    (
        "GET",
        "health/checks/certificate-expiration/{within}/{unit}",
        certificate_expiration,
        Role.MANAGEMENT,
    ),
    ("GET", "health/checks/node-is-quorum-critical", quorum_critical, Role.MANAGEMENT),
    ("GET", "healthchecks/node", node_health, Role.MONITORING),
    ("GET", "healthchecks/node/{node}", node_health, Role.MONITORING),
    ("GET", "aliveness-test/{vhost}", aliveness, Role.MANAGEMENT),
]
