"""All that `broker/` may use of the cluster, apart from the module that wires a node together.

Each part of the broker is given only those of these that it needs.
"""

from collections.abc import Awaitable, Callable
from typing import Protocol, TypeVar

from cluster.administration import ClusterAdmin, QuorumError, ReplicaStatus
from cluster.alarms import FAULT_KINDS
from cluster.groups import RaftGroups
from cluster.messenger import Procedure, Signal
from cluster.metadata import ChangeCatalog
from cluster.metadata_view import MetadataView
from cluster.node_health import NodeHealth
from cluster.partition_monitor import PartitionStatus
from cluster.placement import ReplicaCounts
from cluster.registry import (
    METADATA_GROUP,
    METADATA_REPLICA_COUNTS,
    NON_VOTER,
    GroupRecord,
    RefusedError,
    Registry,
)

__all__ = [
    "FAULT_KINDS",
    "METADATA_GROUP",
    "METADATA_REPLICA_COUNTS",
    "NON_VOTER",
    "ChangeCatalog",
    "ClusterAdmin",
    "GroupRecord",
    "MetadataView",
    "NodeHealth",
    "PartitionStatus",
    "Peers",
    "Procedure",
    "QuorumError",
    "RaftGroups",
    "RefusedError",
    "Registry",
    "ReplicaCounts",
    "ReplicaStatus",
    "Signal",
]

In = TypeVar("In")
Out = TypeVar("Out")


class Peers(Protocol):
    """Makes calls and sends signals to the other nodes, and handles theirs."""

    name: str  # Of this node.
    on_peer_change: list[Callable[[str], None]]  # Called when the link to a node goes up or down.

    def reachable(self) -> list[str]:
        """This node, and those to which it has a link."""

    def backlog_bytes(self, node: str) -> int:
        """How much is waiting to be sent to `node`."""

    def serve(
        self, procedure: Procedure[In, Out], answer: Callable[[In], Awaitable[Out]]
    ) -> None: ...

    async def call(self, node: str, procedure: Procedure[In, Out], request: In) -> Out:
        """Ask any node, this one included. Raises ConnectionError if it cannot answer."""

    async def call_all(
        self, procedure: Procedure[In, Out], request: In, timeout_s: float
    ) -> dict[str, Out]:
        """The answers, by node, that come in time. This node is asked too."""

    def listen(self, signal: Signal[In], listener: Callable[[str, In], None]) -> None: ...
    def tell(self, node: str, signal: Signal[In], value: In) -> None: ...
    def tell_all(self, signal: Signal[In], value: In) -> None: ...
