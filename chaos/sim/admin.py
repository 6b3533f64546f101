"""What workloads need of a simulated cluster besides its client protocols."""

import re
from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from itertools import count
from typing import Any

import trio
from msgspec import msgpack

from broker.catalog.changes import PutPolicy
from broker.catalog.records import PolicyRecord
from broker.formats.tables import canonical
from broker.model.errors import BrokerError
from broker.node.wiring import NodeWiring
from broker.node.worker_wiring import WorkerWiring
from broker.queues.fifo.machine import QueueMachine
from broker.queues.fifo.operations import Enqueue
from chaos.sim.cluster import SimulatedCluster
from raft.machine import ApplyContext

_CHANGE_TIMEOUT_S = 10


async def request_until_answered(
    cluster: SimulatedCluster, what: str, request: Callable[[NodeWiring], Awaitable[object]]
) -> None:
    """Run an operator's request on random nodes, until it ends without a BrokerError on one."""
    answered = trio.Event()

    async def attempt(parts: NodeWiring) -> None:
        with suppress(BrokerError):
            await request(parts)
            answered.set()

    while not answered.is_set():
        node = cluster.random.choice(cluster.nodes)
        if not node.is_ready or node.is_paused:
            await trio.sleep(0.2)
            continue
        cluster.timeline.note(node.name, f"ask for {what}")
        node.parts.nursery.start_soon(attempt, node.parts)
        with trio.move_on_after(_CHANGE_TIMEOUT_S):
            await answered.wait()


class SimulatedAdmin:
    """Sets policies as the HTTP API would, and notes which queues commit which messages.

    It must be made before the queues that it is asked about.
    """

    def __init__(self, cluster: SimulatedCluster) -> None:
        self._cluster = cluster
        self._numbers = count(1)
        self._queue_names: dict[int, str] = {}  # By group.
        self._groups: dict[bytes, dict[int, None]] = {}  # Those that stored each body.
        cluster.on_boot.append(self._watch_worker)
        for node in cluster.nodes:
            for worker in node.workers:
                self._watch_worker(worker)

    def new_name(self, kind: str) -> str:
        return f"{kind}{next(self._numbers)}"

    # Policies

    async def set_policy(self, name: str, apply_to: str, definition: Mapping[str, Any]) -> None:
        """Each call adds a policy of higher priority, so one that commits late has no effect."""
        cluster, number, pattern = self._cluster, next(self._numbers), f"^{re.escape(name)}$"
        table = canonical(dict(definition))
        policy = PolicyRecord("/", f"policy{number}", pattern, table, apply_to, priority=number)
        await request_until_answered(
            cluster,
            f"a policy on {name}: {definition}",
            lambda parts: parts.catalog.change(PutPolicy(policy)),
        )

    # Commits

    def queues_that_committed(self, label: str) -> list[str]:
        groups = self._groups.get(label.encode(), ())
        return [self._queue_names[group] for group in groups if group in self._queue_names]

    def _watch_worker(self, worker: WorkerWiring) -> None:
        metadata, raft = worker.cluster.metadata, worker.cluster.raft
        start = raft.start

        def start_and_watch(log: Any, *arguments: Any, **keywords: Any) -> None:
            start(log, *arguments, **keywords)
            if (group := raft.replicas.get(log.group)) and isinstance(group.machine, QueueMachine):
                self._watch_machine(group.id, group.machine)

        def learn_names() -> None:
            for group, record in metadata.catalog.queues.items():
                self._queue_names[group] = record.name

        vars(raft)["start"] = start_and_watch
        metadata.on_change.append(learn_names)
        metadata.on_group_changed.append(lambda _: learn_names())

    def _watch_machine(self, group: int, machine: QueueMachine) -> None:
        apply = machine.apply

        def apply_and_note(context: ApplyContext, operation: Any) -> Any:
            stored_before = machine.state.totals.published
            result = apply(context, operation)
            if isinstance(operation, Enqueue):
                stored = machine.state.totals.published - stored_before
                for _, _, body, *_ in msgpack.decode(operation.messages)[:stored]:
                    self._groups.setdefault(body, {})[group] = None
            return result

        vars(machine)["apply"] = apply_and_note
