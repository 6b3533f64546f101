"""Builds a node from its parts, and runs it. The simulator runs this very code."""

from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from functools import partial
from random import Random

import trio
from structlog.typing import FilteringBoundLogger

from broker.broker import Broker
from broker.catalog.catalog import Catalog
from broker.catalog.changes import Bootstrap
from broker.catalog.view import CatalogView, wrap
from broker.errors import FatalError
from broker.flow import Flow
from broker.gate import Gate
from broker.passwords import new_user
from broker.queues.assembly import install as install_queues
from broker.queues.base import Services
from broker.queues.directory import Queues
from broker.replication import Replication
from broker.router import Router
from broker.session.connection import Connection
from broker.session.server import ClientServer, Connector
from broker.settings import Settings, flag_of
from broker.status import StatusBoard
from broker.stream_protocol.atlas import Atlas
from broker.stream_protocol.connection import StreamConnection
from broker.streams.assembly import install as install_streams
from broker.successors import SuccessorMover
from broker.timers import Timers
from broker.tls.certificates import Certificates
from broker.tls.sockets import TlsListener
from broker.topology import Topology
from cluster.cluster import Cluster, Membership
from cluster.holdings import Holdings, open_holdings
from cluster.identity import Identity
from cluster.links import Credentials
from cluster.network import Address, Listener, Network
from cluster.startup_check import StartupCheck, Verdict
from cluster.sync_marks import StoredMarks
from raft.group import WallClock
from storage.directory import DataDirectory
from storage.disk import Disk
from storage.limits import Limits

CLOSE_CLIENTS_TIMEOUT_S = 2
CLOSE_STORE_TIMEOUT_S = 5

_Doors = dict[Listener, Connector]


@dataclass(frozen=True)
class Environment:
    """Everything through which a node touches the world."""

    network: Network
    disk: Disk
    clock: WallClock
    random: Random
    memory_used_bytes: Callable[[], int]
    memory_limit_bytes: int
    log: FilteringBoundLogger
    storage_limits: Limits = field(default_factory=Limits)
    certificates: Certificates | None = None  # For clients, if they are served TLS.


