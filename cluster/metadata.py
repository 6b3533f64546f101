"""The metadata group's machine: the registry, and a catalog that the layer above defines."""

from collections.abc import Iterable
from typing import Any, Generic, Protocol, TypeVar, assert_never

from msgspec import Struct, msgpack

from cluster.registry import NodeRecord, Registry, RegistryState
from raft.machine import Codec, Context, EntryReader
from storage.ranges import IndexRanges


class Catalog(Protocol):
    """What the groups are for. Deterministic, like the machine that it is part of."""

    def apply(self, context: Context, registry: Registry, change: bytes) -> bytes: ...
    def dependents(self) -> Iterable[str]: ...
    def abandon(self, registry: Registry, node: str) -> None: ...
    def snapshot(self) -> bytes: ...
    def restore(self, state: bytes) -> None: ...


CatalogT = TypeVar("CatalogT", bound=Catalog)


class Found(Struct, tag=True):
    nodes: list[NodeRecord]


class NodeStarted(Struct, tag=True):
    node: NodeRecord
    loss: str


class MoveGroup(Struct, tag=True):
    group: int
    nodes: list[str]
    voters: int


class RetireReplica(Struct, tag=True):
    group: int
    node: str


class LoseGroup(Struct, tag=True):
    group: int
    reason: str


class ChangeCatalog(Struct, tag=True):
    change: bytes


Operation = Found | NodeStarted | MoveGroup | RetireReplica | LoseGroup | ChangeCatalog


class Outcome(Struct):
    index: int
    result: bytes


CODEC = Codec(Operation, Outcome)


class _State(Struct):
    registry: RegistryState
    catalog: bytes


class MetadataMachine(Generic[CatalogT]):
    def __init__(self, catalog: CatalogT) -> None:
        self.registry = Registry()
        self.catalog = catalog

    def apply(self, context: Context, operation: Operation) -> Outcome:
        registry, result = self.registry, b""
        match operation:
            case Found(nodes):
                registry.found(nodes)
            case NodeStarted(node, loss):
                registry.register(node, loss)
            case MoveGroup(group, names, voters):
                registry.move(group, names, voters)
            case RetireReplica(group, name):
                registry.retire(group, name)
            case LoseGroup(group, reason):
                registry.lose(group, reason)
            case ChangeCatalog(change):
                result = self.catalog.apply(context, registry, change)
            case _:
                assert_never(operation)
        return Outcome(context.index, result)

    def conclude(self, context: Context) -> None:
        """Every operation is complete in itself."""

    def dependents(self) -> Iterable[str]:
        return self.catalog.dependents()

    def abandon(self, context: Context, node: str) -> None:
        self.catalog.abandon(self.registry, node)

    def attach(self, body: Any, read: EntryReader, node: str) -> Any:
        return body

    def figures(self) -> dict[str, int]:
        return {"nodes": len(self.registry.nodes), "groups": len(self.registry.groups)}

    def snapshot(self) -> tuple[bytes, IndexRanges]:
        return msgpack.encode(_State(self.registry.state, self.catalog.snapshot())), IndexRanges()

    def restore(self, state: bytes) -> None:
        restored = msgpack.decode(state, type=_State)
        self.registry = Registry(restored.registry)
        self.catalog.restore(restored.catalog)
