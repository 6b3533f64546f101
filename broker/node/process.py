"""Runs a node as operating system processes, with real I/O, signals and the HTTP server."""

import os
import resource
import signal
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from random import SystemRandom
from typing import NamedTuple

import structlog
import trio
from starlette.types import ASGIApp
from structlog.typing import FilteringBoundLogger

from broker.auth.backends import import_backends
from broker.http import control, server
from broker.http.memory import most_connections
from broker.model.errors import FatalError
from broker.node import logs, watchdog
from broker.node.cluster_certificates import ClusterCertificates
from broker.node.environment import Environment
from broker.node.garbage import GarbageCollector
from broker.node.login_options import login_options
from broker.node.loop_monitor import LoopMonitor
from broker.node.machine_memory import (
    DEFAULT_MEMORY_FRACTION,
    ResidentMemory,
    machine_bytes,
    restart_with_system_allocator,
    tune_heap,
)
from broker.node.node import Node, Worker, cannot_listen
from broker.node.secondary import SecondaryProcess
from broker.node.settings import ALTERNATIVE_SOURCES, COMMON_NAME, REQUIRED, Settings
from broker.node.supervisor import Supervisor
from broker.node.worker_count import count_to_keep, may_use_workers, usable_cpus, wanted_workers
from broker.transport.certificates import Certificates
from broker.transport.descriptors import own_descriptors
from broker.transport.reloading import CertificateFiles
from broker.transport.tls_options import TlsOptions
from cluster.links import CredentialsError
from cluster.network import LocalNetwork
from cluster.poller import SocketPoller
from cluster.workers.local_siblings import LocalSiblings, SiblingSockets
from cluster.workers.siblings import RestartNeeded
from raft.periods import align_periods
from storage.disk import LocalDisk
from storage.errors import StorageError
from storage.limits import StorageLimits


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


class WorkerPlace(NamedTuple):
    """Says which of its node's workers this process is."""

    number: int = 0
    ends: SiblingSockets | None = None
    wanted: int = 1  # How many the settings ask for. The node may not be allowed them yet.

    @property
    def total(self) -> int:
        return self.ends.total if self.ends else 1


