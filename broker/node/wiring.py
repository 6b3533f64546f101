"""The one place that builds a node's parts and gives each what it uses, from the bottom up."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import trio
from starlette.routing import Route
from starlette.types import ASGIApp

from broker.auth.backend import InternalBackend
from broker.auth.backends import LoginBackends
from broker.auth.logins import Authenticator
from broker.auth.passwords import PasswordChecker, PasswordHasher
from broker.bridges.demand import DemandMonitor
from broker.bridges.dialer import Dialer
from broker.bridges.directory import BridgeDirectory
from broker.bridges.input import InputLimits
from broker.bridges.local import NodeDialer
from broker.bridges.plans import Plan, Planner
from broker.bridges.runner import BridgeRunner
from broker.catalog.catalog import Catalog
from broker.catalog.mqtt_routes import MQTT_STORE
from broker.catalog.records import EVENT_EXCHANGE, TRACE_EXCHANGE
from broker.catalog.view import CatalogView
from broker.core.admission import AdmissionControl
from broker.core.backups import BackupService
from broker.core.broker import Broker
from broker.core.browsing import QueueBrowser
from broker.core.captures import CaptureHolder
from broker.core.clients import ClientRegistry
from broker.core.cluster_clients import ClusterClients
from broker.core.connection_limits import ConnectionLimits
from broker.core.counters import ClientCounters, QueueChurnCounter
from broker.core.event_exchange import EventExchange
from broker.core.failed_logins import FailedLoginReporter
from broker.core.flow_control import FlowControl, PublishWindow
from broker.core.forcing import QueueForcing
from broker.core.head_timestamps import HeadTimestamps
from broker.core.identity import cluster_name, server_properties
from broker.core.ignored_input import IgnoredInputLog
from broker.core.internal_publisher import InternalPublisher
from broker.core.memory import MemoryBudget, Reservation
from broker.core.move_runner import MoveRunners
from broker.core.mqtt_listing import MqttListing
from broker.core.mqtt_publisher import MqttRouting
from broker.core.mqtt_session import MqttServices
from broker.core.mqtt_wills import WillForwarder
from broker.core.policy_preview import PolicyPreview
from broker.core.runtime_settings import RuntimeSettings
from broker.core.session import Session
from broker.core.statistics import GroupStatistics
from broker.core.topology import Topology
from broker.core.tracing import Tracer
from broker.diagnosis.consumers import ConsumerCheck
from broker.diagnosis.dead_letters import DeadLetterCheck
from broker.diagnosis.diagnoser import Diagnoser
from broker.diagnosis.disks import DiskCheck
from broker.diagnosis.nodes import NodeCheck
from broker.diagnosis.queue_facts import QueueFactFinder
from broker.diagnosis.queues import QueueCheck
from broker.diagnosis.trust import TrustCheck
from broker.diagnosis.worker_checks import WorkerChecks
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
from broker.http.local_queues import LocalQueues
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
from broker.http.worker_figures import NodeFigures
from broker.node.environment import Environment
from broker.node.login_options import login_options
from broker.node.ports import METRICS_PORTS, PORTS
from broker.node.rabbitmq import plugins
from broker.node.settings import Settings
from broker.protocols.amqp091.connection import AmqpConnection
from broker.protocols.amqp10 import is_amqp10_header
from broker.protocols.stream.connection import StreamConnection
from broker.protocols.stream.locator import StreamEndpoints, StreamLocator, StreamWatcher
from broker.queues.backups import BackupKind
from broker.queues.direct_reply_to import DirectReplyTo
from broker.queues.directory import QueueDirectory
from broker.queues.fifo import types as fifo
from broker.queues.fifo.backups import DelayedBackups, QueueBackups
from broker.queues.fifo.dead_letter_routing import DeadLetterRouter
from broker.queues.fifo.delivery_bodies import DeliveryBodies
from broker.queues.fifo.forwarders import DeadLetterForwarders
from broker.queues.fifo.leader_tasks import QueueLeaderTasks
from broker.queues.fifo.relocator import MessageRelocator
from broker.queues.limit_previews import LimitPreviews
from broker.queues.mqtt.backups import MqttBackups
from broker.queues.mqtt.direct import DirectDelivery
from broker.queues.mqtt.directory import MqttDirectory
from broker.queues.mqtt.leader_tasks import MqttLeaderTasks
from broker.queues.mqtt.reader import MessageReader
from broker.queues.replica_counts import ReplicaCountController
from broker.queues.router import Router
from broker.queues.stream import coordinator
from broker.queues.stream.backups import StreamBackups
from broker.queues.stream.copies import copy_target
from broker.queues.stream.leader_tasks import StreamLeaderTasks
from broker.queues.stream.read_ahead import ReadAheadPool
from broker.queues.stream.replicas import StreamReplicas
from broker.queues.stream.statistics import StreamStatistics
from broker.queues.stream.sub_batches import SubBatchCache
from broker.queues.stream.types import StreamType
from broker.queues.successors import SuccessorMover
from broker.timers import Timers
from broker.transport.client_info import ClientInfo
from broker.transport.connection import ClientConnection
from broker.transport.descriptors import SocketBudget
from broker.transport.input import SocketInput
from broker.transport.output import SocketOutput
from broker.transport.server import ClientServer, FrontEnd
from cluster.cluster import Cluster
from cluster.discovery import DnsDiscovery
from cluster.links import Credentials
from cluster.node_storage import WorkerStorage
from cluster.secondary import SecondaryWorker
from cluster.worker import ClusterOptions, ClusterWorker

if TYPE_CHECKING:
    from broker.bridges.bridge import Bridge


class WorkerWiring:
    """Builds the parts that every worker has, and connects them. No part is given this object."""

    _cluster_type: type[ClusterWorker[Catalog]]

    def __init__(
        self,
        settings: Settings,
        environment: Environment,
        storage: WorkerStorage,
        credentials: Credentials,
        nursery: trio.Nursery,
    ) -> None:
        self._settings, self._env, self.nursery = settings, environment, nursery
        self.memory = MemoryBudget(
            environment.memory_limit_bytes,
            environment.machine_memory_bytes,
            environment.memory_used_bytes,
            environment.memory_reusable_bytes,
        )
        self._build_cluster(storage, credentials)
        self.counters = ClientCounters()
        self._build_queues()
        self._build_core()
        self._build_mqtt()
        self._build_protocols()

    def _build_cluster(self, storage: WorkerStorage, credentials: Credentials) -> None:
        settings, env = self._settings, self._env
        discovery = DnsDiscovery(
            settings.peers_hostname, settings.cluster_port, settings.expected_nodes
        )
        options = ClusterOptions(
            settings.address,
            settings.zone,
            settings.role,
            settings.peers,
            settings.join,
            credentials,
            settings.silence_timeout_s,
            settings.promote_after,
            settings.rebalance_after,
            settings.partition_handling,
            settings.copy_rate,
            settings.hold_upgrade,
            discovery if settings.peers_hostname else None,
        )
        world = env.network, env.siblings, env.clock, env.random
        self.cluster = self._cluster_type(storage, options, Catalog, *world, self.nursery, env.log)
        self.catalog = CatalogView(
            self.cluster.metadata,
            self.cluster.health,
            settings.vhost_defaults,
            settings.catalog_limits,
        )
        self.timers = Timers()
        self.checks = WorkerChecks(self.cluster.messenger, env.log)

    def _build_queues(self) -> None:
        cluster, catalog, timers, nursery = self.cluster, self.catalog, self.timers, self.nursery
        node, peers, groups, health = (
            cluster.name,
            cluster.messenger,
            cluster.groups,
            cluster.health,
        )
        clock, random, log = cluster.clock.now_ms, self._env.random, self._env.log

        self.stream_coordinator = coordinator.StreamCoordinator(node, groups, health)
        pages, sub_batches = self._build_stream_memory()
        self.stream_replicas = replicas = StreamReplicas(
            groups, peers, timers, nursery, random, pages
        )
        boot_id, kept_bytes = cluster.storage.boot_id, self.memory.output.limit_bytes // 2
        self.delivery_bodies = bodies = DeliveryBodies(
            groups, peers, boot_id, timers, nursery, kept_bytes
        )
        fifo_types = fifo.ClassicType, fifo.QuorumType, fifo.DelayedMessagesType
        defaults = fifo.FifoDefaults(
            self._settings.consumer_timeout_s, self._settings.quorum_voters
        )
        self.queues = queues = QueueDirectory(
            [
                *(each(node, groups, health, catalog, bodies, defaults) for each in fifo_types),
                StreamType(self.stream_coordinator, groups, replicas, sub_batches, timers),
            ],
            groups,
            health,
            catalog,
        )
        self.replies = DirectReplyTo(peers, random)
        self.mqtt_direct = DirectDelivery(peers, groups.scheduler, self.counters.note_mqtt_dropped)
        self.mqtt_stores = MqttDirectory(
            groups, health, catalog, self.mqtt_direct, self._settings.mqtt, defaults.quorum_voters
        )
        self._new_router = partial(
            Router, catalog, queues, self.replies, partial(copy_target, queues), self.mqtt_stores
        )
        self.router = self._new_router()

        dead_letter_router = DeadLetterRouter(catalog, self.router, clock, log)
        forwarders = DeadLetterForwarders(groups, catalog, queues, dead_letter_router, nursery)
        relocator = MessageRelocator(groups, timers, nursery)
        self._queue_tasks = QueueLeaderTasks(groups, catalog, timers, forwarders, relocator)
        cluster.add_group_type(fifo.MACHINE_TYPE, self._queue_tasks)
        dialect = self._settings.stream_dialect
        cluster.add_group_type(
            coordinator.MACHINE_TYPE,
            StreamLeaderTasks(groups, catalog, replicas, timers, nursery, dialect),
        )
        cluster.move_messages_with(SuccessorMover(catalog, queues, log))
        self.replica_counts = ReplicaCountController(peers.name, groups, health, catalog, queues)
        self.stream_statistics = StreamStatistics(peers, catalog, replicas, queues)

    def _build_stream_memory(self) -> tuple[ReadAheadPool, SubBatchCache]:
        memory, share = self.memory, self.memory.stream_reads
        pages, small_sub_batches = (
            ReadAheadPool(share.limit_bytes * quarters // 4, Reservation(share), self.timers)
            for quarters in (3, 1)
        )
        return pages, SubBatchCache(
            small_sub_batches,
            partial(Reservation, memory.sub_batches),
            memory.largest_message_bytes,
            self._env.disk.worker,
            self.cluster.groups.scheduler,
            self.nursery,
        )

    def _build_core(self) -> None:
        settings, env, cluster, catalog = self._settings, self._env, self.cluster, self.catalog
        peers, groups, health = cluster.messenger, cluster.groups, cluster.health

        self.flow = FlowControl(
            peers,
            health,
            self.memory,
            settings.disk_free_limit_bytes,
            cluster.raft.limit_unsynced,
            env.log,
        )
        self._build_events_and_traces()
        self.runtime_settings = RuntimeSettings(
            peers, self.flow, settings.log_level, env.set_log_level
        )
        counters = self.counters
        self.queue_churn = QueueChurnCounter(cluster.name, cluster.metadata, counters.churn)
        self.connection_limits = ConnectionLimits(
            peers, catalog, counters.churn, settings.node_limits
        )
        ignored = IgnoredInputLog(env.log)
        self.topology = Topology(catalog, self.queues, ignored)
        self._queue_tasks.on_moves = MoveRunners(
            groups, catalog, self.queues, self.topology, PublishWindow(self.flow), self.nursery
        ).run_moves_of
        self.login_backends = backends = LoginBackends(
            login_options(settings),
            InternalBackend(lambda: catalog.now, PasswordChecker(env.disk.worker)),
            peers.node,
            cluster.clock.now_ms,
            env.random,
            self.nursery,
            env.log,
        )
        self.checks.add(backends.diagnose)
        self.authenticator = Authenticator(backends, settings.loopback_users, env.log)
        new_session = partial(
            Session,
            catalog=catalog,
            topology=self.topology,
            queues=self.queues,
            router=self.router,
            replies=self.replies,
            flow=self.flow,
            limits=self.connection_limits,
            memory=self.memory,
            max_message_bytes=settings.max_message_bytes,
            scheduler=groups.scheduler,
            timers=self.timers,
            now_ms=cluster.clock.now_ms,
            nursery=self.nursery,
            random=env.random,
            counters=counters,
            events=self.events,
            tracer=self.tracer,
        )
        self.broker = Broker(
            cluster.name,
            self.authenticator,
            catalog,
            self.connection_limits,
            new_session,
            ignored,
            env.random,
            partial(server_properties, settings.product_name, cluster.metadata),
            counters.logins,
            settings.anonymous_login,
            FailedLoginReporter(catalog, self.nursery),
            self.events,
        )
        self.clients = ClientRegistry(catalog, groups.scheduler)
        self.admission = AdmissionControl(health, cluster.metadata, self.clients)
        self.statistics = GroupStatistics(peers, groups, catalog)
        self.checks.add(ConsumerCheck(peers.node, self.clients, self.statistics).diagnose)
        has_secondary = bool(settings.secondary_cluster_secret)
        self.checks.add(
            TrustCheck(
                peers.node, env.certificate_files, has_secondary, cluster.clock.now_ms
            ).diagnose
        )
        self.queue_facts = QueueFactFinder(peers, groups, cluster.clock.now_ms)

    def _build_mqtt(self) -> None:
        """Every worker may hold a replica of an MQTT store, even if it serves no MQTT clients."""
        groups, catalog, stores = self.cluster.groups, self.catalog, self.mqtt_stores
        reader = MessageReader(groups, self.cluster.messenger, self.nursery)
        router = self._new_router(skips_mqtt=True)
        routing = MqttRouting(catalog, router, self.mqtt_direct, stores.topics)
        self.mqtt = MqttServices(stores, reader, routing)
        forward = WillForwarder(routing, self.flow, self._env.log).forward
        self.cluster.add_group_type(
            MQTT_STORE, MqttLeaderTasks(groups, catalog, reader, forward, self.timers, self.nursery)
        )

    def _build_events_and_traces(self) -> None:
        cluster, catalog = self.cluster, self.catalog
        events, traces = (
            InternalPublisher(name, self.router, self.flow, self.nursery, self._env.log)
            for name in (EVENT_EXCHANGE, TRACE_EXCHANGE)
        )
        clock, is_open = cluster.clock.now_ms, self._settings.open_events
        self.events = EventExchange(
            cluster.messenger, cluster.groups, catalog, events, clock, is_open
        )
        self.flow.on_own_alarm = self.events.on_alarm
        self.tracer = Tracer(catalog, traces)

    def _build_protocols(self) -> None:
        settings, cluster, log = self._settings, self.cluster, self._env.log
        endpoints = StreamEndpoints(settings.stream_address(False), settings.stream_address(True))
        locator = StreamLocator(cluster.messenger, cluster.metadata, endpoints)
        watcher = StreamWatcher(cluster.metadata, cluster.health, cluster.groups.scheduler)
        self.sockets = SocketBudget(self._env.descriptor_limit, self.memory, log)
        self.server = ClientServer(
            self.clients,
            self.admission,
            self.sockets,
            self.memory,
            cluster.groups.scheduler,
            cluster.clock.now_ms,
            log,
        )
        self._stream_parts = self.stream_coordinator, locator, watcher, self.counters
        self.queue_demand = DemandMonitor(cluster.messenger, cluster.groups, self.nursery)

    def front_end(self, name: str) -> FrontEnd:
        """The optional ones are imported only here, so that other nodes start without them."""
        log = self._env.log
        if name == "amqp":
            return self._amqp_connection
        if name == "mqtt":
            from broker.protocols.mqtt.connection import MqttConnection, MqttFrontEnd
            from broker.protocols.mqtt.login import MqttLogins

            options, now_ms = self._settings.mqtt, self.cluster.clock.now_ms
            logins = MqttLogins(self.broker, self.catalog, options, self._env.random)
            shared = MqttFrontEnd(logins, self.mqtt, options, self.timers, now_ms, log)
            return partial(MqttConnection, shared)
        if name == "stream":
            return partial(StreamConnection, self.broker, *self._stream_parts, log)
        assert name == "stomp"
        from broker.protocols.stomp.connection import StompConnection

        return partial(StompConnection, self.broker, self._settings.stomp, log)

    def _amqp_connection(
        self, client: ClientInfo, socket_input: SocketInput, output: SocketOutput
    ) -> ClientConnection:
        """Both versions of AMQP share a port, and the protocol header tells them apart."""
        parts = self.broker, self._env.log, client, socket_input, output
        if not is_amqp10_header(client.header):
            return AmqpConnection(*parts)
        from broker.protocols.amqp10.connection import Amqp10Connection

        return Amqp10Connection(*parts, self._settings.default_vhost)

    def _build_reports(self) -> None:
        """From then on the worker answers the questions that any node's API asks of it."""
        cluster, env = self.cluster, self._env
        peers, groups, limits = cluster.messenger, cluster.groups, self.connection_limits
        self.cluster_clients = ClusterClients(peers, groups, self.clients, env.log)
        self.head_timestamps = HeadTimestamps(peers, groups)
        self.limit_previews = LimitPreviews(peers, groups)
        self.mqtt_listing = MqttListing(peers, groups, self.mqtt_stores)
        self.browser = QueueBrowser(peers, groups, env.log)
        self._build_backups()
        self.figures = NodeFigures(
            peers,
            groups,
            cluster.health,
            self.flow,
            limits,
            self.authenticator,
            env.turns,
            self.counters,
            self.sockets,
        )
        self.local_queues = LocalQueues(peers, groups)
        self.nursery.start_soon(self.statistics.sample_forever)

    def _build_backups(self) -> None:
        catalog, groups, peers = self.catalog, self.cluster.groups, self.cluster.messenger
        kinds: list[BackupKind] = [
            QueueBackups(catalog, self.queues),
            DelayedBackups(catalog, self.queues),
            StreamBackups(catalog, self.queues),
            MqttBackups(catalog, self.mqtt_stores),
        ]
        by_name = {kind.name: kind for kind in kinds}
        self.captures = CaptureHolder(by_name, groups, peers, self.timers, self._env.random)
        self.backups = BackupService(by_name, catalog, groups, peers)


class SecondaryWiring(WorkerWiring):
    """Builds a secondary worker, which has no HTTP server."""

    cluster: SecondaryWorker[Catalog]
    _cluster_type = SecondaryWorker[Catalog]

    def _build_protocols(self) -> None:
        super()._build_protocols()
        self._build_reports()
        sampler = HistorySampler(self.cluster.messenger, self.cluster.groups, self.catalog)
        self.nursery.start_soon(sampler.run)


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
