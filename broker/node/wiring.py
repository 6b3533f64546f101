"""Builds the parts that only a primary worker has: the bridges and the HTTP API."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from starlette.routing import Route
from starlette.types import ASGIApp

from broker.auth.passwords import PasswordHasher
from broker.bridges.dialer import Dialer
from broker.bridges.directory import BridgeDirectory
from broker.bridges.input import InputLimits
from broker.bridges.local import NodeDialer
from broker.bridges.plans import Plan, Planner
from broker.bridges.runner import BridgeRunner
from broker.catalog.catalog import Catalog
from broker.core.forcing import QueueForcing
from broker.core.identity import cluster_name
from broker.core.policy_preview import PolicyPreview
from broker.diagnosis.dead_letters import DeadLetterCheck
from broker.diagnosis.diagnoser import Diagnoser
from broker.diagnosis.disks import DiskCheck
from broker.diagnosis.nodes import NodeCheck
from broker.diagnosis.queues import QueueCheck
from broker.history.recorder import HistoryRecorder
from broker.history.sampler import HistorySampler
from broker.history.tables import HistoryTables
from broker.http import (
    audit,
    bindings,
    features,
    metrics,
    moves,
    permissions,
    policies,
    queue_options,
    rights,
)
from broker.http.alterations import AlterationRoutes
from broker.http.app import create_app
from broker.http.authentication import RequestAuthenticator
from broker.http.backups import BackupRoutes
from broker.http.bridges import BridgeRoutes
from broker.http.calls import Routes
from broker.http.clients import ClientRoutes
from broker.http.definitions import DefinitionRoutes
from broker.http.diagnosis import DiagnosisRoutes
from broker.http.exchanges import ExchangeRoutes
from broker.http.forcing import ForcingRoutes
from broker.http.health import HealthRoutes
from broker.http.logins import ConsoleLoginRoutes, LoginTrialRoutes
from broker.http.membership import MembershipRoutes
from broker.http.messages import MessageRoutes
from broker.http.mqtt import MqttStoreRoutes
from broker.http.node_status import RECORDED_FIGURES, LocalNode, NodeSetup, NodeStatusReporter
from broker.http.nodes import NodeRoutes
from broker.http.parameters import ParameterRoutes
from broker.http.previews import PreviewRoutes
from broker.http.prometheus import MetricsCollector
from broker.http.queues import QueueRoutes
from broker.http.rabbitmq_metrics import RabbitMQMetrics
from broker.http.runtime_settings import RuntimeSettingRoutes
from broker.http.samples import SampleReader
from broker.http.streams import StreamRoutes
from broker.http.users import UserRoutes
from broker.http.vhosts import VHostRoutes
from broker.node.ports import METRICS_PORTS, PORTS
from broker.node.rabbitmq import plugins
from broker.node.worker_wiring import WorkerWiring
from broker.protocols.amqp091.connection import AmqpConnection
from cluster.cluster import Cluster

if TYPE_CHECKING:
    from broker.bridges.bridge import Bridge


class NodeWiring(WorkerWiring):
    """Builds a node's primary or only worker, which also serves the HTTP API."""

    cluster: Cluster[Catalog]
    _cluster_type = Cluster[Catalog]

    def _build_protocols(self) -> None:
        """Only the primary runs bridges."""
        super()._build_protocols()
        cluster, catalog, planner = self.cluster, self.catalog, Planner(self.catalog)
        self.bridge_runner = runner = BridgeRunner(
            cluster.name, catalog, planner, cluster.health, self.admission, self._new_bridge
        )
        clock = cluster.clock.now_ms
        self.bridges = BridgeDirectory(cluster.messenger, catalog, planner, runner, clock)
        self.checks.add(self.bridges.diagnose)
        remote = Dialer(self._env.outside_network or self._env.network)
        front_end = partial(AmqpConnection, self.broker, self._env.log)
        serve = partial(self.server.serve_bridge, self.nursery, front_end)
        self._bridge_dialer = NodeDialer(cluster.name, remote, self.broker, catalog, serve)

    def _new_bridge(self, plan: Plan) -> "Bridge":
        """A node without bridges never imports them."""
        from broker.bridges.bridge import BridgeContext
        from broker.bridges.kinds import new_bridge

        context = BridgeContext(
            self._bridge_dialer,
            InputLimits.of_node(self.memory, self._settings.max_message_bytes),
            self.catalog,
            self.queue_demand,
            self.events,
            partial(cluster_name, self.cluster.metadata),
            self.cluster.clock.now_ms,
            self._env.random,
            self._env.log,
        )
        return new_bridge(plan, context)

    def build_http(self, unready_reason: Callable[[], str | None]) -> ASGIApp:
        self._build_reports()
        env, cluster = self._env, self.cluster
        peers, health, admin = cluster.messenger, cluster.health, cluster.admin
        metadata, flow, statistics = cluster.metadata, self.flow, self.statistics

        node = self._local_node(unready_reason)
        reporter = NodeStatusReporter(node, peers, self.figures, health, admin, flow)
        clients, clock = self.cluster_clients, cluster.clock.now_ms
        hasher = PasswordHasher(env.random, self._settings.password_hashing)
        samples = self._start_history(reporter)
        preview = PolicyPreview(self.catalog, self.limit_previews)
        dead_letters = DeadLetterCheck(self.catalog, self.router)
        self.api_routes: Routes = [
            *MembershipRoutes(admin, metadata, peers).routes(),
            *StreamRoutes(self.stream_statistics).routes(),
            *NodeRoutes(
                node, reporter, statistics, flow, health, metadata, peers, samples
            ).routes(),
            *HealthRoutes(
                node, reporter, statistics, flow, health, admin, metadata, peers, clock
            ).routes(),
            *DiagnosisRoutes(self._diagnoser(dead_letters), cluster.groups).routes(),
            *VHostRoutes(statistics, metadata, peers, samples).routes(),
            *RuntimeSettingRoutes(self.runtime_settings, metadata).routes(),
            *UserRoutes(hasher).routes(),
            *audit.ROUTES,
            *LoginTrialRoutes(self.broker).routes(),
            *features.ROUTES,
            *permissions.ROUTES,
            *policies.ROUTES,
            *queue_options.ROUTES,
            *ParameterRoutes(metadata).routes(),
            *BridgeRoutes(self.bridges).routes(),
            *ExchangeRoutes(statistics).routes(),
            *QueueRoutes(
                statistics, self.head_timestamps, clients, metadata, peers, samples
            ).routes(),
            *AlterationRoutes(preview, metadata).routes(),
            *PreviewRoutes(metadata, statistics, dead_letters).routes(),
            *rights.ROUTES,
            *ForcingRoutes(
                QueueForcing(peers, cluster.groups, cluster.health, self.catalog)
            ).routes(),
            *bindings.ROUTES,
            *moves.ROUTES,
            *MessageRoutes(self.browser).routes(),
            *BackupRoutes(self.backups, self._cluster_id, self._settings.stream_dialect).routes(),
            *ClientRoutes(clients).routes(),
            *DefinitionRoutes(node, metadata, self.topology, hasher, preview).routes(),
            *MqttStoreRoutes(self.mqtt_listing).routes(),
        ]
        streams = self.stream_statistics
        collector = MetricsCollector(
            node, reporter, statistics, streams, flow, health, metadata, peers
        )
        only_tokens = self._settings.api_tokens_only
        logins = RequestAuthenticator(self.broker, self.catalog, node, only_tokens)
        hides_form = only_tokens or self._settings.hides_password_form
        steps = ConsoleLoginRoutes(self.login_backends.console_logins, hides_form).routes()
        ports = self._metrics_ports(reporter, logins)
        site = self._settings.http_site
        return create_app(self.api_routes, logins, steps, collector, node, self.memory, ports, site)

    def _start_history(self, reporter: NodeStatusReporter) -> SampleReader:
        cluster, peers, clock = self.cluster, self.cluster.messenger, self.cluster.clock.now_ms
        self.history = HistoryTables(RECORDED_FIGURES, self.memory.budget_bytes)
        recorder = HistoryRecorder(self.history, peers, cluster.metadata, clock)
        sampler = HistorySampler(
            peers, cluster.groups, self.catalog, recorder.receive, reporter.measure
        )
        self.nursery.start_soon(recorder.run)
        self.nursery.start_soon(sampler.run)
        self.checks.add(DiskCheck(peers.node, self.history, clock).diagnose)
        return SampleReader(self.history, clock)

    def _diagnoser(self, dead_letters: DeadLetterCheck) -> Diagnoser:
        cluster, catalog = self.cluster, self.catalog
        peers, metadata = cluster.messenger, cluster.metadata
        nodes = NodeCheck(peers, metadata, cluster.health, self.flow, cluster.clock.now_ms)
        queues = QueueCheck(
            peers,
            cluster.groups,
            metadata,
            catalog,
            self.statistics,
            self.queue_facts,
            dead_letters,
        )
        return Diagnoser(metadata, nodes, self.checks, queues)

    def _cluster_id(self) -> int:
        founding = self.cluster.storage.identity.founding
        return founding.cluster_id if founding else 0

    def _local_node(self, unready_reason: Callable[[], str | None]) -> LocalNode:
        settings, env = self._settings, self._env
        running = plugins.running_with(settings.listeners.keys())
        return LocalNode(
            settings.name,
            settings.zone,
            settings.bind,
            {PORTS[key]: address for key, address in settings.listeners.items()},
            env.certificates,
            unready_reason,
            settings.product_name,
            settings.node_limits.connections,
            NodeSetup(env.process_id, env.processors, str(settings.data_dir), running),
        )

    def _metrics_ports(
        self, reporter: NodeStatusReporter, logins: RequestAuthenticator
    ) -> dict[int, list[Route]]:
        settings, cluster = self._settings, self.cluster

        source = RabbitMQMetrics(
            reporter,
            self.local_queues,
            self.stream_statistics,
            self.head_timestamps,
            self.flow,
            cluster.health,
            cluster.groups,
            cluster.metadata,
            cluster.messenger,
            self._cluster_id,
        )
        routes = metrics.rabbitmq_routes(
            source,
            logins,
            settings.prometheus_path,
            settings.prometheus_per_object,
            settings.prometheus_login,
        )
        return {at.port: routes for key, at in settings.listeners.items() if key in METRICS_PORTS}
