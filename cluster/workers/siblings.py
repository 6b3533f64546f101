"""The interface between the worker processes of one node, which the simulator replaces."""

from collections.abc import Mapping
from typing import Protocol

from cluster.network import Socket

WORKERS_VERSION = 2  # The machine version from which every node can link with several workers.
MAX_WORKERS = 32


class RestartNeeded(Exception):
    """All workers of the node must end, and be started again. The text says why."""


class Siblings(Protocol):
    """Connects one worker with the other workers of its node."""

    number: int  # This worker's. The primary has 0.
    total: int
    sockets: Mapping[int, Socket]  # To each other worker, by its number. They close when it ends.

    async def peek(self, socket: Socket) -> bytes:
        """Wait for an accepted connection's first byte, and leave it unread. Empty at the end."""

    def hand_over(self, number: int, socket: Socket) -> bool:
        """Give an accepted connection to another worker. Returns False if too many wait for it."""

    async def take_over(self) -> Socket:
        """Wait for a connection that the primary has handed over."""
