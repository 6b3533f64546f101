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


class RoutingRequirement(NamedTuple):
    """The queues that one confirmed message had to reach, and those that it must not reach."""

    confirm: Confirmed
    routed: list[str]  # Their routes existed from before the publish until the confirm.
    kept: list[str]  # Those of them that nobody has asked to delete since.
    unrouted: list[str]  # Their routes were gone for all of that time.


def routing_requirements(history: History) -> list[RoutingRequirement]:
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
                unrouted = [q for q, e in steady.items() if isinstance(e, RouteRemoved)]
                kept = [q for q in routed if last_deleted.get(q, -1) < position]
                found.append(RoutingRequirement(event, routed, kept, unrouted))
    return found


def expected_in(queue: str, history: History) -> set[str]:
    return {each.confirm.digest for each in routing_requirements(history) if queue in each.kept}


def each_routed_queue_gets_its_copy(history: History) -> Iterator[Violation]:
    """Every queue that a confirmed message was routed to delivers it, unless it is deleted."""
    delivered = {(event.digest, event.queue) for event in select(history, Delivered)}
    for confirm, _, kept, _ in routing_requirements(history):
        for queue in kept:
            if (confirm.digest, queue) not in delivered:
                what = f"{confirm.digest} was confirmed but never reached {queue}"
                yield Violation(confirm.at_s, what)


def a_removed_route_carries_nothing(history: History) -> Iterator[Violation]:
    delivered = {(event.digest, event.queue) for event in select(history, Delivered)}
    for confirm, _, _, unrouted in routing_requirements(history):
        for queue in unrouted:
            if (confirm.digest, queue) in delivered:
                what = f"{confirm.digest} reached {queue} by a route that had been removed"
                yield Violation(confirm.at_s, what)


def each_routed_queue_commits_before_the_confirm(history: History) -> Iterator[Violation]:
    """A confirm follows the commit in every routed queue, even one that is deleted later."""
    committed = {event.digest: event.queues for event in select(history, Committed)}
    for confirm, routed, _, _ in routing_requirements(history):
        for queue in routed:
            if queue not in committed.get(confirm.digest, ()):
                what = f"{confirm.digest} was confirmed before {queue} had committed it"
                yield Violation(confirm.at_s, what)


def a_mandatory_message_is_committed_or_returned(history: History) -> Iterator[Violation]:
    """This needs the mandatory flag on every publish. It holds during a deletion too."""
    accounted = {event.digest for event in select(history, Returned)}
    accounted |= {event.digest for event in select(history, Committed) if event.queues}
    for confirm in select(history, Confirmed):
        if confirm.digest not in accounted:
            what = f"{confirm.digest} was confirmed, but no queue committed it"
            yield Violation(confirm.at_s, what)
