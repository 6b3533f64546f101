"""Runs a node as an operating system process, with real I/O, signals and the HTTP server."""

import resource
import signal
import sys
import time
from contextlib import ExitStack, suppress
from functools import partial
from random import SystemRandom

import structlog
import trio

from broker.http import server
from broker.http.memory import most_connections
from broker.model.errors import FatalError
from broker.node import watchdog
from broker.node.environment import Environment
from broker.node.garbage import GarbageCollector
from broker.node.loop_monitor import LoopMonitor
from broker.node.machine_memory import (
    ResidentMemory,
    favour_small_heap,
    machine_bytes,
    restart_with_system_allocator,
)
from broker.node.node import Node, cannot_listen
from broker.node.settings import COMMON_NAME, REQUIRED, Settings
from broker.transport.certificates import Certificates, TlsOptions
from broker.transport.descriptors import own_descriptors
from cluster.links import CredentialsError
from cluster.network import LocalNetwork
from cluster.poller import SocketPoller
from raft.periods import align_periods
from storage.disk import LocalDisk
from storage.errors import StorageError
from storage.limits import StorageLimits

DEFAULT_MEMORY_FRACTION = 0.6


class NodeClock(trio.abc.Clock):
    """A Trio clock that keeps counting during a suspend, so that leases expire then too."""

    # On macOS, CLOCK_MONOTONIC counts suspends.
    _ID = getattr(time, "CLOCK_BOOTTIME", time.CLOCK_MONOTONIC)

    def __init__(self, poller: SocketPoller) -> None:
        self._poller = poller

    def start_clock(self) -> None:
        """Do nothing, since the system's clock is always running."""

    current_time = staticmethod(partial(time.clock_gettime, _ID))  # No Python frame for each read.

    def deadline_to_sleep_time(self, deadline: float) -> float:
        """Trio asks this when no task can run, and the poller then does the waiting."""
        if self._poller.is_running:
            self._poller.serve_while_idle()
            return 0
        return deadline - self.current_time()


def serve(settings: Settings) -> None:
    """Run until SIGTERM or SIGINT. Raises FatalError."""
    restart_with_system_allocator(_memory_limit_bytes(settings))
    _raise_file_limit()
    poller = SocketPoller()
    try:
        trio.run(_run, settings, poller, clock=NodeClock(poller))
    except* (FatalError, StorageError, CredentialsError) as group:
        cause: BaseException = group
        while isinstance(cause, BaseExceptionGroup):
            cause = cause.exceptions[0]
        raise FatalError(str(cause)) from None


async def _run(settings: Settings, poller: SocketPoller) -> None:
    environment = _environment(settings, poller)
    favour_small_heap(environment.memory_limit_bytes)
    align_periods(environment.clock())
    node = Node(settings, environment)
    monitor = LoopMonitor(environment.turns, environment.log)
    monitor.install()
    garbage = GarbageCollector(
        lambda: node.parts.memory.lasting_bytes, environment.memory_limit_bytes
    )
    with (
        trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals,
        monitor.finding_causes(),
        garbage.installed(),
    ):
        async with trio.open_nursery() as nursery:

            async def run_node(task_status: trio.TaskStatus[None]) -> None:
                await node.run(task_status)
                nursery.cancel_scope.cancel()
                await trio.sleep_forever()  # It may have been stopped before it had started.

            async def stop_on_signal() -> None:
                await anext(signals)
                watchdog.limit_shutdown()
                node.stop()

            nursery.start_soon(stop_on_signal)
            await nursery.start(run_node)
            nursery.start_soon(poller.run, node.parts.cluster.groups.scheduler)
            nursery.start_soon(garbage.run)
            watchdog.watch_event_loop()
            nursery.start_soon(_serve_http, node, environment)
            if node.certificates:
                nursery.start_soon(node.certificates.watch)


async def _serve_http(node: Node, environment: Environment) -> None:
    certificates = environment.certificates
    ports = {"http_port": None} | ({"https_port": certificates} if certificates else {})
    with ExitStack() as stack:
        sockets = {}
        for setting, port_certificates in ports.items():
            address = node.settings.listeners[setting]
            try:
                sockets[stack.enter_context(server.listen(address))] = port_certificates
            except OSError as error:
                raise cannot_listen(address, setting, error) from error
        limit = most_connections(node.parts.memory)
        await server.serve(node.http_app, sockets, node.parts.sockets, limit, environment.log)


def tls_options(settings: Settings) -> TlsOptions | None:
    if not (settings.tls_cert and settings.tls_key):
        return None
    return TlsOptions(
        settings.tls_cert,
        settings.tls_key,
        settings.tls_ca,
        requires_client_cert=settings.tls_client_certs == REQUIRED,
        user_is_common_name=settings.tls_login_from == COMMON_NAME,
    )


def _environment(settings: Settings, poller: SocketPoller) -> Environment:
    log, total_bytes = structlog.get_logger().bind(), machine_bytes()
    limit_bytes = _memory_limit_bytes(settings)
    descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptor_limit == resource.RLIM_INFINITY:
        descriptor_limit = sys.maxsize
    # Each of the two stores may keep a quarter of the node's own descriptors open for reading.
    open_files = max(1, own_descriptors(descriptor_limit) // 4)
    return Environment(
        network=LocalNetwork(settings.bind, poller),
        disk=LocalDisk(),
        clock=lambda: time.time_ns() // 1_000_000,
        random=SystemRandom(),
        memory_used_bytes=ResidentMemory(limit_bytes).used_bytes,
        memory_limit_bytes=limit_bytes,
        machine_memory_bytes=total_bytes,
        descriptor_limit=descriptor_limit,
        log=log,
        storage_limits=StorageLimits(open_files=open_files),
        certificates=Certificates(tls, log) if (tls := tls_options(settings)) else None,
    )


def _memory_limit_bytes(settings: Settings) -> int:
    return settings.memory_limit_bytes or int(machine_bytes() * DEFAULT_MEMORY_FRACTION)


def _raise_file_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
