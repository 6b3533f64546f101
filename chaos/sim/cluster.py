"""A cluster of production nodes on simulated machines, joined by a simulated network."""

from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from random import Random
from typing import Any, TypeVar

import trio
from msgspec import structs

from broker.node.settings import Settings
from broker.node.worker_wiring import WorkerWiring
from chaos.client import Login
from chaos.sim.network import SimulatedNetwork
from chaos.sim.node import CLIENTS_IP, SharedResources, SimulatedNode
from chaos.sim.runtime import run_virtually
from chaos.sim.timeline import Timeline
from chaos.workloads.base import TargetCluster
from cluster.metadata import MoveGroup
from cluster.network import Address
from raft.replica import Replica
from storage.limits import KIB, StorageLimits

T = TypeVar("T")

DATA_DIR = Path("/data")
CLUSTER_PORT = 25672
LOGIN = Login("admin", "simulated")
_POLL_S = 0.02


class SimulatedCluster:
    """Holds the machines, their network and their timeline, and finds groups among them.

    Wherever a group is asked for, give its id or the name of its queue in the vhost `/`.
    """

    def __init__(
        self, random: Random, nursery: trio.Nursery, peer: "SimulatedCluster | None" = None
    ) -> None:
        self.random = random
        self.nursery = nursery  # For background tasks, which end with the run.
        self.peer = peer  # Another cluster on the same network and timeline.
        self.network: SimulatedNetwork = (
            peer.network if peer else SimulatedNetwork(Random(random.getrandbits(64)))
        )
        self.timeline: Timeline = peer.timeline if peer else Timeline()
        self._letter, self._subnet = ("p", "10.0.2") if peer else ("n", "10.0.0")
        self.nodes: list[SimulatedNode] = []
        self.outsiders: list[SimulatedNode] = []  # Clones, and machines that were replaced.
        self.limits = StorageLimits(
            wal_padding_bytes=4 * KIB, reserve_bytes=64 * KIB
        )  # For new nodes.
        # These two are for new nodes, unless their settings say otherwise.
        self.workers, self.secret = 1, "the secret of a simulated cluster"
        self.on_boot: list[Callable[[WorkerWiring], None]] = []  # Called for each worker.
        self._shared = SharedResources(random, self.network, self.timeline, nursery, self.on_boot)
        self._client_addresses: list[Address] = []

    def __getitem__(self, name: str) -> SimulatedNode:
        return {node.name: node for node in self.nodes}[name]

    def add_peer(self) -> "SimulatedCluster":
        """A second cluster, still without nodes. They will be named p1, p2, ..."""
        self.peer = SimulatedCluster(self.random, self.nursery, self)
        return self.peer

    # Nodes

    async def start(
        self, count: int = 3, each: Sequence[Mapping[str, Any]] = (), **settings: Any
    ) -> list[SimulatedNode]:
        """Found a cluster of n1, n2, ... All get `settings`; `each` has more for each in turn."""
        nodes = self.plan(count, each, **settings)
        for node in nodes:
            node.start()
        await self.ready()
        return nodes

    def plan(
        self, count: int = 3, each: Sequence[Mapping[str, Any]] = (), **settings: Any
    ) -> list[SimulatedNode]:
        """As `start`, but the machines stay off."""
        peers = {
            f"{self._letter}{n}": Address(self._ip(n), CLUSTER_PORT) for n in range(1, count + 1)
        }
        own = [*each, *[{}] * count]
        return [self.add(**{"peers": peers, **settings, **own[n]}) for n in range(count)]

    def add(self, **settings: Any) -> SimulatedNode:
        """One more machine, still off. Its settings say how it finds the others."""
        number = self._next_number()
        usual: dict[str, Any] = {
            "name": f"{self._letter}{number}",
            "bind": self._ip(number),
            "data_dir": DATA_DIR,
            "cluster_secret": self.secret,
            "default_user": LOGIN.user,
            "default_pass": LOGIN.password,
            "workers": self.workers,
        }
        self.nodes.append(SimulatedNode(self._shared, Settings(**usual | settings), self.limits))
        return self.nodes[-1]

    def replace(self, old: SimulatedNode, join: SimulatedNode) -> SimulatedNode:
        """A new machine, still off, takes the name and the place of `old`, at another address."""
        new = self._node_with_same_name(old, self._shared, {}, join=Address(join.ip, CLUSTER_PORT))
        self.nodes[self.nodes.index(old)] = new
        self.outsiders.append(old)
        old.label, old.stays_off = f"{old.name}-old", True
        return new

    def clone(self, original: SimulatedNode) -> SimulatedNode:
        """Add a machine, still off, with a copy of the disk. It skips the `on_boot` hooks."""
        copy = self._node_with_same_name(
            original, replace(self._shared, on_boot=[]), original.settings.peers
        )
        copy.disk.restore(original.disk.image())
        copy.label = f"{original.name}-clone"
        self.outsiders.append(copy)
        return copy

    def _node_with_same_name(
        self,
        model: SimulatedNode,
        shared: SharedResources,
        peers: Mapping[str, Address],
        **changes: Any,
    ) -> SimulatedNode:
        """A machine with the settings of `model` at a new address, which clients will try too."""
        ip = self._ip(self._next_number())
        peers = {**peers, model.name: Address(ip, CLUSTER_PORT)}
        settings = structs.replace(model.settings, bind=ip, peers=peers, **changes)
        node = SimulatedNode(shared, settings, model.limits)
        self._client_addresses.append(node.amqp_address)
        return node

    def _next_number(self) -> int:
        return len(self.machines) + 1

    def _ip(self, number: int) -> str:
        return f"{self._subnet}.{number}"

    @property
    def machines(self) -> list[SimulatedNode]:
        return [*self.nodes, *self.outsiders]

    def others(self, *nodes: SimulatedNode) -> list[SimulatedNode]:
        return [node for node in self.nodes if node not in nodes]

    def target(self, messages_per_s: float) -> TargetCluster:
        """The cluster as workloads see it."""
        self._client_addresses[:] = [node.amqp_address for node in self.nodes]
        return TargetCluster(
            self.network.host(CLIENTS_IP), self._client_addresses, LOGIN, messages_per_s
        )

    # The network

    def cut(self, source: SimulatedNode, destination: SimulatedNode) -> None:
        """Block traffic from `source` to `destination`, but not the other way."""
        self.timeline.note(source.name, f"cannot send to {destination}")
        self.network.cut(source.ip, destination.ip)

    def partition(self, side: Sequence[SimulatedNode], other: Sequence[SimulatedNode]) -> None:
        """Cut the two sides off from each other. A node on neither side still reaches both."""
        self.timeline.note("", f"partition {list(side)} from {list(other)}")
        for one in side:
            for another in other:
                self.network.cut(one.ip, another.ip)
                self.network.cut(another.ip, one.ip)

    def isolate(self, *nodes: SimulatedNode) -> None:
        self.partition(nodes, self.others(*nodes))

    def heal(self) -> None:
        self.timeline.note("", "heal")
        self.network.heal()

    # Waiting

    async def until(self, condition: Callable[[], T | None], within_s: float = 60) -> T:
        """Poll until `condition` gives something true, and return that."""
        deadline = trio.current_time() + within_s
        while not (result := condition()):
            assert trio.current_time() < deadline, f"still waiting after {within_s:g} s"
            await trio.sleep(_POLL_S)
        return result

    async def ready(self, *nodes: SimulatedNode) -> None:
        """Wait until these serve clients. The default is all that are running now."""
        awaited = nodes or [node for node in self.nodes if node.is_running]
        await self.until(lambda: all(node.is_ready for node in awaited))

    # Groups

    def best_informed(self) -> SimulatedNode | None:
        """The running node with the newest view of the metadata."""
        nodes = [node for node in self.nodes if node.workers and node.parts.cluster.raft.replicas]
        return max(nodes, key=lambda n: n.parts.cluster.metadata.applied_index, default=None)

    def group_id(self, group: int | str) -> int:
        if isinstance(group, int):
            return group
        node = self.best_informed()
        assert node, "no node is running"
        return node.parts.catalog.now.vhosts["/"].queues[group].group

    def replicas(self, group: int | str) -> dict[SimulatedNode, Replica]:
        if self.best_informed() is None:
            return {}
        group_id = self.group_id(group)
        return {
            node: replica
            for node in self.nodes
            for worker in node.workers
            if (replica := worker.cluster.raft.replicas.get(group_id))
        }

    def leader_of(self, group: int | str) -> SimulatedNode | None:
        """The unpaused node that leads the group in the newest term, if there is one."""
        terms = {
            node: replica.log.term
            for node, replica in self.replicas(group).items()
            if replica.is_established and not node.is_paused
        }
        return max(terms, key=terms.__getitem__, default=None)

    async def leader(self, group: int | str, but: SimulatedNode | None = None) -> SimulatedNode:
        """Wait for a leader other than `but`."""
        return await self.until(lambda: None if (n := self.leader_of(group)) is but else n)

    def move(self, group: int | str, nodes: Iterable[SimulatedNode], voters: int) -> None:
        """Ask for new members, without waiting for them."""
        change = MoveGroup(self.group_id(group), [node.name for node in nodes], voters)
        if node := self.best_informed():
            self.timeline.note(node.name, f"ask for {change}")
            node.parts.cluster.metadata.submit(change)


def run_cluster(main: Callable[[SimulatedCluster], Awaitable[T]], seed: int = 0) -> T:
    """Call `main` with an empty cluster on a virtual clock. The same seed gives the same run."""

    async def run() -> T:
        async with trio.open_nursery() as nursery:
            cluster = SimulatedCluster(Random(seed), nursery)
            try:
                return await main(cluster)
            finally:
                for node in cluster.machines + (cluster.peer.machines if cluster.peer else []):
                    node.discard()
                    node.disk.is_hung = False  # Or its jobs, which cannot be cancelled, never end.
                nursery.cancel_scope.cancel()

    try:
        return run_virtually(run, seed)
    except BaseExceptionGroup as group:
        error: BaseException = group
        while isinstance(error, BaseExceptionGroup) and len(error.exceptions) == 1:
            error = error.exceptions[0]
    raise error
