"""Health checks: 200 if all is well, or else 503 with the reason."""

import re

from starlette.responses import Response

from broker.catalog.catalog import Catalog
from broker.core.flow_control import FlowControl
from broker.core.session import ALIVENESS_QUEUE
from broker.core.statistics import GROUPS_PER_CALL, GroupStatistics
from broker.http.calls import ApiRequest, Json, Role, Routes, bad_request, json_response, not_found
from broker.http.node_status import LocalNode, NodeStatusReporter
from broker.pacing import paced
from cluster.interface import ClusterAdmin, MetadataView, NodeHealth, Peers
from raft.replica import WallClock

UNIT_DAYS = {"days": 1, "weeks": 7, "months": 30, "years": 365}
PROTOCOL_ALIASES = {
    "amqps": "amqp/ssl",
    "streams": "stream/ssl",
    "mqtts": "mqtt/ssl",
    "stomps": "stomp/ssl",
    "web-mqtt": "http/web-mqtt",
    "web-stomp": "http/web-stomp",
    "amqp091": "amqp",
    "amqp0.9.1": "amqp",
    "amqp10": "amqp",
    "amqp1.0": "amqp",
    "prometheus": "http",
}


def _verdict(problem: str | None, if_well: Json | None = None, **details: object) -> Response:
    if problem:
        return json_response({"status": "failed", "reason": problem, **details}, 503)
    return json_response({"status": "ok", **(if_well or {})})


def readiness(node: LocalNode) -> Response:
    return _verdict(node.unready_reason())


def _group_json(catalog: Catalog, group: int) -> Json:
    """Clients require every field, so the metadata has them too."""
    record = catalog.owner_of(group)
    return {
        "readable_name": catalog.describe_group(group),
        "name": record.name if record else "metadata",
        "virtual_host": record.vhost if record else "(not applicable)",
        "type": record.type if record else "process",
    }


class HealthRoutes:
    """Answers the health checks of load balancers, orchestrators and monitors."""

    def __init__(
        self,
        node: LocalNode,
        reporter: NodeStatusReporter,
        statistics: GroupStatistics,
        flow: FlowControl,
        health: NodeHealth,
        admin: ClusterAdmin,
        metadata: MetadataView[Catalog],
        peers: Peers,
        clock: WallClock,
    ) -> None:
        self._node, self._reporter, self._statistics = node, reporter, statistics
        self._flow, self._health = flow, health
        self._admin, self._metadata = admin, metadata
        self._peers, self._clock = peers, clock

    def routes(self) -> Routes:
        leaderless = "quorum-queues-without-elected-leaders"
        checks = {
            "alarms": self.cluster_alarms,
            "local-alarms": self.local_alarms,
            "is-in-service": self.in_service,
            "virtual-hosts": self.metadata_store,
            "metadata-store/initialized": self.metadata_store,
            "metadata-store/initialized/with-data": self.metadata_store,
            "port-listener/{port}": self.port_listener,
            "protocol-listener/{protocols}": self.protocol_listener,
            "certificate-expiration/{within}/{unit}": self.certificate_expiration,
            "node-is-quorum-critical": self.quorum_critical,
            "reached-target-cluster-size": self.cluster_size,
            "below-node-connection-limit": self.connection_limit,
            **{
                f"{leaderless}/{scope}{pattern}": self.leaderless_queues
                for scope in ("all-vhosts", "vhost/{vhost}")
                for pattern in ("", "/pattern/{pattern}")
            },
        }
        return [
            *(("GET", f"health/checks/{n}", check, Role.MANAGEMENT) for n, check in checks.items()),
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
        return _verdict(problem, {"port": int(wanted)}, missing=int(wanted), ports=ports)

    async def protocol_listener(self, call: ApiRequest) -> Response:
        protocols = list(self._node.listeners)
        wanted = call.name("protocols").lower().split(",")
        missing = [name for name in wanted if PROTOCOL_ALIASES.get(name, name) not in protocols]
        problem = "No active listener" if missing else None
        return _verdict(problem, {"protocols": protocols}, missing=missing, protocols=protocols)

    async def certificate_expiration(self, call: ApiRequest) -> Response:
        within, unit = call.name("within"), call.name("unit").lower()
        if not (re.fullmatch("[0-9]{1,6}", within) and unit in UNIT_DAYS):
            raise bad_request(f"expected a whole number and one of {', '.join(UNIT_DAYS)}")
        if self._node.certificates is None:
            return _verdict(None)
        expires_at = self._node.certificates.expires_at
        left_days = (expires_at.timestamp() - self._clock() / 1000) / 86_400
        is_due = left_days < int(within) * UNIT_DAYS[unit]
        return _verdict(f"the TLS certificate is valid until {expires_at}" if is_due else None)

    async def quorum_critical(self, call: ApiRequest) -> Response:
        critical = await self._admin.critical_groups(self._node.name)
        catalog, shown = call.catalog.now, list[Json]()
        async for group in paced(critical):
            record = catalog.owner_of(group)
            if record is None or call.sees(record.vhost):
                shown.append(_group_json(catalog, group))
        problem = "there are groups that would have no quorum if this node were shut down"
        if_well = {"reason": "every group keeps its quorum without this node"}
        return _verdict(problem if critical else None, if_well, queues=shown)

    async def leaderless_queues(self, call: ApiRequest) -> Response:
        pattern = call.catalog.pattern(call.name("pattern") if call.has("pattern") else "")
        groups = [
            queue.group
            for vhost in call.vhosts()
            async for queue in paced(list(vhost.queues.values()))
            if queue.type == "quorum" and pattern.search(queue.name) is not False
        ]
        survey, shown = self._statistics.survey(), list[Json]()
        for start in range(0, len(groups), GROUPS_PER_CALL):
            led = await survey.gather(batch := groups[start : start + GROUPS_PER_CALL])
            catalog = call.catalog.now
            shown += [
                _group_json(catalog, g) for g in batch if g not in led and g in catalog.queues
            ]
        problem = "Detected quorum queues without an elected leader"
        return _verdict(problem if shown else None, queues=shown)

    async def cluster_size(self, call: ApiRequest) -> Response:
        online, target = len(self._peers.reachable()), len(self._metadata.registry.nodes)
        problem = f"target cluster size not reached: {online} of {target} nodes are online"
        return _verdict(problem if online < target else None, online=online, target=target)

    async def connection_limit(self, call: ApiRequest) -> Response:
        status, figures = await self._reporter.own()
        most = self._node.connection_limit
        is_at_most = most is not None and sum(status.connections.values()) >= most
        is_reached = is_at_most or figures.workers_out_of_descriptors
        return _verdict("node connection limit is reached" if is_reached else None)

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
        """Sends a message through a queue of its own, if the caller may. RabbitMQ 4 sends none."""
        access = call.session.access
        if not (
            await access.allows("configure", "queue", ALIVENESS_QUEUE)
            and await access.allows("write", "exchange", "")
        ):
            return await self.metadata_store(call)
        is_alive = await call.session.check_aliveness()
        return _verdict(None if is_alive else "the message did not arrive")
