"""The primary worker's part in the cluster: it joins, and speaks for the whole node."""

from collections.abc import Callable
from contextlib import suppress

import trio

from cluster import metadata, partitions
from cluster.administration import ClusterAdmin
from cluster.clock import AgreedClock, WorkerClock
from cluster.founding import ClusterFounder
from cluster.identity import FoundingRecord
from cluster.joining import AddressBook, JoinHandler
from cluster.links import Hello
from cluster.mark_exchange import MarkExchange
from cluster.metadata import CatalogT, MetadataMachine
from cluster.metadata_label import read_label, update_label
from cluster.network import Address, Listener
from cluster.node_storage import NodeStorage
from cluster.rebalancing import LeaderRebalancer
from cluster.registry import (
    METADATA_GROUP,
    METADATA_KIND,
    NodeRecord,
    RefusedError,
    Registry,
    found_metadata_group,
)
from cluster.startup_check import START_ALONE_AFTER_S
from cluster.upgrades import UpgradeHold
from cluster.worker import ClusterWorker
from cluster.worker_coordinator import WorkerCoordinator
from cluster.workers.messages import LinkedNode, NodeState
from cluster.workers.siblings import WORKERS_VERSION
from raft.machine import MachineError, MachineType, as_machine_error
from raft.periods import next_period
from raft.replica import Replica, WallClock
from raft.sessions import machine_state_in
from raft.turns import paced
from storage.errors import DamageError, StorageError
from storage.log import ReplicaLog

LINK_UP_S = 0.5  # The least that a starting node waits for its links and an election.
JOIN_REQUEST_EVERY_S = 2.0
DISK_REPORT_S = 30.0
DISK_REPORT_RATIO = 1.25


