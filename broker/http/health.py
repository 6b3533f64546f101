"""Health checks: 200 if all is well, or else 503 with the reason."""

import re

from starlette.responses import Response

from broker.catalog.catalog import Catalog
from broker.core.flow_control import FlowControl
from broker.http.calls import ApiRequest, Json, Role, Routes, bad_request, json_response, not_found
from broker.http.node_status import LocalNode, NodeStatusReporter
from broker.pacing import paced
from cluster.interface import ClusterAdmin, MetadataView, NodeHealth, Peers
from raft.replica import WallClock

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


def readiness(node: LocalNode) -> Response:
    return _verdict(node.unready_reason())


class HealthRoutes:
    """Answers the health checks of load balancers, orchestrators and monitors."""

    def __init__(
        self,
        node: LocalNode,
        reporter: NodeStatusReporter,
        flow: FlowControl,
        health: NodeHealth,
        admin: ClusterAdmin,
        metadata: MetadataView[Catalog],
        peers: Peers,
        clock: WallClock,
    ) -> None:
        self._node, self._reporter = node, reporter
        self._flow, self._health = flow, health
        self._admin, self._metadata = admin, metadata
        self._peers, self._clock = peers, clock

    def routes(self) -> Routes:
        return [
            ("GET", "health/checks/alarms", self.cluster_alarms, Role.MANAGEMENT),
            ("GET", "health/checks/local-alarms", self.local_alarms, Role.MANAGEMENT),
            ("GET", "health/checks/is-in-service", self.in_service, Role.MANAGEMENT),
            ("GET", "health/checks/virtual-hosts", self.metadata_store, Role.MANAGEMENT),
            (
                "GET",
                "health/checks/metadata-store/initialized",
                self.metadata_store,
                Role.MANAGEMENT,
            ),
            ("GET", "health/checks/port-listener/{port}", self.port_listener, Role.MANAGEMENT),
            (
                "GET",
                "health/checks/protocol-listener/{protocols}",
                self.protocol_listener,
                Role.MANAGEMENT,
            ),
            (
                "GET",
                "health/checks/certificate-expiration/{within}/{unit}",
                self.certificate_expiration,
                Role.MANAGEMENT,
            ),
            ("GET", "health/checks/node-is-quorum-critical", self.quorum_critical, Role.MANAGEMENT),
            ("GET", "healthchecks/node", self.node_health, Role.MONITORING),
            ("GET", "healthchecks/node/{node}", self.node_health, Role.MONITORING),
            ("GET", "aliveness-test/{vhost}", self.aliveness, Role.MANAGEMENT),
        ]

    def _alarms(self, nodes: list[str]) -> Response:
        low, faults_of = self._flow.alarms, self._health.fault_alarms
        raised = [
            {"node": node, "resource": kind}
            for node in nodes
            for kind in (*low.get(node, ()), *faults_of(node))
        ]
        return _verdict("resource alarms are in effect" if raised else None, alarms=raised)

    async def cluster_alarms(self, call: ApiRequest) -> Response:
        return self._alarms(self._peers.reachable())

    async def local_alarms(self, call: ApiRequest) -> Response:
        return self._alarms([self._node.name])

    async def in_service(self, call: ApiRequest) -> Response:
        return readiness(self._node)

    async def metadata_store(self, call: ApiRequest) -> Response:
        """Every vhost works wherever the metadata does."""
        is_current = await call.catalog.catch_up()
        return _verdict(None if is_current else "this node cannot reach a majority of the cluster")

    async def port_listener(self, call: ApiRequest) -> Response:
        ports, wanted = [port for _, port in self._node.listeners.values()], call.name("port")
        if not re.fullmatch("[0-9]{1,5}", wanted):
            raise bad_request("the port must be a number")
        problem = None if int(wanted) in ports else "No active listener"
        return _verdict(problem, missing=int(wanted), ports=ports)

    async def protocol_listener(self, call: ApiRequest) -> Response:
        protocols = list(self._node.listeners)
        wanted = call.name("protocols").lower().split(",")
        missing = [name for name in wanted if PROTOCOL_ALIASES.get(name, name) not in protocols]
        return _verdict(
            "No active listener" if missing else None, missing=missing, protocols=protocols
        )

    async def certificate_expiration(self, call: ApiRequest) -> Response:
        within, unit = call.name("within"), call.name("unit").lower()
        if not (re.fullmatch("[0-9]{1,6}", within) and unit in UNIT_DAYS):
            raise bad_request(f"expected a whole number and one of {', '.join(UNIT_DAYS)}")
        if self._node.certificates is None:
            return _verdict(None)
        expires_at = self._node.certificates.current.expires_at
        left_days = (expires_at.timestamp() - self._clock() / 1000) / 86_400
        is_due = left_days < int(within) * UNIT_DAYS[unit]
        return _verdict(f"the TLS certificate is valid until {expires_at}" if is_due else None)

    async def quorum_critical(self, call: ApiRequest) -> Response:
        critical = await self._admin.critical_groups(self._node.name)
        catalog, shown = call.catalog.now, list[Json]()
        async for group in paced(critical):
            record = catalog.queues.get(group) or catalog.delayed_exchanges.get(group)
            if record is None or call.sees(record.vhost):
                named = (
                    {"name": record.name, "virtual_host": record.vhost, "type": record.type}
                    if record
                    else {}
                )
                shown.append({"readable_name": catalog.describe_group(group), **named})
        problem = "there are groups that would have no quorum if this node were shut down"
        return _verdict(problem if critical else None, queues=shown)

    async def node_health(self, call: ApiRequest) -> Response:
        """The check of RabbitMQ 3, which answers 200 either way."""
        name = call.name("node") if call.has("node") else self._node.name
        if name not in self._metadata.registry.nodes:
            raise not_found(f"no node '{name}' in this cluster")
        if name != self._node.name and name not in await self._reporter.gather():
            return json_response({"status": "failed", "reason": "the node does not answer"})
        if alarms := self._flow.alarms.get(name):
            return json_response({"status": "failed", "reason": f"low on {' and '.join(alarms)}"})
        if faults := self._health.fault_alarms(name):
            return json_response({"status": "failed", "reason": f"alarms: {', '.join(faults)}"})
        return json_response({"status": "ok"})

    async def aliveness(self, call: ApiRequest) -> Response:
        """Declares a queue, and sends a message through it. Each check has a queue of its own."""
        is_alive = await call.session.check_aliveness()
        return _verdict(None if is_alive else "the message did not arrive")
