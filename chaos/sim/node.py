"""A machine in the simulator: its disk, its clock, and the production node that runs on it."""

from collections.abc import Callable, Iterator
from contextlib import AbstractAsyncContextManager, suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from random import Random
from typing import Any, cast

import trio

from broker.model.errors import FatalError
from broker.node.environment import Environment
from broker.node.node import Node, Worker
from broker.node.secondary import SecondaryProcess
from broker.node.settings import Settings
from broker.node.supervisor import EXIT_WAIT_S
from broker.node.wiring import NodeWiring
from broker.node.worker_count import may_use_workers
from broker.node.worker_wiring import WorkerWiring
from chaos.client import Client, Login, connect, connect_as
from chaos.sim import clients
from chaos.sim.disk import SimulatedCrash, SimulatedDisk
from chaos.sim.network import SimulatedNetwork
from chaos.sim.runtime import TaskFreezer
from chaos.sim.timeline import Timeline
from chaos.sim.workers import SimulatedSiblings, WorkerProcess, connect_siblings
from chaos.stream_client import StreamClient
from cluster.links import Credentials
from cluster.network import Address
from cluster.workers.siblings import RestartNeeded
from raft.replica import Replica
from storage.directory import STORE
from storage.disk import Disk
from storage.errors import StorageError
from storage.limits import StorageLimits
from storage.store import DAMAGED

CLIENTS_IP = "10.0.1.1"
EPOCH_MS = 1_800_000_000_000
MEMORY_LIMIT_BYTES = 4 << 30
DESCRIPTOR_LIMIT = 65_536
WITHOUT_TLS = "no secret"  # Nodes with this secret link as the workers of one node do.


@dataclass
class SharedResources:
    """What all simulated machines share: randomness, the network, the timeline and a nursery."""

    random: Random
    network: SimulatedNetwork
    timeline: Timeline
    nursery: trio.Nursery
    on_boot: list[Callable[[WorkerWiring], None]]


class _Boot:
    """Tracks one run of a node's processes, and forwards their disk calls until they die."""

    def __init__(self, disk: SimulatedDisk) -> None:
        self.is_alive = True
        self.scope = trio.CancelScope()
        self.task: trio.lowlevel.Task | None = None
        self.workers: list[WorkerProcess] = []
        self.may_restart = True  # Unless it was told to stop, or a worker has failed.
        self._disk = disk

    def __getattr__(self, name: str) -> Any:
        if not self.is_alive:
            raise SimulatedCrash
        return getattr(self._disk, name)


class _CachedCredentials(Worker):
    """A production worker that caches its certificates, which are slow to derive and never vary."""

    _derive = staticmethod(cache(Credentials.from_secret))

    def _credentials(self) -> Credentials:
        if self.settings.cluster_secret == WITHOUT_TLS:
            return cast(Credentials, None)
        if self.settings.cluster_secret:
            settings = self.settings
            return self._derive(
                settings.cluster_secret, settings.name, settings.secondary_cluster_secret
            )
        return super()._credentials()


class _Primary(_CachedCredentials, Node):
    """A production node, or its primary worker."""


class _Secondary(_CachedCredentials, SecondaryProcess):
    """A production secondary worker."""


class _BootNotifier(trio.TaskStatus[None]):
    """Calls the `on_boot` hooks once a worker has been built, before any of its tasks has run."""

    def __init__(self, worker: Worker, boot: _Boot, shared: SharedResources) -> None:
        self._worker, self._boot, self._shared = worker, boot, shared

    def started(self, value: None = None) -> None:
        for listener in self._shared.on_boot if self._boot.is_alive else ():
            listener(self._worker.parts)


