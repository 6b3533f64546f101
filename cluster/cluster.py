"""Wires together one node's part in the cluster, starts it and stops it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from random import Random
from typing import Generic

import trio
from msgspec import msgpack
from structlog.typing import FilteringBoundLogger

from cluster import metadata, partitions
from cluster.administration import ClusterAdmin
from cluster.alarms import FaultAlarms
from cluster.clock import AgreedClock
from cluster.connectivity import ConnectivityMonitor
from cluster.disk_monitor import DiskMonitor
from cluster.founding import ClusterFounder
from cluster.groups import LeaderTasks, RaftGroups
from cluster.identity import FoundingRecord
from cluster.joining import AddressBook, JoinHandler
from cluster.links import Credentials, Hello, Links
from cluster.losses import LossDetector
from cluster.mark_exchange import MarkExchange
from cluster.membership_controller import MembershipController
from cluster.messenger import PeerMessenger
from cluster.metadata import CatalogT, MetadataMachine
from cluster.metadata_view import MetadataView
from cluster.network import Address, Listener, Network
from cluster.node_health import NodeHealth
from cluster.node_storage import NodeStorage
from cluster.partial_cuts import UnreachableLeaders
from cluster.partition_monitor import PartitionMonitor
from cluster.reconciler import Reconciler
from cluster.registry import (
    METADATA_GROUP,
    METADATA_KIND,
    NodeRecord,
    RefusedError,
    Registry,
    found_metadata_group,
)
from cluster.startup_check import START_ALONE_AFTER_S
from cluster.unleased_writes import MessageMover, UnleasedWrites
from cluster.upgrades import UpgradeHold
from raft.group_backlog import GroupBacklog
from raft.machine import MachineError, MachineType, as_machine_error
from raft.multi_raft import MultiRaft
from raft.periods import next_period
from raft.replica import Replica, ReplicaLabel, WallClock
from raft.sessions import machine_state_in
from raft.turns import paced
from raft.workers import WorkerId
from storage.errors import DamageError, StorageError
from storage.log import ReplicaLog

HANDOVER_TIMEOUT_S = 3.0
LINK_UP_S = 0.5  # The least that a starting node waits for its links and an election.
JOIN_REQUEST_EVERY_S = 2.0
DISK_REPORT_S = 30.0
DISK_REPORT_RATIO = 1.25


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
    partition_handling: str
    copy_bytes_per_s: int
    holds_upgrade: bool


class _MetadataLabel(ReplicaLabel, frozen=True):
    """The label of the metadata's replica, with how far it had applied its log."""

    applied_index: int = 0  # So that a node which starts without a majority knows what exists.