class Cluster(ClusterWorker[CatalogT]):
    """Joins the cluster, holds the replica of the metadata, and directs any other workers."""

    storage: NodeStorage
    clock: AgreedClock

    def _new_clock(self, wall_clock: WallClock) -> WorkerClock:
        return AgreedClock(wall_clock, self.messenger, self.storage, self.alarms, self._log)

    def _build_role(self) -> None:
        self.on_expelled: Callable[[str], None] = lambda reason: None
        self._prepared_machine: MetadataMachine[CatalogT] | None = None
        machine_type = MachineType(self._new_metadata_machine, metadata.CODEC, True)
        self._machine_types[METADATA_KIND] = machine_type
        self._build_workers()
        self._build_membership()

    def _build_workers(self) -> None:
        messenger, silence_s = self.messenger, self._options.silence_s
        self.workers = WorkerCoordinator(
            messenger, self.storage, self._node_state, silence_s, self._log
        )
        messenger.on_peer_change.append(self._on_peer_change)
        self.metadata.lease.on_renewed.append(self.workers.send_state)
        self._partitions.on_change.append(self.workers.send_state)
        self.metadata.on_abandoned.append(self.workers.send_state)

    def _build_membership(self) -> None:
        storage, messenger, options, log = self.storage, self.messenger, self._options, self._log
        registry, change, identity = self._registry, self.metadata.change, storage.identity
        self._upgrade = UpgradeHold(
            messenger, registry, self._register_again, options.holds_upgrade
        )
        self.admin = ClusterAdmin(messenger, self._upgrade, registry, change)
        after_s, nursery = options.rebalance_after_s, self._nursery
        LeaderRebalancer(messenger, registry, self.health, self.admin, after_s, nursery, log)
        self._marks = MarkExchange(messenger, storage, registry, lambda why: self.on_expelled(why))
        messenger.links.on_greeted = self._marks.compare
        messenger.links.accepts_peer = self._accepts_peer
        JoinHandler(messenger, storage, self._current_registry, change)
        self._address_book = AddressBook(messenger, storage, options.peers, options.seed, log)
        founders = [] if options.seed or options.discovery or identity.others else [*options.peers]
        founders = founders if self.name in founders else []  # A further node joins through them.
        self._founder = ClusterFounder(self._own_record(), founders, identity.founding, messenger)

    # What this node tells others about itself

    def _hello(self) -> Hello:
        identity = self.storage.identity
        report = self._marks.report(takes_links=self.workers.are_all_responsive)
        cluster_id = identity.founding.cluster_id if identity.founding else 0
        ids = identity.node_id, self.storage.boot_id, cluster_id
        return Hello(self.name, *ids, report, self.own.total)

    def _accepts_peer(self, hello: Hello) -> bool:
        if hello.worker.number:
            return self._worker_links.accepts(hello)
        is_forgotten = hello.node_id in self.metadata.registry.state.forgotten
        return not is_forgotten and self._marks.may_link(hello) and self.workers.are_all_responsive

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

    # What it tells its other workers

    @property
    def allows_workers(self) -> bool:
        """Whether every node runs a release that can link with several workers."""
        return self.metadata.registry.state.version >= WORKERS_VERSION

    def _linked_nodes(self) -> dict[str, LinkedNode]:
        address_of = self.messenger.links.address_of
        return {
            name: LinkedNode(hello.boot_id, hello.worker_count, address_of(name))
            for name, hello in self.messenger.peers.items()
        }

    def _on_peer_change(self, _: str) -> None:
        self._worker_links.follow(self._linked_nodes())
        self.workers.send_state()

    def _node_state(self, promised_bytes: int) -> NodeState:
        view = self.metadata
        return NodeState(
            self._linked_nodes(),
            view.has_joined,
            self._has_caught_up,
            view.lease.expires_at,
            self._partitions.state,
            self.clock.offset_ms,
            view.times_abandoned,
            promised_bytes,
        )

    def _feed_workers(self) -> None:
        if self.messenger.siblings and (replica := self.raft.replicas.get(METADATA_GROUP)):
            self.workers.feed.follow(replica)

    # Starting and stopping

    async def join(
        self, listener: Listener, bootstrap: metadata.ChangeCatalog, started_at: float
    ) -> None:
        """Start the node's tasks. Returns once it has caught up, or knows that it is cut off.

        `bootstrap` fills a new cluster's catalog, and must leave any other as it is.
        """
        nursery = self._nursery
        await self._start_queues()
        await self._prepare_metadata()
        self._start_tasks(listener)
        await self.workers.wait_until_started()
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
        self._start_monitors()

    def _start_tasks(self, listener: Listener) -> None:
        super()._start_tasks(listener)
        nursery = self._nursery
        nursery.start_soon(self.workers.run)
        nursery.start_soon(self._ask_to_join_while_alone)
        nursery.start_soon(self._marks.run)
        nursery.start_soon(self.clock.read_forever)
        nursery.start_soon(self.clock.save_forever)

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
            replica.core.restore_commit_index(read_label(self.storage.store).applied_index)

    async def _found_or_join(self) -> FoundingRecord:
        storage = self.storage
        async with trio.open_nursery() as searching:
            if discovery := self._options.discovery:
                dial, expect = self._address_book.dial_also, self._expect_founders
                searching.start_soon(
                    discovery.run, self.name, self._network, dial, expect, self._log
                )
            founding = await self._founder.find_cluster(self._random, self._log)
            searching.cancel_scope.cancel()
        self._reconciler.create(found_metadata_group(founding.nodes), storage.identity.node_id)
        await storage.store.flush()  # From here on, a missing replica means a lost one.
        others = [node for node in founding.nodes if node.name != self.name]
        known = storage.identity.others or {n.name: Address(n.host, n.port) for n in others}
        storage.amend_identity(founding=founding, others=known)
        self._founder.announce(founding)
        return founding

    def _expect_founders(self, names: list[str]) -> None:
        if not self.storage.identity.others:  # A node that is being rebuilt has a cluster.
            self._founder.expect(names)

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
        super()._begin_serving()
        self._feed_workers()
        self.workers.send_state()

    async def _ask_to_join_while_alone(self) -> None:
        if not self._options.seed:
            await trio.sleep(JOIN_REQUEST_EVERY_S)
        while True:
            if not self._partitions.has_leader:
                self._address_book.try_other_addresses()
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
        if not self.health.is_disk_hung:
            await self._marks.store()
        await super().leave()

    # Following the metadata

    def _on_metadata_advanced(self, replica: Replica) -> None:
        machine, index = replica.machine, replica.state.index
        if index > self.metadata.applied_index:
            assert isinstance(machine, MetadataMachine)
            store = self.storage.store
            if len(machine.registry.nodes) > 1 and read_label(store).applied_index < index:
                update_label(store, applied_index=index)
            if self.metadata.has_joined:
                self._feed_workers()
            self._advance_metadata(machine, index)
        if replica.leadership and (self._has_caught_up or replica.is_established):
            self._members.on_advanced(replica)

    def _follow_registry(self, everything: bool) -> None:
        self._address_book.follow(self.metadata.registry.nodes.values())
        for hello in self.messenger.peers.values():
            if not self._accepts_peer(hello):
                self.messenger.links.disconnect(hello.name)
        super()._follow_registry(everything)

    def on_failed(self, log: ReplicaLog, error: Exception) -> None:
        super().on_failed(log, error)
        if log.group == METADATA_GROUP:
            if not isinstance(error, DamageError) or not self.storage.identity.others:
                raise StorageError(f"the cluster's metadata cannot be used: {error}") from error
            self.raft.scheduler.next(
                lambda: self._reconciler.rebuild(METADATA_GROUP, METADATA_KIND)
            )
