"""The parts of a node that serve clients, as connections and the HTTP API receive them."""

from dataclasses import dataclass

from broker.flow import Flow
from broker.queues.base import Services
from broker.queues.directory import Queues
from broker.router import Router
from broker.settings import Settings
from broker.status import StatusBoard
from broker.topology import Topology

PRODUCT = "Leveret"
VERSION = "0.1.0"
RABBITMQ_VERSION = "4.2.0"  # Tools choose features by it.


@dataclass(frozen=True)
class Broker:
    settings: Settings
    services: Services
    queues: Queues
    router: Router
    topology: Topology
    flow: Flow
    status: StatusBoard
