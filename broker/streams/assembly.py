"""Adds streams to a node."""

from broker.queues.base import Services
from broker.queues.directory import Queues


def install(services: Services, queues: Queues) -> None:
    """Register the queue type and its keeper."""
