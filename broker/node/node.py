"""Starts a node, runs it and stops it. The simulator runs the same code."""

from abc import ABC, abstractmethod
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from functools import cached_property

import trio
from starlette.types import ASGIApp

from broker.catalog.view import wrap
from broker.model.errors import FatalError
from broker.node import logs
from broker.node.admin_reset import AdminReset
from broker.node.environment import Environment
from broker.node.ports import CLIENT_PORTS
from broker.node.provisioning import Provisioner, bootstrap
from broker.node.recovery import audit_recovery
from broker.node.settings import Settings, flag_of
from broker.node.wiring import NodeWiring
from broker.node.worker_wiring import WorkerWiring
from broker.transport.tls import TlsListener
from cluster.identity import NodeIdentity
from cluster.links import Credentials
from cluster.network import Address, Listener
from cluster.node_storage import NodeStorage, open_node_storage
from cluster.startup_check import StartupCheck, StartupVerdict
from cluster.sync_marks import StoredMarks
from cluster.workers import messages
from cluster.workers.ports import PeerDispatcher, RoundRobinListener
from cluster.workers.siblings import RestartNeeded
from raft.periods import align_periods
from storage.directory import DataDirectory
from storage.errors import ShortageError

CLOSE_BRIDGES_TIMEOUT_S = 2
CLOSE_CLIENTS_TIMEOUT_S = 2
CLOSE_STORE_TIMEOUT_S = 5

_ClientListeners = dict[Listener, str]  # Each with its protocol.


