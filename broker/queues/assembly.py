"""Adds classic and quorum queues to a node."""

from broker.queues import types
from broker.queues.base import Services
from broker.queues.dead_letters import DeadLetterOffice
from broker.queues.directory import Queues
from broker.queues.keeper import QueueKeeper
from broker.router import Router


def install(services: Services, queues: Queues, router: Router) -> None:
    queues.add_type(types.ClassicType(services))
    queues.add_type(types.QuorumType(services))
    keeper = QueueKeeper(services, DeadLetterOffice(services, queues, router))
    services.cluster.keep(types.KIND, keeper)
