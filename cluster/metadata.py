"""The metadata group's machine: the registry, and a catalog that the layer above defines."""

from collections.abc import Iterable, Iterator
from typing import Any, Generic, Protocol, TypeVar, assert_never

from msgspec import Struct, msgpack

from cluster import node_changes
from cluster.placement import ReplicaCounts
from cluster.registry import NodeRecord, RefusedError, Registry, RegistryState
from raft.machine import ApplyContext, EntryReader, MachineCodec
from storage.ranges import IndexRanges


class Catalog(Protocol):
    """The broker's part of the metadata, such as queues and users. It must be deterministic."""

    def apply(self, context: ApplyContext, registry: Registry, change: bytes) -> bytes: ...
    def dependents(self) -> Iterable[str]: ...
    def abandon(self, registry: Registry, node: str) -> None: ...
    def snapshot(self) -> bytes: ...
    def restore(self, state: bytes) -> None: ...
    def restore_in_steps(self, state: bytes) -> Iterator[None]: ...


CatalogT = TypeVar("CatalogT", bound=Catalog)


class FoundCluster(Struct, tag="Found"):
    """Registers the founding nodes, unless the registry already has nodes."""

    nodes: list[NodeRecord]


class NodeStarted(Struct, tag="NodeStarted"):
    """Registers a node that has started, or that asks to join."""

    node: NodeRecord
    loss: str
    supported_version: int = 0  # Above `node.version` while the node holds an upgrade back.
    was_member: bool = False  # Whether the cluster has registered this node id before.
    boot_id: int = 0


class ReportDisk(Struct, tag="ReportDisk"):
    """Updates a node's free disk space, which placement uses."""

    node: str
    free_bytes: int


class DrainNode(Struct, tag="DrainNode"):
    """Starts or ends a node's maintenance mode."""

    node: str
    is_draining: bool


class ForgetNode(Struct, tag="ForgetNode"):
    """Removes a node from the cluster. If it is in `reachable`, its replicas move first."""

    node: str
    reachable: list[str]


class ClusterRecovered(Struct, tag="Recovered"):
    """Makes one survivor the whole cluster, after `leveret recover`."""

    survivor: NodeRecord
    held: list[int]


class SetReplicaCounts(Struct, tag="AimGroup"):
    """Sets how many voters and non-voters a group should have."""

    group: int
    goal: ReplicaCounts
    reachable: list[str]


class MoveGroup(Struct, tag="MoveGroup"):
    """Moves a group's replicas to the nodes that an operator named."""

    group: int
    nodes: list[str]
    voters: int


class AddReplica(Struct, tag="AddReplica"):
    """Adds a replica on one node, or changes whether it should vote."""

    group: int
    node: str
    votes: bool
    voted: bool  # Whether it votes now. The registry does not know, so the sender says.


class DeleteReplica(Struct, tag="DeleteReplica"):
    """Starts to remove a group's replica from one node."""

    group: int
    node: str
    voted: bool


class RetireReplica(Struct, tag="RetireReplica"):
    """Reports that a node has left a group's configuration, so its replica may be deleted."""

    group: int
    node: str
    revision: int


class MarkGroupLost(Struct, tag="LoseGroup"):
    """Records that no complete copy of a group exists any more."""

    group: int
    reason: str


class FinishForcing(Struct, tag="FinishForcing"):
    """Reports that a forced group has its first replica, so that it may serve and grow."""

    group: int
    reachable: list[str]


class ChangeCatalog(Struct, tag="ChangeCatalog"):
    """Carries an encoded change for the catalog."""

    change: bytes


NodeOperation = FoundCluster | NodeStarted | ReportDisk | DrainNode | ForgetNode | ClusterRecovered
GroupOperation = (
    SetReplicaCounts
    | MoveGroup
    | AddReplica
    | DeleteReplica
    | RetireReplica
    | MarkGroupLost
    | FinishForcing
)
Operation = NodeOperation | GroupOperation | ChangeCatalog


class ChangeResult(Struct, tag="Outcome"):
    """Answers an operation with its log index, and its result or the reason for refusal."""

    index: int
    result: bytes = b""
    refusal: str = ""


class NodeAbandoned(Struct, tag="Revoked"):
    """Tells a node that it was away too long, and its non-durable queues were deleted."""


CODEC = MachineCodec(Operation, ChangeResult | NodeAbandoned)


