"""The interfaces through which a node reaches the outside world. The simulator replaces them."""

from collections.abc import Callable
from dataclasses import dataclass, field
from random import Random

from structlog.typing import FilteringBoundLogger

from broker.node.cluster_certificates import ClusterCertificates
from broker.transport.certificates import Certificates
from broker.transport.reloading import CertificateFiles
from cluster.network import Network
from cluster.workers.siblings import Siblings
from raft.replica import WallClock
from raft.turns import TurnStatistics
from storage.disk import Disk
from storage.limits import StorageLimits


@dataclass(frozen=True)
class Environment:
    """Gives a worker its network, disk, clock, randomness and log, and its part of the memory."""

    network: Network
    disk: Disk
    clock: WallClock
    random: Random
    memory_used_bytes: Callable[[], int]
    memory_limit_bytes: int
    machine_memory_bytes: int
    descriptor_limit: int
    log: FilteringBoundLogger
    memory_reusable_bytes: Callable[[], int] = lambda: 0  # A part of what counts as used.
    storage_limits: StorageLimits = field(default_factory=StorageLimits)
    turns: TurnStatistics = field(default_factory=TurnStatistics)
    certificates: Certificates | None = None  # For clients, if they are served TLS.
    # By the setting of each port that has files of its own.
    port_certificates: dict[str, Certificates] = field(default_factory=dict)
    cluster_certificates: ClusterCertificates | None = None  # If they replace the secret.
    siblings: Siblings | None = None  # If the node runs several workers now.
    set_log_level: Callable[[str], None] = lambda _: None
    # For other brokers, which a connection from the address of --bind might not reach.
    outside_network: Network | None = None
    process_id: int = 0
    processors: int = 1
    wanted_workers: int = 1  # It runs only one until it knows that its cluster allows more.

    @property
    def certificate_files(self) -> list[CertificateFiles]:
        ports = self.port_certificates.values()
        return [each for each in (self.certificates, self.cluster_certificates, *ports) if each]
