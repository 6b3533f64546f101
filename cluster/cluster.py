"""One node's membership in the cluster: all that the layer above needs of it."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from random import Random
from typing import Generic, Protocol

import trio
from msgspec.structs import replace
from structlog.typing import FilteringBoundLogger

from cluster import metadata
from cluster.founding import Founder
from cluster.holdings import Holdings
from cluster.identity import Founding, new_id, save_identity
from cluster.links import Credentials, Hello, Links
from cluster.messenger import Messenger, Procedure
from cluster.metadata import CatalogT, MetadataMachine
from cluster.network import Address, Listener, Network
from cluster.reconciler import Reconciler
from cluster.registry import METADATA_GROUP, METADATA_KIND, NodeRecord, found_metadata_group
from raft.group import Group, WallClock
from raft.host import Host
from raft.machine import Kind
from storage.errors import DamageError, StorageError
from storage.log import ReplicaLog

SPREAD_TIMEOUT_S = 2.0  # How long a change waits for a node that is reachable but behind.
HANDOVER_TIMEOUT_S = 3.0

AWAIT_APPLIED = Procedure("await-applied", int, bool)


@dataclass(frozen=True)
class Membership:
    """How this node takes part."""

    zone: str
    peers: Mapping[str, Address]
    credentials: Credentials
    silence_s: float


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
        clock: WallClock,
        random: Random,
        nursery: trio.Nursery,
        log: FilteringBoundLogger,
    ) -> None:
        self.holdings, self.membership = holdings, membership
        self.name = holdings.identity.name
        self.boot_id = new_id(random)
        self.metadata = MetadataMachine(new_catalog())  # This view never goes back in time.
        self.applied_index = 0
        self.has_joined = False  # Whether the view has caught up since this boot.
        self.on_metadata_change: list[Callable[[], None]] = []
        self.on_group_deleted: list[Callable[[int], None]] = []
        self._random, self._nursery, self._log = random, nursery, log
        self._keepers: dict[str, Keeper] = {}
        self._kinds = {
            METADATA_KIND: Kind(lambda: MetadataMachine(new_catalog()), metadata.CODEC, True)
        }
        self._applied = trio.lowlevel.ParkingLot()
        self._reconciled_registry = self.metadata.registry

        self.messenger = messenger = Messenger(nursery)
        self.host = messenger.host = Host(
            self.name, self.boot_id, self._kinds, messenger, self, clock, random, log
        )
        messenger.links = Links(
            network, membership.credentials, self._hello, messenger, log, membership.silence_s
        )
        messenger.serve(AWAIT_APPLIED, self._wait_applied)
        self.reconciler = Reconciler(self.host, holdings.store, holdings.spool, random, log)
        self._client = self.host.switchboard.client(METADATA_GROUP, metadata.CODEC)
        founding = holdings.identity.founding
        self._founder = Founder(self._own_record(), list(membership.peers), founding, messenger)

    def keep(self, kind_name: str, keeper: Keeper) -> None:
        """Make a kind of group known, before `join`."""
        self._keepers[kind_name], self._kinds[kind_name] = keeper, keeper.kind

    @property
    def catalog(self) -> CatalogT:
        return self.metadata.catalog

    def reachable(self) -> list[str]:
        return [self.name, *self.messenger.peers]

    def leader_of(self, group: int) -> str | None:
        leader = self.host.switchboard.leaders.get(group)
        return leader.node if leader else None

    def _hello(self) -> Hello:
        identity = self.holdings.identity
        cluster_id = identity.founding.cluster_id if identity.founding else 0
        return Hello(self.name, identity.node_id, self.boot_id, cluster_id)

    def _own_record(self) -> NodeRecord:
        host, port = self.membership.peers[self.name]
        node_id = self.holdings.identity.node_id
        return NodeRecord(self.name, node_id, host, port, self.membership.zone)

    # Starting and stopping

    async def join(self, listener: Listener, bootstrap: metadata.ChangeCatalog) -> None:
        """Start the node's tasks, and return once it has caught up with the metadata leader.

        `bootstrap` fills a new cluster's catalog, and must leave any other as it is.
        """
        holdings, links = self.holdings, self.messenger.links
        await self._nursery.start(self.host.run)
        for store in (holdings.store, holdings.spool):
            self.host.attend(store)
            self._nursery.start_soon(store.run)
        links.set_addresses({n: a for n, a in self.membership.peers.items() if n != self.name})
        self._nursery.start_soon(links.run, listener)
        founding = holdings.identity.founding or await self._enter()
        for log in list(holdings.store.logs.values()):
            self.host.start(log, abstains=log.group != METADATA_GROUP)
        self._client.submit(metadata.Found(founding.nodes))
        self._client.submit(bootstrap)
        started = metadata.NodeStarted(self._own_record(), holdings.identity.loss)
        await self._wait_applied((await self._client.call(started)).index)
        self.has_joined = True
        self._reconcile(everything=True)
        for group in self.host.groups.values():  # A leader needs the catalog to do its work.
            group.core.abstains = False
            self.host.touch(group)

    async def _enter(self) -> Founding:
        holdings = self.holdings
        founding = await self._founder.find_cluster(self._random, self._log)
        self.reconciler.create(found_metadata_group(founding.nodes), holdings.identity.node_id)
        await holdings.store.flush()  # From here on, a missing replica means a lost one.
        identity = replace(holdings.identity, founding=founding)
        holdings.identity = save_identity(holdings.directory, identity)
        self._founder.announce(founding)
        return founding

    async def leave(self) -> None:
        """Pass on every leadership that another node can take, and let last requests land."""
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

    async def catch_up(self) -> None:
        """Wait until the view has every change made before this call. Callers set a deadline."""
        await self._wait_applied(await self.host.switchboard.read_index(METADATA_GROUP))

    async def change(self, operation: metadata.Operation) -> bytes:
        """Return once every reachable node has applied it. Cancelling does not withdraw it."""
        outcome: metadata.Outcome = await self._client.call(operation)
        await self.messenger.call_all(AWAIT_APPLIED, outcome.index, SPREAD_TIMEOUT_S)
        await self._wait_applied(outcome.index)
        return outcome.result

    def submit(self, operation: metadata.Operation) -> None:
        """Make a change without waiting for it."""
        self._client.submit(operation)

    # The host's observer

    def on_elected(self, group: Group) -> None:
        if len(group.core.config.voters) > 1:
            self._log.info("elected leader", group=group.id, term=group.log.term)
        if keeper := self._keepers.get(group.kind_name):
            keeper.on_elected(group)

    def on_advanced(self, group: Group) -> None:
        is_metadata = isinstance(group.machine, MetadataMachine)
        if isinstance(group.machine, MetadataMachine) and group.state.index > self.applied_index:
            self._on_metadata_applied(group.machine, group.state.index)
        if group.office and group.is_established and (self.has_joined or is_metadata):
            self.reconciler.steer(self.metadata.registry, group, group.office)
        if not is_metadata:
            self._keepers[group.kind_name].on_advanced(group)

    def _on_metadata_applied(self, machine: MetadataMachine[CatalogT], index: int) -> None:
        self.metadata, self.applied_index = machine, index
        if self.has_joined:
            for listener in self.on_metadata_change:
                listener()
            self._reconcile(everything=machine.registry is not self._reconciled_registry)
        self._applied.unpark_all()

    def _reconcile(self, everything: bool) -> None:
        registry = self._reconciled_registry = self.metadata.registry
        changed, registry.changed_groups = registry.changed_groups, {}
        for group in self.reconciler.known_groups(registry) if everything else changed:
            self.reconciler.reconcile(registry, group, self.holdings.identity.node_id)
            if registry.is_deleted(group):
                for listener in self.on_group_deleted:
                    listener(group)

    def on_failed(self, log: ReplicaLog, error: Exception) -> None:
        self._log.error("replica stopped", group=log.group, cause=str(error))
        self.reconciler.failures[log.group] = error
        if log.group == METADATA_GROUP:
            if not isinstance(error, DamageError) or len(self.membership.peers) == 1:
                raise StorageError(f"the cluster's metadata cannot be used: {error}") from error
            self.host.turn.next(lambda: self.reconciler.rebuild(METADATA_GROUP, METADATA_KIND))
        elif self.has_joined:
            self.metadata.registry.changed_groups[log.group] = None
            self.host.turn.next(lambda: self._reconcile(everything=False))
