"""Which queues each confirmed message had to reach, while routes come and go.

A route leads from a destination, which is what a publisher names, to a queue. It is a binding, a
policy's alternate exchange or, for the default exchange, the queue's own existence.
"""

from collections.abc import Iterator
from typing import NamedTuple

from chaos.checkers import Violation
from chaos.history import (
    Confirmed,
    Deleting,
    Delivered,
    Event,
    History,
    Published,
    Returned,
    select,
)


class AddingRoute(Event, frozen=True):
    """A client has asked for the route."""

    destination: str
    queue: str


class RouteAdded(Event, frozen=True):
    """The broker has answered, and no earlier request can still remove the route."""

    destination: str
    queue: str


class RemovingRoute(Event, frozen=True):
    """A client has asked for the removal of the route."""

    destination: str
    queue: str


class RouteRemoved(Event, frozen=True):
    """The broker has answered, and no earlier request can still add the route."""

    destination: str
    queue: str


class Committed(Event, frozen=True):
    """The queues whose logs had committed the message by now. Only the simulator can tell."""

    digest: str
    queues: list[str]


class Obligation(NamedTuple):
    """What the routes demanded of one confirmed message."""

    confirm: Confirmed
    routed: list[str]  # Their routes stood from before the publish until the confirm.
    kept: list[str]  # Those of them that nobody has asked to delete since.
    barred: list[str]  # Their routes were gone for all of that time.


def obligations(history: History) -> list[Obligation]:
    """A route's state counts for a message only if it did not change from publish to confirm."""
    states: dict[str, dict[str, int]] = {}  # The position of each route's last event.
    seen: dict[str, tuple[str, dict[str, int]]] = {}  # As each publish found them.
    last_deleted = {e.queue: n for n, e in enumerate(history) if isinstance(e, Deleting)}
    found = []
    for position, event in enumerate(history):
        match event:
            case AddingRoute() | RouteAdded() | RemovingRoute() | RouteRemoved():
                states.setdefault(event.destination, {})[event.queue] = position
            case Deleting(queue):
                for routes in states.values():
                    routes.pop(queue, None)
            case Published(digest, destination):
                seen[digest] = destination, dict(states.setdefault(destination, {}))
            case Confirmed(digest):
                destination, before = seen[digest]
                steady = {
                    q: history[n] for q, n in before.items() if states[destination].get(q) == n
                }
                routed = [q for q, e in steady.items() if isinstance(e, RouteAdded)]
                barred = [q for q, e in steady.items() if isinstance(e, RouteRemoved)]
                kept = [q for q in routed if last_deleted.get(q, -1) < position]
                found.append(Obligation(event, routed, kept, barred))
    return found


def owed_to(queue: str, history: History) -> set[str]:
    return {each.confirm.digest for each in obligations(history) if queue in each.kept}


def each_routed_queue_gets_its_copy(history: History) -> Iterator[Violation]:
    """Unless that queue was deleted afterwards."""
    delivered = {(event.digest, event.queue) for event in select(history, Delivered)}
    for confirm, _, kept, _ in obligations(history):
        for queue in kept:
            if (confirm.digest, queue) not in delivered:
                what = f"{confirm.digest} was confirmed but never reached {queue}"
                yield Violation(confirm.at_s, what)


def a_removed_route_carries_nothing(history: History) -> Iterator[Violation]:
    delivered = {(event.digest, event.queue) for event in select(history, Delivered)}
    for confirm, _, _, barred in obligations(history):
        for queue in barred:
            if (confirm.digest, queue) in delivered:
                what = f"{confirm.digest} reached {queue} by a route that had been removed"
                yield Violation(confirm.at_s, what)


def each_routed_queue_commits_before_the_confirm(history: History) -> Iterator[Violation]:
    """A later deletion excuses a missing copy, but not a confirm that no commit stood behind."""
    committed = {event.digest: event.queues for event in select(history, Committed)}
    for confirm, routed, _, _ in obligations(history):
        for queue in routed:
            if queue not in committed.get(confirm.digest, ()):
                what = f"{confirm.digest} was confirmed before {queue} had committed it"
                yield Violation(confirm.at_s, what)


def a_mandatory_message_is_committed_or_returned(history: History) -> Iterator[Violation]:
    """For workloads that set the flag on every publish. It holds during a deletion too."""
    accounted = {event.digest for event in select(history, Returned)}
    accounted |= {event.digest for event in select(history, Committed) if event.queues}
    for confirm in select(history, Confirmed):
        if confirm.digest not in accounted:
            what = f"{confirm.digest} was confirmed, but no queue committed it"
            yield Violation(confirm.at_s, what)
