"""Adds streams to a node."""

from broker.queues.base import Services
from broker.queues.directory import Queues
from broker.streams.census import Census
from broker.streams.handle import KIND, StreamType
from broker.streams.keeper import StreamKeeper
from broker.streams.replicas import Replicas


def install(services: Services, queues: Queues) -> None:
    replicas = Replicas(services)
    queues.add_type(StreamType(replicas))
    services.cluster.keep(KIND, StreamKeeper(replicas))
    Census(replicas, queues)
