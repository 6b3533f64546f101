"""What a stream knows of a consumer on this node, whatever its protocol."""

from typing import Any, Protocol

from msgspec import Struct


class Reading(Struct):
    """One consumer, for operators. Its node is None if it is tracked and offline."""

    group: int
    tag: str
    node: str | None
    next_offset: int | None  # None until it has begun.
    is_tracked: bool
    delivered: int = 0
    unsettled: int = 0
    prefetch: int = 0
    details: dict[str, Any] = {}  # What else its protocol has to show, in the API's terms.


class Subscriber(Protocol):
    def reading(self) -> Reading: ...

    def end(self) -> None:
        """The stream has been deleted."""

    def renew(self) -> None:
        """The stream gave up on this node, and no longer counts this consumer."""
