"""The memory that decoded tables take, which can be thirty times their size on the wire."""

from sys import getsizeof
from typing import Any


def footprint_bytes(*values: object) -> int:
    """The memory that these values take, with all that is nested in them."""
    total_bytes, unvisited = 0, list[Any](values)
    while unvisited:
        value = unvisited.pop()
        if type(value) is dict:
            unvisited += value
            unvisited += value.values()
        elif type(value) is list:
            unvisited += value
        elif value is None:
            continue
        total_bytes += getsizeof(value)
    return total_bytes
