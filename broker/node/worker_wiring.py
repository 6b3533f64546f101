"""Builds the parts that every worker has, from the bottom up, and gives each what it uses."""

from functools import partial

import trio

from broker.auth.backend import InternalBackend
from broker.auth.backends import LoginBackends
from broker.auth.logins import Authenticator
from broker.auth.passwords import PasswordChecker
from broker.bridges.demand import DemandMonitor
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
from broker.core.head_timestamps import HeadTimestamps
from broker.core.identity import server_properties
from broker.core.ignored_input import IgnoredInputLog
from broker.core.internal_publisher import InternalPublisher
from broker.core.memory import MemoryBudget, Reservation
from broker.core.move_runner import MoveRunners
from broker.core.mqtt_listing import MqttListing
from broker.core.mqtt_publisher import MqttRouting
from broker.core.mqtt_session import MqttServices
from broker.core.mqtt_wills import WillForwarder
from broker.core.runtime_settings import RuntimeSettings
from broker.core.session import Session
from broker.core.statistics import GroupStatistics
from broker.core.topology import Topology
from broker.core.tracing import Tracer
from broker.diagnosis.consumers import ConsumerCheck
from broker.diagnosis.queue_facts import QueueFactFinder
from broker.diagnosis.trust import TrustCheck
from broker.diagnosis.worker_checks import WorkerChecks
from broker.history.sampler import HistorySampler
from broker.http.local_queues import LocalQueues
from broker.http.worker_figures import NodeFigures
from broker.node.environment import Environment
from broker.node.login_options import login_options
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
from cluster.discovery import DnsDiscovery
from cluster.links import Credentials
from cluster.node_storage import WorkerStorage
from cluster.secondary import SecondaryWorker
from cluster.worker import ClusterOptions, ClusterWorker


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
