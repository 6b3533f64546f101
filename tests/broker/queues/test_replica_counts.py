import pytest

from broker.catalog.records import QueueRecord
from broker.formats.tables import canonical
from broker.queues.fifo.types import ClassicType, FifoDefaults, QuorumType
from broker.queues.stream.coordinator import StreamCoordinator
from cluster.interface import METADATA_REPLICA_COUNTS, ReplicaCounts

TYPES = {
    "classic": ClassicType("n1", None, None, None, None, FifoDefaults(0, 3)),
    "quorum": QuorumType("n1", None, None, None, None, FifoDefaults(0, 3)),
    "stream": StreamCoordinator("n1", None, None),
}


@pytest.mark.parametrize(
    ("kind", "arguments", "policy", "counts"),
    [
        ("quorum", {}, {}, ReplicaCounts(3)),
        ("quorum", {"x-quorum-initial-group-size": 1}, {}, ReplicaCounts(1)),
        ("quorum", {"x-quorum-initial-group-size": 3}, {"target-group-size": 5}, ReplicaCounts(5)),
        (
            "stream",
            {"x-initial-cluster-size": 5, "x-non-voters": 1},
            {"non-voters": 2},
            ReplicaCounts(5, 2),
        ),
        ("classic", {"x-non-voters": 2}, {}, ReplicaCounts(1)),
        ("classic", {}, {"ha-mode": "all"}, METADATA_REPLICA_COUNTS),
        ("classic", {}, {"ha-mode": "exactly", "ha-params": 2}, ReplicaCounts(3)),
        ("classic", {}, {"ha-mode": "exactly", "ha-params": 1}, ReplicaCounts(1)),
    ],
)
def test_replica_counts_follow_from_the_type_the_arguments_and_the_policy(
    kind, arguments, policy, counts
):
    record = QueueRecord("/", "q", kind, arguments=canonical(arguments))
    assert TYPES[kind].replica_counts_for(record, policy) == counts
