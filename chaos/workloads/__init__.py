"""Clients that exercise a cluster, real or simulated, and record what they see.

To cover a new feature, write a class that fits `base.Workload`, give it checkers, and list it here.
"""

from collections.abc import Mapping
from types import MappingProxyType

from chaos.workloads.base import Workload
from chaos.workloads.churn import QueueChurn
from chaos.workloads.super_streams import SuperStreamTraffic
from chaos.workloads.traffic import Traffic

_ALL: tuple[Workload, ...] = (
    Traffic("quorum", queue_type="quorum"),
    Traffic("classic", queue_type="classic", publishers=1),
    QueueChurn("churn"),
    SuperStreamTraffic("ledger"),
)
WORKLOADS: Mapping[str, Workload] = MappingProxyType({each.name: each for each in _ALL})