class _State(Struct):
    """The content of a metadata snapshot."""

    registry: RegistryState
    catalog: bytes


class MetadataMachine(Generic[CatalogT]):
    """Applies the metadata group's operations to the registry and the catalog."""

    def __init__(self, catalog: CatalogT) -> None:
        self.registry = Registry()
        self.catalog = catalog
        self.catalog_changes = 0  # Counted on this node only.
        self.catalog_authors: dict[str, None] = {}  # Of recent changes, for the view to take.
        # A snapshot's bytes, and the registry and catalog that were built from them.
        self._prepared: tuple[bytes, Registry, CatalogT] | None = None

    def apply(self, context: ApplyContext, operation: Operation) -> ChangeResult:
        if isinstance(operation, ChangeCatalog):
            self.catalog_changes += 1
            self.catalog_authors[context.node] = None
            result = self.catalog.apply(context, self.registry, operation.change)
            return ChangeResult(context.index, result)
        try:
            if isinstance(operation, GroupOperation):
                self._change_group(operation)
            else:
                self._change_node(operation)
        except RefusedError as refusal:
            return ChangeResult(context.index, refusal=str(refusal))
        return ChangeResult(context.index)

    def _change_node(self, operation: NodeOperation) -> None:
        registry = self.registry
        match operation:
            case FoundCluster(nodes):
                node_changes.found(registry, nodes)
            case NodeStarted(node, loss, supported_version, was_member):
                node_changes.register(registry, node, loss, supported_version, was_member)
            case ReportDisk(name, free_bytes):
                registry.node(name).free_bytes = free_bytes
            case DrainNode(name, is_draining):
                registry.node(name).is_draining = is_draining
            case ForgetNode(name, reachable):
                (node_changes.begin_departure if name in reachable else node_changes.forget)(
                    registry, name, reachable
                )
                self.catalog.abandon(registry, name)
            case ClusterRecovered(survivor, held):
                for name in registry.nodes:
                    self.catalog.abandon(registry, name)
                node_changes.recover(registry, survivor, set(held))
            case _:
                assert_never(operation)

    def _change_group(self, operation: GroupOperation) -> None:
        registry = self.registry
        match operation:
            case SetReplicaCounts(group, goal, reachable):
                registry.set_replica_counts(group, goal, reachable)
            case MoveGroup(group, names, voters):
                registry.relocate(group, names, voters)
            case AddReplica(group, name, votes, voted):
                registry.add_replica(group, name, votes, voted)
            case DeleteReplica(group, name, voted):
                registry.delete_replica(group, name, voted)
            case RetireReplica(group, name, revision):
                registry.retire(group, name, revision)
            case MarkGroupLost(group, reason):
                registry.lose(group, reason)
            case FinishForcing(group, reachable):
                registry.finish_forcing(group, reachable)
            case _:
                assert_never(operation)

    def finish_entry(self, context: ApplyContext) -> None:
        node_changes.forget_departed(self.registry)

    def dependents(self) -> Iterable[str]:
        return self.catalog.dependents()

    def abandon(self, context: ApplyContext, node: str) -> None:
        self.catalog.abandon(self.registry, node)
        context.tell(node, NodeAbandoned())

    def attach_bodies(self, body: Any, read: EntryReader, node: str) -> Any:
        return body

    def figures(self) -> dict[str, int]:
        return {"nodes": len(self.registry.nodes), "groups": len(self.registry.groups)}

    def snapshot(self) -> tuple[bytes, IndexRanges]:
        return msgpack.encode(_State(self.registry.state, self.catalog.snapshot())), IndexRanges()

    def prepare_restore(self, state: bytes) -> Iterator[None]:
        restored, catalog = msgpack.decode(state, type=_State), type(self.catalog)()
        yield
        registry = Registry(restored.registry)
        yield
        yield from catalog.restore_in_steps(restored.catalog)
        self._prepared = state, registry, catalog

    def discard_prepared(self) -> None:
        self._prepared = None

    def restore(self, state: bytes) -> None:
        if self._prepared and self._prepared[0] == state:
            _, self.registry, self.catalog = self._prepared
        else:
            restored = msgpack.decode(state, type=_State)
            self.registry = Registry(restored.registry)
            self.catalog.restore(restored.catalog)
        self._prepared = None
        self.catalog_changes += 1
