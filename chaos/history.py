"""The history: what clients saw, in the order that they saw it. Checkers read nothing else.

Every basic.publish has a body of its own, even when it repeats a message that was left in doubt. So
a body's digest names one publish, and a client's resend never looks like a duplicate.
"""

from collections.abc import Iterator, Sequence
from typing import TypeVar

import msgspec
import trio


class Event(msgspec.Struct, frozen=True, kw_only=True):
    """The base of all entries in a history. It records the time of its creation."""

    at_s: float = msgspec.field(default_factory=trio.current_time)


class Published(Event, frozen=True):
    """A client has sent a message."""

    digest: str
    queue: str
    channel: str  # Order is promised within one channel only.
    tag: int
    is_doomed: bool = False  # Its queue will be deleted before anything consumes it.


class Confirmed(Event, frozen=True):
    """The broker has confirmed a publish."""

    digest: str


class Nacked(Event, frozen=True):
    """The broker has answered a publish with a nack."""

    digest: str


class Returned(Event, frozen=True):
    """A mandatory message found no queue. Its confirm follows, and promises nothing."""

    digest: str


class Delivered(Event, frozen=True):
    """A consumer has received a message."""

    digest: str
    queue: str
    consumer: str
    redelivered: bool = False


class Acked(Event, frozen=True):
    """The consumer has sent its ack, which may never arrive."""

    digest: str


class Deleting(Event, frozen=True):
    """A client has asked for a queue to be deleted."""

    queue: str


class Deleted(Event, frozen=True):
    """The broker has answered the deletion of a queue."""

    queue: str


class Disconnected(Event, frozen=True):
    """A client has lost its connection, or could not open one."""

    client: str
    reason: str
    reply_code: int = 0  # The broker's, if it gave one.


class Misbehaved(Event, frozen=True):
    """The broker said something that the protocol forbids."""

    client: str
    what: str


class FaultsEnded(Event, frozen=True):
    """The last fault has been healed."""


class Finished(Event, frozen=True):
    """The workload has nothing left to send or to receive."""


History = Sequence[Event]
E = TypeVar("E", bound=Event)


def select(history: History, kind: type[E]) -> Iterator[E]:
    return (event for event in history if isinstance(event, kind))
