"""Starts a node, runs it and stops it. The simulator runs the same code."""

from contextlib import ExitStack, closing
from functools import cached_property

import trio
from starlette.types import ASGIApp

from broker.auth.passwords import new_user
from broker.catalog.changes import Bootstrap
from broker.catalog.view import wrap
from broker.model.errors import FatalError
from broker.node.environment import Environment
from broker.node.settings import Settings, flag_of
from broker.node.wiring import NodeWiring
from broker.transport.tls import TlsListener
from cluster.identity import NodeIdentity
from cluster.links import Credentials
from cluster.network import Address, Listener
from cluster.node_storage import NodeStorage, open_node_storage
from cluster.startup_check import StartupCheck, StartupVerdict
from cluster.sync_marks import StoredMarks
from raft.periods import align_periods
from storage.directory import DataDirectory

CLOSE_CLIENTS_TIMEOUT_S = 2
CLOSE_STORE_TIMEOUT_S = 5

# The settings of each protocol's two ports, without TLS and with it.
CLIENT_PORTS = {"amqp": ("amqp_port", "amqps_port"), "stream": ("stream_port", "stream_tls_port")}

_ClientListeners = dict[Listener, str]  # Each with its protocol.


class Node:
    """Opens a node's data directory and ports, runs its parts, and shuts them down in order."""

    parts: NodeWiring  # Exists once `run` has reported that it started.

    def __init__(self, settings: Settings, environment: Environment) -> None:
        self.settings = settings
        self.certificates = environment.certificates
        self._is_serving = False
        self._removal_reason = ""
        self._environment = environment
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
        self._stop_wanted.set()
        self._opening.cancel()  # It may be waiting for its peers.

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Cancelling it is like a crash. Raises FatalError or StorageError, perhaps in a group."""
        settings, environment = self.settings, self._environment
        align_periods(environment.clock())
        with ExitStack() as stack:
            directory = DataDirectory.open(environment.disk, settings.data_dir)
            stack.enter_context(closing(directory))
            peers = stack.enter_context(closing(await self._listen("cluster_port")))
            listeners = await self._listen_for_clients(stack)
            self._started_at, credentials = trio.current_time(), self._credentials()
            with self._opening:
                storage = await self._open(directory, peers, credentials)
            if self._opening.cancelled_caught:
                return
            async with trio.open_nursery() as nursery:
                self.parts = NodeWiring(settings, environment, storage, credentials, nursery)
                self.parts.cluster.on_expelled = self._on_expelled
                nursery.start_soon(self._start, nursery, peers, listeners)
                task_status.started()
                await self._stop_wanted.wait()
                await self._shut_down(listeners)
                nursery.cancel_scope.cancel()
        if self._removal_reason:
            raise FatalError(self._removal_reason)

    async def _open(
        self, directory: DataDirectory, peers: Listener, credentials: Credentials
    ) -> NodeStorage:
        settings, env = self.settings, self._environment

        async def ask_peers(identity: NodeIdentity, marks: StoredMarks) -> StartupVerdict:
            addresses = {**identity.others, **settings.peers, identity.name: settings.join}
            silence_s = settings.silence_timeout_s
            check = StartupCheck(identity, marks, env.network, credentials, silence_s, env.log)
            return await check.run(peers, list(filter(None, addresses.values())))

        return await open_node_storage(
            directory, settings.name, ask_peers, env.storage_limits, env.random, env.log
        )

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

    async def _listen_for_clients(self, stack: ExitStack) -> _ClientListeners:
        listeners: _ClientListeners = {}
        for protocol, (plain, secure) in CLIENT_PORTS.items():
            listeners[stack.enter_context(closing(await self._listen(plain)))] = protocol
            if self.certificates:
                listener = stack.enter_context(closing(await self._listen(secure)))
                listeners[TlsListener(listener, self.certificates, self._environment.log)] = (
                    protocol
                )
        return listeners

    async def _listen(self, setting: str) -> Listener:
        address = self.settings.listeners[setting]
        try:
            return await self._environment.network.listen(address)
        except OSError as error:
            raise cannot_listen(address, setting, error) from error

    def _credentials(self) -> Credentials:
        settings = self.settings
        if settings.cluster_ca and settings.cluster_cert and settings.cluster_key:
            files = settings.cluster_ca, settings.cluster_cert, settings.cluster_key
            return Credentials.from_files(*files)
        # Without a configured secret, a random one keeps every other node out.
        secret = settings.cluster_secret or self._environment.random.randbytes(32).hex()
        return Credentials.from_secret(secret, settings.name)

    async def _start(
        self, nursery: trio.Nursery, peers: Listener, listeners: _ClientListeners
    ) -> None:
        settings, env, parts = self.settings, self._environment, self.parts
        nursery.start_soon(parts.timers.run)
        nursery.start_soon(parts.replica_counts.run)
        administrator = new_user(
            settings.default_user, settings.default_pass, ("administrator",), env.random
        )
        with self._joining:
            await parts.cluster.join(peers, wrap(Bootstrap(administrator)), self._started_at)
        if self._joining.cancel_called:
            return
        parts.flow.check()  # Alarms must be known before the first publisher connects.
        self._is_serving = not self._stop_wanted.is_set()
        env.log.info("ready", node=settings.name, amqp=str(settings.listeners["amqp_port"]))
        # Clients that connected earlier have waited in the listen backlog.
        for listener, protocol in listeners.items():
            nursery.start_soon(parts.server.run, listener, parts.front_ends[protocol])

    async def _shut_down(self, listeners: _ClientListeners) -> None:
        cluster, clients = self.parts.cluster, self.parts.clients
        self._is_serving = False
        for listener in listeners:
            listener.close()
        with trio.move_on_after(CLOSE_CLIENTS_TIMEOUT_S):
            await clients.close_all("broker forced connection closure with reason 'shutdown'")
        await cluster.leave()
        self._joining.cancel()  # It may be about to write.
        with trio.move_on_after(CLOSE_STORE_TIMEOUT_S):
            await cluster.storage.store.close()
        self._environment.log.info("stopped", node=self.settings.name)


def cannot_listen(address: Address, setting: str, error: OSError) -> FatalError:
    cause = (error.strerror or str(error)).partition(" (while")[0]
    return FatalError(
        f"cannot listen on {address}: {cause}; change {flag_of(setting)} or --bind, "
        "or stop what uses that port"
    )