class Node:
    broker: Broker  # These exist once `run` has reported that it started.
    clients: ClientServer
    gate: Gate

    def __init__(self, settings: Settings, environment: Environment) -> None:
        self.settings = settings
        self.certificates = environment.certificates
        self._is_serving = False
        self._expulsion = ""
        self._environment = environment
        self._stop_wanted = trio.Event()
        self._opening, self._joining = trio.CancelScope(), trio.CancelScope()

    @property
    def is_ready(self) -> bool:
        return self.unready_reason is None

    @property
    def unready_reason(self) -> str | None:
        return self.gate.refusal if self._is_serving else "starting or stopping"

    def stop(self) -> None:
        """Make `run` hand over, close its clients and files, and return."""
        self._stop_wanted.set()
        self._opening.cancel()  # It may be waiting for its peers.

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """Cancelling it is like a crash. Raises FatalError or StorageError, perhaps in a group."""
        settings, environment = self.settings, self._environment
        with ExitStack() as stack:
            directory = DataDirectory.open(environment.disk, settings.data_dir)
            stack.enter_context(closing(directory))
            peers = stack.enter_context(closing(await self._listen("cluster_port")))
            amqp = await self._listen_for_clients(stack, "amqp_port", "amqps_port")
            stream = await self._listen_for_clients(stack, "stream_port", "stream_tls_port")
            self._started_at, credentials = trio.current_time(), self._credentials()
            with self._opening:
                holdings = await self._open(directory, peers, credentials)
            if self._opening.cancelled_caught:
                return
            async with trio.open_nursery() as nursery:
                self.broker = self._build(holdings, credentials, nursery)
                self.clients = ClientServer(self.broker)
                self.gate = Gate(self.broker.services, self.clients)
                self.broker.services.cluster.on_expelled = self._on_expelled
                speak_stream = partial(StreamConnection, Atlas(self.broker.services))
                doors: _Doors = dict.fromkeys(amqp, Connection)
                doors |= dict.fromkeys(stream, speak_stream)
                nursery.start_soon(self._start, nursery, peers, doors)
                task_status.started()
                await self._stop_wanted.wait()
                await self._wind_down(doors)
                nursery.cancel_scope.cancel()
        if self._expulsion:
            raise FatalError(self._expulsion)

    async def _open(
        self, directory: DataDirectory, peers: Listener, credentials: Credentials
    ) -> Holdings:
        settings, env = self.settings, self._environment

        async def ask_peers(identity: Identity, marks: StoredMarks) -> Verdict:
            addresses = {**identity.others, **settings.peers, identity.name: settings.join}
            silence_s = settings.silence_timeout_s
            check = StartupCheck(identity, marks, env.network, credentials, silence_s, env.log)
            return await check.run(peers, list(filter(None, addresses.values())))

        return await open_holdings(
            directory, settings.name, ask_peers, env.storage_limits, env.random, env.log
        )

    def _on_expelled(self, reason: str) -> None:
        """For a node that was asked to leave, being forgotten is the expected end."""
        own = self.broker.services.cluster.own
        if self._is_serving and own and own.is_departing:
            self.broker.services.log.info("this node has left the cluster")
        else:
            self._expulsion = reason
        self.stop()

    async def _listen_for_clients(self, stack: ExitStack, plain: str, tls: str) -> list[Listener]:
        """One protocol's listeners, by the names of its two port settings."""
        listeners = [stack.enter_context(closing(await self._listen(plain)))]
        if self.certificates:
            listener = stack.enter_context(closing(await self._listen(tls)))
            listeners.append(TlsListener(listener, self.certificates, self._environment.log))
        return listeners

    async def _listen(self, setting: str) -> Listener:
        address = self.settings.listeners[setting]
        try:
            return await self._environment.network.listen(address)
        except OSError as error:
            raise cannot_listen(address, setting, error) from error

    def _build(self, holdings: Holdings, credentials: Credentials, nursery: trio.Nursery) -> Broker:
        settings, env = self.settings, self._environment
        membership = Membership(
            settings.address,
            settings.zone,
            settings.role,
            settings.peers,
            settings.join,
            credentials,
            settings.silence_timeout_s,
            settings.promote_after,
            settings.partition_handling,
            settings.copy_rate,
            settings.hold_upgrade,
        )
        cluster = Cluster(
            holdings, membership, Catalog, env.network, env.clock, env.random, nursery, env.log
        )
        catalog = CatalogView(cluster)
        services = Services(
            settings, cluster, catalog, Timers(), nursery, cluster.clock.now_ms, env.random, env.log
        )
        queues = Queues(services)
        router = Router(services, queues)
        install_queues(services, queues, router)
        install_streams(services, queues)
        cluster.unleased.mover = SuccessorMover(services, queues)
        flow = Flow(services, settings, env.memory_used_bytes, env.memory_limit_bytes)
        topology, status = Topology(catalog, queues), StatusBoard(services)
        return Broker(settings, services, queues, router, topology, flow, status)

    def _credentials(self) -> Credentials:
        settings = self.settings
        if settings.cluster_ca and settings.cluster_cert and settings.cluster_key:
            files = settings.cluster_ca, settings.cluster_cert, settings.cluster_key
            return Credentials.from_files(*files)
        # A node on its own trusts nobody.
        secret = settings.cluster_secret or self._environment.random.randbytes(32).hex()
        return Credentials.from_secret(secret, settings.name)

    async def _start(self, nursery: trio.Nursery, peers: Listener, doors: _Doors) -> None:
        settings, services = self.settings, self.broker.services
        nursery.start_soon(services.timers.run)
        nursery.start_soon(Replication(services).run)
        administrator = new_user(
            settings.default_user, settings.default_pass, ("administrator",), services.random
        )
        with self._joining:
            await services.cluster.join(peers, wrap(Bootstrap(administrator)), self._started_at)
        if self._joining.cancel_called:
            return
        self.broker.flow.check()  # Before the first publisher.
        self._is_serving = not self._stop_wanted.is_set()
        services.log.info("ready", node=settings.name, amqp=str(settings.listeners["amqp_port"]))
        for listener, connect in doors.items():  # Until now, clients have had to wait.
            nursery.start_soon(self.clients.run, self.gate.guard(listener), connect)

    async def _wind_down(self, doors: _Doors) -> None:
        cluster = self.broker.services.cluster
        self._is_serving = False
        for listener in doors:
            listener.close()
        with trio.move_on_after(CLOSE_CLIENTS_TIMEOUT_S):
            await self.clients.close_all("broker forced connection closure with reason 'shutdown'")
        await cluster.leave()
        self._joining.cancel()  # It may be about to write.
        with trio.move_on_after(CLOSE_STORE_TIMEOUT_S):
            await cluster.holdings.store.close()
        self.broker.services.log.info("stopped", node=self.settings.name)


def cannot_listen(address: Address, setting: str, error: OSError) -> FatalError:
    cause = (error.strerror or str(error)).partition(" (while")[0]
    return FatalError(
        f"cannot listen on {address}: {cause}; change {flag_of(setting)} or --bind, "
        "or stop what uses that port"
    )
