"""The limits that an operator may put on all clients of a node."""

from typing import NamedTuple


class NodeLimits(NamedTuple):
    """The most that a node allows of each. None is no limit."""

    connections: int | None = None
    channels: int | None = None
    consumers_per_channel: int | None = None
