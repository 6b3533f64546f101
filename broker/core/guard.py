"""Keeps a fault in a front end from ending the node.

Deliveries and confirms are encoded inside the task that runs Raft, so the core calls a front end
only through that connection's guard.
"""

from collections.abc import Callable
from typing import ParamSpec, Protocol

Parameters = ParamSpec("Parameters")


class Guard(Protocol):
    """Wraps a function so that an exception in it closes one connection, and goes no further."""

    def __call__(self, function: Callable[Parameters, None], /) -> Callable[Parameters, None]: ...


def unguarded(function: Callable[Parameters, None], /) -> Callable[Parameters, None]:
    """For a caller that passes the core no code of its own."""
    return function
