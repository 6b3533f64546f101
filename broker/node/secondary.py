"""Starts a secondary worker of a node and runs it, until its primary ends."""

from contextlib import ExitStack, closing
from itertools import chain

import trio

from broker.node.environment import Environment
from broker.node.node import Worker
from broker.node.ports import CLIENT_PORTS
from broker.node.settings import Settings
from broker.node.worker_wiring import SecondaryWiring
from cluster.identity import NodeIdentity
from cluster.network import Listener, Socket
from cluster.node_storage import WorkerStorage
from cluster.workers import messages
from cluster.workers.ports import QueueListener, take_over_forever
from cluster.workers.siblings import RestartNeeded
from raft.periods import align_periods
from storage.directory import DataDirectory, worker_path


class SecondaryProcess(Worker):
    """Opens one worker's directory, and serves the connections that the primary hands to it."""

    parts: SecondaryWiring

    def __init__(self, settings: Settings, environment: Environment) -> None:
        super().__init__(settings, environment)
        assert environment.siblings
        self._siblings = environment.siblings
        ports = [
            "cluster_port",
            *chain(*((each.plain, each.secure) for each in CLIENT_PORTS.values())),
        ]
        self._queues = {  # The primary tells connections apart only by their port.
            key: [*{each.port: QueueListener(each) for each in settings.addresses(key)}.values()]
            for key in ports
        }

    async def run(self, task_status: trio.TaskStatus[None] = trio.TASK_STATUS_IGNORED) -> None:
        """It ends with RestartNeeded once the primary has ended, for whatever reason."""
        settings, env = self.settings, self._environment
        align_periods(env.clock())
        node_id, boot_id = await _wait_for_start(self._siblings.sockets[0])
        with ExitStack() as stack:
            path = worker_path(settings.data_dir, self._siblings.number)
            directory = stack.enter_context(closing(DataDirectory.open(env.disk, path)))
            store = directory.open_store(env.log, env.storage_limits)
            spool = directory.open_spool(env.log, env.storage_limits)
            identity = NodeIdentity(settings.name, node_id)
            storage = WorkerStorage(directory, identity, boot_id, store, spool)
            listeners = await self._listen_for_clients(stack)
            async with trio.open_nursery() as nursery:
                self.parts = SecondaryWiring(settings, env, storage, self._credentials(), nursery)
                self.parts.cluster.stop_with(
                    lambda: self._close_clients(listeners), self._close_store
                )
                nursery.start_soon(
                    take_over_forever, self._siblings, [*chain(*self._queues.values())]
                )
                nursery.start_soon(self._start, nursery, listeners)
                task_status.started()

    async def _listen(self, setting: str, stack: ExitStack) -> list[Listener]:
        return [stack.enter_context(closing(each)) for each in self._queues[setting]]

    async def _start(self, nursery: trio.Nursery, listeners: dict[Listener, str]) -> None:
        self._start_services(nursery)
        await self.parts.cluster.join(self._queues["cluster_port"][0])
        self._serve_clients(nursery, listeners)


async def _wait_for_start(primary: Socket) -> tuple[int, int]:
    """Wait until the primary has checked the stores. Returns the node's id and its boot id."""
    data = b""
    while len(data) < messages.START.size:
        if not (more := await primary.receive(messages.START.size - len(data))):
            raise RestartNeeded("worker 0 has ended")
        data += more
    node_id, boot_id = messages.START.unpack(data)
    return node_id, boot_id