class SimulatedNode:
    """Starts, stops and injects faults into one machine, and acts as its client.

    `settings` and `limits` may be replaced between boots, and the other attributes at any time.
    """

    process: Node  # Of the latest boot. If that has several workers, it is the primary.

    def __init__(self, shared: SharedResources, settings: Settings, limits: StorageLimits) -> None:
        self.name, self.ip = settings.name, settings.bind
        self.label = self.name  # In the timeline. It differs if another machine has the name too.
        self.settings, self.limits = settings, limits
        self.disk = SimulatedDisk(Random(shared.random.getrandbits(64)))
        self.clock_offset_ms = 0
        self.memory_used_bytes = 0
        self.memory_limit_bytes = MEMORY_LIMIT_BYTES  # These two count from the next start.
        self.machine_memory_bytes = 1 << 60
        self.stays_off = False  # Set it, and no nemesis starts this node again.
        self.exits: list[Exception] = []  # Why it stopped by itself, each time that it did.
        self._shared = shared
        self._boot: _Boot | None = None
        self._freezer: TaskFreezer | None = None
        self._is_stuck_in_disk_call = False

    def __repr__(self) -> str:
        return self.label

    # Looking inside

    @property
    def is_running(self) -> bool:
        return self._boot is not None

    @property
    def is_paused(self) -> bool:
        return self._freezer is not None

    @property
    def is_ready(self) -> bool:
        """False once any worker is ending: the others follow it, and none takes new tasks."""
        if self._boot is None or any(each.is_ending for each in self._boot.workers):
            return False
        return self.process.is_ready

    @property
    def parts(self) -> NodeWiring:
        return self.process.parts

    @property
    def groups(self) -> dict[int, Replica]:
        """Its running replicas, by group id."""
        return {g: r for each in self.workers for g, r in each.cluster.raft.replicas.items()}

    @property
    def workers(self) -> list[WorkerWiring]:
        """The parts of each of its running workers that has been built."""
        workers = [each.worker for each in self._boot.workers] if self._boot else []
        return [worker.parts for worker in workers if hasattr(worker, "parts")]

    @property
    def worker_count(self) -> int:
        return len(self._boot.workers) if self._boot else 0

    def stored_files(self) -> dict[Path, int]:
        """The size of each file in the stores of all its workers."""
        sizes = self.disk.files(self.settings.data_dir)
        return {
            p: size
            for p, size in sizes.items()
            if p.parent.name == STORE and DAMAGED not in p.parts
        }

    @property
    def amqp_address(self) -> Address:
        return Address(self.ip, self.settings.amqp_port)

    # Starting and stopping

    def start(self) -> None:
        """Boot, unless it runs or its disk hangs. `cluster.ready(node)` waits until it serves."""
        if self._boot is None and not self.disk.is_hung:
            self._boot = boot = _Boot(self.disk)
            self._make_workers(boot)
            self._shared.timeline.note(self.label, "start")
            self._shared.nursery.start_soon(self._supervise, boot, name=self.name)

    def _make_workers(self, boot: _Boot) -> None:
        settings, total = self.settings, 1
        with suppress(SimulatedCrash):  # The primary meets it again.
            if (settings.workers or 1) > 1 and may_use_workers(self.disk, settings.data_dir):
                total = settings.workers or 1
        primary, *others = connect_siblings(self._shared.network, self.ip, total)
        self.process = _Primary(settings, self._environment(boot, primary if others else None))
        boot.workers = [WorkerProcess(self.process, [*primary.sockets.values()])]
        for siblings in others:
            worker = _Secondary(settings, self._environment(boot, siblings))
            boot.workers.append(WorkerProcess(worker, [*siblings.sockets.values()]))

    def kill_worker(self, number: int) -> None:
        """SIGKILL for one worker. Only a node with several has a supervisor that restarts it."""
        if self._boot and len(self._boot.workers) > 1 and not self._freezer:
            self._shared.timeline.note(self.label, f"worker {number} is killed")
            self._boot.workers[number].scope.cancel()

    def pause_worker(self, number: int) -> None:
        """SIGSTOP for one worker, until `resume`."""
        if self._boot and not self._freezer and (task := self._boot.workers[number].task):
            self._shared.timeline.note(self.label, f"worker {number} is paused")
            self._freezer = TaskFreezer(task)

    def crash(self) -> None:
        """SIGKILL: peers see their connections reset, and the page cache survives."""
        self._end("crash", reset=True)
        self.disk.crash()

    def cut_power(self) -> None:
        """Peers hear nothing, and the disk forgets or tears what was not synced."""
        self._end("power cut", reset=False)
        self.disk.power_cut()

    def wipe(self) -> None:
        """Crash, and put in an empty disk."""
        self._end("wipe", reset=True)
        self.disk.wipe()

    def restore(self, image: SimulatedDisk) -> None:
        """Lose power, and go back to what `disk.image()` gave earlier."""
        self._end("restore from an image", reset=False)
        self.disk.restore(image)

    def restart(self) -> None:
        self.crash()
        self.start()

    async def stop(self) -> None:
        """SIGTERM, and wait for the exit."""
        self._shared.timeline.note(self.label, "stop")
        self.resume()
        self.process.stop()
        if boot := self._boot:
            boot.may_restart = False
        while boot and boot.is_alive:
            await trio.sleep(0.01)

    def pause(self) -> None:
        """SIGSTOP: its sockets stay open and its clock runs on."""
        if self._boot and self._boot.task and not self._freezer:
            self._shared.timeline.note(self.label, "pause")
            self._freezer = TaskFreezer(self._boot.task)

    def resume(self) -> None:
        if self._freezer and not self._is_stuck_in_disk_call:
            self._shared.timeline.note(self.label, "resume")
            self._freezer.thaw()
            self._freezer = None

    def hang_disk(self, every_call: bool = False) -> None:
        """Jobs on the disk's threads stop returning.

        With `every_call`, the next file call on the event loop freezes the whole process too.
        """
        self._shared.timeline.note(self.label, "disk hangs", every_call=every_call)
        self.disk.is_hung = True
        self.disk.on_call = self._get_stuck if every_call else None

    def release_disk(self) -> None:
        self._shared.timeline.note(self.label, "disk answers again")
        self.disk.is_hung, self.disk.on_call = False, None
        if self._is_stuck_in_disk_call:
            self._is_stuck_in_disk_call = False
            self.resume()

    def _get_stuck(self) -> None:
        self.pause()
        self._is_stuck_in_disk_call = self.is_paused

    def discard(self) -> None:
        """End the process without touching its disk, its connections or the timeline."""
        if self._freezer:
            self._freezer.thaw()
        if self._boot:
            self._boot.is_alive = False
            self._boot.scope.cancel()
        self._boot = self._freezer = None
        self._is_stuck_in_disk_call = False

    def _end(self, how: str, reset: bool) -> None:
        self._shared.timeline.note(self.label, how)
        self._shared.network.crash(self.ip, reset)
        self.discard()

    def _environment(self, boot: _Boot, siblings: SimulatedSiblings | None) -> Environment:
        shared, log = self._shared, self._shared.timeline.logger(self.label, lambda: boot.is_alive)
        return Environment(
            network=shared.network.host(self.ip),
            disk=cast(Disk, boot),
            clock=lambda: EPOCH_MS + int(trio.current_time() * 1000) + self.clock_offset_ms,
            random=Random(shared.random.getrandbits(64)),
            memory_used_bytes=lambda: self.memory_used_bytes,
            memory_limit_bytes=self.memory_limit_bytes,
            machine_memory_bytes=self.machine_memory_bytes,
            descriptor_limit=DESCRIPTOR_LIMIT,
            log=log.bind(worker=siblings.number) if siblings else log,
            storage_limits=self.limits,
            siblings=siblings,
            wanted_workers=self.settings.workers or 1,
        )

    async def _supervise(self, boot: _Boot) -> None:
        """Run the workers, and do what the supervisor does when one of them ends."""
        boot.task, ended = trio.lowlevel.current_task(), trio.Event()
        with boot.scope:
            async with trio.open_nursery() as nursery:
                for process in boot.workers:
                    nursery.start_soon(self._run, boot, process, ended)
                await ended.wait()
                nursery.cancel_scope.relative_deadline = EXIT_WAIT_S
                if len(boot.workers) > 1:
                    self._shared.nursery.start_soon(self._kill_frozen_worker, boot)
        if boot.is_alive:
            self._end("exit", reset=True)
            self.disk.crash()
            if boot.may_restart:
                self.start()

    async def _kill_frozen_worker(self, boot: _Boot) -> None:
        """A frozen task cannot be cancelled, so it is thawed once it can do nothing more."""
        await trio.sleep(EXIT_WAIT_S)
        if boot.is_alive and self._freezer and not self._is_stuck_in_disk_call:
            self.crash()
            if boot.may_restart:
                self.start()

    async def _run(self, boot: _Boot, process: WorkerProcess, ended: trio.Event) -> None:
        """An exit that `leveret serve` would report is noted. Any other exception ends the run."""
        process.task = trio.lowlevel.current_task()
        try:
            with process.scope:
                await process.worker.run(_BootNotifier(process.worker, boot, self._shared))
                boot.may_restart = False
        except* RestartNeeded:
            pass
        except* SimulatedCrash:
            boot.may_restart = False
            boot.scope.cancel()
        except* (FatalError, StorageError) as errors:
            if boot.is_alive:
                boot.may_restart = False
                self.exits.append(error := next(_leaves(errors)))
                self._shared.timeline.note(self.label, "fatal", level="error", cause=str(error))
        for socket in process.sockets:
            socket.close()
        process.task = None
        ended.set()

    # As a client

    def client(self, stall_s: float = 30) -> AbstractAsyncContextManager[Client]:
        """A connection to this node, from a machine that partitions leave alone."""
        login = Login(self.settings.default_user, self.settings.default_pass)
        return connect(self._shared.network.host(CLIENTS_IP), self.amqp_address, login, stall_s)

    def stream_client(
        self, stall_s: float = 30, login: Login | None = None
    ) -> AbstractAsyncContextManager[StreamClient]:
        login = login or Login(self.settings.default_user, self.settings.default_pass)
        network, address = (
            self._shared.network.host(CLIENTS_IP),
            Address(self.ip, self.settings.stream_port),
        )
        return connect_as(StreamClient, network, address, login, stall_s)

    async def declare(self, queue: str, kind: str = "quorum", **arguments: object) -> None:
        """A durable queue. `max_length=5` stands for the argument `x-max-length`."""
        async with self.client() as client:
            await clients.declare(client, queue, kind, arguments)

    async def delete(self, queue: str) -> None:
        async with self.client() as client:
            await client.call(client.channel.queue_delete, queue)

    async def publish(self, queue: str, *bodies: bytes, **properties: Any) -> None:
        """Return once all are confirmed. They are persistent unless `properties` say otherwise."""
        async with self.client() as client:
            publisher = await clients.Publisher.on(client)
            publisher.send(queue, *bodies, **properties)
            await publisher.confirmed()

    async def drain(self, queue: str) -> list[bytes]:
        """Get and acknowledge all that the queue has ready."""
        async with self.client() as client:
            return await clients.drain(client, queue)


def _leaves(error: Exception) -> Iterator[Exception]:
    if isinstance(error, ExceptionGroup):
        for inner in error.exceptions:
            yield from _leaves(inner)
    else:
        yield error