class Worker(ABC):
    """Has the steps of starting and stopping that all of a node's processes take."""

    parts: WorkerWiring  # Exists once `run` has reported that it started.

    def __init__(self, settings: Settings, environment: Environment) -> None:
        self.settings = settings
        log = logs.naming_groups(environment.log, self._names_of_group)
        self._environment = replace(environment, log=log)

    def _names_of_group(self, group: int) -> dict[str, str]:
        return self.parts.catalog.now.names_of_group(group) if hasattr(self, "parts") else {}

    @abstractmethod
    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Cancelling it is like a crash.

        Raises FatalError, StorageError or RestartNeeded, perhaps in a group.
        """

    @abstractmethod
    async def _listen(self, setting: str, stack: ExitStack) -> list[Listener]:
        """The listeners of one of the ports. `stack` closes them."""

    async def _listen_for_clients(self, stack: ExitStack) -> _ClientListeners:
        listeners: _ClientListeners = {}
        env = self._environment
        for protocol, ports in CLIENT_PORTS.items():
            listeners |= dict.fromkeys(await self._listen(ports.plain, stack), protocol)
            for listener in await self._listen(ports.secure, stack):
                certificates = env.port_certificates.get(ports.secure, env.certificates)
                assert certificates
                listeners[TlsListener(listener, certificates, env.log)] = protocol
        return listeners

    def _credentials(self) -> Credentials:
        settings, certificates = self.settings, self._environment.cluster_certificates
        if certificates:
            return certificates.credentials
        # Without a configured secret, a random one keeps every other node out.
        secret = settings.cluster_secret or self._environment.random.randbytes(32).hex()
        return Credentials.from_secret(secret, settings.name, settings.secondary_cluster_secret)

    def _start_services(self, nursery: trio.Nursery) -> None:
        nursery.start_soon(self.parts.timers.run)
        nursery.start_soon(self.parts.replica_counts.run)

    def _serve_clients(self, nursery: trio.Nursery, listeners: _ClientListeners) -> None:
        """Clients that connected earlier have waited in the listen backlog."""
        parts = self.parts
        parts.events.follow_catalog()
        parts.tracer.follow_catalog()
        parts.flow.check()  # Alarms must be known before the first publisher connects.
        for listener, protocol in listeners.items():
            front_end = parts.front_end(CLIENT_PORTS[protocol].front_end)
            terms = self.settings.terms_of(protocol)
            nursery.start_soon(parts.server.run, listener, front_end, terms)

    async def _close_clients(self, listeners: _ClientListeners) -> None:
        for listener in listeners:
            listener.close()
        reason = "broker forced connection closure with reason 'shutdown'"
        with trio.move_on_after(CLOSE_CLIENTS_TIMEOUT_S):
            await self.parts.clients.close_all(reason)

    async def _close_store(self) -> None:
        with trio.move_on_after(CLOSE_STORE_TIMEOUT_S):
            await self.parts.cluster.storage.store.close()


class Node(Worker):
    """Opens a node's data directory and ports, runs its parts, and shuts them down in order.

    If the node has several workers, this is its primary.
    """

    parts: NodeWiring

    def __init__(self, settings: Settings, environment: Environment) -> None:
        super().__init__(settings, environment)
        self._siblings = environment.siblings
        self._worker_count = self._siblings.total if self._siblings else 1
        self._restarts_with_workers = False
        self._is_serving = False
        self._removal_reason = ""
        self._stop_wanted = trio.Event()
        self._opening, self._joining = trio.CancelScope(), trio.CancelScope()

    @property
    def is_ready(self) -> bool:
        return self.unready_reason is None

    @property
    def unready_reason(self) -> str | None:
        return self.parts.admission.refusal if self._is_serving else "starting or stopping"

    @cached_property
    def http_app(self) -> ASGIApp:
        """Built at its first use, which must come after `run` has reported that it started."""
        return self.parts.build_http(lambda: self.unready_reason)

    def stop(self) -> None:
        """Make `run` hand over leadership, close its clients and files, and return."""
        self._restarts_with_workers = False
        self._stop_wanted.set()
        self._opening.cancel()  # It may be waiting for its peers.

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        settings, environment = self.settings, self._environment
        align_periods(environment.clock())
        with ExitStack() as stack:
            directory = DataDirectory.open(environment.disk, settings.data_dir)
            stack.enter_context(closing(directory))
            [peers] = await self._listen("cluster_port", stack)
            listeners = await self._listen_for_clients(stack)
            self._started_at, credentials = trio.current_time(), self._credentials()
            with self._opening:
                storage = await self._open(directory, peers, credentials)
            if self._opening.cancelled_caught:
                return
            async with trio.open_nursery() as nursery:
                self.parts = NodeWiring(settings, environment, storage, credentials, nursery)
                self.parts.cluster.on_expelled = self._on_expelled
                peers = self._start_workers(nursery, peers)
                nursery.start_soon(self._start, nursery, peers, listeners)
                task_status.started()
                await self._stop_wanted.wait()
                await self._shut_down(listeners)
                nursery.cancel_scope.cancel()
        if self._removal_reason:
            raise FatalError(self._removal_reason)
        if self._restarts_with_workers:
            raise RestartNeeded(f"the cluster allows {environment.wanted_workers} workers")

    async def _open(
        self, directory: DataDirectory, peers: Listener, credentials: Credentials
    ) -> NodeStorage:
        settings, env = self.settings, self._environment

        async def ask_peers(identity: NodeIdentity, marks: StoredMarks) -> StartupVerdict:
            known = [*identity.others.items(), *settings.peers.items(), (None, settings.join)]
            addresses = {at: None for name, at in known if at and name != identity.name}
            silence_s = settings.silence_timeout_s
            check = StartupCheck(identity, marks, env.network, credentials, silence_s, env.log)
            return await check.run(peers, list(addresses))

        name, count, limits = settings.name, self._worker_count, env.storage_limits
        return await open_node_storage(
            directory, name, count, ask_peers, limits, env.random, env.log
        )

    def _start_workers(self, nursery: trio.Nursery, peers: Listener) -> Listener:
        """Let the other workers open their stores. Returns the listener for this one's peers."""
        if self._siblings is None:
            return peers
        storage = self.parts.cluster.storage
        for socket in self._siblings.sockets.values():
            with suppress(OSError):  # Its link will report that it has ended.
                socket.try_send(messages.START.pack(storage.identity.node_id, storage.boot_id))
        dispatcher = PeerDispatcher(peers, self._siblings)
        nursery.start_soon(dispatcher.run)
        return dispatcher.own

    def _on_expelled(self, reason: str) -> None:
        """Stop after removal from the cluster.

        That is an error unless the node was asked to leave.
        """
        own = self.parts.cluster.health.own_record
        if self._is_serving and own and own.is_departing:
            self._environment.log.info("this node has left the cluster")
        else:
            self._removal_reason = reason
        self.stop()

    async def _listen(self, setting: str, stack: ExitStack) -> list[Listener]:
        listeners: list[Listener] = []
        for address in self.settings.addresses(setting):
            try:
                listener = await self._environment.network.listen(address)
            except OSError as error:
                raise cannot_listen(address, setting, error) from error
            stack.callback(listener.close)
            if self._siblings and setting != "cluster_port":
                listener = RoundRobinListener(listener, self._siblings)
            listeners.append(listener)
        return listeners

    async def _start(
        self, nursery: trio.Nursery, peers: Listener, listeners: _ClientListeners
    ) -> None:
        settings, env, parts = self.settings, self._environment, self.parts
        self._start_services(nursery)
        first_change = wrap(bootstrap(settings, env.random))
        with self._joining:
            await parts.cluster.join(peers, first_change, self._started_at)
        if self._joining.cancel_called or self._restart_for_workers():
            return
        parts.queue_churn.start()
        nursery.start_soon(AdminReset(env.disk, settings.data_dir, parts.catalog, env.log).run)
        nursery.start_soon(audit_recovery, env.disk, settings.data_dir, parts.catalog, env.log)
        metadata = parts.cluster.metadata
        await Provisioner(settings, env, metadata, parts.catalog, parts.topology).start(nursery)
        self._serve_clients(nursery, listeners)
        nursery.start_soon(parts.bridge_runner.run)
        self._is_serving = not self._stop_wanted.is_set()
        address = ", ".join(
            map(str, settings.addresses("amqp_port") or settings.addresses("amqps_port"))
        )
        env.log.info("ready", node=settings.name, amqp=address, workers=self._worker_count)

    def _restart_for_workers(self) -> bool:
        """Start over before any client connects, if the node has learnt that it may use workers.

        If the cluster allows them only later, the node waits for its next start. Otherwise all
        nodes would restart at the end of an upgrade, at the same moment.
        """
        cluster, log = self.parts.cluster, self._environment.log
        if self._environment.wanted_workers == self._worker_count or self._stop_wanted.is_set():
            return False
        if not cluster.allows_workers:
            log.warning("running one worker until the cluster is upgraded and this node restarted")
            return False
        if cause := self._record_use_of_workers():
            log.warning("running one worker until this node is restarted", cause=cause)
            return False
        self.stop()
        self._restarts_with_workers = True
        return True

    def _record_use_of_workers(self) -> str | None:
        """Returns why it must wait, if the disk has no room for moving replicas.

        The node must then serve as it is, or its consumers could never free the disk.
        """
        storage = self.parts.cluster.storage
        if storage.store.is_short_of_space:
            return "the disk is full"
        try:
            storage.amend_identity(may_use_workers=True)
        except ShortageError as error:
            return str(error)
        return None

    async def _shut_down(self, listeners: _ClientListeners) -> None:
        cluster = self.parts.cluster
        was_serving, self._is_serving = self._is_serving, False
        with trio.move_on_after(CLOSE_BRIDGES_TIMEOUT_S if was_serving else 0):
            await self.parts.bridge_runner.close()
        async with cluster.workers.taking_step(messages.LEAVE):
            await self._close_clients(listeners)
            await cluster.leave()
        self._joining.cancel()  # It may be about to write.
        async with cluster.workers.taking_step(messages.CLOSE_STORE):
            await self._close_store()
        self._environment.log.info("stopped", node=self.settings.name)


def cannot_listen(address: Address, setting: str, error: OSError) -> FatalError:
    cause = (error.strerror or str(error)).partition(" (while")[0]
    return FatalError(
        f"cannot listen on {address}: {cause}; change {flag_of(setting)} or --bind, "
        "or stop what uses that port"
    )