def serve(settings: Settings) -> None:
    """Run until SIGTERM or SIGINT. Raises FatalError."""
    limit_bytes, usable_bytes = _memory_limit_bytes(settings), _usable_bytes()
    wanted = wanted_workers(settings.workers, usable_cpus(), limit_bytes, usable_bytes)
    if settings.workers is None:
        wanted = count_to_keep(LocalDisk(), settings.data_dir) or wanted
    restart_with_system_allocator(limit_bytes // wanted)
    _raise_file_limit()
    import_backends(login_options(settings))
    if wanted == 1:
        _run_worker(settings, WorkerPlace())
        return
    Supervisor(
        lambda: wanted if may_use_workers(LocalDisk(), settings.data_dir) else 1,
        lambda number, ends: _run_worker(settings, WorkerPlace(number, ends, wanted)),
        structlog.get_logger().bind(),
    ).run()


def _run_worker(settings: Settings, place: WorkerPlace) -> None:
    """Raises FatalError or RestartNeeded."""
    poller = SocketPoller()
    try:
        trio.run(_run, settings, place, poller, clock=NodeClock(poller))
    except BaseExceptionGroup as group:
        expected = FatalError, StorageError, CredentialsError
        if group.split((*expected, RestartNeeded))[1]:
            raise
        if fatal := group.subgroup(expected):
            raise FatalError(str(_first_in(fatal))) from None
        if place.number == 0:
            structlog.get_logger().info("restarting all workers", cause=str(_first_in(group)))
        raise _first_in(group) from None
    except (StorageError, CredentialsError) as error:
        raise FatalError(str(error)) from None


def _first_in(error: BaseException) -> BaseException:
    return _first_in(error.exceptions[0]) if isinstance(error, BaseExceptionGroup) else error


async def _run(settings: Settings, place: WorkerPlace, poller: SocketPoller) -> None:
    environment = _environment(settings, place, poller)
    tune_heap(environment.memory_limit_bytes)
    align_periods(environment.clock())
    worker = (SecondaryProcess if place.number else Node)(settings, environment)
    monitor = LoopMonitor(environment.turns, environment.log)
    monitor.install()
    garbage = GarbageCollector(
        lambda: worker.parts.memory.lasting_bytes, environment.memory_limit_bytes
    )
    with monitor.finding_causes(), garbage.installed():
        async with trio.open_nursery() as nursery:

            async def run_worker(task_status: trio.TaskStatus[None]) -> None:
                await worker.run(task_status)
                nursery.cancel_scope.cancel()
                await trio.sleep_forever()  # It may have been stopped before it had started.

            if isinstance(worker, Node):
                await nursery.start(_stop_on_signal, worker)
            await nursery.start(run_worker)
            if isinstance(worker, Node):
                nursery.start_soon(_serve_http, worker, worker.http_app, environment)
                nursery.start_soon(_serve_control_socket, worker, environment)
            garbage.freeze_start_up()
            nursery.start_soon(poller.run, worker.parts.cluster.groups.scheduler)
            nursery.start_soon(garbage.run, worker.parts.cluster.stalls.announced)
            watchdog.watch_event_loop()
            for files in environment.certificate_files:
                nursery.start_soon(files.watch, partial(_record_reload, worker, files))


async def _record_reload(worker: Worker, files: CertificateFiles) -> None:
    if isinstance(worker, Node):  # Its other workers have reloaded the same files.
        details = {"name": str(files.path), "expires": files.expires_at.isoformat()}
        await worker.parts.catalog.record("certificates.reloaded", **details)


async def _stop_on_signal(node: Node, task_status: trio.TaskStatus[None]) -> None:
    with trio.open_signal_receiver(signal.SIGTERM, signal.SIGINT) as signals:
        task_status.started()
        await anext(signals)
        watchdog.limit_shutdown()
        node.stop()
        await trio.sleep_forever()  # A second signal must not cut the stop short.


async def _serve_http(node: Node, app: ASGIApp, environment: Environment) -> None:
    settings, log = node.settings, environment.log
    own, shared = environment.port_certificates, environment.certificates
    ports = {key: own.get(key, shared) for key in ("https_port", "prometheus_tls_port")}
    with ExitStack() as stack:
        sockets = {}
        for setting, port_certificates in dict(ports, http_port=None, prometheus_port=None).items():
            for address in settings.addresses(setting):
                try:
                    sockets[stack.enter_context(server.listen(address))] = port_certificates
                except OSError as error:
                    raise cannot_listen(address, setting, error) from error
        limit = most_connections(node.parts.memory)
        await server.serve(app, sockets, node.parts.sockets, limit, log)


async def _serve_control_socket(node: Node, environment: Environment) -> None:
    """Clients do not need this socket, so the node also runs if it cannot be made."""
    if (path := node.settings.control_socket) is None:
        return
    with ExitStack() as stack:
        try:
            sockets = {stack.enter_context(control.listening(path)): None}
        except OSError as error:
            cause = error.strerror or str(error)
            environment.log.error("cannot make the control socket", path=str(path), cause=cause)
            return
        stop = partial(signal.raise_signal, signal.SIGTERM)
        app, limit = (
            control.create_app(node.http_app, stop),
            control.MOST_CONNECTIONS,
        )
        await server.serve(app, sockets, node.parts.sockets, limit, environment.log)


def tls_options(settings: Settings) -> TlsOptions | None:
    if not (settings.tls_cert and settings.tls_key):
        return None
    rules = settings.tls_rules
    if kind := ALTERNATIVE_SOURCES.get(settings.tls_login_from):
        rules = replace(rules, alternative_name=(kind, 0))
    if settings.tls_crl:
        rules = replace(rules, revocation_lists=(settings.tls_crl,))
    return TlsOptions(
        settings.tls_cert,
        settings.tls_key,
        settings.tls_ca,
        requires_client_cert=settings.tls_client_certs == REQUIRED,
        user_is_common_name=settings.tls_login_from == COMMON_NAME,
        rules=rules,
    )


def _cluster_certificates(
    settings: Settings, log: FilteringBoundLogger
) -> ClusterCertificates | None:
    if not (settings.cluster_ca and settings.cluster_cert and settings.cluster_key):
        return None
    return ClusterCertificates(
        settings.cluster_ca, settings.cluster_cert, settings.cluster_key, log
    )


def _environment(settings: Settings, place: WorkerPlace, poller: SocketPoller) -> Environment:
    log = structlog.get_logger().bind(**({"worker": place.number} if place.total > 1 else {}))
    total_bytes = machine_bytes() // place.total
    limit_bytes = max(1, _memory_limit_bytes(settings) // place.total)
    network = LocalNetwork(settings.bind, poller, probes_peers=True)
    ends, memory = place.ends, ResidentMemory(limit_bytes)
    descriptor_limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
    if descriptor_limit == resource.RLIM_INFINITY:
        descriptor_limit = sys.maxsize
    # Each of the two stores may keep a quarter of the node's own descriptors open for reading.
    open_files = max(1, own_descriptors(descriptor_limit) // 4)
    return Environment(
        network=network,
        disk=LocalDisk(poller.thread_calls.try_add),
        clock=lambda: time.time_ns() // 1_000_000,
        random=SystemRandom(),
        memory_used_bytes=memory.used_bytes,
        memory_reusable_bytes=memory.reusable_bytes,
        memory_limit_bytes=limit_bytes,
        machine_memory_bytes=total_bytes,
        descriptor_limit=descriptor_limit,
        log=log,
        storage_limits=StorageLimits(open_files=open_files),
        certificates=Certificates(tls, log) if (tls := tls_options(settings)) else None,
        port_certificates={key: Certificates(own, log) for key, own in settings.http_tls.items()},
        cluster_certificates=_cluster_certificates(settings, log),
        siblings=LocalSiblings(place.number, ends, network) if ends and ends.total > 1 else None,
        set_log_level=logs.set_level,
        outside_network=LocalNetwork("", poller, probes_peers=True),
        process_id=os.getpid(),
        processors=usable_cpus(),
        wanted_workers=place.wanted,
    )


def _memory_limit_bytes(settings: Settings) -> int:
    return settings.memory_limit_bytes or _usable_bytes()


def _usable_bytes() -> int:
    return int(machine_bytes() * DEFAULT_MEMORY_FRACTION)


def _raise_file_limit() -> None:
    _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
