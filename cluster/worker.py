"""What every worker process of a node does in the cluster: it runs its share of the replicas."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from random import Random
from typing import Generic

import trio
from msgspec.structs import replace
from structlog.typing import FilteringBoundLogger

from cluster.administration import LocalReplicas
from cluster.alarms import FaultAlarms
from cluster.clock import WorkerClock
from cluster.connectivity import ConnectivityMonitor
from cluster.discovery import DnsDiscovery
from cluster.disk_monitor import DiskMonitor
from cluster.forcing import ForcedGroups
from cluster.groups import LeaderTasks, RaftGroups
from cluster.links import Credentials, Hello, Links
from cluster.losses import LossDetector
from cluster.membership_controller import MembershipController
from cluster.messenger import PeerMessenger
from cluster.metadata import CatalogT, MetadataMachine
from cluster.metadata_view import MetadataView
from cluster.network import Address, Listener, Network, Socket
from cluster.node_health import NodeHealth
from cluster.node_storage import WorkerStorage
from cluster.partial_cuts import UnreachableLeaders
from cluster.partition_monitor import PartitionMonitor
from cluster.reconciler import Reconciler
from cluster.registry import (
    METADATA_GROUP,
    Registry,
)
from cluster.stalls import StallNotices
from cluster.unleased_writes import MessageMover, UnleasedWrites
from cluster.workers.siblings import RestartNeeded, Siblings
from cluster.workers.worker_links import WorkerLinks
from raft.group_backlog import GroupBacklog
from raft.machine import MachineType
from raft.multi_raft import MultiRaft
from raft.replica import Replica, WallClock
from raft.turns import paced
from raft.workers import WorkerId, worker_name
from storage.errors import DamageError
from storage.log import ReplicaLog

HANDOVER_TIMEOUT_S = 3.0


@dataclass(frozen=True)
class ClusterOptions:
    """The settings that say how this node takes part in the cluster."""

    address: Address
    zone: str
    role: str
    peers: Mapping[str, Address]
    seed: Address | None  # A member to join through. A node that has one founds nothing.
    credentials: Credentials
    silence_s: float
    promote_after_s: float
    rebalance_after_s: float
    partition_handling: str
    copy_bytes_per_s: int
    holds_upgrade: bool
    discovery: DnsDiscovery | None  # It takes the place of `peers`.


class ClusterWorker(ABC, Generic[CatalogT]):
    """Builds the parts that each worker has, and reacts to its replicas and to the metadata.

    The broker is given `messenger`, `metadata`, `groups` and `health`, one by one.
    """

    _partition_monitor_type = PartitionMonitor

    def __init__(
        self,
        storage: WorkerStorage,
        options: ClusterOptions,
        new_catalog: Callable[[], CatalogT],
        network: Network,
        siblings: Siblings | None,
        wall_clock: WallClock,
        random: Random,
        nursery: trio.Nursery,
        log: FilteringBoundLogger,
    ) -> None:
        self.storage, self.name = storage, storage.identity.name
        self.own = WorkerId(self.name, *((siblings.number, siblings.total) if siblings else ()))
        self.is_stopping = False  # Then the end of a secondary calls for no restart.
        self._options, self._random, self._nursery, self._log = options, random, nursery, log
        self._network, self._siblings, self._new_catalog = network, siblings, new_catalog
        self._has_caught_up = False  # Since this boot.
        self._leader_tasks: dict[str, LeaderTasks] = {}
        self._machine_types: dict[str, MachineType] = {}

        self.messenger = messenger = PeerMessenger(self.own, nursery)
        self.alarms = FaultAlarms(messenger)
        self.clock = self._new_clock(wall_clock)
        types, now_ms = self._machine_types, self.clock.now_ms
        self.raft = messenger.raft = MultiRaft(
            self.own, storage.boot_id, types, messenger, self, now_ms, random, log
        )
        self.raft.urgent_group = METADATA_GROUP
        self.raft.limit_copy_rate(max(1, options.copy_bytes_per_s // self.own.total))
        messenger.links = Links(
            network, options.credentials, self._hello, messenger, log, options.silence_s
        )
        self._worker_links, self.stalls = WorkerLinks(messenger), StallNotices(messenger)
        self.metadata = MetadataView(new_catalog(), messenger, self.alarms)
        self._reconciled_registry = self.metadata.registry
        self._changed_groups = GroupBacklog(self.raft.scheduler, self._follow_group)
        self._build_monitors()
        self._build_role()

    @abstractmethod
    def _new_clock(self, wall_clock: WallClock) -> WorkerClock: ...

    @abstractmethod
    def _build_role(self) -> None:
        """Build the parts that only a primary has, or only a secondary."""

    @abstractmethod
    def _hello(self) -> Hello: ...

    def _registry(self) -> Registry:
        return self.metadata.registry

    def _build_monitors(self) -> None:
        storage, messenger, alarms, log = self.storage, self.messenger, self.alarms, self._log
        view, options, registry = self.metadata, self._options, self._registry
        self._unleased = UnleasedWrites(
            storage, self._machine_types, self.raft.scheduler, self._nursery, log
        )
        view.lease.on_renewed.append(lambda: self._unleased.clear(view.registry))
        store, types, random = storage.store, self._machine_types, self._random
        forced = ForcedGroups(messenger, store, registry, types, alarms, self._nursery, random, log)
        self._reconciler = Reconciler(
            messenger, store, storage.spool, alarms, self._unleased, forced, random, log
        )
        self._partitions = self._partition_monitor_type(
            messenger, registry, view.catch_up, options.partition_handling, self.clock.now_ms, log
        )
        self._unreachable_leaders = UnreachableLeaders(messenger, self._partitions.unreachable)
        self._losses = LossDetector(messenger, registry, view.catch_up)
        disk = DiskMonitor(self.raft, storage.store, alarms, log)
        self.health = NodeHealth(
            storage, self.raft, view, self._partitions, disk, self.clock, alarms
        )
        self.groups = RaftGroups(
            self.raft, view, self._partitions, self._reconciler, self._unreachable_leaders, alarms
        )
        self._members = MembershipController(
            self.raft,
            registry,
            ConnectivityMonitor(messenger),
            alarms,
            options.promote_after_s,
            log,
        )
        self.health.on_check.append(self._members.review_nodes)
        LocalReplicas(messenger, self._members)

    # What the layer above adds, before `join`

    def add_group_type(self, name: str, tasks: LeaderTasks) -> None:
        self._leader_tasks[name], self._machine_types[name] = tasks, tasks.machine_type

    def move_messages_with(self, mover: MessageMover) -> None:
        self._unleased.mover = mover

    # Starting and stopping

    async def _start_queues(self) -> None:
        """Start every stored replica except the metadata's.

        This must be done before a peer or the store can refer to any of them.

        They may not campaign yet, as leaders need the catalog.
        """
        await self._nursery.start(self.raft.run)
        async for log in paced(list(self.storage.store.logs.values())):
            if log.group != METADATA_GROUP:
                self.raft.start(log, may_campaign=False)

    def _start_tasks(self, listener: Listener) -> None:
        nursery = self._nursery
        for store in (self.storage.store, self.storage.spool):
            self.raft.attach_store(store)
            nursery.start_soon(store.run)
        nursery.start_soon(self.messenger.links.run, listener)
        for number, socket in self._siblings.sockets.items() if self._siblings else ():
            nursery.start_soon(self._link_with_sibling, number, socket)
        nursery.start_soon(self._members.run)
        nursery.start_soon(self._reconciler.run)

    async def _link_with_sibling(self, number: int, socket: Socket) -> None:
        hello = replace(self._hello(), name=worker_name(self.name, number))
        await self.messenger.links.hold_local_link(socket, hello)
        if number == 0 or not self.is_stopping:
            raise RestartNeeded(f"worker {number} has ended")

    def _start_monitors(self) -> None:
        self._nursery.start_soon(self.health.check_forever)
        self._nursery.start_soon(self._unreachable_leaders.run)
        self._nursery.start_soon(self._losses.run)

    def _begin_serving(self) -> None:
        self.metadata.has_joined = True
        self.raft.allow_campaigns(True)

    async def leave(self) -> None:
        """Transfer every leadership that another node can take, and wait for open requests."""
        self.is_stopping = True
        clients, leader_of = self.raft.leader_router.clients, self.groups.leader_of
        with trio.move_on_after(HANDOVER_TIMEOUT_S):
            while True:
                self.raft.allow_campaigns(False)
                is_busy = any(each.is_busy and leader_of(each.group) for each in clients.values())
                async for replica in paced(list(self.raft.replicas.values())):
                    is_busy |= self.raft.transfer_leadership(replica)
                if not is_busy:
                    return
                await trio.sleep(0.01)

    # As the observer of this node's replicas

    def on_elected(self, replica: Replica) -> None:
        if len(replica.core.config.voters) > 1:
            self.health.elections_won += 1
            self._log.info("elected leader", group=replica.id, term=replica.log.term)
        if tasks := self._leader_tasks.get(replica.kind_name):
            tasks.on_elected(replica)

    def on_advanced(self, replica: Replica) -> None:
        if replica.id == METADATA_GROUP:
            self._on_metadata_advanced(replica)
            return
        if replica.leadership and self._has_caught_up:
            self._members.on_advanced(replica)
        if self.metadata.lease.is_held:
            self._unleased.note_leased(replica)
        elif self.metadata.has_joined:
            self._unleased.note(replica)
        self._leader_tasks[replica.kind_name].on_advanced(replica)

    def _on_metadata_advanced(self, replica: Replica) -> None:
        raise AssertionError("only a primary has a replica of the metadata")

    def _advance_metadata(self, machine: MetadataMachine[CatalogT], index: int) -> None:
        self.metadata.advance(machine, index)
        if self._has_caught_up:
            self._follow_registry(everything=machine.registry is not self._reconciled_registry)

    def _follow_registry(self, everything: bool) -> None:
        registry = self._reconciled_registry = self.metadata.registry
        changed, registry.changed_groups = registry.changed_groups, {}
        # Stopping thousands of replicas takes many turns. Deleted ones are marked at once, so that
        # they confirm nothing meanwhile.
        replicas = self.raft.replicas
        for group in replicas if everything else changed:
            if group in replicas and registry.is_deleted(group):
                replicas[group].is_deleted = True
        self._changed_groups.add(self._reconciler.known_groups(registry) if everything else changed)

    def _follow_group(self, group: int) -> None:
        view, registry = self.metadata, self.metadata.registry
        self._reconciler.reconcile(registry, group, self.storage.identity.node_id)
        is_deleted = registry.is_deleted(group)
        for listener in view.on_group_deleted if is_deleted else view.on_group_changed:
            listener(group)

    def on_failed(self, log: ReplicaLog, error: Exception) -> None:
        self._log.error("replica stopped", group=log.group, cause=str(error))
        self._reconciler.note_failure(log.group, error)
        if isinstance(error, DamageError):
            self._losses.note_damage(log.group, str(error))
        if self._has_caught_up and log.group != METADATA_GROUP:
            self.metadata.registry.changed_groups[log.group] = None
            self.raft.scheduler.next(lambda: self._follow_registry(everything=False))