class Cluster(Generic[CatalogT]):
    """Builds the parts of a cluster member, joins the cluster, and reacts to its replicas.

    The broker is given `messenger`, `metadata`, `groups`, `health` and `admin`, one by one.
    """

    def __init__(
        self,
        storage: NodeStorage,
        options: ClusterOptions,
        new_catalog: Callable[[], CatalogT],
        network: Network,
        wall_clock: WallClock,
        random: Random,
        nursery: trio.Nursery,
        log: FilteringBoundLogger,
    ) -> None:
        self.storage, self.name = storage, storage.identity.name
        self.on_expelled: Callable[[str], None] = lambda reason: None
        self._options, self._random, self._nursery, self._log = options, random, nursery, log
        self._has_caught_up = False  # Since this boot.
        self._leader_tasks: dict[str, LeaderTasks] = {}
        self._new_catalog = new_catalog
        self._prepared_machine: MetadataMachine[CatalogT] | None = None
        new_machine = MachineType(self._new_metadata_machine, metadata.CODEC, True)
        self._machine_types = types = {METADATA_KIND: new_machine}

        self.messenger = messenger = PeerMessenger(self.name, nursery)
        self.alarms = FaultAlarms(messenger)
        self.clock = AgreedClock(wall_clock, messenger, storage, self.alarms, log)
        self.raft = messenger.raft = MultiRaft(
            WorkerId(self.name),
            storage.boot_id,
            types,
            messenger,
            self,
            self.clock.now_ms,
            random,
            log,
        )
        self.raft.urgent_group = METADATA_GROUP
        self.raft.limit_copy_rate(options.copy_bytes_per_s)
        messenger.links = Links(
            network, options.credentials, self._hello, messenger, log, options.silence_s
        )
        self.metadata = MetadataView(new_catalog(), messenger, self.alarms)
        self._reconciled_registry = self.metadata.registry
        self._changed_groups = GroupBacklog(self.raft.scheduler, self._follow_group)
        self._build_monitors()
        self._build_membership()

    def _registry(self) -> Registry:
        return self.metadata.registry

    def _build_monitors(self) -> None:
        storage, messenger, alarms, log = self.storage, self.messenger, self.alarms, self._log
        view, mode = self.metadata, self._options.partition_handling
        self._unleased = UnleasedWrites(
            storage, self._machine_types, self.raft.scheduler, self._nursery, log
        )
        view.lease.on_renewed.append(lambda: self._unleased.clear(view.registry))
        self._reconciler = Reconciler(
            messenger, storage.store, storage.spool, alarms, self._unleased, self._random, log
        )
        self._partitions = PartitionMonitor(
            messenger, self._registry, view.catch_up, mode, self.clock.now_ms, log
        )
        self._unreachable_leaders = UnreachableLeaders(messenger, self._partitions.unreachable)
        self._losses = LossDetector(messenger, self._registry, view.catch_up)
        disk = DiskMonitor(self.raft, storage.store, alarms, log)
        self.health = NodeHealth(
            storage, self.raft, view, self._partitions, disk, self.clock, alarms
        )
        self.groups = RaftGroups(
            self.raft, view, self._partitions, self._reconciler, self._unreachable_leaders, alarms
        )

    def _build_membership(self) -> None:
        storage, messenger, options, log = self.storage, self.messenger, self._options, self._log
        registry, change, identity = self._registry, self.metadata.change, storage.identity
        self._upgrade = UpgradeHold(
            messenger, registry, self._register_again, options.holds_upgrade
        )
        connectivity = ConnectivityMonitor(messenger)
        self._members = MembershipController(
            self.raft, registry, connectivity, self.alarms, options.promote_after_s, log
        )
        self.health.on_check.append(self._members.review_nodes)
        self.admin = ClusterAdmin(messenger, self._members, self._upgrade, registry, change)
        self._marks = MarkExchange(messenger, storage, registry, lambda why: self.on_expelled(why))
        messenger.links.on_greeted = self._marks.compare
        messenger.links.accepts_peer = self._accepts_peer
        JoinHandler(messenger, storage, self._current_registry, change)
        self._address_book = AddressBook(messenger, storage, options.peers, options.seed, log)
        founders = [] if options.seed or identity.others else list(options.peers)
        self._founder = ClusterFounder(self._own_record(), founders, identity.founding, messenger)

    # What the layer above adds, before `join`

    def add_group_type(self, name: str, tasks: LeaderTasks) -> None:
        self._leader_tasks[name], self._machine_types[name] = tasks, tasks.machine_type

    def move_messages_with(self, mover: MessageMover) -> None:
        self._unleased.mover = mover

    # What this node tells others about itself

    def _hello(self) -> Hello:
        identity, report = self.storage.identity, self._marks.report()
        cluster_id = identity.founding.cluster_id if identity.founding else 0
        return Hello(self.name, identity.node_id, self.storage.boot_id, cluster_id, report)

    def _accepts_peer(self, hello: Hello) -> bool:
        is_forgotten = hello.node_id in self.metadata.registry.state.forgotten
        return not is_forgotten and self._marks.may_link(hello)

    def _own_record(self) -> NodeRecord:
        options, node_id = self._options, self.storage.identity.node_id
        version, free_bytes = self._upgrade.offered_version, self.storage.store.free_bytes()
        return NodeRecord(
            self.name, node_id, *options.address, options.zone, options.role, version, free_bytes
        )

    def _join_request(self) -> metadata.NodeStarted:
        identity, version = self.storage.identity, self._upgrade.supported_version
        return metadata.NodeStarted(
            self._own_record(), identity.loss, version, not identity.is_new, self.storage.boot_id
        )

    def _current_registry(self) -> Registry | None:
        is_current = self._has_caught_up and self._partitions.has_leader
        return self.metadata.registry if is_current else None

    # Starting and stopping

    async def join(
        self, listener: Listener, bootstrap: metadata.ChangeCatalog, started_at: float
    ) -> None:
        """Start the node's tasks. Returns once it has caught up, or knows that it is cut off.

        `bootstrap` fills a new cluster's catalog, and must leave any other as it is.
        """
        nursery = self._nursery
        await nursery.start(self.raft.run)
        await self._start_queues()
        await self._prepare_metadata()
        self._start_tasks(listener)
        founding = self.storage.identity.founding or await self._found_or_join()
        self._start_metadata()
        self.metadata.submit(metadata.FoundCluster(founding.nodes))
        self.metadata.submit(bootstrap)
        registered = trio.Event()
        nursery.start_soon(self._register, registered)
        start_alone_at = started_at + START_ALONE_AFTER_S
        while not self.metadata.has_joined:
            with trio.move_on_at(max(start_alone_at, trio.current_time() + LINK_UP_S)):
                await registered.wait()
            is_alone = self.health.own_record and not self._partitions.has_leader
            if is_alone and not self.metadata.has_joined:
                self._partitions.adopt(partitions.CUT_OFF)
                self._begin_serving()
        nursery.start_soon(self.health.check_forever)
        nursery.start_soon(self._unreachable_leaders.run)
        nursery.start_soon(self._losses.run)

    def _start_tasks(self, listener: Listener) -> None:
        nursery = self._nursery
        for store in (self.storage.store, self.storage.spool):
            self.raft.attach_store(store)
            nursery.start_soon(store.run)
        nursery.start_soon(self.messenger.links.run, listener)
        nursery.start_soon(self._members.run)
        nursery.start_soon(self._reconciler.run)
        nursery.start_soon(self._ask_to_join_while_alone)
        nursery.start_soon(self._marks.run)
        nursery.start_soon(self.clock.read_forever)
        nursery.start_soon(self.clock.save_forever)

    async def _start_queues(self) -> None:
        """Start every stored replica except the metadata's.

        This must be done before a peer or the store can refer to any of them.

        They may not campaign yet, as leaders need the catalog.
        """
        async for log in paced(list(self.storage.store.logs.values())):
            if log.group != METADATA_GROUP:
                self.raft.start(log, may_campaign=False)

    async def _prepare_metadata(self) -> None:
        """Restore the stored snapshot in slices. A fault is left for the replica to report."""
        log, machine = self.storage.store.logs.get(METADATA_GROUP), self._new_metadata_machine()
        with suppress(StorageError, MachineError), as_machine_error("restore a snapshot"):
            if log and (snapshot := log.read_snapshot()):
                async for _ in paced(machine.prepare_restore(machine_state_in(snapshot))):
                    pass
                self._prepared_machine = machine

    def _new_metadata_machine(self) -> MetadataMachine[CatalogT]:
        prepared, self._prepared_machine = self._prepared_machine, None
        return prepared or MetadataMachine(self._new_catalog())

    def _start_metadata(self) -> None:
        self.raft.start(self.storage.store.logs[METADATA_GROUP])
        if replica := self.raft.replicas.get(METADATA_GROUP):
            label = msgpack.decode(replica.log.label, type=_MetadataLabel)
            replica.core.restore_commit_index(label.applied_index)

    async def _found_or_join(self) -> FoundingRecord:
        storage = self.storage
        founding = await self._founder.find_cluster(self._random, self._log)
        self._reconciler.create(found_metadata_group(founding.nodes), storage.identity.node_id)
        await storage.store.flush()  # From here on, a missing replica means a lost one.
        others = [node for node in founding.nodes if node.name != self.name]
        known = storage.identity.others or {n.name: Address(n.host, n.port) for n in others}
        storage.amend_identity(founding=founding, others=known)
        self._founder.announce(founding)
        return founding

    async def _register(self, done: trio.Event) -> None:
        try:
            registered = await self.metadata.commit(self._join_request())
        except RefusedError as refusal:
            self.on_expelled(str(refusal))
            return
        self.storage.amend_identity(is_new=False)
        await self.metadata.catch_up_after_start(registered.index)
        self._has_caught_up = True
        self._partitions.adopt(partitions.PartitionState())
        self._follow_registry(everything=True)
        if not self.metadata.has_joined:
            self._begin_serving()
        self._nursery.start_soon(self.metadata.lease.run)
        done.set()
        await self._report_disk_forever()

    async def _register_again(self) -> None:
        request, own = self._join_request(), self.health.own_record
        request.node.is_draining = bool(own and own.is_draining)
        await self.metadata.change(request)

    def _begin_serving(self) -> None:
        self.metadata.has_joined = True
        self.raft.allow_campaigns(True)

    async def _ask_to_join_while_alone(self) -> None:
        if not self._options.seed:
            await trio.sleep(JOIN_REQUEST_EVERY_S)
        while True:
            if not self._partitions.has_leader:
                try:
                    accepted = await self._address_book.ask_to_join(self._join_request())
                except RefusedError as refusal:
                    self.on_expelled(str(refusal))
                    return
                if accepted:
                    self._founder.on_admitted(accepted.founding)
            await next_period(JOIN_REQUEST_EVERY_S)

    async def _report_disk_forever(self) -> None:
        while True:
            await trio.sleep(DISK_REPORT_S)
            free_bytes, own = self.storage.store.free_bytes(), self.health.own_record
            low, high = sorted((free_bytes, own.free_bytes if own else free_bytes))
            if high > low * DISK_REPORT_RATIO:
                with suppress(RefusedError):  # This node has just been forgotten.
                    await self.metadata.commit(metadata.ReportDisk(self.name, free_bytes))

    async def leave(self) -> None:
        """Transfer every leadership that another node can take, and wait for open requests."""
        if not self.health.is_disk_hung:
            await self._marks.store()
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
        machine, view = replica.machine, self.metadata
        is_metadata = replica.id == METADATA_GROUP
        if is_metadata and replica.state.index > view.applied_index:
            assert isinstance(machine, MetadataMachine)
            self._on_metadata_applied(replica, machine)
        if replica.leadership and (self._has_caught_up or (is_metadata and replica.is_established)):
            self._members.on_advanced(replica)
        if not is_metadata:
            if view.has_joined and not view.lease.is_held:
                self._unleased.note(replica)
            self._leader_tasks[replica.kind_name].on_advanced(replica)

    def _on_metadata_applied(self, replica: Replica, machine: MetadataMachine[CatalogT]) -> None:
        index, label = replica.state.index, msgpack.decode(replica.log.label, type=_MetadataLabel)
        if label.applied_index < index and len(machine.registry.nodes) > 1:
            label = _MetadataLabel(label.kind, label.founders, index)
            self.storage.store.relabel(METADATA_GROUP, msgpack.encode(label))
        self.metadata.advance(machine, index)
        if self._has_caught_up:
            self._follow_registry(everything=machine.registry is not self._reconciled_registry)

    def _follow_registry(self, everything: bool) -> None:
        registry = self._reconciled_registry = self.metadata.registry
        self._address_book.follow(registry.nodes.values())
        for hello in self.messenger.peers.values():
            if not self._accepts_peer(hello):
                self.messenger.links.disconnect(hello.name)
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
        if log.group == METADATA_GROUP:
            if not isinstance(error, DamageError) or not self.storage.identity.others:
                raise StorageError(f"the cluster's metadata cannot be used: {error}") from error
            self.raft.scheduler.next(
                lambda: self._reconciler.rebuild(METADATA_GROUP, METADATA_KIND)
            )
        elif self._has_caught_up:
            self.metadata.registry.changed_groups[log.group] = None
            self.raft.scheduler.next(lambda: self._follow_registry(everything=False))
