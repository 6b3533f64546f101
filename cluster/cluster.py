"""One node's membership in the cluster: all that the layer above needs of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from random import Random
from typing import Generic, NamedTuple, Protocol

import trio
from msgspec import msgpack
from structlog.typing import FilteringBoundLogger

from cluster import metadata, partitions
from cluster.administration import Administration
from cluster.alarms import DISK_HUNG, FaultAlarms
from cluster.bridges import Bridges
from cluster.clock import AgreedClock
from cluster.disk_monitor import DiskMonitor
from cluster.founding import Founder
from cluster.holdings import Holdings
from cluster.identity import Founding
from cluster.joining import AddressBook, Reception
from cluster.leases import AWAIT_APPLIED, ChangeBarrier, RoutingLease
from cluster.links import Credentials, Hello, Links
from cluster.lookout import Lookout
from cluster.losses import LossDetector
from cluster.mark_exchange import MarkExchange
from cluster.messenger import Messenger
from cluster.metadata import CatalogT, MetadataMachine
from cluster.network import Address, Listener, Network
from cluster.partial_cuts import UnreachableLeaders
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
from cluster.steering import Steering
from cluster.unleased_writes import UnleasedWrites
from cluster.upgrades import UpgradeHold
from raft.group import Group, Label, WallClock
from raft.host import Host
from raft.machine import Kind
from storage.errors import DamageError, StorageError
from storage.log import ReplicaLog

HANDOVER_TIMEOUT_S = 3.0
LINK_UP_S = 0.5  # The least that a starting node waits for its links and an election.
WATCH_S = 0.25
VISIT_EVERY_S = 2.0
DISK_REPORT_S = 30.0
DISK_REPORT_RATIO = 1.25


@dataclass(frozen=True)
class Membership:
    """How this node takes part."""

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


class _MetadataLabel(Label, frozen=True):
    applied_index: int = 0  # So that a node which starts without a majority knows what exists.


class _CatalogChange(NamedTuple):
    """The last change of the catalog that this node has applied."""

    machine: object
    number: int
    log_index: int
    applied_at: float


class Keeper(Protocol):
    """Does for one kind of group what its machine cannot: whatever needs a clock or a client."""

    kind: Kind

    def on_elected(self, group: Group) -> None: ...
    def on_advanced(self, group: Group) -> None: ...


class Cluster(Generic[CatalogT]):
    def __init__(
        self,
        holdings: Holdings,
        membership: Membership,
        new_catalog: Callable[[], CatalogT],
        network: Network,
        wall_clock: WallClock,
        random: Random,
        nursery: trio.Nursery,
        log: FilteringBoundLogger,
    ) -> None:
        self.holdings, self.membership = holdings, membership
        self.name = holdings.identity.name
        self.boot_id = holdings.boot_id
        self.metadata = MetadataMachine(new_catalog())  # This view never goes back in time.
        self.applied_index = 0
        self.elections_won = 0
        self.has_joined = False  # Whether the view is fit to serve from, if perhaps cut off.
        self.on_metadata_change: list[Callable[[], None]] = []
        self.on_group_changed: list[Callable[[int], None]] = []
        self.on_group_deleted: list[Callable[[int], None]] = []
        self.on_watch: list[Callable[[], None]] = []  # Every WATCH_S, after the lookout.
        self.on_revoked: Callable[[], None] = lambda: None
        self.on_expelled: Callable[[str], None] = lambda reason: None
        self._has_caught_up = False  # Since this boot.
        self._owed_index = 0
        self._catalog_change = _CatalogChange(None, 0, 0, trio.current_time())
        self._random, self._nursery, self._log = random, nursery, log
        self._keepers: dict[str, Keeper] = {}
        self._kinds = {
            METADATA_KIND: Kind(lambda: MetadataMachine(new_catalog()), metadata.CODEC, True)
        }
        self._applied = trio.lowlevel.ParkingLot()
        self._reconciled_registry = self.metadata.registry

        self.messenger = messenger = Messenger(nursery)
        self.alarms = FaultAlarms(messenger)
        self.clock = AgreedClock(wall_clock, messenger, holdings, self.alarms, log)
        self.host = messenger.host = Host(
            self.name, self.boot_id, self._kinds, messenger, self, self.clock.now_ms, random, log
        )
        messenger.links = Links(
            network, membership.credentials, self._hello, messenger, log, membership.silence_s
        )
        messenger.links.is_welcome = self._is_welcome
        messenger.serve(AWAIT_APPLIED, self._promise_applied)
        self._client = self.host.switchboard.client(METADATA_GROUP, metadata.CODEC)
        self._client.on_news = lambda news: self.on_revoked()
        self.host.outbox.pacer.bytes_per_s = membership.copy_bytes_per_s
        self._assemble()

    def _assemble(self) -> None:
        holdings, membership, messenger = self.holdings, self.membership, self.messenger
        registry, log = lambda: self.metadata.registry, self._log
        self.unleased = UnleasedWrites(holdings, self._kinds, self._nursery, log)
        self.reconciler = Reconciler(
            messenger, holdings.store, holdings.spool, self.alarms, self.unleased, self._random, log
        )
        is_holding = membership.holds_upgrade
        self.upgrade = UpgradeHold(messenger, registry, self._register_again, is_holding)
        bridges = Bridges(messenger)
        self._steering = Steering(
            self.host, registry, bridges, self.alarms, membership.promote_after_s, log
        )
        self.administration = Administration(messenger, self._steering, registry, self.change)
        setting = membership.partition_handling
        self.lookout = Lookout(messenger, registry, self.catch_up, setting, self.clock.now_ms, log)
        self.lease = RoutingLease(self.catch_up, self.unleased.clear)
        self._barrier = ChangeBarrier(messenger, registry, self._wait_applied, self.working_nodes)
        self.disk_monitor = DiskMonitor(self.host, holdings.store, self.alarms, log)
        self.unreachable_leaders = UnreachableLeaders(messenger, self.lookout.unreachable)
        self._losses = LossDetector(messenger, registry, self.catch_up)
        self._marks = MarkExchange(messenger, holdings, registry, lambda why: self.on_expelled(why))
        messenger.links.on_greeted = self._marks.compare
        Reception(messenger, holdings, self._current_registry, self.change)
        self._book = AddressBook(messenger, holdings, membership.peers, membership.seed, log)
        founders = [] if membership.seed or holdings.identity.others else list(membership.peers)
        self._founder = Founder(self._own_record(), founders, holdings.identity.founding, messenger)

    def keep(self, kind_name: str, keeper: Keeper) -> None:
        """Make a kind of group known, before `join`."""
        self._keepers[kind_name], self._kinds[kind_name] = keeper, keeper.kind

    @property
    def catalog(self) -> CatalogT:
        return self.metadata.catalog

    def reachable(self) -> list[str]:
        return [self.name, *self.messenger.peers]

    def working_nodes(self) -> list[str]:
        """The reachable nodes whose disk answers."""
        return [node for node in self.reachable() if DISK_HUNG not in self.alarms.of(node)]

    def leader_of(self, group: int) -> str | None:
        leader = self.host.switchboard.leaders.get(group)
        return leader.node if leader else None

    def _hello(self) -> Hello:
        identity = self.holdings.identity
        cluster_id = identity.founding.cluster_id if identity.founding else 0
        return Hello(self.name, identity.node_id, self.boot_id, cluster_id, self._marks.report())

    def _is_welcome(self, hello: Hello) -> bool:
        is_forgotten = hello.node_id in self.metadata.registry.state.forgotten
        return not is_forgotten and self._marks.may_link(hello)

    def _own_record(self) -> NodeRecord:
        membership, node_id = self.membership, self.holdings.identity.node_id
        version, free_bytes = self.upgrade.offered_version, self.holdings.store.free_bytes()
        traits = membership.zone, membership.role, version, free_bytes
        host, port = membership.address
        return NodeRecord(self.name, node_id, host, port, *traits)

    def _application(self) -> metadata.NodeStarted:
        identity, version = self.holdings.identity, self.upgrade.supported_version
        record, was_member = self._own_record(), not identity.is_new
        return metadata.NodeStarted(record, identity.loss, version, was_member, self.boot_id)

    def _current_registry(self) -> Registry | None:
        return self.metadata.registry if self._has_caught_up and self.lookout.has_leader else None

    @property
    def own(self) -> NodeRecord | None:
        """This node as the registry has it, unless that tells of an earlier disk."""
        node = self.metadata.registry.nodes.get(self.name)
        return node if node and node.node_id == self.holdings.identity.node_id else None

    # Starting and stopping

    async def join(
        self, listener: Listener, bootstrap: metadata.ChangeCatalog, started_at: float
    ) -> None:
        """Start the node's tasks. Returns once it has caught up, or knows that it is cut off.

        `bootstrap` fills a new cluster's catalog, and must leave any other as it is.
        """
        holdings, nursery = self.holdings, self._nursery
        await nursery.start(self.host.run)
        for store in (holdings.store, holdings.spool):
            self.host.attend(store)
            nursery.start_soon(store.run)
        nursery.start_soon(self.messenger.links.run, listener)
        nursery.start_soon(self._steering.run)
        nursery.start_soon(self.reconciler.run)
        nursery.start_soon(self._keep_in_touch)
        nursery.start_soon(self._marks.run)
        nursery.start_soon(self.clock.read_forever)
        nursery.start_soon(self.clock.save_forever)
        founding = holdings.identity.founding or await self._enter()
        for log in list(holdings.store.logs.values()):
            self.host.start(log, abstains=log.group != METADATA_GROUP)
        if group := self.host.groups.get(METADATA_GROUP):
            label = msgpack.decode(group.log.label, type=_MetadataLabel)
            committed = min(label.applied_index, group.log.last_index)
            group.core.commit_index = max(group.core.commit_index, committed)
        self._client.submit(metadata.Found(founding.nodes))
        self._client.submit(bootstrap)
        registered = trio.Event()
        nursery.start_soon(self._register, registered)
        start_alone_at = started_at + START_ALONE_AFTER_S
        while not self.has_joined:
            with trio.move_on_at(max(start_alone_at, trio.current_time() + LINK_UP_S)):
                await registered.wait()
            if not self.has_joined and self.own and not self.lookout.has_leader:
                self.lookout.adopt(partitions.CUT_OFF)
                self._begin_serving()
        nursery.start_soon(self._watch)
        nursery.start_soon(self.unreachable_leaders.run)
        nursery.start_soon(self._losses.run)

    async def _enter(self) -> Founding:
        holdings = self.holdings
        founding = await self._founder.find_cluster(self._random, self._log)
        self.reconciler.create(found_metadata_group(founding.nodes), holdings.identity.node_id)
        await holdings.store.flush()  # From here on, a missing replica means a lost one.
        others = [node for node in founding.nodes if node.name != self.name]
        known = holdings.identity.others or {n.name: Address(n.host, n.port) for n in others}
        holdings.amend_identity(founding=founding, others=known)
        self._founder.announce(founding)
        return founding

    async def _register(self, done: trio.Event) -> None:
        outcome: metadata.Outcome = await self._client.call(self._application())
        if outcome.refusal:
            self.on_expelled(outcome.refusal)
            return
        self.holdings.amend_identity(is_new=False)
        await self._wait_applied(outcome.index)
        while self.applied_index < self._owed_index:
            await self._wait_applied(self._owed_index)
        self._has_caught_up = True
        self.lookout.adopt(partitions.Stance())
        self._follow_registry(everything=True)
        if not self.has_joined:
            self._begin_serving()
        self._nursery.start_soon(self.lease.run)
        done.set()
        await self._report_disk()

    async def _register_again(self) -> None:
        application = self._application()
        application.node.is_draining = bool(self.own and self.own.is_draining)
        await self.change(application)

    def _begin_serving(self) -> None:
        self.has_joined = True
        for group in self.host.groups.values():  # A leader needs the catalog to do its work.
            group.core.abstains = False
            self.host.touch(group)

    async def _keep_in_touch(self) -> None:
        if not self.membership.seed:
            await trio.sleep(VISIT_EVERY_S)
        while True:
            if not self.lookout.has_leader:
                try:
                    admitted = await self._book.apply(self._application())
                except RefusedError as refusal:
                    self.on_expelled(str(refusal))
                    return
                if admitted:
                    self._founder.on_admitted(admitted.founding)
            await trio.sleep(VISIT_EVERY_S)

    async def _watch(self) -> None:
        while True:
            await trio.sleep(WATCH_S)
            await self.lookout.look(WATCH_S)
            self.disk_monitor.check(WATCH_S)
            self.clock.review()
            self._steering.review_nodes()
            for listener in self.on_watch:
                listener()

    async def _report_disk(self) -> None:
        while True:
            await trio.sleep(DISK_REPORT_S)
            free_bytes = self.holdings.store.free_bytes()
            low, high = sorted((free_bytes, self.own.free_bytes if self.own else free_bytes))
            if high > low * DISK_REPORT_RATIO:
                await self._client.call(metadata.ReportDisk(self.name, free_bytes))

    async def leave(self) -> None:
        """Pass on every leadership that another node can take, and let last requests land."""
        if not self.disk_monitor.is_hung:
            await self._marks.store()
        clients = self.host.switchboard.clients
        with trio.move_on_after(HANDOVER_TIMEOUT_S):
            while True:
                groups = list(self.host.groups.values())
                for group in groups:
                    group.core.abstains = True
                is_busy = any(c.is_busy and self.leader_of(c.group) for c in clients.values())
                if not sum(map(self.host.hand_over, groups)) and not is_busy:
                    return
                await trio.sleep(0.01)

    # Reading and changing the metadata

    async def _wait_applied(self, index: int) -> bool:
        while self.applied_index < index:
            await self._applied.park()
        return True

    async def _promise_applied(self, index: int) -> bool:
        """A node that is still starting holds up no change: it catches up before it serves."""
        self._owed_index = max(self._owed_index, index)
        return not self.has_joined or await self._wait_applied(index)

    async def catch_up(self) -> None:
        """Wait until the view has every change made before this call. Callers set a deadline."""
        await self._wait_applied(await self.host.switchboard.read_index(METADATA_GROUP))

    async def change(self, operation: metadata.Operation) -> bytes:
        """Return once every reachable node has applied it. Cancelling does not withdraw it.

        A change of the catalog also waits for the routing leases of the other nodes to run out.
        Raises RefusedError if the registry refuses it.
        """
        outcome: metadata.Outcome = await self._client.call(operation)
        if outcome.refusal:
            raise RefusedError(outcome.refusal)
        if isinstance(operation, metadata.ChangeCatalog):
            await self._barrier.wait(outcome.index, trio.current_time())
        else:
            await self._barrier.reach_nodes(outcome.index)
        return outcome.result

    async def wait_for_catalog_changes(self) -> None:
        """Wait as the callers of `change` do, for the changes that this node has applied."""
        await self._barrier.wait(self._catalog_change.log_index, self._catalog_change.applied_at)

    def submit(self, operation: metadata.Operation) -> None:
        """Make a change without waiting for it."""
        self._client.submit(operation)

    # The host's observer

    def on_elected(self, group: Group) -> None:
        if len(group.core.config.voters) > 1:
            self.elections_won += 1
            self._log.info("elected leader", group=group.id, term=group.log.term)
        if keeper := self._keepers.get(group.kind_name):
            keeper.on_elected(group)

    def on_advanced(self, group: Group) -> None:
        is_metadata = isinstance(group.machine, MetadataMachine)
        if isinstance(group.machine, MetadataMachine) and group.state.index > self.applied_index:
            self._on_metadata_applied(group, group.machine)
        if group.office and (self._has_caught_up or (is_metadata and group.is_established)):
            self._steering.on_advanced(group)
        if not is_metadata:
            if self.has_joined and not self.lease.is_held:
                self.unleased.note(group)
            self._keepers[group.kind_name].on_advanced(group)

    def _on_metadata_applied(self, group: Group, machine: MetadataMachine[CatalogT]) -> None:
        self.metadata, self.applied_index = machine, group.state.index
        if self._catalog_change[:2] != (machine, machine.catalog_changes):
            now = trio.current_time()
            self._catalog_change = _CatalogChange(
                machine, machine.catalog_changes, self.applied_index, now
            )
        self.host.switchboard.version = machine.registry.state.version
        label = msgpack.decode(group.log.label, type=_MetadataLabel)
        if label.applied_index < self.applied_index and len(machine.registry.nodes) > 1:
            label = _MetadataLabel(label.kind, label.founders, self.applied_index)
            self.holdings.store.relabel(METADATA_GROUP, msgpack.encode(label))
        if self.has_joined:
            for listener in self.on_metadata_change:
                listener()
        if self._has_caught_up:
            self._follow_registry(everything=machine.registry is not self._reconciled_registry)
        self._applied.unpark_all()

    def _follow_registry(self, everything: bool) -> None:
        registry = self._reconciled_registry = self.metadata.registry
        self._book.follow(registry.nodes.values())
        for hello in self.messenger.peers.values():
            if not self._is_welcome(hello):
                self.messenger.links.disconnect(hello.name)
        changed, registry.changed_groups = registry.changed_groups, {}
        for group in self.reconciler.known_groups(registry) if everything else changed:
            self.reconciler.reconcile(registry, group, self.holdings.identity.node_id)
            is_deleted = registry.is_deleted(group)
            for listener in self.on_group_deleted if is_deleted else self.on_group_changed:
                listener(group)

    def on_failed(self, log: ReplicaLog, error: Exception) -> None:
        self._log.error("replica stopped", group=log.group, cause=str(error))
        self.reconciler.note_failure(log.group, error)
        if isinstance(error, DamageError):
            self._losses.note_damage(log.group, str(error))
        if log.group == METADATA_GROUP:
            if not isinstance(error, DamageError) or not self.holdings.identity.others:
                raise StorageError(f"the cluster's metadata cannot be used: {error}") from error
            self.host.turn.next(lambda: self.reconciler.rebuild(METADATA_GROUP, METADATA_KIND))
        elif self._has_caught_up:
            self.metadata.registry.changed_groups[log.group] = None
            self.host.turn.next(lambda: self._follow_registry(everything=False))
