"""All that `broker/` may use of the cluster, apart from the module that wires a node together.

Each part of the broker is given only those of these that it needs.
"""

from collections.abc import Awaitable, Callable, Iterable
from typing import Protocol, TypeVar

from cluster.administration import ClusterAdmin, QuorumError, ReplicaStatus
from cluster.alarms import CLOCK_SKEW, DISK_HUNG, FAULT_KINDS, LOG_CONFLICT
from cluster.forcing import COPIED_PERCENT, FIND_SURVIVOR, Survivor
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
    "CLOCK_SKEW",
    "COPIED_PERCENT",
    "DISK_HUNG",
    "FAULT_KINDS",
    "FIND_SURVIVOR",
    "LOG_CONFLICT",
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
    "Survivor",
]

In = TypeVar("In")
Out = TypeVar("Out")


class Peers(Protocol):
    """Makes calls and sends signals to the other workers of all nodes, and handles theirs.

    A node's name also names its primary worker.
    """

    node: str
    name: str  # Of this worker.
    siblings: list[str]  # The other workers of this node.
    on_peer_change: list[Callable[[str], None]]  # Called when the link to a worker goes up or down.

    def reachable(self) -> list[str]:
        """This node, and those to which it has a link."""

    def workers(self) -> list[str]:
        """This worker, and those to which it has a link."""

    def backlog_bytes(self, worker: str) -> int:
        """How much is waiting to be sent to `worker`."""

    def serve(
        self, procedure: Procedure[In, Out], answer: Callable[[In], Awaitable[Out]]
    ) -> None: ...

    async def call(self, worker: str, procedure: Procedure[In, Out], request: In) -> Out:
        """Ask any worker, this one included. Raises ConnectionError if it cannot answer."""

    async def call_all(
        self,
        procedure: Procedure[In, Out],
        request: In,
        timeout_s: float,
        workers: Iterable[str] | None = None,
    ) -> dict[str, Out]:
        """The answers, by worker, that come in time. By default it asks all, this one included."""

    def listen(self, signal: Signal[In], listener: Callable[[str, In], None]) -> None: ...
    def tell(self, worker: str, signal: Signal[In], value: In) -> None: ...
    def tell_all(self, signal: Signal[In], value: In) -> None: ...
