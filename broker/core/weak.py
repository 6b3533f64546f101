"""Lets an object call its owner back without making a reference cycle.

A closed channel is then freed at once. In a cycle it might wait for a full garbage collection.
"""

from collections.abc import Callable
from typing import TypeVar
from weakref import WeakMethod

T = TypeVar("T")


def weakly(method: Callable[[T], None]) -> Callable[[T], None]:
    """Wrap `method` in a weak reference. The wrapper does nothing once the object is gone."""
    reference = WeakMethod(method)

    def call(argument: T) -> None:
        if alive := reference():
            alive(argument)

    return call
